// The back end for one of NVIDIA's GPUs. Only fused kernels are its own: memory, streams, products
// and random numbers are torch's.

#include "aten/devices.h"
#include "aten/keys.h"
#include "aten/products.h"
#include "backend/cuda/generator.h"
#include "backend/cuda/launch.h"
#include "jit/jit.h"

namespace pliant::cuda {
namespace {

using backend::Backend;
using backend::Launcher;

class ProductLauncher final : public Launcher {
 public:
  explicit ProductLauncher(const plan::Product& step) : step_(step) {}

  void run(backend::Frame& frame) const override {
    frame.starting_long_work();
    const aten::BelowAutograd below;
    const at::Tensor left = frame.tensor_of(step_.operands[0]);
    for (size_t i = 0; i < step_.results.size(); ++i) {
      const at::Tensor right = frame.tensor_of(step_.operands[i + 1]);
      at::Tensor result = at::empty(aten::product_sizes(left, right), left.options());
      aten::multiply_into(left, right, result);
      frame.slots[step_.results[i]].own(std::move(result));
    }
  }

 private:
  const plan::Product& step_;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(c10::Device device) : device_(device) {}

  [[nodiscard]] c10::Device device() const override { return device_; }
  [[nodiscard]] plan::Capabilities capabilities() const override { return {}; }
  [[nodiscard]] std::string describe() const override { return "PTX on " + device_.str(); }
  void require_usable() const override { Gpu::of(device_); }
  void require_ready() const override {
    TORCH_CHECK(!Gpu::of(device_).is_capturing(), "a CUDA graph is being captured");
  }

  [[nodiscard]] std::unique_ptr<Launcher> load(const plan::Launch& step,
                                               const kernel::SharedCosts& costs) const override {
    return std::make_unique<KernelLauncher>(Gpu::of(device_), step, costs);
  }
  [[nodiscard]] std::unique_ptr<Launcher> load(
      const plan::Product& step, const kernel::SharedCosts& /*costs*/) const override {
    return std::make_unique<ProductLauncher>(step);
  }
  // The copy waits, so that every stream may read it.
  [[nodiscard]] at::Tensor load(const plan::Constant& constant) const override {
    return Backend::of(c10::kCPU).load(constant).to(device_);
  }
  [[nodiscard]] const kernel::Costs& shared_costs() const override { return no_costs_; }
  [[nodiscard]] int64_t compiled_count() const override { return jit::compiled_count(); }

  [[nodiscard]] at::Tensor allocate(at::IntArrayRef sizes, const ir::Order& order,
                                    at::ScalarType type) const override {
    return cuda::allocate(device_, sizes, order, type);
  }
  [[nodiscard]] c10::DataPtr lazy_zeros(size_t /*bytes*/) const override { return {}; }
  void release_memory() const override {}  // it keeps none

  [[nodiscard]] at::Scalar read_number(const at::Tensor& tensor) const override {
    const aten::BelowAutograd below;
    return at::_local_scalar_dense(tensor);
  }

  void journal_draws() const override { cuda::journal_draws(); }
  void draw(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const override {
    cuda::draw(device_, op, keys, stack);
  }

 private:
  c10::Device device_;
  kernel::Costs no_costs_;
};

/// To count the GPUs would start CUDA, which a process that forks must not do.
bool add_if_asked() {
  constexpr c10::DeviceIndex kMostGpus = 64;
  const char* asked = std::getenv("PLIANT_CUDA");  // NOLINT(concurrency-mt-unsafe)
  if (asked == nullptr || std::string_view(asked) != "1") return false;
  for (c10::DeviceIndex i = 0; i < kMostGpus; ++i)
    Backend::add(*new CudaBackend({aten::gpu_type(), i}));
  return true;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only out of memory
[[maybe_unused]] const bool is_added = add_if_asked();

}  // namespace
}  // namespace pliant::cuda
