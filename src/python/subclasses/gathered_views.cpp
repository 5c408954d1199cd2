#include "python/subclasses/gathered_views.h"

#include "aten/keys.h"
#include "aten/operators.h"
#include "aten/tensors.h"

namespace pliant::python {
namespace {

thread_local GatheredViews* innermost = nullptr;

int64_t version_or_zero(const at::Tensor& x) { return x.is_inference() ? 0 : x._version(); }

std::vector<at::Tensor> written_arguments(const c10::FunctionSchema& schema, const Stack& stack) {
  std::vector<at::Tensor> written;
  const auto values = torch::jit::last(stack, schema.arguments().size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (aten::is_written(schema.arguments()[i]))
      aten::for_each_tensor(values[i], [&](const at::Tensor& x) { written.push_back(x); });
  }
  return written;
}

}  // namespace

bool GatheredViews::Side::has_changed() const {
  return is_written || version != version_or_zero(tensor);
}

void GatheredViews::Side::mark_unchanged() {
  version = version_or_zero(tensor);
  is_written = false;
}

GatheredViews::GatheredViews()
    : outer_(std::exchange(innermost, this)),
      was_watching_(c10::impl::tls_is_dispatch_key_included(aten::kFrontendKey)) {}

GatheredViews::~GatheredViews() {
  innermost = outer_;
  c10::impl::tls_set_dispatch_key_included(aten::kFrontendKey, was_watching_);
}

at::Tensor GatheredViews::make(const at::Tensor& source, int64_t dim, const at::Tensor& places) {
  at::Tensor copy = source.index_select(dim, places);
  if (innermost == nullptr) return copy;
  // The program gets only an alias, so the storage's count tells when it has let go of the view.
  at::Tensor view = at::alias(copy);
  innermost->views_.push_back({{source, version_or_zero(source)},
                               {copy, version_or_zero(copy)},
                               dim,
                               places,
                               at::GradMode::is_enabled(),
                               copy.grad_fn()});
  c10::impl::tls_set_dispatch_key_included(aten::kFrontendKey, true);
  return view;
}

void GatheredViews::note_write(const at::Tensor& target) {
  if (!target.has_storage()) return;
  for (View& view : views_) {
    for (Side* side : {&view.source, &view.copy})
      side->is_written |= aten::storage_of(side->tensor) == aten::storage_of(target);
  }
}

void GatheredViews::pass_on(View& view) {
  const at::Tensor& source = view.source.tensor;
  const at::Tensor& copy = view.copy.tensor;
  const bool is_to_source = view.copy.has_changed();
  const auto done = c10::make_scope_exit([&] {  // also if autograd forbids the write
    view.source.mark_unchanged();
    view.copy.mark_unchanged();
    view.history = copy.grad_fn();
  });
  if (is_to_source) {
    // A write that autograd did not record, as one through `detach()`, must stay unrecorded.
    const at::AutoGradMode mode(copy.grad_fn() != view.history);
    source.index_copy_(view.dim, view.places, copy.clone());  // which autograd saves
  } else {
    const at::AutoGradMode mode(view.has_gradient && at::GradMode::is_enabled());
    copy.copy_(source.index_select(view.dim, view.places));
  }
  note_write(is_to_source ? source : copy);
}

void GatheredViews::pass_on_all() {
  const c10::impl::ExcludeDispatchKeyGuard unwatched(aten::kFrontendKey);
  const auto has_changed = [](const View& view) {
    return view.copy.has_changed() || view.source.has_changed();
  };
  std::erase_if(views_, [](const View& view) {
    return !view.copy.has_changed() && view.copy.tensor.storage().unique();
  });
  // Views and their sources form a forest, so a write travels along each edge once.
  for (auto it = std::ranges::find_if(views_, has_changed); it != views_.end();
       it = std::ranges::find_if(views_, has_changed))
    pass_on(*it);
}

void GatheredViews::synchronize() {
  if (innermost != nullptr && !innermost->views_.empty()) innermost->pass_on_all();
}

void GatheredViews::watch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  synchronize();
  const std::vector<at::Tensor> written = written_arguments(op.schema(), *stack);
  {
    const c10::impl::ExcludeDispatchKeyGuard unwatched(aten::kFrontendKey);
    op.redispatchBoxed(
        keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, aten::kFrontendKey), stack);
  }
  if (written.empty() || innermost == nullptr) return;
  for (const at::Tensor& target : written) innermost->note_write(target);
  synchronize();
}

}  // namespace pliant::python
