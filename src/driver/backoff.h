// Some captures leave nothing that a later call can use, so the limit on traces never ends them.
// They are tried less and less often instead: a capture costs as much as many eager calls, but the
// cause may pass.
#pragma once

#include "aten/torch.h"

namespace pliant::driver {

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

/// Sums up the kind of a call's arguments, leaving out their sizes and values.
class KindDigest {
 public:
  void add(int64_t type) { value_ = c10::get_hash(value_, type); }
  /// Its dispatch keys, dtype, rank and need of a gradient, and whether it aliases an earlier one.
  void add(const at::Tensor& tensor);

  [[nodiscard]] size_t value() const { return value_; }

 private:
  size_t value_ = 0;
  std::vector<const void*> storages_;
};

}  // namespace pliant::driver
