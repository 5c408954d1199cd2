#pragma once

#include "backend/backend.h"

namespace pliant::runtime {

/// Throws, with the cause, unless a few kernels that this GPU's back end generates give what ATen
/// does. They run once in a process.
void require_sound_kernels(const backend::Backend& gpu);

}  // namespace pliant::runtime
