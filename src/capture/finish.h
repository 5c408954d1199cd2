// The end of a capture: which tensors leave it and how, which inputs changed, and the backward.
#pragma once

#include "capture/record/recorder.h"
#include "runtime/trace.h"

namespace pliant::capture {

/// `escaping` are the traced tensors that outlive the call, and `numbers` likewise. `positions`
/// gets the output spec of each tensor.
runtime::Trace finish(Recorder& recorder, const Tensors& escaping, std::vector<Expr> numbers,
                      std::vector<size_t>& positions);

/// For a capture that has failed: a trace with no results, which only checks on entry what the
/// capture has relied on so far.
runtime::Trace entry_conditions(Recorder& recorder);

}  // namespace pliant::capture
