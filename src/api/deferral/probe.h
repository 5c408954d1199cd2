// Finds out what an op will give, the first time that a function issues it.
#pragma once

#include "api/deferral/script.h"

namespace pliant::api {

/// Whether the op's schema lets it wait: it is a known function of its arguments, and gives a fixed
/// number of tensors or changes the values of its first operand.
bool can_wait(const c10::OperatorHandle& op);

/// Runs the script that is being issued on examples, and undoes each op's effects.
class Probe {
 public:
  /// Fills in what is known of the op that is to follow the script. Only the `live` results of the
  /// script are used again. Returns false if an op throws, as it may then do for real.
  bool examine(Step::Op& next, const Script& script, const Tensors& inputs,
               std::span<const ValueId> live);

 private:
  std::vector<Value> examples_;
  std::vector<ValueId> held_;  // those that were live, or were made since
  size_t played_ = 0;
};

}  // namespace pliant::api
