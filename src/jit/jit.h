// From a kernel body to machine code for this processor, in process.
#pragma once

#include <atomic>
#include <memory>

#include "jit/loader.h"
#include "kernel/costs.h"
#include "kernel/tile.h"

namespace pliant::jit {

/// Returns the code for this body, compiling it unless it is loaded or on disk. Thread-safe.
/// Like the next, it throws if new code is needed and cannot be loaded.
std::shared_ptr<const Code> compile(const kernel::Body& body, kernel::Variant variant,
                                    kernel::Costs* costs = nullptr);

/// Returns the code for this tile, which stays loaded. Thread-safe.
kernel::TileFunction compile(const kernel::Tile& tile);

/// The vector registers of the processor that code is made for.
kernel::Registers registers();

/// That processor, and those of its features that kernels use, in words.
std::string describe_target();

/// Those of this process's tiles, which belong to no one function.
const kernel::Costs& tile_costs();

/// How many times this process has generated code, for any device.
int64_t compiled_count();

}  // namespace pliant::jit
