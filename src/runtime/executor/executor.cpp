#include "runtime/executor/executor.h"

#include "distributed/exchange.h"
#include "transaction/frontend_hooks.h"
#include "transaction/transaction.h"

namespace pliant::runtime {
namespace {

int64_t read_number(const at::Tensor& tensor) {
  const at::Scalar value = at::native::_local_scalar_dense_cpu(tensor);
  return value.isFloatingPoint() ? std::bit_cast<int64_t>(value.toDouble()) : value.toLong();
}

/// Charges a function for the tiles that are compiled while this lives.
class TileClock {
 public:
  explicit TileClock(const CompileClock& clock) : clock_(*clock) {}
  TileClock(const TileClock&) = delete;
  TileClock& operator=(const TileClock&) = delete;
  ~TileClock() {
    if (tiles_.seconds == seconds_) return;
    clock_.seconds += tiles_.seconds - seconds_;
    clock_.cache_hits += tiles_.cache_hits - hits_;
  }

 private:
  jit::Costs& clock_;
  const jit::Costs& tiles_ = jit::tile_costs();
  double seconds_ = tiles_.seconds;
  int64_t hits_ = tiles_.cache_hits;
};

/// Lets the front end handle its signals, as it does between eager's ops. That may mean a wait for
/// its lock, so it is asked only now and then.
class InterruptTimer {
 public:
  void poll() {
    constexpr std::chrono::milliseconds kPeriod(50);
    const Clock::time_point now = Clock::now();
    if (!last_) last_ = now;
    if (now - *last_ < kPeriod || frontend.check_interrupt == nullptr) return;
    const OutsideCall outside;
    frontend.check_interrupt();
    last_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  std::optional<Clock::time_point> last_;
};

}  // namespace

at::Tensor Plan::materialize(const Operand& operand, const Frame& frame) const {
  const at::Tensor& base = frame.slots[operand.slot].tensor();
  if (!operand.is_view) return base;
  return alias_of(base, values_of(operand.sizes, frame.registers.data()),
                  values_of(operand.strides, frame.registers.data()),
                  base.storage_offset() + frame.registers[operand.offset]);
}

Arrival::Fit Plan::receive(const Received& into, const at::Tensor& tensor, Frame& frame) const {
  Slot& slot = frame.slots[into.slot];
  const Arrival::Fit fit = into.arrival.receive(tensor, frame.registers.data());
  if (fit == Arrival::Fit::WrongLayout && conforms_) {
    slot.own(into.arrival.conform(tensor));
    return into.arrival.receive(slot.owned, frame.registers.data());
  }
  if (fit == Arrival::Fit::Yes) into.input >= 0 ? slot.borrow(tensor) : slot.own(tensor);
  return fit;
}

std::optional<Miss> Plan::enter(Frame& frame, std::span<const at::Tensor* const> inputs,
                                at::IntArrayRef given) const {
  frame.registers.assign(sizes_.initial().begin(), sizes_.initial().end());
  frame.slots.resize(slots_);
  for (size_t i = 0; i < given_.size(); ++i) frame.registers[given_[i]] = given[i];
  if (!sizes_.run(frame.registers.data(), 0, evaluated_before_inputs_))
    return Miss{Miss::Cause::Overflow};
  for (const Received& input : inputs_) {
    const Arrival::Fit fit = receive(input, *inputs[input.input], frame);
    if (fit != Arrival::Fit::Yes) return Miss{Miss::Cause::Input, input.input, fit};
  }
  int64_t* const r = frame.registers.data();
  for (size_t i = 0; i < entry_steps_; ++i) {  // each is a test
    const Step& step = steps_[i];
    if (!sizes_.run(r, evaluated_by(i), step.evaluated)) return Miss{Miss::Cause::Overflow};
    if (const Test& test = std::get<Test>(step.work); r[test.condition] == 0)
      return Miss{.cause = Miss::Cause::Check, .check = test.check};
  }
  return std::nullopt;
}

std::optional<Miss> Plan::run(Frame& frame) const {
  constexpr uint64_t kFirstRuns = 8;
  constexpr uint64_t kPeriod = 64;
  // Threads may lose a count, which only moves a sample.
  const uint64_t runs = runs_.load(std::memory_order_relaxed);
  runs_.store(runs + 1, std::memory_order_relaxed);
  const bool is_watched = runs < kFirstRuns || runs % kPeriod == 0 ||
                          at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
  const auto step = [&](size_t i) {
    return is_watched ? watch_step(i, frame) : run_step(i, frame);
  };
  InterruptTimer timer;
  size_t i = entry_steps_;
  for (; i < point_of_no_return_; ++i) {
    if (frame.is_long) timer.poll();
    try {
      if (auto miss = step(i)) return miss;
    } catch (const std::exception&) {
      return Miss{.cause = Miss::Cause::Raised, .error = std::current_exception(), .step = i};
    }
  }
  for (; i < steps_.size(); ++i) {
    if (frame.is_long) timer.poll();
    if (auto miss = step(i)) return miss;  // only the first can, before it writes
  }
  if (!sizes_.run(frame.registers.data(), evaluated_by(steps_.size()), sizes_.size()))
    return Miss{Miss::Cause::Overflow};
  return std::nullopt;
}

std::optional<Miss> Plan::watch_step(size_t index, Frame& frame) const {
  if (notes_[index].name.empty()) return run_step(index, frame);
  RECORD_FUNCTION(notes_[index].name.c_str(), c10::ArrayRef<const c10::IValue>());
  const auto start = std::chrono::steady_clock::now();
  const double compiling = clock_->seconds;
  std::optional<Miss> miss = run_step(index, frame);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  seconds_[index] = std::max(0.0, took.count() - (clock_->seconds - compiling));
  return miss;
}

std::optional<Miss> Plan::run_step(size_t index, Frame& frame) const {
  int64_t* const r = frame.registers.data();
  const Step& step = steps_[index];
  if (!sizes_.run(r, evaluated_by(index), step.evaluated)) return Miss{Miss::Cause::Overflow};
  if (const auto* test = std::get_if<Test>(&step.work)) {
    if (r[test->condition] == 0) return Miss{.cause = Miss::Cause::Check, .check = test->check};
  } else if (const auto* launch = std::get_if<Launch>(&step.work)) {
    if (step.saves) frame.transaction->save(region_of(*step.saves, frame));
    launch->run(frame);
  } else if (const auto* read = std::get_if<Read>(&step.work)) {
    r[read->into] = read_number(materialize(read->operand, frame));
  } else if (const auto* products = std::get_if<Multiply>(&step.work)) {
    multiply(*products, frame);
  } else if (std::holds_alternative<Wait>(step.work)) {
    exchange::wait();
  } else if (auto miss = call(step, frame)) {
    miss->step = index;
    return miss;
  }
  for (const int slot : step.dead) frame.slots[slot].owned.reset();
  return std::nullopt;
}

Region Plan::region_of(const Target& target, const Frame& frame) const {
  Region region{materialize(target.view, frame)};
  const Dims loops = values_of(target.loops, frame.registers.data());
  for (const auto& index : target.indices) {
    const int* loop = std::get_if<int>(&index);
    if (loop == nullptr) {
      region.indices.emplace_back(materialize(std::get<Operand>(index), frame));
    } else {
      region.indices.emplace_back(*loop >= 0 ? coordinate(loops, *loop) : coordinate({1}, 0)[0]);
    }
  }
  return region;
}

void Plan::multiply(const Multiply& step, Frame& frame) const {
  frame.starting_long_work();
  const TileClock tiles(clock_);
  const at::Tensor left = materialize(step.operands[0], frame);
  c10::SmallVector<at::Tensor, 4> right;
  c10::SmallVector<at::Tensor, 4> results;
  for (size_t i = 0; i < step.results.size(); ++i) {
    right.push_back(materialize(step.operands[i + 1], frame));
    frame.slots[step.results[i]].own(results.emplace_back(allocate_product(left, right[i])));
  }
  const auto produce = [&](const Finish& finish) {
    return multiply_into(left, right, results, finish);
  };
  if (step.epilogue) {
    step.epilogue->run_after(frame, produce);
  } else {
    produce(nullptr);
  }
}

std::optional<Miss> Plan::call(const Step& step, Frame& frame) const {
  const Call& call = std::get<Call>(step.work);
  frame.starting_long_work();
  Tensors operands;
  operands.reserve(call.operands.size());
  for (const Operand& operand : call.operands) operands.push_back(materialize(operand, frame));
  // Released first, so that the routine may write in an operand that nothing else holds.
  for (const int slot : step.dead) frame.slots[slot].owned.reset();
  const TileClock tiles(clock_);
  const BelowAutograd below;
  const Dims numbers = values_of(call.numbers, frame.registers.data());
  const Tensors results =
      call.in_place.empty() ? call.routine->run(std::move(operands), numbers)
                            : call.routine->run_in_place(
                                  std::move(operands), numbers, call.in_place, [&](Region region) {
                                    frame.transaction->save(std::move(region));
                                  });
  if (call.sends) exchange::send();
  if (&step == last_custom_call_ && frame.is_state_intact && !frame.is_state_intact())
    return Miss{Miss::Cause::State};
  if (results.size() != call.results.size()) return Miss{Miss::Cause::Result};
  for (size_t i = 0; i < results.size(); ++i) {
    const Received& into = call.results[i];
    Arrival::Fit fit = receive(into, results[i], frame);
    if (const std::span written = call.routine->written();
        fit == Arrival::Fit::WrongLayout && i < written.size()) {
      if (!call.in_place.empty() && call.in_place[written[i]]) continue;  // it is read there
      fit = receive(into, into.arrival.conform(results[i]), frame);
    }
    if (fit != Arrival::Fit::Yes) return Miss{Miss::Cause::Result};
  }
  return std::nullopt;
}

}  // namespace pliant::runtime
