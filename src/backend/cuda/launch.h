#pragma once

#include "backend/backend.h"
#include "backend/cuda/grid_launch.h"

namespace pliant::cuda {

/// A fused kernel, ready to run at any size. That is one launch, unless its rows are too long for
/// shared memory or too few to fill the GPU. Then each nest has its own, compiled when first
/// needed.
class KernelLauncher final : public backend::Launcher {
 public:
  KernelLauncher(Gpu& gpu, const plan::Launch& step, kernel::SharedCosts costs);

  void run(backend::Frame& frame) const override;

 private:
  const std::vector<std::unique_ptr<GridLaunch>>& parts() const;

  Gpu& gpu_;
  const plan::Launch& step_;
  kernel::SharedCosts costs_;
  std::unique_ptr<GridLaunch> whole_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<GridLaunch>> parts_;
};

}  // namespace pliant::cuda
