#include "runtime/autograd/answers.h"

#include <future>

namespace pliant::runtime {
namespace {

using c10::DispatchKey;

thread_local Answers* current_answers = nullptr;

const at::ThreadLocalState& state_of_new_thread() {
  // Never destroyed: other threads may outlive exit.
  static const auto* const state =
      std::async(std::launch::async, [] { return new at::ThreadLocalState; }).get();
  return *state;
}

bool sends(const std::string& name) {
  return name.starts_with("_c10d_functional::all_") ||
         name.starts_with("_c10d_functional::reduce_scatter") || name.starts_with("c10d::");
}

}  // namespace

DefaultState::DefaultState() : guard_(state_of_new_thread()) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

Answers::Answers(std::deque<Answer> answers, bool skips_products)
    : answers_(std::move(answers)),
      skips_products_(skips_products),
      outer_(std::exchange(current_answers, this)) {}

Answers::~Answers() { current_answers = outer_; }

Answers* Answers::current() {
  return c10::impl::tls_is_dispatch_key_included(aten::kBelowAutograd) ? current_answers : nullptr;
}

std::string Answers::name_of(const c10::OperatorHandle& op) {
  // These are autograd functions around the collectives of the same names.
  constexpr std::string_view kDifferentiable = "_c10d_functional_autograd";
  const std::string& name = op.schema().name();
  return name.starts_with(kDifferentiable)
             ? "_c10d_functional" + name.substr(kDifferentiable.size())
             : name;
}

void Answers::enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) const {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, aten::kAboveAutograd);
  const bool has_answer = std::ranges::count(answers_, op.schema().name(), &Answer::name) > 0;
  op.redispatchBoxed(has_answer ? keys.remove(DispatchKey::Python) : keys, &stack);
}

void Answers::serve(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
  const std::string& name = op.schema().name();
  const auto answer = std::ranges::find(answers_, name, &Answer::name);
  if (answer != answers_.end()) {
    torch::jit::drop(stack, op.schema().arguments().size());
    std::ranges::move(answer->results, std::back_inserter(stack));
    answers_.erase(answer);
  } else if (skips_products_ && (name == "aten::mm" || name == "aten::bmm")) {
    const at::Tensor right = torch::jit::pop(stack).toTensor();
    const at::Tensor left = torch::jit::pop(stack).toTensor();
    at::DimVector sizes(left.sizes());
    sizes.back() = right.size(-1);
    stack.emplace_back(at::empty(sizes, left.options()));
  } else {
    TORCH_CHECK(!sends(name), "pliant: a backward would have to send the forward's ", name,
                " a second time");
    op.redispatchBoxed(
        keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, aten::kBelowAutograd), &stack);
  }
}

at::Tensor without_data(int64_t elements, at::ScalarType type, c10::Device device) {
  auto storage = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(), elements * static_cast<int64_t>(c10::elementSize(type)),
      c10::DataPtr(nullptr, device), nullptr, false);
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "pliant: this backward reads a value that the compiled forward has not saved");
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(std::move(storage)),
      c10::DispatchKeySet(c10::computeDispatchKey(type, at::kStrided, device)),
      c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(elements);
  return tensor;
}

}  // namespace pliant::runtime
