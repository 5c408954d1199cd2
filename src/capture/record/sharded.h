// Sharded tensors, such as DTensors. Autograd sees them as eager's does, so gradients are spread as
// in eager. Below autograd the front end turns each op on them into ops on their local shards,
// which are all that the graph holds.
#pragma once

#include "capture/record/recorder.h"
#include "runtime/autograd/sharding.h"

namespace pliant::capture {

class Sharding : public runtime::Sharding, public Wrapping {
 public:
  /// Makes a new traced tensor look to the program like one of the front end's sharded tensors.
  virtual void dress(const at::Tensor& global) const = 0;

  [[nodiscard]] virtual std::string to_string() const = 0;

  [[nodiscard]] virtual Sizes local_sizes(const Sizes& sizes) const = 0;

  /// How a gradient is likely to be spread when it comes to a stage. This is the sharding of its
  /// tensor, or if `is_gradient`, of a gradient that was seen to go there.
  [[nodiscard]] virtual std::shared_ptr<const Sharding> expect_gradient(bool is_gradient) const = 0;
};

/// The first wrapper among an op's arguments, sharded or not, or null.
const Traced* find_wrapper(at::ArrayRef<c10::IValue> arguments);

/// A tensor with no value, and the dtype and device of `like`. It is yet to get its Wrapping.
at::Tensor make_wrapper(Recorder& recorder, const at::Tensor& like, Sizes sizes, ir::Affine layout);

at::Tensor make_sharded(Recorder& recorder, Shard shard, Sizes sizes, Sizes strides);

}  // namespace pliant::capture
