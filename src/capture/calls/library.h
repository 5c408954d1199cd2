// Ops that have no rule, as calls into torch's own kernels.
#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// A call's arguments, split into what the graph supplies and what is fixed.
struct LibraryArguments {
  /// With `reads`, the tensors' present values are taken as operands.
  explicit LibraryArguments(const OpCall& call, bool reads = true);

  /// The call as a node's op. It says why the call is in no kernel, unless a better reason applies.
  [[nodiscard]] ir::Library library(const OpCall& call, const char* why) const;

  ir::Operator op;
  Tensors tensors;
  std::vector<Val> operands;  // of those tensors
  std::vector<Expr> numbers;
};

/// Refuses an op that does more than compute tensors. To be called before its example runs.
void refuse_hidden_effects(const OpCall& call);

bool returns_only_tensors(const c10::FunctionSchema& schema);

/// Records a call whose example has run. A size that no rule predicts is a new symbol.
void record_library_call(OpCall& call, const char* why);

/// Records a routine whose results look like `examples`, with these sizes where they are given.
std::vector<Val> record_routine(Recorder& recorder, const std::string& name, ir::Library library,
                                const std::vector<Val>& operands, const Tensors& examples,
                                const std::vector<std::optional<Sizes>>& sizes);

}  // namespace pliant::capture
