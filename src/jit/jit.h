// From a kernel body to machine code for this processor, in process.
#pragma once

#include <memory>

#include "kernel/body.h"
#include "kernel/tile.h"

namespace pliant::jit {

/// Machine code, which is unloaded when the last reference to it goes.
struct Code {
  virtual ~Code() = default;
  kernel::Function function = nullptr;
};

/// Returns the code for this body, compiling it unless it is loaded already. Thread-safe.
std::shared_ptr<const Code> compile(const kernel::Body& body, kernel::Variant variant);

/// Returns the code for this tile, which stays loaded. Thread-safe.
kernel::TileFunction compile(const kernel::Tile& tile);

/// The vector registers of the processor that code is made for.
kernel::Registers registers();

/// The time that this process has spent compiling tiles, which belong to no one function.
double tile_seconds();

/// How many bodies this process has compiled.
int64_t compiled_count();

}  // namespace pliant::jit
