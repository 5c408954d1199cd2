// The declarations of a module. The bodies of its functions are only found, not read.
#pragma once

#include <map>
#include <optional>

#include "support/simulator/ptx/program.h"
#include "support/simulator/ptx/tokens.h"

namespace pliant::simulator::ptx {

struct Declaration {
  std::string_view name;
  Space space = Space::Generic;
  size_t alignment = 1;
  size_t bytes = 0;
  bool is_dynamic = false;
  std::vector<std::byte> initial;  // zeros follow
};

struct Function {
  bool is_entry = false;
  std::vector<Declaration> results;
  std::vector<Declaration> parameters;
  uint64_t most_threads = 1024;
  Extent required_block{};
  std::optional<Cursor> body;
};

struct Outline {
  std::map<std::string_view, Declaration> variables;
  std::map<std::string_view, Function> functions;
};

/// From a name without its dot.
std::optional<Space> find_space(std::string_view name);
bool is_at_declaration(const Cursor& in);
Type read_type(Cursor& in);
Declaration read_declaration(Cursor& in, bool is_extern = false);
Outline read_outline(Cursor in);

}  // namespace pliant::simulator::ptx
