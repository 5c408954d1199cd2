#include "capture/calls/op_call.h"

#include "aten/devices.h"
#include "aten/operator_call.h"
#include "capture/calls/sparing.h"
#include "capture/record/writes.h"

namespace pliant::capture {
namespace {

thread_local SymbolicArgument* symbolic_argument = nullptr;

bool same_sizes(const Sizes& sizes, const at::Tensor& example) {
  return std::ranges::equal(sizes, example.sizes(), {}, &Expr::hint);
}

bool same_strides(const ir::Affine& layout, const at::Tensor& example) {
  for (int64_t d = 0; d < example.dim() && example.numel() > 0; ++d) {
    if (example.size(d) > 1 && layout.strides[d].hint() != example.stride(d)) return false;
  }
  return true;
}

/// The condition for two functions of an index to take no value in common, by their ranges.
Expr apart(const ir::Affine& a, const Sizes& a_sizes, const ir::Affine& b, const Sizes& b_sizes) {
  const auto last = [](const ir::Affine& affine, const Sizes& sizes) {
    Expr total = affine.offset;
    for (size_t d = 0; d < sizes.size(); ++d) total = total + affine.strides[d] * (sizes[d] - 1);
    return total;
  };
  return lt(last(a, a_sizes), b.offset) || lt(last(b, b_sizes), a.offset);
}

}  // namespace

c10::IValue to_argument(const Recorder& recorder, Expr number) {
  if (number.is_constant()) return aten::to_scalar(number.type(), number.hint());
  const c10::SymNode node = recorder.node_of(number);
  return number.type() == shape::Type::Float ? c10::IValue(c10::SymFloat(node)) : c10::SymInt(node);
}

SymbolicArgument::SymbolicArgument(std::string op, size_t position, Expr number)
    : op_(std::move(op)),
      position_(position),
      number_(number),
      outer_(std::exchange(symbolic_argument, this)) {}

SymbolicArgument::~SymbolicArgument() { symbolic_argument = outer_; }

OpCall::OpCall(Recorder& recorder, const c10::OperatorHandle& op, Stack arguments)
    : recorder(recorder),
      builder(recorder.builder()),
      facts(recorder.facts()),
      op(op),
      first_value_(static_cast<ir::ValueId>(builder.graph().values.size())),
      arguments_(std::move(arguments)) {
  const std::string& full = op.schema().name();
  name_ = full.substr(full.find("::") + 2);
  in_place_ = name_.ends_with('_') && !name_.ends_with("__") && op.schema().is_mutable();
  if (in_place_) name_.pop_back();
  SymbolicArgument* given = symbolic_argument;
  if (given == nullptr || given->op_ != full || std::exchange(given->was_taken_, true)) return;
  c10::IValue& argument = arguments_[given->position_];
  argument = to_argument(recorder, argument.isInt() ? given->number_ : to_float(given->number_));
}

bool OpCall::has(size_t i) const {
  return i < arguments_.size() && !arguments_[i].isNone() &&
         (!arguments_[i].isTensor() || arguments_[i].toTensor().defined());
}

c10::IValue OpCall::named(std::string_view name) const {
  const auto index = op.schema().argumentIndexWithName(name);
  return index ? arguments_[*index] : c10::IValue();
}

Expr OpCall::number_of(const c10::IValue& value) const {
  if (!value.isTensor()) return recorder.expr_of(value.toScalar());
  const at::Tensor& wrapped = value.toTensor();
  if (const c10::SymNode node = recorder.frontend().number_behind(wrapped))
    return recorder.expr_of(node);
  return recorder.expr_of(at::native::_local_scalar_dense_cpu(wrapped));
}

Expr OpCall::fitting(size_t i, DType dtype) const {
  const Expr e = number(i);
  if (e.is_constant() || dtype == DType::F64 || dtype == DType::Bool) return e;
  if (is_float(dtype)) {
    if (dtype != DType::F16 && e.type() != shape::Type::Float) return e;
    const Expr size = abs(to_float(e));
    const double largest = dtype == DType::F16 ? 65504 : 0x1.fep127;
    facts.require(!gt(size, Expr::real(largest)) || eq(size, Expr::real(INFINITY)),
                  ir::Check::Kind::Branch);
  } else if (e.type() == shape::Type::Float) {
    throw Decline();
  } else if (dtype != DType::I64) {
    const int64_t limit = int64_t{1} << (8 * bytes(dtype) - (dtype == DType::U8 ? 0 : 1));
    // Some ops negate the number first.
    facts.require(lt(e, limit) && gt(e, dtype == DType::U8 ? -1 : -limit), ir::Check::Kind::Branch);
  }
  return e;
}

Sizes OpCall::numbers(size_t i) const {
  Sizes list;
  for (const c10::IValue& item : arguments_[i].toListRef()) list.push_back(number_of(item));
  return list;
}

Traced& OpCall::traced(size_t i) const {
  if (is_number(i)) throw Decline();
  return *Traced::of(arguments_[i].toTensor());
}

const at::Tensor& OpCall::tensor(size_t i) const {
  std::ignore = traced(i);
  return arguments_[i].toTensor();
}

Val OpCall::value(size_t i) const {
  if (!is_number(i)) return traced(i).read();
  const Expr e = number(i);
  return builder.fill(e, e.type() == shape::Type::Float ? DType::F64 : DType::I64);
}

int OpCall::dim(size_t i, size_t rank) const {
  return static_cast<int>(c10::maybe_wrap_dim(arguments_[i].toInt(), static_cast<int64_t>(rank)));
}

std::vector<int> OpCall::dims(size_t i, size_t rank) const {
  if (rank == 0) return {};
  if (has(i) && arguments_[i].isInt()) return {dim(i, rank)};
  if (!has(i) || arguments_[i].toListRef().empty()) return ir::contiguous_order(rank);
  std::vector<int> list;
  for (const int64_t d : arguments_[i].toIntVector())
    list.push_back(static_cast<int>(c10::maybe_wrap_dim(d, static_cast<int64_t>(rank))));
  std::ranges::sort(list);
  return list;
}

ir::Order OpCall::format_order() const {
  const Window& window = traced(0).window();
  const c10::IValue format = named("memory_format");
  const auto order =
      format.isNone() ? std::nullopt : order_of(format.toMemoryFormat(), window.sizes.size());
  return order ? *order : ir::pointwise_order(window.sizes, {window.layout.strides});
}

ir::Device OpCall::device() const {
  const bool is_on_cpu = recorder.backends().gpu == nullptr ||
                         std::ranges::all_of(aten::tensors_in(arguments_), &at::Tensor::is_cpu);
  return is_on_cpu ? ir::Device::Cpu : ir::Device::Gpu;
}

bool OpCall::has_opaque_dtype() const {
  bool found = false;
  const auto visit = [&](const at::Tensor& tensor) {
    found |= is_opaque(aten::from_torch(tensor.scalar_type()).value_or(DType::F32));
  };
  for (const c10::IValue& argument : arguments_) aten::for_each_tensor(argument, visit);
  std::ranges::for_each(examples_, visit);
  return found;
}

std::vector<size_t> OpCall::written() const {
  // These update their running statistics without saying so in their schemas.
  if (name_ == "native_batch_norm" || name_ == "cudnn_batch_norm" || name_ == "miopen_batch_norm")
    return arguments_[5].toBool() ? std::vector<size_t>{3, 4} : std::vector<size_t>{};
  if (name_ == "batch_norm_update_stats") return {1, 2};
  if (name_.starts_with("batch_norm_gather_stats")) return {3, 4};
  std::vector<size_t> positions;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (aten::is_written(op.schema().arguments()[i])) positions.push_back(i);
  }
  return positions;
}

c10::IValue OpCall::example_of(const c10::IValue& value) const {
  if (value.isList()) {
    const c10::impl::GenericList list = value.toList();
    c10::impl::GenericList examples(value.isSymIntList() ? c10::IntType::get()
                                                         : list.elementType());
    for (const c10::IValue& item : value.toListRef()) examples.push_back(example_of(item));
    return examples;
  }
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return value;
    if (const Traced* traced = Traced::of(tensor)) return traced->example();
    if (tensor.is_complex()) return value;
  } else if (!value.isSymInt() && !value.isSymFloat() && !value.isSymBool()) {
    return value;
  }
  const Expr e = number_of(value);
  const at::Scalar hint = aten::to_scalar(e.type(), e.hint());
  return value.isTensor() ? c10::IValue(aten::wrap_number(hint)) : c10::IValue(hint);
}

void OpCall::run_example() {
  // A draw can be undone only on a device that is known before it.
  if (op.hasTag(at::Tag::nondeterministic_seeded) && named("device").isDevice())
    recorder.use(named("device").toDevice());
  example_results_.clear();
  for (const c10::IValue& argument : arguments_) example_results_.push_back(example_of(argument));
  const auto site = aten::is_custom(op) ? std::optional(aten::current_call_site()) : std::nullopt;
  run_for_real(recorder, [&] {
    if (spare_pointwise(recorder, op, example_results_)) return;
    site ? aten::call_from(*site, op, example_results_) : op.callBoxed(example_results_);
  });
  for (const c10::IValue& result : example_results_) {
    aten::for_each_tensor(result, [&](const at::Tensor& tensor) {
      run_for_real(recorder, [&] { examples_.push_back(aten::resolved(tensor)); });
      dtype_of(examples_.back());
      recorder.use(tensor.device());
    });
  }
}

void OpCall::separate(const Traced& target, const Traced& source, bool may_coincide) const {
  const Window& a = target.window();
  const Window& b = source.window();
  if (may_coincide && a.sizes == b.sizes && a.layout == b.layout) return;
  Expr disjoint =
      apart(a.layout, a.sizes, b.layout, b.sizes) || eq(product(a.sizes) * product(b.sizes), 0);
  if (a.steps.size() == 1 && b.steps.size() == 1) {
    const auto& x = a.steps[0].map;
    const auto& y = b.steps[0].map;
    for (size_t d = 0; x && y && d < x->dims.size(); ++d)
      disjoint = disjoint || apart(x->dims[d], a.sizes, y->dims[d], b.sizes);
  }
  if (!facts.guard(disjoint))
    throw Refusal(name_ + " writes to memory that overlaps what it reads");
}

// An op on lists is one op for each position, and each of those sees the writes of the ones before.
void OpCall::separate_writes_from_reads() const {
  using Item = std::pair<size_t, const Traced*>;
  std::unordered_multimap<const Memory*, Item> sources;
  const auto for_each_item = [](const c10::IValue& argument, const auto& visit) {
    size_t position = 0;
    aten::for_each_tensor(argument, [&](const at::Tensor& x) {
      if (const Traced* traced = Traced::of(x)) visit(position, *traced);
      ++position;
    });
  };
  const std::vector<size_t> targets = written();
  for (const c10::IValue& argument : targets.empty() ? Stack() : arguments_) {
    for_each_item(argument, [&](size_t position, const Traced& source) {
      sources.emplace(source.window().memory.get(),
                      Item(argument.isList() ? position : SIZE_MAX, &source));
    });
  }
  for (const size_t i : targets) {
    for_each_item(arguments_[i], [&](size_t position, const Traced& target) {
      for (auto [it, end] = sources.equal_range(target.window().memory.get()); it != end; ++it) {
        const auto [other, source] = it->second;
        separate(target, *source, !arguments_[i].isList() || other == position);
      }
    });
  }
}

void OpCall::yield(Val value, ir::Order order) {
  const at::Tensor& wanted = example(results_.size());
  value = builder.on(aten::kind_of(wanted.device()), value);
  if (in_place_) {
    facts.require_broadcasts_to(value.sizes(), traced(0).window().sizes);
    record_write(recorder, traced(0), value);
    results_.push_back(arguments_[0].toTensor());
    return;
  }
  const Sizes sizes = value.sizes();
  if (order.empty()) order = ir::contiguous_order(sizes.size());
  if (!same_sizes(sizes, wanted) || !same_strides(ir::layout_of({order}, sizes), wanted))
    throw Decline();
  const ir::Node& last = builder.graph().nodes.back();
  const bool is_ready = value.id >= first_value_ && last.results == std::vector{value.id} &&
                        !last.is<ir::View, ir::Reshape>() && value.dtype() == dtype_of(wanted) &&
                        builder.graph()[value.id].packing.order == order;
  yield(recorder.make_tensor(
      recorder.window_on(is_ready ? value : builder.copy(value, dtype_of(wanted), order)), wanted));
}

void OpCall::yield(Window window) {
  const at::Tensor& wanted = example(results_.size());
  if (!same_sizes(window.sizes, wanted) || !same_strides(window.layout, wanted)) {
    throw Refusal("the layout that " + name_ + " gives is not known");
  }
  if (in_place_) {
    window.unit_strides = traced(0).window().unit_strides;
    traced(0).set_window(window);
    derive_strides(traced(0));
  }
  yield(in_place_ ? arguments_[0].toTensor() : recorder.make_tensor(std::move(window), wanted));
}

void OpCall::yield(at::Tensor traced) {
  if (!in_place_) derive_strides(*Traced::of(traced));
  results_.push_back(std::move(traced));
}

void OpCall::derive_strides(Traced& result) {
  const c10::IValue format = named("memory_format");
  if (!format.isNone() && format.toMemoryFormat() != at::MemoryFormat::Preserve) {
    result.derive_strides(
        {.is_row_major = format.toMemoryFormat() == at::MemoryFormat::Contiguous});
    return;
  }
  UnitStrides& history = builder.unit_strides();
  if (operand_strides_ < 0) {
    // These change the order, though the example need not show that where sizes are 1.
    static const std::unordered_set<std::string> reordering = {
        "t", "transpose", "permute", "diagonal", "unfold", "as_strided"};
    UnitStrides::Step joint{.is_row_major = !reordering.contains(name_)};
    for (const c10::IValue& argument : arguments_) {
      aten::for_each_tensor(argument, [&](const at::Tensor& operand) {
        if (operand.dim() < 2) return;
        const int source = joint.sources.emplace_back(Traced::of(operand)->window().unit_strides);
        joint.is_row_major = joint.is_row_major && history[source].is_row_major;
      });
    }
    operand_strides_ = history.add(std::move(joint));
  }
  result.derive_strides(
      {.is_row_major = history[operand_strides_].is_row_major, .sources = {operand_strides_}});
}

Stack OpCall::results() const {
  size_t next = 0;
  const auto replace = [&](const c10::IValue& example) {
    return example.isTensor() && example.toTensor().defined() ? c10::IValue(results_.at(next++))
                                                              : example;
  };
  Stack stack;
  for (const c10::IValue& example : example_results_) {
    if (!example.isList()) {
      stack.push_back(replace(example));
      continue;
    }
    c10::impl::GenericList list(example.toList().elementType());
    for (const c10::IValue& item : example.toListRef()) list.push_back(replace(item));
    stack.emplace_back(std::move(list));
  }
  return stack;
}

}  // namespace pliant::capture
