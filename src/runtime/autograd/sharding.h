#pragma once

#include "aten/torch.h"

namespace pliant::runtime {

/// How a sharded tensor is spread over the ranks. The front end has the class of such tensors,
/// which are wrappers with sizes and a history but no data. A plan computes only this rank's part.
class Sharding {
 public:
  virtual ~Sharding() = default;

  [[nodiscard]] virtual at::Tensor wrap(const at::Tensor& local, at::IntArrayRef sizes,
                                        at::IntArrayRef strides) const = 0;

  /// Undefined if the tensor is not spread in this way.
  [[nodiscard]] virtual at::Tensor local_of(const at::Tensor& global) const = 0;
};

using ShardingPtr = std::shared_ptr<const Sharding>;

}  // namespace pliant::runtime
