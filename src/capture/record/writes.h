// A write to a traced tensor gives its memory a new version, which every view of it then shows.
#pragma once

#include "capture/record/recorder.h"

namespace pliant::capture {

/// To be called before eager writes to the tensor's example.
void prepare_write(Recorder& recorder, const Traced& target);

void record_write(Recorder& recorder, Traced& target, Val value);

/// Has a new tensor stand where eager has `what`, a view of `base` that no plan can make. Neither
/// may be written from now on, and the copy may not outlive the call.
void imitate_view(Recorder& recorder, const at::Tensor& copy, const at::Tensor& base,
                  const char* what);

/// Turns the guesses about this memory's aliases into guards, since the program could now tell.
void settle_aliases(Recorder& recorder, const Memory& memory);

}  // namespace pliant::capture
