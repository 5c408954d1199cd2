// The back end for the processor that this process runs on.

#include <sys/mman.h>

#include "backend/cpu/convolution.h"
#include "backend/cpu/generator.h"
#include "backend/cpu/launch.h"
#include "backend/cpu/matmul.h"
#include "backend/cpu/operands.h"

namespace pliant::cpu {
namespace {

using backend::Launcher;

class ProductLauncher final : public Launcher {
 public:
  ProductLauncher(const plan::Product& step, const kernel::SharedCosts& costs) : step_(step) {
    if (step.epilogue) epilogue_.emplace(*step.epilogue, costs);
  }

  void run(Frame& frame) const override {
    frame.starting_long_work();
    const at::Tensor left = frame.tensor_of(step_.operands[0]);
    if (step_.convolution) return convolve(frame, left);
    c10::SmallVector<at::Tensor, 4> right;
    c10::SmallVector<at::Tensor, 4> results;
    for (size_t i = 0; i < step_.results.size(); ++i) {
      right.push_back(frame.tensor_of(step_.operands[i + 1]));
      frame.slots[step_.results[i]].own(
          results.emplace_back(allocate_product(left, right[i], aten::to_torch(step_.dtype))));
    }
    const int64_t columns = results[0].size(-1);
    produce(frame, columns, results[0].numel(),
            [&](const Finish& finish) { return multiply_into(left, right, results, finish); });
  }

 private:
  void convolve(Frame& frame, const at::Tensor& x) const {
    const at::Tensor weight =
        step_.convolution->pools ? at::Tensor() : frame.tensor_of(step_.operands[1]);
    const at::Tensor result = allocate_contiguous(frame.values_of(step_.sizes), at::kFloat);
    frame.slots[step_.results[0]].own(result);
    produce(frame, result.stride(1), result.stride(0), [&](const Finish& finish) {
      convolve_into(*step_.convolution, x, weight, result, finish);
      return true;
    });
  }

  void produce(Frame& frame, int64_t row, int64_t sheet,
               const std::function<bool(const Finish&)>& action) const {
    if (epilogue_) {
      epilogue_->run_after(frame, row, sheet, action);
    } else {
      action(nullptr);
    }
  }

  const plan::Product& step_;
  std::optional<KernelLauncher> epilogue_;
};

class CpuBackend final : public backend::Backend {
 public:
  [[nodiscard]] c10::Device device() const override { return c10::kCPU; }
  [[nodiscard]] plan::Capabilities capabilities() const override { return {.epilogues = true}; }
  [[nodiscard]] std::string describe() const override { return jit::describe_target(); }
  void require_usable() const override { jit::require_loading(); }
  void require_ready() const override {}

  [[nodiscard]] std::unique_ptr<Launcher> load(const plan::Launch& step,
                                               const kernel::SharedCosts& costs) const override {
    return std::make_unique<KernelLauncher>(step, costs);
  }
  [[nodiscard]] std::unique_ptr<Launcher> load(const plan::Product& step,
                                               const kernel::SharedCosts& costs) const override {
    return std::make_unique<ProductLauncher>(step, costs);
  }
  [[nodiscard]] at::Tensor load(const plan::Constant& constant) const override {
    return at::from_blob(
        const_cast<std::byte*>(constant.bytes->data()), constant.sizes,
        aten::dense_strides(constant.sizes, constant.order), [kept = constant.bytes](void*) {},
        aten::to_torch(constant.dtype));
  }
  [[nodiscard]] const kernel::Costs& shared_costs() const override { return jit::tile_costs(); }
  [[nodiscard]] int64_t compiled_count() const override { return jit::compiled_count(); }

  [[nodiscard]] at::Tensor allocate(at::IntArrayRef sizes, const ir::Order& order,
                                    at::ScalarType type) const override {
    return cpu::allocate(sizes, order, type);
  }
  [[nodiscard]] c10::DataPtr lazy_zeros(size_t bytes) const override {
    void* const pages =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return {};
    return c10::InefficientStdFunctionContext::makeDataPtr(
        pages, [bytes](void* freed) { munmap(freed, bytes); }, c10::kCPU);
  }
  void release_memory() const override { empty_pool(); }

  [[nodiscard]] at::Scalar read_number(const at::Tensor& tensor) const override {
    return at::native::_local_scalar_dense_cpu(tensor);
  }

  void journal_draws() const override { cpu::journal_draws(); }
  void draw(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const override {
    cpu::draw(op, keys, stack);
  }
};

constexpr CpuBackend kBackend;
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only out of memory
[[maybe_unused]] const bool is_added = (backend::Backend::add(kBackend), true);

}  // namespace
}  // namespace pliant::cpu
