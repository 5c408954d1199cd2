// Between a model and the bytes of its program, which is all of the file but its header and data.
#pragma once

#include "format/model.h"

namespace pliant::format {

constexpr uint64_t kMaxProgramBytes = uint64_t{256} << 20;
constexpr size_t kMaxTextBytes = 4096;  // of a `where` or a `why`, which are cut to this

/// Throws std::logic_error for what the format has no place for: a GPU, a collective, a derivative.
ir::Bytes encode(const Model& model);

/// Verifies all that it reads, and throws Invalid. It takes time and memory in proportion to the
/// bytes, which must be aligned to 8. `data_bytes` is what the storages may take.
Model decode(std::span<const std::byte> program, uint64_t data_bytes);

}  // namespace pliant::format
