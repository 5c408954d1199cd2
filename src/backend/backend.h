// The interface between a plan and a device. Only a back end reads, writes or allocates a tensor's
// memory by its address. The code above it goes through this, or through ATen.
#pragma once

#include "backend/frame.h"
#include "kernel/costs.h"
#include "plan/planner.h"

namespace pliant::backend {

/// A step of a plan, with its code loaded. It fills the slots of the step's results. Any thread may
/// run it.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual void run(Frame& frame) const = 0;
};

class Backend {
 public:
  /// Null if nothing compiles for this device.
  static const Backend* find(c10::Device device);
  static const Backend& of(c10::Device device);
  static std::span<const Backend* const> all();
  /// To be called as the library is loaded. The back end must never be destroyed.
  static void add(const Backend& backend);

  [[nodiscard]] virtual c10::Device device() const = 0;
  [[nodiscard]] virtual plan::Capabilities capabilities() const = 0;
  /// In a line: what it makes code for.
  [[nodiscard]] virtual std::string describe() const = 0;
  /// Throws, with the cause, if this process cannot load code. It is quick to say so again.
  virtual void require_usable() const = 0;
  /// Throws, with the cause, if no plan can run on this thread just now.
  virtual void require_ready() const = 0;

  // The step must outlive its launcher. These throw if it cannot be compiled.
  [[nodiscard]] virtual std::unique_ptr<Launcher> load(const plan::Launch& step,
                                                       const kernel::SharedCosts& costs) const = 0;
  [[nodiscard]] virtual std::unique_ptr<Launcher> load(const plan::Product& step,
                                                       const kernel::SharedCosts& costs) const = 0;
  [[nodiscard]] virtual at::Tensor load(const plan::Constant& constant) const = 0;
  /// Of the code that it compiles as steps run, and which belongs to no one plan.
  [[nodiscard]] virtual const kernel::Costs& shared_costs() const = 0;
  /// How many times code has been generated, for any device.
  [[nodiscard]] virtual int64_t compiled_count() const = 0;

  /// Dense, and not initialised.
  [[nodiscard]] virtual at::Tensor allocate(at::IntArrayRef sizes, const ir::Order& order,
                                            at::ScalarType type) const = 0;
  /// Zeros that take no memory until they are written. Null if it has none to give.
  [[nodiscard]] virtual c10::DataPtr lazy_zeros(size_t bytes) const = 0;
  /// Returns to the system what it keeps for later calls.
  virtual void release_memory() const = 0;

  /// The one element of a tensor. This is where a plan waits for the device.
  [[nodiscard]] virtual at::Scalar read_number(const at::Tensor& tensor) const = 0;

  /// From now on, draws from the device's default generator go to the calling thread's journal.
  virtual void journal_draws() const = 0;
  /// Runs an operator that may draw. See backend/draws.h.
  virtual void draw(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    Stack* stack) const = 0;

 protected:
  ~Backend() = default;
};

/// Those of one trace. The GPU's is null if it uses none.
struct Backends : ir::ByDevice<const Backend*> {
  Backends() : ByDevice{&Backend::of(c10::kCPU)} {}

  [[nodiscard]] const Backend& of(const at::Tensor& tensor) const {
    return *(tensor.is_cpu() ? cpu : gpu);
  }
  [[nodiscard]] ir::ByDevice<c10::Device> devices() const {
    return {c10::kCPU, gpu != nullptr ? gpu->device() : c10::kMeta};
  }
};

}  // namespace pliant::backend
