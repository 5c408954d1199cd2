// A write to a traced tensor gives its memory a new version, which every view of it then shows.
#pragma once

#include "capture/record/recorder.h"

namespace pliant::capture {

/// To be called before eager writes to the tensor's example.
void prepare_write(Recorder& recorder, const Traced& target);

void record_write(Recorder& recorder, Traced& target, Val value);

/// Turns the guesses about this memory's aliases into guards, since the program could now tell.
void settle_aliases(Recorder& recorder, const Memory& memory);

}  // namespace pliant::capture
