#include "api/deferral/stand_in.h"

#include "api/deferral/deferral.h"
#include "api/deferral/number.h"

namespace pliant::api {
namespace {

namespace autograd = torch::autograd;
using autograd::Edge;

/// The base of every stand-in that hides its history. `grad_fn()` reads a field, and calls nothing
/// that could be overridden, except that for a view it first asks whether the base needs a
/// gradient.
const at::Tensor& tripwire() {
  struct Meta final : autograd::AutogradMeta {
    [[nodiscard]] bool requires_grad() const override {
      if (Deferral* deferral = Deferral::active()) deferral->show_histories();
      return false;
    }
  };
  thread_local const at::Tensor base = [] {
    const c10::InferenceMode outside(false);
    at::Tensor tensor = at::detail::empty_cpu({0}, at::kFloat);
    tensor.unsafeGetTensorImpl()->set_autograd_meta(std::make_unique<Meta>());
    return tensor;
  }();
  return base;
}

/// Whether a tensor that is not yet computed is contiguous. `contiguous()` can do without knowing.
class Contiguity final : public c10::SymNodeImpl {
 public:
  Contiguity(std::shared_ptr<Cell> cell, at::MemoryFormat format)
      : cell_(std::move(cell)), format_(format) {}

  bool is_bool() override { return true; }
  bool has_hint() override { return true; }
  bool guard_or_false(const char* /*file*/, int64_t /*line*/) override { return false; }
  bool guard_bool(const char* /*file*/, int64_t /*line*/) override { return bool_(); }
  bool bool_() override {
    cell_->compute();
    return cell_->real.is_contiguous(format_);
  }

 private:
  std::shared_ptr<Cell> cell_;
  at::MemoryFormat format_;
};

}  // namespace

void Cell::fill(at::Tensor value) {
  id = -1;
  sizes.emplace(value.sizes());
  real = std::move(value);
  if (stand_in != nullptr) stand_in->bind(real);
}

void Cell::compute() const {
  if (!sizes && deferral != nullptr) deferral->flush();
  TORCH_CHECK(sizes,
              "pliant: this tensor has no value, since an op that was deferred with it failed");
}

int64_t Cell::size(int64_t dim) const {
  compute();
  return (*sizes)[dim];
}

class StandIn::History final : public autograd::DifferentiableViewMeta {
 public:
  explicit History(StandIn& owner)
      : DifferentiableViewMeta(&owner, autograd::ViewInfo(tripwire(), nullptr, nullptr),
                               std::nullopt, false),
        owner_(owner) {}

  [[nodiscard]] bool requires_grad() const override {
    if (Deferral* deferral = owner_.cell_->deferral)
      is_view_ ? deferral->show_histories() : owner_.show_history();
    return requires_grad_ || grad_fn_;
  }
  at::Tensor& mutable_grad() override { return real_history().grad_; }
  [[nodiscard]] const at::Tensor& grad() const override { return real_history().grad_; }

  // As it was last copied from the real tensor. A leaf's edge keeps its accumulator alive.
  Edge shown;
  bool shown_as_leaf = false;  // that requires a gradient

 private:
  [[nodiscard]] AutogradMeta& real_history() const {
    return *autograd::impl::materialize_autograd_meta(owner_.real());
  }

  StandIn& owner_;
};

StandIn::StandIn(std::shared_ptr<Cell> cell, const Forecast& forecast)
    : TensorImpl(forecast.keys, forecast.dtype, forecast.device),
      cell_(std::move(cell)),
      rank_(forecast.rank) {
  cell_->stand_in = this;
  key_set_ = forecast.keys;
  has_symbolic_sizes_strides_ = true;  // or `contiguous()` would insist on knowing
  set_custom_sizes_strides(SizesStridesPolicy::CustomSizes);
  if (is_inference()) return;
  auto history = std::make_unique<History>(*this);
  history_ = history.get();
  set_autograd_meta(std::move(history));
}

const at::Tensor& StandIn::real() const {
  cell_->compute();
  return real_;
}

void StandIn::bind(const at::Tensor& real) {
  const c10::TensorImpl* source = real.unsafeGetTensorImpl();
  copy_tensor_metadata(source, this, source->version_counter(), true);
  rank_ = real.dim();
  knows_rank = true;
  real_ = real;
  if (history_ != nullptr && !has_changed_history())
    history_->requires_grad_ = history_->shown_as_leaf = real.requires_grad() && real.is_leaf();
}

void StandIn::rebind(std::shared_ptr<Cell> cell) {
  cell_->real.reset();
  leave_cell();
  cell_ = std::move(cell);
  cell_->stand_in = this;
  cell_->fill(real_);
}

void StandIn::leave_cell() {
  sym_sizes_.clear();
  if (const auto cell = std::move(cell_)) cell->stand_in = nullptr;
}

// This comes before the destructor if something refers to the tensor weakly.
void StandIn::release_resources() {
  leave_cell();
  real_.reset();
  TensorImpl::release_resources();
}

void StandIn::retire() {
  if (!real_.defined()) return;
  show_history();
  set_custom_sizes_strides(SizesStridesPolicy::Default);
  sym_sizes_.clear();
  if (history_ == nullptr || history_->shown_as_leaf || real_.is_inference()) return;
  if (real_.use_count() == 1 && !real_.is_view()) return;
  // A write to another alias must reach its history, as it does that of a view.
  auto view = std::make_unique<autograd::DifferentiableViewMeta>(
      this,
      autograd::ViewInfo(real_.is_view() ? at::Tensor(real_._base()) : real_, nullptr, nullptr),
      std::nullopt, false);
  view->grad_fn_ = history_->grad_fn_;
  view->output_nr_ = history_->output_nr_;
  history_ = nullptr;
  set_autograd_meta(std::move(view));
}

bool StandIn::shows_history() const { return history_ != nullptr && !history_->is_view_; }

bool StandIn::has_changed_history() const {
  if (history_ == nullptr) return false;
  return history_->requires_grad_ != history_->shown_as_leaf ||
         (history_->grad_fn_ && history_->grad_fn_ != history_->shown.function);
}

void StandIn::show_history() {
  if (history_ == nullptr || !real_.defined()) return;
  const Deferral::Pause pause;  // the history of a view may be made by ops
  History& own = *history_;
  if (own.grad_fn_ && own.grad_fn_ != own.shown.function) {  // a custom Function has returned it
    const Edge edge(own.grad_fn_, own.output_nr_);
    if (shows_history()) {
      autograd::impl::rebase_history(real_, edge);
    } else {  // an op may have returned its very operand, which keeps its own history
      cell_->real = real_ = aten::alias_of(real_);
      autograd::impl::set_gradient_edge(real_, edge);
    }
  } else if (own.requires_grad_ != own.shown_as_leaf) {
    real_.set_requires_grad(own.requires_grad_);
  }
  own.is_view_ = false;
  is_shared = true;
  own.grad_fn_ = real_.grad_fn();
  own.shown = autograd::impl::gradient_edge(real_);
  own.output_nr_ = own.shown.input_nr;
  own.requires_grad_ = own.shown_as_leaf = own.shown.is_valid() && !own.grad_fn_;
  if (!own.shown_as_leaf) return;
  own.grad_accumulator_ = own.shown.function;
  for (auto& hook : std::exchange(own.hooks_, {})) autograd::impl::add_hook(real_, std::move(hook));
}

void StandIn::expose_memory() const {
  if (cell_->deferral != nullptr) cell_->deferral->note_exposed(real());
}

bool StandIn::has_storage() const {
  expose_memory();
  return TensorImpl::has_storage();
}

const c10::Storage& StandIn::storage() const {
  expose_memory();
  return TensorImpl::storage();
}

c10::intrusive_ptr<c10::TensorImpl> StandIn::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool allow_change) const {
  expose_memory();
  return TensorImpl::shallow_copy_and_detach(version, allow_change);
}

c10::intrusive_ptr<c10::TensorImpl> StandIn::shallow_copy_and_detach(c10::VariableVersion&& version,
                                                                     bool allow_change) const {
  return shallow_copy_and_detach(std::as_const(version), allow_change);
}

void StandIn::shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) {
  if (cell_->deferral == nullptr) return TensorImpl::shallow_copy_from(source);
  real().set_data(at::Tensor(source));
  cell_->deferral->follow_shape(*this);
}

c10::SymIntArrayRef StandIn::sym_sizes_custom() const {
  if (Deferral::active() != cell_->deferral) return real().sym_sizes();
  for (int64_t d = std::ssize(sym_sizes_), rank = dim_custom(); d < rank; ++d) {
    sym_sizes_.emplace_back(
        c10::SymNode(c10::make_intrusive<Number>(shape::Type::Int, Number::Size{cell_, d})));
  }
  return sym_sizes_;
}

c10::SymInt StandIn::sym_numel_custom() const {
  c10::SymInt total = 1;
  for (const c10::SymInt& size : sym_sizes_custom()) total *= size;
  return total;
}

c10::SymBool StandIn::sym_is_contiguous_custom(at::MemoryFormat format) const {
  if (real_.defined()) return real_.is_contiguous(format);
  return c10::SymBool(c10::SymNode(c10::make_intrusive<Contiguity>(cell_, format)));
}

}  // namespace pliant::api
