// Python that the interpreter starts by itself in the middle of a capture: signal handlers, and the
// finalizers of the garbage collector. It is no part of the program, so it runs unobserved, on the
// real objects, and only once.
#pragma once

#include "python/cpython/python.h"

namespace pliant::python {

/// Runs a capture. If a signal handler raises meanwhile, throws that exception once the capture has
/// been rolled back, whatever else came of it. The caller sees a signal that came before the call.
void run_apart_from_interruptions(const std::function<void()>& capture);

/// Whether the capture on this thread must stop, to let such an exception out.
bool is_interrupted();
/// For an exception that comes from outside the program in some other way.
void interrupt_with(handle exception);

/// A handler's exception usually waits for the next instruction that is observed, since pliant's
/// own code cannot stop just anywhere. While this lives, the user's code runs unobserved and may
/// block, so the exception is raised in that code as well.
class Interruptible {
 public:
  Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();
};

}  // namespace pliant::python
