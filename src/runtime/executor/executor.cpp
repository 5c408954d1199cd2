#include "runtime/executor/executor.h"

#include "aten/keys.h"
#include "runtime/autograd/rerun.h"
#include "runtime/executor/reference.h"
#include "transaction/communicator.h"
#include "transaction/frontend_hooks.h"

namespace pliant::runtime {
namespace {

using transaction::communicator;
using transaction::Region;

/// Charges a function for the shared code that its back end compiles while this lives.
class SharedCodeClock {
 public:
  SharedCodeClock(const backend::Backend& backend, kernel::Costs& own)
      : own_(own), shared_(backend.shared_costs()) {}
  SharedCodeClock(const SharedCodeClock&) = delete;
  SharedCodeClock& operator=(const SharedCodeClock&) = delete;
  ~SharedCodeClock() {
    if (shared_.seconds == seconds_) return;
    own_.seconds += shared_.seconds - seconds_;
    own_.cache_hits += shared_.cache_hits - hits_;
  }

 private:
  kernel::Costs& own_;
  const kernel::Costs& shared_;
  double seconds_ = shared_.seconds;
  int64_t hits_ = shared_.cache_hits;
};

/// Lets the front end handle its signals, as it does between eager's ops. That may mean a wait for
/// its lock, so it is asked only now and then.
class InterruptTimer {
 public:
  void poll() {
    constexpr std::chrono::milliseconds kPeriod(50);
    const Clock::time_point now = Clock::now();
    if (!last_) last_ = now;
    if (now - *last_ < kPeriod || transaction::frontend.check_interrupt == nullptr) return;
    const transaction::OutsideCall outside;
    transaction::frontend.check_interrupt();
    last_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  std::optional<Clock::time_point> last_;
};

Region region_of(const plan::Target& target, const Frame& frame) {
  Region region{frame.tensor_of(target.view)};
  const Dims loops = frame.values_of(target.loops);
  const c10::Device device = region.tensor.device();
  for (const auto& index : target.indices) {
    const int* loop = std::get_if<int>(&index);
    if (loop == nullptr) {
      region.indices.emplace_back(frame.tensor_of(std::get<plan::Operand>(index)));
    } else if (*loop != plan::kNone) {
      region.indices.emplace_back(transaction::coordinate(loops, *loop, device));
    } else {
      region.indices.emplace_back(transaction::coordinate({1}, 0, device)[0]);
    }
  }
  return region;
}

int64_t bits_of(const at::Scalar& value) {
  return value.isFloatingPoint() ? std::bit_cast<int64_t>(value.toDouble()) : value.toLong();
}

void free_slots(const plan::Step& step, Frame& frame) {
  for (const int slot : step.dead) frame.slots[slot].owned.reset();
}

}  // namespace

Executor::Executor(plan::Plan plan, const backend::Backends& backends, kernel::SharedCosts costs)
    : plan_(std::move(plan)),
      backends_(backends),
      costs_(std::move(costs)),
      loaded_(plan_.steps.size()) {
  const c10::InferenceMode ordinary_tensors(false);  // whichever mode this first run is in
  for (const plan::Constant& constant : plan_.constants)
    constants_.push_back(backends[constant.device]->load(constant));
  for (size_t i = 0; i < loaded_.size(); ++i) {
    const auto& work = plan_.steps[i].work;
    if (const auto* launch = std::get_if<plan::Launch>(&work)) {
      loaded_[i].launcher = backends[launch->device]->load(*launch, costs_);
    } else if (const auto* product = std::get_if<plan::Product>(&work)) {
      loaded_[i].launcher = backends[product->device]->load(*product, costs_);
    } else if (const auto* call = std::get_if<plan::LibraryCall>(&work)) {
      if (const auto* op = call->callee->as<ir::Operator>()) loaded_[i].op.emplace(*op);
    }
  }
}

Fit Executor::conform(const plan::Binding& binding, const at::Tensor& tensor, Frame& frame) const {
  const aten::BelowAutograd below;
  backend::Slot& slot = frame.slots[binding.slot];
  slot.own(backends_.of(tensor)
               .allocate(tensor.sizes(), binding.order, tensor.scalar_type())
               .copy_(tensor));
  return bind(binding, slot.owned, frame.registers.data());
}

inline std::optional<Miss> Executor::test(const plan::Test& test, const Frame& frame) const {
  if (frame.registers[test.condition] != 0) return std::nullopt;
  return Miss{.cause = Miss::Cause::Check, .check = &plan_.checks[test.check]};
}

std::optional<Miss> Executor::enter(Frame& frame, Inputs inputs, at::IntArrayRef given) const {
  frame.registers.assign(plan_.sizes.initial.begin(), plan_.sizes.initial.end());
  frame.slots.resize(plan_.slots);
  int64_t* const r = frame.registers.data();
  for (size_t i = 0; i < plan_.given.size(); ++i) r[plan_.given[i]] = given[i];
  if (!plan_.sizes.run(r, 0, plan_.evaluated_before_inputs)) return Miss{Miss::Cause::Overflow};
  for (size_t i = 0; i < constants_.size(); ++i)
    frame.slots[plan_.constants[i].slot].borrowed = &constants_[i];
  for (const auto& [index, binding] : plan_.inputs) {
    frame.slots[binding.slot].borrowed = inputs[index];
    Fit fit = bind(binding, *inputs[index], r);
    if (fit == Fit::WrongLayout && plan_.conforms) fit = conform(binding, *inputs[index], frame);
    if (fit != Fit::Yes) return Miss{Miss::Cause::Input, index, fit};
  }
  for (size_t i = 0; i < plan_.entry_steps; ++i) {
    const plan::Step& step = plan_.steps[i];
    if (!plan_.sizes.run(r, plan_.evaluated_by(i), step.evaluated))
      return Miss{Miss::Cause::Overflow};
    if (auto miss = test(std::get<plan::Test>(step.work), frame)) return miss;
  }
  return std::nullopt;
}

std::optional<Miss> Executor::run(Frame& frame, transaction::Transaction* transaction) const {
  constexpr uint64_t kFirstRuns = 8;
  constexpr uint64_t kPeriod = 64;
  // Threads may lose a count, which only moves a sample.
  const uint64_t runs = runs_.load(std::memory_order_relaxed);
  runs_.store(runs + 1, std::memory_order_relaxed);
  const bool is_watched = runs < kFirstRuns || runs % kPeriod == 0 ||
                          at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
  const auto step = [&, run = Run{frame, transaction}](size_t i) {
    return is_watched ? watch_step(i, run) : run_step(i, run);
  };
  InterruptTimer timer;
  size_t i = plan_.entry_steps;
  for (; i < plan_.point_of_no_return; ++i) {
    if (frame.is_long) timer.poll();
    try {
      if (auto miss = step(i)) return miss;
    } catch (const std::exception&) {
      return Miss{.cause = Miss::Cause::Raised, .error = std::current_exception(), .step = i};
    }
  }
  for (; i < plan_.steps.size(); ++i) {
    if (frame.is_long) timer.poll();
    if (auto miss = step(i)) return miss;  // only the first can, before it writes
  }
  if (!plan_.sizes.run(frame.registers.data(), plan_.evaluated_by(i), plan_.sizes.code.size()))
    return Miss{Miss::Cause::Overflow};
  return std::nullopt;
}

std::optional<Miss> Executor::watch_step(size_t index, Run run) const {
  const std::string& name = plan_.notes[index].name;
  if (name.empty()) return run_step(index, run);
  RECORD_FUNCTION(name.c_str(), c10::ArrayRef<const c10::IValue>());
  const auto start = std::chrono::steady_clock::now();
  const double compiling = costs_->seconds;
  std::optional<Miss> miss = run_step(index, run);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  loaded_[index].seconds = std::max(0.0, took.count() - (costs_->seconds - compiling));
  return miss;
}

std::optional<Miss> Executor::run_step(size_t index, Run run) const {
  Frame& frame = run.frame;
  const plan::Step& step = plan_.steps[index];
  if (!plan_.sizes.run(frame.registers.data(), plan_.evaluated_by(index), step.evaluated))
    return Miss{Miss::Cause::Overflow};
  if (std::holds_alternative<plan::Launch>(step.work)) {
    if (step.saves) run.transaction->save(region_of(*step.saves, frame));
    loaded_[index].launcher->run(frame);
  } else if (std::holds_alternative<plan::Product>(step.work)) {
    const SharedCodeClock clock(*backends_.cpu, *costs_);
    loaded_[index].launcher->run(frame);
  } else if (const auto* check = std::get_if<plan::Test>(&step.work)) {
    if (auto miss = test(*check, frame)) return miss;
  } else if (const auto* read = std::get_if<plan::Read>(&step.work)) {
    const at::Tensor source = frame.tensor_of(read->operand);
    if (!source.is_cpu()) frame.starting_long_work();
    frame.registers[read->into] = bits_of(backends_.of(source).read_number(source));
  } else if (std::holds_alternative<plan::Wait>(step.work)) {
    communicator->wait();
  } else if (auto miss = call_library(index, run)) {
    miss->step = index;
    return miss;
  }
  free_slots(step, frame);
  return std::nullopt;
}

Tensors Executor::results_of(size_t index, Tensors operands, Run run) const {
  const auto& call = std::get<plan::LibraryCall>(plan_.steps[index].work);
  const Dims numbers = run.frame.values_of(call.numbers);
  if (const std::optional<aten::OperatorCall>& op = loaded_[index].op) {
    const auto save = [&op, &run](const Stack& arguments, const at::Tensor& target) {
      run.transaction->save(transaction::region_written(op->handle(), arguments, target));
    };
    return op->run(std::move(operands), numbers, call.in_place, save);
  }
  if (const auto* gradient = call.callee->as<ir::Gradient>())
    return run_gradient(*gradient, operands, numbers, backends_.devices());
  if (const auto* communication = call.callee->as<ir::Communication>())
    return {communicator->post(*communication, std::move(operands[0]), numbers)};
  const auto& reference = *call.callee->as<ir::Reference>();
  return {run_reference(reference, *backends_[reference.device], operands, numbers)};
}

std::optional<Miss> Executor::call_library(size_t index, Run run) const {
  Frame& frame = run.frame;
  const plan::Step& step = plan_.steps[index];
  const auto& call = std::get<plan::LibraryCall>(step.work);
  frame.starting_long_work();
  Tensors operands;
  operands.reserve(call.operands.size());
  for (const plan::Operand& operand : call.operands) operands.push_back(frame.tensor_of(operand));
  free_slots(step, frame);  // first, so that the callee may write in what nothing else holds
  const SharedCodeClock clock(*backends_.cpu, *costs_);
  const aten::BelowAutograd below;
  const Tensors results = results_of(index, std::move(operands), run);
  if (call.sends) communicator->send();
  if (call.is_last_custom && frame.is_state_intact && !frame.is_state_intact())
    return Miss{Miss::Cause::State};
  if (results.size() != call.results.size()) return Miss{Miss::Cause::Result};

  const std::span<const size_t> written = call.callee->written();
  for (size_t i = 0; i < results.size(); ++i) {
    const plan::Binding& binding = call.results[i];
    if (results[i].device() != backends_[binding.device]->device())
      return Miss{Miss::Cause::Result};
    frame.slots[binding.slot].own(results[i]);
    Fit fit = bind(binding, results[i], frame.registers.data());
    if (fit == Fit::WrongLayout) {
      const bool is_version = i < written.size();
      if (is_version && !call.in_place.empty() && call.in_place[written[i]])
        continue;  // it is read in the input
      if (is_version || plan_.conforms) fit = conform(binding, results[i], frame);
    }
    if (fit != Fit::Yes) return Miss{Miss::Cause::Result};
  }
  return std::nullopt;
}

}  // namespace pliant::runtime
