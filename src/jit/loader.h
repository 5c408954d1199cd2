// From an object file to machine code that can be called.
#pragma once

#include <memory>
#include <string_view>

#include "kernel/body.h"

namespace pliant::jit {

/// Machine code, which is unloaded when the last reference to it goes.
struct Code {
  virtual ~Code() = default;
  kernel::Function function = nullptr;
};

/// Links an object into this process. Its code and its constants share one mapping, so they are
/// within reach of each other however full the address space is. Throws if that cannot be done.
std::shared_ptr<const Code> load(std::string_view object, std::string_view entry);

/// Throws the reason if the process may not make memory executable. A sandbox can forbid that at
/// any time, so the system is asked on each call. Code that is loaded goes on working.
void require_loading();

}  // namespace pliant::jit
