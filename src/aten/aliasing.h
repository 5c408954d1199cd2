// Whether a write to one input would show in another.
#pragma once

#include "aten/torch.h"

namespace pliant::aten {

/// The positions of two tensors that may have an element in common, of which one is written. Views
/// that take turns in one buffer, such as `kv[:, 0]` and `kv[:, 1]`, have none.
std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const at::Tensor* const> tensors,
                                                      std::span<const size_t> written);

}  // namespace pliant::aten
