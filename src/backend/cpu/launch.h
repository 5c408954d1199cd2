#pragma once

#include "backend/backend.h"
#include "backend/cpu/loops.h"
#include "backend/cpu/patch.h"

namespace pliant::cpu {

using backend::Frame;

/// A fused kernel, ready to run at any size.
class KernelLauncher final : public backend::Launcher {
 public:
  /// Compiles each loop nest for the layout that it was captured with.
  KernelLauncher(const plan::Launch& step, const kernel::SharedCosts& costs);

  void run(Frame& frame) const override;

  /// For one loop that goes element by element over a product, whose rows and sheets have this many
  /// elements. `produce` makes it, and returns whether it has passed on every patch.
  void run_after(Frame& frame, int64_t row, int64_t sheet,
                 const std::function<bool(const Finish&)>& produce) const;

 private:
  using Cursor = plan::Launch::Cursor;
  using Scratch = plan::Launch::Scratch;
  struct LoopNest : plan::Launch::LoopNest {
    std::unique_ptr<BodyCode> code;
  };
  class Blocks;

  void allocate_results(Frame& frame) const;
  void compute(Frame& frame) const;
  static void locate(const LoopNest& nest, const Frame& frame, Pointers& cursors);
  static void fill_steps(const LoopNest& nest, size_t loop, const int64_t* r, Steps& steps);
  static void push_loops(const LoopNest& nest, size_t outermost, const int64_t* r, Loops& loops);

  const plan::Launch& step_;
  std::vector<LoopNest> nests_;
};

}  // namespace pliant::cpu
