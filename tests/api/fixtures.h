#pragma once

#include <ATen/ATen.h>

#include <cstdlib>

namespace pliant {

// Each graph is verified after each pass. NOLINTNEXTLINE(concurrency-mt-unsafe)
inline const int kVerifies = setenv("_PLIANT_TEST_VERIFY", "1", 1);

inline bool agree(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.dtype() == b.dtype() && a.allclose(b, 1e-4, 1e-4, true);
}

/// Counts this thread's warnings while it lives.
class Warnings final : c10::WarningHandler {
 public:
  [[nodiscard]] int count() const { return count_; }

 private:
  void process(const c10::Warning& /*warning*/) override { ++count_; }

  mutable int count_ = 0;
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace pliant
