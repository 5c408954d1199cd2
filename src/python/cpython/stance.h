// What `torch.compiler.set_stance` has asked for.
#pragma once

#include "python/cpython/python.h"

namespace pliant::python {

enum class Stance : uint8_t { Default, ForceEager, EagerOnRecompile, FailOnRecompile };

/// Quick enough for every call. It runs no Python, and does not import Dynamo.
Stance current_stance();

}  // namespace pliant::python
