#pragma once

#include "python/effects/effects.h"
#include "python/saving/arguments.h"
#include "saved/draft.h"

namespace pliant::python {

/// Gives a saved trace the parts of its result. Throws saved::Unsavable for an effect, and for a
/// result that a process without the model's classes could not make.
void save_result(const Effects& effects, const Guards& guards, const Values& values,
                 SavedArguments& arguments, saved::Draft& draft, format::Trace& trace);

}  // namespace pliant::python
