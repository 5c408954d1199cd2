#include "capture/record/traced.h"

#include "capture/record/memory_format.h"
#include "capture/record/sharded.h"

namespace pliant::capture {

Window Window::through(ir::IndexMap map, Sizes new_sizes) const {
  Window result{memory, steps, new_sizes, compose(layout, map), unit_strides};
  if (!steps.empty()) {
    if (auto& inner = result.steps.back().map) {
      inner = compose(*inner, map);
      result.steps.back().sizes = std::move(new_sizes);
      return result;
    }
  }
  result.steps.push_back({std::move(map), std::move(new_sizes)});
  return result;
}

Window Window::broadcast(const Sizes& from, const Sizes& to) const {
  Window result = through(ir::broadcast_map(from, to), to);
  result.steps.back().overlaps |= product(from) != product(to);
  return result;
}

std::optional<ir::Order> order_of(at::MemoryFormat format, size_t rank) {
  if (format == at::MemoryFormat::Contiguous) return ir::contiguous_order(rank);
  if (format == at::MemoryFormat::ChannelsLast && rank == 4) return ir::Order{0, 2, 3, 1};
  if (format == at::MemoryFormat::ChannelsLast3d && rank == 5) return ir::Order{0, 2, 3, 4, 1};
  return std::nullopt;
}

Traced::Traced(std::shared_ptr<const Owner> owner, Window window, at::Tensor example)
    : TensorImpl(VIEW, c10::Storage(window.memory->storage), example.key_set(), example.dtype()),
      owner_(std::move(owner)),
      example_(std::move(example)) {
  // The Python key is never dispatched to. It makes torch treat the tensor as a subclass, which
  // keeps composite ops and derivative formulas from reading its data.
  key_set_ = key_set_.add(aten::kAboveAutograd).add(c10::DispatchKey::Python);
  if (!is_inference()) set_version_counter(c10::VariableVersion(0));
  set_custom_sizes_strides(SizesStridesPolicy::CustomSizes);
  set_window(std::move(window));
}

void Traced::set_window(Window window) {
  window_ = std::move(window);
  value_is_of_ = ir::kNoValue;
  sym_sizes_.clear();
  sym_strides_.clear();
  for (const Expr size : window_.sizes) sym_sizes_.push_back(wrap(size));
  for (const Expr stride : window_.layout.strides) sym_strides_.push_back(wrap(stride));
  // Some of torch takes its symbolic path only if the base class holds symbolic sizes.
  set_sizes_and_strides(sym_sizes_, sym_strides_, wrap(window_.layout.offset));
  if (window_.unit_strides < 0) derive_strides({.conditions = declare_unit_strides()});
}

/// The first tensor on an input's memory is the input, whose strides the caller chooses.
Sizes Traced::declare_unit_strides() const {
  const Memory& memory = *window_.memory;
  const auto may_be_one = [](Expr size) { return !size.is_constant() || size == 1; };
  if (memory.input < 0 || !window_.steps.empty() || window_.sizes.size() < 2 ||
      std::ranges::none_of(window_.sizes, may_be_one))
    return {};
  Expr& code = memory.contents.builder->graph().values[memory.first].packing.unit_strides;
  if (code.is_constant()) {
    code = owner_->scope->declare(shape::InputField{memory.input, shape::Field::Gap, -1},
                                  c10::str("unit_stride_code(input ", memory.input, ")"),
                                  shape::Type::Int, aten::unit_stride_code(example_));
  }
  return {eq(code, code.hint())};
}

void Traced::derive_strides(UnitStrides::Step step) {
  step.sizes = window_.sizes;
  step.is_row_major =
      step.is_row_major && aten::is_row_major(example_) &&
      std::ranges::is_sorted(ir::pointwise_order(step.sizes, {window_.layout.strides}));
  window_.unit_strides = window_.memory->contents.builder->unit_strides().add(std::move(step));
}

void Traced::set_example_strides(at::IntArrayRef strides) {
  example_ = aten::alias_of(example_, example_.sizes(), strides, example_.storage_offset());
}

void Traced::make_sharded(const at::Tensor& traced, Shard shard) {
  Traced& self = *of(traced);
  if (!self.is_inference() && !shard.local.is_inference())
    self.set_version_counter(of(shard.local)->version_counter());
  self.wrapping_ = shard.sharding;
  self.shard_ = std::move(shard);
  self.shard_.sharding->dress(traced);
}

void Traced::require_local() const {
  if (wrapping_)
    throw Refusal(c10::str("it uses ", is_sharded() ? "a DTensor" : "a tensor subclass",
                           " where only a plain tensor can be followed"));
}

Val Traced::read() {
  require_local();
  const Val contents = window_.memory->contents;
  if (value_is_of_ == contents.id) return value_;
  Builder& builder = *contents.builder;
  value_ = contents;
  value_is_of_ = contents.id;
  for (const ViewStep& step : window_.steps) {
    Sizes sizes = builder.facts().simplify(step.sizes);
    value_ = step.map ? builder.view(value_, *step.map, std::move(sizes))
                      : builder.reshape(value_, std::move(sizes));
  }
  return value_;
}

c10::SymInt Traced::wrap(Expr e) const {
  return e.is_constant() ? c10::SymInt(e.hint())
                         : c10::SymInt(c10::SymNode(c10::make_intrusive<SizeNode>(owner_, e)));
}

void Traced::specialize(std::span<const Expr> list) const {
  for (const Expr e : list) std::ignore = SizeNode(owner_, e).specialize();
}

c10::IntArrayRef Traced::sizes_custom() const {
  specialize(window_.sizes);
  return example_.sizes();
}

c10::IntArrayRef Traced::strides_custom() const {
  specialize(window_.layout.strides);
  return example_.strides();
}

int64_t Traced::size_custom(int64_t dim) const {
  return sym_sizes_[c10::maybe_wrap_dim(dim, dim_custom(), false)].guard_int(__FILE__, __LINE__);
}
int64_t Traced::numel_custom() const { return sym_numel_custom().guard_int(__FILE__, __LINE__); }
int64_t Traced::storage_offset_custom() const {
  return sym_storage_offset_custom().guard_int(__FILE__, __LINE__);
}

c10::SymBool Traced::is_packed_in(const ir::Order& order) const {
  const Expr packed = is_packed(window_.layout, window_.sizes, order);
  if (packed.is_constant()) return packed.is_true();
  return c10::SymBool(c10::SymNode(c10::make_intrusive<SizeNode>(owner_, packed, !is_sharded())));
}

c10::SymBool Traced::sym_is_contiguous_custom(at::MemoryFormat format) const {
  if (recorder() == nullptr) return example_.is_contiguous(format);
  const auto order =
      order_of(format == at::MemoryFormat::Preserve ? at::MemoryFormat::Contiguous : format,
               window_.sizes.size());
  return order ? is_packed_in(*order) : false;
}

c10::SymBool Traced::sym_is_non_overlapping_and_dense_custom() const {
  if (recorder() == nullptr) return example_.is_non_overlapping_and_dense();
  return is_packed_in(ir::pointwise_order(window_.sizes, {window_.layout.strides}));
}

bool Traced::is_strides_like_custom(at::MemoryFormat format) const {
  if (recorder() != nullptr && order_of(format, window_.sizes.size())) guard_memory_format(*this);
  return example_.unsafeGetTensorImpl()->is_strides_like(format);
}

c10::intrusive_ptr<c10::TensorImpl> Traced::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool allow_change) const {
  if (recorder() == nullptr)
    return example().unsafeGetTensorImpl()->shallow_copy_and_detach(version, allow_change);
  auto copy = c10::make_intrusive<Traced>(owner_, window_, aten::alias_of(example_));
  is_sharded() ? make_sharded(at::Tensor(copy), shard_) : require_local();
  if (!copy->is_inference()) copy->set_version_counter(version);
  copy->copy_of = taped_as >= 0 ? taped_as : copy_of;
  copy->set_allow_tensor_metadata_change(allow_change);
  return copy;
}

c10::intrusive_ptr<c10::TensorImpl> Traced::shallow_copy_and_detach(c10::VariableVersion&& version,
                                                                    bool allow_change) const {
  return shallow_copy_and_detach(std::as_const(version), allow_change);
}

void Traced::shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& impl) {
  const Traced* source = of(at::Tensor(impl));
  if (recorder() == nullptr || source == nullptr)
    throw Refusal("it assigns to `.data` a tensor that cannot be followed");
  require_local();
  if (source->example().key_set() != example_.key_set() || source->dtype() != dtype())
    throw Refusal("it assigns to `.data` a tensor of another type");
  if (input >= 0) recorder()->inputs().prepare_to_rebind(*this, *source);
  example_ = aten::alias_of(source->example_);
  storage_ = source->window_.memory->storage;
  set_window(source->window_);
}

}  // namespace pliant::capture
