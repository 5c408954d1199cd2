// What the capture does around an op for the sake of its examples and its transaction.
#pragma once

#include "capture/calls/op_call.h"

namespace pliant::capture {

/// Runs any op, above autograd.
Stack run_on_examples(const OpCall& call, const std::function<Stack()>& run);

/// To be called below autograd, before the example runs.
void prepare_effects(const OpCall& call);

/// Whether an op writes only some elements of an input, though its rule would write them all.
bool spares_elements_of_input(const OpCall& call);

}  // namespace pliant::capture
