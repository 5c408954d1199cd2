// What an import inside a captured call depends on. The import itself runs unobserved.
#pragma once

#include "python/state/state.h"

namespace pliant::python {

/// The absolute name of the module that an `import` instruction is about to load. Null if it has
/// none, and the import will raise.
object name_imported_by(PythonState& state, Frame frame, handle name);
/// Likewise for a frame of importlib that is starting, such as `import_module(name, package)`.
object name_passed_to(Frame frame);

/// To be called after the import, whether or not it has succeeded.
void guard_import(PythonState& state, handle name);

}  // namespace pliant::python
