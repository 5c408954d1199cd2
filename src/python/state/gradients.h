// What a capture may know of the autograd state of its inputs, which a backward inside it needs.
#pragma once

#include "python/state/state.h"

namespace pliant::python {

struct TensorHistory {
  bool is_leaf;
  bool is_watched;  // a gradient that arrives there does more than arrive: it has hooks, say
};

/// Of the real tensor behind an input, under a guard.
TensorHistory history_of(PythonState& state, handle traced);

/// To be called before `.grad` of any traced tensor is read or written.
void before_gradient_use(PythonState& state, handle traced);

// The getter of `.grad`, which a guard calls, and the setter, which an effect calls.
handle gradient_query();
handle gradient_setter();

}  // namespace pliant::python
