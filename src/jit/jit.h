// From a kernel body to machine code for this processor, in process.
#pragma once

#include <memory>

#include "kernel/body.h"

namespace pliant::jit {

/// Machine code, which is unloaded when the last reference to it goes.
struct Code {
  virtual ~Code() = default;
  kernel::Function function = nullptr;
};

/// Returns the code for this body, compiling it unless it is loaded already. Thread-safe.
std::shared_ptr<const Code> compile(const kernel::Body& body, kernel::Variant variant);

/// How many functions this process has compiled.
int64_t compiled_count();

}  // namespace pliant::jit
