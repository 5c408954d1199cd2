#include "transaction/draws.h"

#include "transaction/transaction.h"

namespace pliant::runtime {
namespace {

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

void draw(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  thread_local const at::Generator copy = at::detail::createCPUGenerator();
  thread_local bool is_drawing = false;

  Journal* const journal = Journal::current();
  if (journal == nullptr || keys.highestBackendKey() != c10::BackendComponent::CPUBit ||
      (journal->transaction == nullptr && !journal->draws.has_next() && !is_drawing))
    return call_backend(op, keys, stack);
  const size_t count = op.schema().arguments().size();
  c10::IValue& generator =
      torch::jit::peek(*stack, *op.schema().argumentIndexWithName("generator"), count);
  if (!generator.isNone()) return call_backend(op, keys, stack);
  if (is_drawing) {  // one of the op's parts, to which it has not passed its generator
    generator = copy;
    return call_backend(op, keys, stack);
  }

  // Held until after the lock, since to drop a tensor may take Python's.
  const torch::jit::Stack arguments(stack->end() - count, stack->end());
  const int64_t elements = arguments[0].isTensor() ? arguments[0].toTensor().numel() : 0;
  const auto draw_from = [&](const GeneratorState& state) {
    set_state(*copy.get<at::CPUGeneratorImpl>(), state);
    generator = copy;
    is_drawing = true;
    const auto done = c10::make_scope_exit([] { is_drawing = false; });
    call_backend(op, keys, stack);
    return state_of(*copy.get<at::CPUGeneratorImpl>());
  };
  if (const Draw* earlier = journal->draws.repeat(
          [&](const Draw& entry) { return entry.op == op && entry.elements == elements; })) {
    draw_from(earlier->before);
  } else if (journal->transaction == nullptr) {
    call_backend(op, keys, stack);
  } else {
    // The op would lock the generator itself, too late to tell which numbers were its own.
    const std::lock_guard lock(default_generator().mutex_);
    const GeneratorState before = state_of(default_generator());
    set_state(default_generator(),
              journal->draws.add({op, elements, before, draw_from(before)}).after);
  }
}

}  // namespace

// A factory such as `rand` makes a tensor on some device, and fills it by one of these.
void journal_draws() {
  static std::once_flag once;
  std::call_once(once, [] {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
      if (op && op->schema().argumentIndexWithName("generator") &&
          !op->schema().argumentIndexWithName("device"))
        intercept<&draw>(*op);
    }
  });
}

void take_back(Draws& draws, size_t first) {
  const std::lock_guard lock(default_generator().mutex_);
  for (; draws.entries.size() > first; draws.entries.pop_back()) {
    if (state_of(default_generator()) != draws.entries.back().after) break;
    set_state(default_generator(), draws.entries.back().before);
  }
  draws.next = first;
}

}  // namespace pliant::runtime
