// Some captures leave nothing that a later call can use, so the limit on traces never ends them.
// They are tried less and less often instead: a capture costs as much as many eager calls, but the
// cause may pass.
#pragma once

#include "python/guards/guards.h"

namespace pliant::python {

class Backoff {
 public:
  /// Counts a capture that was of no use. After `grace` of them, each starts a longer pause.
  void fail(size_t grace);
  /// Counts a call that needs a capture. Returns whether it comes in a pause.
  bool skips();

 private:
  size_t failures_ = 0;
  int64_t pause_ = 0;  // the length of the last one, in calls
  int64_t calls_to_skip_ = 0;
};

/// A digest of a call's first few arguments: their classes, and the kind and aliasing of each
/// tensor. So that calls which keep failing do not hold up those of another kind.
size_t kind_of(const Invocation& call);

}  // namespace pliant::python
