#pragma once

#include "driver/frontend_call.h"

namespace pliant::python {

/// What `torch.compiler.set_stance` has asked for. It is quick enough for every call: it runs no
/// Python, and does not import Dynamo.
driver::Stance current_stance();

}  // namespace pliant::python
