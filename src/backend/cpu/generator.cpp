#include "backend/cpu/generator.h"

#include "aten/keys.h"
#include "backend/draws.h"
#include "transaction/transaction.h"

namespace pliant::cpu {
namespace {

struct GeneratorState {
  at::mt19937 engine;
  std::optional<float> next_float_normal;
  std::optional<double> next_double_normal;
};

at::CPUGeneratorImpl& default_generator() {
  return *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
}

GeneratorState state_of(at::CPUGeneratorImpl& generator) {
  return {generator.engine(), generator.next_float_normal_sample(),
          generator.next_double_normal_sample()};
}

void set_state(at::CPUGeneratorImpl& generator, const GeneratorState& state) {
  generator.set_engine(state.engine);
  generator.set_next_float_normal_sample(state.next_float_normal);
  generator.set_next_double_normal_sample(state.next_double_normal);
}

bool operator==(const GeneratorState& a, const GeneratorState& b) {
  const at::mt19937_data_pod x = a.engine.data();
  const at::mt19937_data_pod y = b.engine.data();
  return std::tie(x.seed_, x.left_, x.next_, x.state_, a.next_float_normal, a.next_double_normal) ==
         std::tie(y.seed_, y.left_, y.next_, y.state_, b.next_float_normal, b.next_double_normal);
}

struct Draw final : transaction::Draw {
  using transaction::Draw::Draw;

  [[nodiscard]] bool take_back() const override {
    const std::lock_guard lock(default_generator().mutex_);
    const bool is_last = state_of(default_generator()) == after;
    if (is_last) set_state(default_generator(), before);
    return is_last;
  }

  GeneratorState before, after;
};

bool takes_generator(const c10::OperatorHandle& op) {
  return op.schema().argumentIndexWithName("generator").has_value();
}

}  // namespace

void draw(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  thread_local const at::Generator copy = at::detail::createCPUGenerator();
  thread_local bool is_drawing = false;

  transaction::Journal* const journal = transaction::Journal::current();
  if (journal == nullptr || !takes_generator(op) ||
      (journal->transaction == nullptr && !journal->draws.has_next() && !is_drawing))
    return aten::call_device_kernel(op, keys, stack);
  const size_t count = op.schema().arguments().size();
  c10::IValue& generator =
      torch::jit::peek(*stack, *op.schema().argumentIndexWithName("generator"), count);
  if (!generator.isNone()) return aten::call_device_kernel(op, keys, stack);
  if (is_drawing) {  // one of the op's parts, to which it has not passed its generator
    generator = copy;
    return aten::call_device_kernel(op, keys, stack);
  }

  // Held until after the lock, since to drop a tensor may take Python's.
  const Stack arguments(stack->end() - count, stack->end());
  const int64_t elements = arguments[0].isTensor() ? arguments[0].toTensor().numel() : 0;
  const auto draw_from = [&](const GeneratorState& state) {
    set_state(*copy.get<at::CPUGeneratorImpl>(), state);
    generator = copy;
    is_drawing = true;
    const auto done = c10::make_scope_exit([] { is_drawing = false; });
    aten::call_device_kernel(op, keys, stack);
    return state_of(*copy.get<at::CPUGeneratorImpl>());
  };
  if (const auto* earlier = journal->draws.repeat([&](const auto& entry) {
        return dynamic_cast<const Draw*>(entry.get()) != nullptr && entry->op == op &&
               entry->elements == elements;
      })) {
    draw_from(static_cast<const Draw&>(**earlier).before);
  } else if (journal->transaction == nullptr) {
    aten::call_device_kernel(op, keys, stack);
  } else {
    // The op would lock the generator itself, too late to tell which numbers were its own.
    const std::lock_guard lock(default_generator().mutex_);
    auto made = std::make_unique<Draw>(op, elements);
    made->before = state_of(default_generator());
    made->after = draw_from(made->before);
    set_state(default_generator(), made->after);
    journal->draws.add(std::move(made));
  }
}

void journal_draws() {
  static std::once_flag once;
  std::call_once(once, backend::intercept_draws, takes_generator);
}

}  // namespace pliant::cpu
