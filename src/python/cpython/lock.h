// One capture runs at a time. Calls that need none do not wait for it.
#pragma once

#include "python/cpython/python.h"

namespace pliant::python {

/// Its holders form a stack. Only the top one runs, and it rolls back before those under it go on.
class CaptureLock {
 public:
  CaptureLock();
  CaptureLock(const CaptureLock&) = delete;
  CaptureLock& operator=(const CaptureLock&) = delete;
  ~CaptureLock();

  /// False if it gave up waiting for a holder that is away.
  [[nodiscard]] bool is_held() const { return is_held_; }

  /// False in Python that a capture runs for real, such as an import, and at a debugger's prompt.
  static bool can_take();
  static bool is_held_here() { return holds > 0; }
  /// Whether this thread is capturing.
  static bool is_observing() { return observers > 0; }

  /// While it lives, this thread is capturing.
  struct Observing {
    Observing() { ++observers; }
    Observing(const Observing&) = delete;
    Observing& operator=(const Observing&) = delete;
    ~Observing() { --observers; }
  };

  /// While it lives, the holder is inside an operator or a plan, which may call a compiled function
  /// or wait for a thread that does. So this thread may take the lock again, and others may after a
  /// while.
  class Loan {
   public:
    Loan();
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan();
  };

  /// While it lives, the holder runs the user's code in a place where it cannot lend the lock: an
  /// import, a cached function or a signal handler. That may wait for a thread that wants the lock.
  class Away {
   public:
    Away();
    Away(const Away&) = delete;
    Away& operator=(const Away&) = delete;
    ~Away();

   private:
    bool is_outermost_ = false;
  };

 private:
  static inline thread_local int observers = 0;
  static inline thread_local int holds = 0;
  int outer_observers_ = 0;
  bool is_held_ = false;
};

}  // namespace pliant::python
