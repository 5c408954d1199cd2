// Sharded tensors, such as DTensors. Autograd sees them as eager's does, so gradients are spread as
// in eager. Below autograd the front end turns each op on them into ops on their local shards,
// which are all that the graph holds.
#pragma once

#include "capture/record/recorder.h"
#include "runtime/autograd/sharding.h"

namespace pliant::capture {

class Sharding : public runtime::Sharding {
 public:
  /// Runs an op that has an operand with this sharding.
  [[nodiscard]] virtual Stack dispatch(const c10::OperatorHandle& op, Stack arguments) const = 0;

  /// Makes a new traced tensor look to the program like one of the front end's sharded tensors.
  virtual void dress(const at::Tensor& global) const = 0;

  [[nodiscard]] virtual std::string to_string() const = 0;

  [[nodiscard]] virtual Sizes local_sizes(const Sizes& sizes) const = 0;

  /// How a gradient is likely to be spread when it comes to a stage. This is the sharding of its
  /// tensor, or if `is_gradient`, of a gradient that was seen to go there.
  [[nodiscard]] virtual std::shared_ptr<const Sharding> expect_gradient(bool is_gradient) const = 0;
};

/// The first sharded tensor among an op's arguments, or null.
const Traced* find_sharded(at::ArrayRef<c10::IValue> arguments);

at::Tensor make_sharded(Recorder& recorder, Shard shard, Sizes sizes, Sizes strides);

}  // namespace pliant::capture
