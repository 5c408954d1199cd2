// Memory for the tensors that plans make.
#pragma once

#include "aten/torch.h"

namespace pliant::runtime {

/// Keeps the pages of large blocks when they are freed, because the page faults of a fresh block
/// cost more than most kernels. It keeps at most twice what was ever in use at once, and at most
/// 512 MiB.
c10::Allocator& pool();

/// Returns the kept pages to the system.
void empty_pool();

}  // namespace pliant::runtime
