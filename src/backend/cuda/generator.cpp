// A GPU's generator is a seed and an offset, which the host keeps, so none of this waits. Dropout
// and attention take no generator as an argument. So all draws take turns, and one that is made
// again borrows the default generator.
#include "backend/cuda/generator.h"

#include "aten/keys.h"
#include "aten/operators.h"
#include "backend/draws.h"
#include "transaction/transaction.h"

namespace pliant::cuda {
namespace {

std::mutex turn;

struct GeneratorState {
  uint64_t seed, offset;
  friend bool operator==(GeneratorState, GeneratorState) = default;
};

GeneratorState state_of(c10::Device device) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  return {generator.current_seed(), generator.get_offset()};
}

void set_state(c10::Device device, GeneratorState state) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator.mutex());
  if (generator.current_seed() != state.seed) generator.set_current_seed(state.seed);
  generator.set_offset(state.offset);
}

struct Draw final : transaction::Draw {
  Draw(const c10::OperatorHandle& op, int64_t elements, c10::Device device)
      : transaction::Draw(op, elements), device(device), before(state_of(device)), after(before) {}

  [[nodiscard]] bool take_back() const override {
    if (before == after) return true;  // to set the state would reseed the dropout of cuDNN's RNNs
    const std::lock_guard lock(turn);
    const bool is_last = state_of(device) == after;
    if (is_last) set_state(device, before);
    return is_last;
  }

  c10::Device device;
  GeneratorState before, after;
};

bool may_draw(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::nondeterministic_seeded) && !aten::decomposes(op);
}

}  // namespace

void journal_draws() {
  static std::once_flag once;
  std::call_once(once, backend::intercept_draws, may_draw);
}

void draw(c10::Device device, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
          Stack* stack) {
  thread_local bool is_drawing = false;
  const size_t count = op.schema().arguments().size();
  const auto position = op.schema().argumentIndexWithName("generator");
  if (is_drawing || (position && !torch::jit::peek(*stack, *position, count).isNone()))
    return aten::call_device_kernel(op, keys, stack);

  // Held until after the lock, since to drop a tensor may take Python's.
  const Stack arguments(stack->end() - count, stack->end());
  const std::lock_guard lock(turn);
  is_drawing = true;
  const auto done = c10::make_scope_exit([] { is_drawing = false; });
  transaction::Journal* const journal = transaction::Journal::current();
  if (journal == nullptr) return aten::call_device_kernel(op, keys, stack);

  const int64_t elements = arguments[0].isTensor() ? arguments[0].toTensor().numel() : 0;
  if (const auto* earlier = journal->draws.repeat([&](const auto& entry) {
        const auto* same = dynamic_cast<const Draw*>(entry.get());
        return same != nullptr && same->device == device && same->op == op &&
               same->elements == elements;
      })) {
    const auto restore =
        c10::make_scope_exit([device, now = state_of(device)] { set_state(device, now); });
    set_state(device, static_cast<const Draw&>(**earlier).before);
    aten::call_device_kernel(op, keys, stack);
  } else if (journal->transaction == nullptr) {
    aten::call_device_kernel(op, keys, stack);
  } else {
    auto made = std::make_unique<Draw>(op, elements, device);
    aten::call_device_kernel(op, keys, stack);
    made->after = state_of(device);
    journal->draws.add(std::move(made));
  }
}

}  // namespace pliant::cuda
