// CUDA's driver, opened when it is first needed. Nothing of CUDA's is needed to build this.
#pragma once

#include "aten/torch.h"
#include "kernel/costs.h"
#include "kernel/grid.h"

namespace pliant::cuda {

/// One GPU, in the context that torch uses. Each of these checks what the driver returns, and
/// throws torch's errors. Any thread may call them.
class Gpu {
 public:
  using Function = void*;
  struct Shape {
    int64_t x, y;  // blocks
    int64_t scratch_bytes;
  };

  /// Throws if there is no driver, or if the GPU is too old.
  static Gpu& of(c10::Device device);

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] int processors() const { return processors_; }

  /// Compiles a grid, unless an equal one is loaded. Code is never unloaded: it may be under way.
  Function load(const kernel::Grid& grid, kernel::Costs& costs);
  /// On torch's current stream.
  void launch(Function function, Shape shape, std::span<int64_t> arguments) const;
  /// Whether that stream is being captured into a CUDA graph.
  [[nodiscard]] bool is_capturing() const;

 private:
  explicit Gpu(c10::Device device);

  [[nodiscard]] void* stream() const;
  void in_context(c10::function_ref<void()> action) const;

  c10::Device device_;
  void* context_ = nullptr;
  int processors_ = 0;
  std::mutex mutex_;
  std::unordered_map<std::string, Function> loaded_;
};

}  // namespace pliant::cuda
