#pragma once

#include "ir/graph.h"

namespace pliant::ir {

struct PrintOptions {
  bool layouts = true;    // the order of a value that is not contiguous
  bool locations = true;  // the user's line, where it changes
};

/// A graph as a program. Values are numbered in order, so equal graphs give equal text.
std::string to_string(const Graph& graph, PrintOptions options = {});

/// For each value, its name in that text.
std::vector<std::string> value_names(const Graph& graph);

/// The right-hand side of a node's line.
std::string to_string(const Node& node, std::span<const std::string> names);

/// What comes before the operands there.
std::string name_of(const Node& node);

/// What stands for the elements of a constant in that text.
std::string digest_of(const Bytes& bytes);

std::string join(std::span<const std::string> parts, std::string_view separator = ", ");

/// Its attributes.
std::string to_string(const Convolution& op);

}  // namespace pliant::ir
