// Ops that give a view, or that choose between a view and a copy.
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "capture/autograd/derivative.h"
#include "capture/handlers/handlers.h"
#include "capture/rules/view.h"

namespace pliant::capture {
namespace {

/// Notes the guess behind a copy of the first argument, made where eager may return an alias.
/// `alias` makes that from the example.
at::Tensor note_copy(OpCall& call, at::Tensor copy, PendingCopy guess,
                     const std::function<at::Tensor(const at::Tensor&)>& alias) {
  if (call.facts.in_backward() || std::ranges::all_of(guess.reasons, &Expr::is_constant))
    return copy;
  const Window& source = call.traced(0).window();
  Traced& result = *Traced::of(copy);
  if (guess.eager_aliases) {
    at::Tensor eagers;
    run_for_real(call.recorder, [&] { eagers = alias(call.traced(0).example()); });
    result.set_example_strides(eagers.strides());
  }
  // An alias of a row-major tensor is row-major too, so then it does not matter which eager makes.
  const UnitStrides& history = call.builder.unit_strides();
  const bool source_is_row_major = history[source.unit_strides].is_row_major;
  UnitStrides::Step step{.is_row_major = history[result.window().unit_strides].is_row_major &&
                                         (source_is_row_major || !guess.eager_aliases)};
  if (source_is_row_major || guess.eager_aliases) step.sources = {source.unit_strides};
  if (!source_is_row_major || !step.is_row_major) step.conditions = guess.reasons;
  result.derive_strides(std::move(step));
  source.memory->pending->push_back(std::move(guess));
  result.window().memory->pending = source.memory->pending;
  return copy;
}

/// A condition, true at nearly all sizes, under which eager's reshape has the layout of a copy:
/// either the source is contiguous after all, or what keeps it from being a view is still so.
Expr gives_contiguous(Facts& facts, const Window& window, const Sizes& sizes) {
  Expr copies = Expr::boolean(true);
  reshape(facts, window, sizes, [&](Expr condition) {
    if (!condition.is_constant()) copies = copies && !condition;
    return condition.is_true();
  });
  return copies ||
         is_packed(window.layout, window.sizes, ir::contiguous_order(window.sizes.size()));
}

Stack reshape_to(OpCall& call, const Sizes& wanted) {
  const at::Tensor& x = call.tensor(0);
  const Window& window = call.traced(0).window();
  const Sizes sizes = call.facts.infer_sizes(wanted, product(window.sizes));
  const std::vector<c10::SymInt> shape = call.recorder.sym_ints(sizes);
  if (reshape(call.facts, window, sizes, ir::provable)) return {x.view_symint(shape)};
  PendingCopy guess;
  guess.eager_aliases = reshape(call.facts, window, sizes, [&](Expr condition) {
                          return guess.reasons.emplace_back(condition).hint() != 0;
                        }).has_value();
  if (!call.facts.in_backward()) {
    const bool looks_alike = call.facts.guard_layout(gives_contiguous(call.facts, window, sizes));
    if (guess.eager_aliases && (!looks_alike || !call.recorder.assumptions().reshapes_copy))
      return {x.view_symint(shape)};
    for (const Expr reason : looks_alike ? Sizes() : guess.reasons) call.facts.guard_layout(reason);
  }
  return {note_copy(call, at::_unsafe_view_symint(x.clone(at::MemoryFormat::Contiguous), shape),
                    std::move(guess),
                    [&](const at::Tensor& example) { return example.view(hints_of(sizes)); })};
}

Stack reshape_by_list(OpCall& call) { return reshape_to(call, call.numbers(1)); }
Stack reshape_as(OpCall& call) { return reshape_to(call, call.value(1).sizes()); }

Stack flatten(OpCall& call) {
  Sizes sizes = call.value(0).sizes();
  const int first = call.dim(1, sizes.size());
  const int last = call.dim(2, sizes.size());
  if (first >= last) throw Decline();
  sizes[first] = product(std::span(sizes).subspan(first, last - first + 1));
  sizes.erase(sizes.begin() + first + 1, sizes.begin() + last + 1);
  return reshape_to(call, sizes);
}

/// Torch's derivative needs to know which dimensions repeat. Ours does not, but autograd could not
/// make it anew after a write, so the memory may not be written.
Stack expand(OpCall& call) {
  const at::Tensor& x = call.tensor(0);
  if (!needs_gradient(x)) throw Decline();
  const Sizes from = call.value(0).sizes();
  const Sizes to = expanded_sizes(call, from);
  if (std::equal(from.rbegin(), from.rend(), to.rbegin(),
                 [](Expr a, Expr b) { return a == 1 || a == b; }))
    throw Decline();
  const at::Tensor result = broadcast_to(call.recorder, x, to);
  if (result.is_same(x)) throw Decline();
  call.traced(0).window().memory->has_opaque_alias = true;
  const torch::autograd::Edge history = torch::autograd::impl::gradient_edge(result);
  result.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
  const at::Tensor view = torch::autograd::as_view(x, result, true, true);
  torch::autograd::impl::set_gradient_edge(view, history);
  return {view};
}

/// Eager returns a tensor that has the sizes already as it is, and a view of any other.
Stack broadcast_tensors(OpCall& call) {
  Tensors tensors = call[0].toTensorVector();
  Sizes sizes;
  for (const at::Tensor& x : tensors)
    sizes = call.facts.broadcast(sizes, call.recorder.sizes_of(x));
  for (at::Tensor& x : tensors) {
    const Sizes own = call.recorder.sizes_of(x);
    Expr fits = Expr::boolean(own.size() == sizes.size());
    for (size_t d = 0; d < own.size(); ++d) fits = fits && eq(own[d], sizes[d]);
    if (call.facts.in_backward() || !call.facts.guard(fits))
      x = x.expand_symint(call.recorder.sym_ints(sizes));
  }
  return {tensors};
}

Stack contiguous(OpCall& call) {
  const Window& window = call.traced(0).window();
  const at::MemoryFormat format = call[1].toMemoryFormat();
  const auto order = order_of(format, window.sizes.size());
  if (!order) throw Decline();
  const Expr packed = call.facts.simplify(is_packed(window.layout, window.sizes, *order));
  const bool exact = !call.recorder.assumptions().reshapes_copy && !call.facts.in_backward();
  if (packed.is_true() || (exact && call.facts.guard(packed))) return {call[0]};
  return {note_copy(call, call.tensor(0).clone(format), {{packed}, packed.hint() != 0},
                    std::identity())};
}

/// For a handler that gives a view or a copy, as the strides allow.
template <Stack (*kHandler)(OpCall&)>
Stack by_strides(OpCall& call) {
  Stack results = kHandler(call);
  for (const at::Tensor& x : {call.tensor(0), results[0].toTensor()})
    Traced::of(x)->window().memory->is_reshaped = true;
  return results;
}

Stack chunk(OpCall& call) {
  const Sizes sizes = call.value(0).sizes();
  const int64_t most = call[1].toInt();
  if (sizes.empty() || most <= 0) throw Decline();
  const int dim = call.dim(2, sizes.size());
  const Expr each = ceildiv(sizes[dim], most);
  const int64_t count =
      call.facts.specialize(select(eq(sizes[dim], 0), most, ceildiv(sizes[dim], each))).hint();
  Sizes lengths(count, each);
  lengths.back() = sizes[dim] - each * (count - 1);
  return {call.tensor(0).split_with_sizes_symint(call.recorder.sym_ints(lengths), dim)};
}

/// Torch reads the positions from the tensor's memory.
Stack tensor_split(OpCall& call) {
  const at::Tensor& positions = call.tensor(1);
  if (positions.scalar_type() != at::kLong || positions.dim() > 1 || !positions.is_cpu())
    throw Decline();
  if (positions.dim() == 0)
    return {call.tensor(0).tensor_split(positions.item().toLong(), call[2].toInt())};
  std::vector<c10::SymInt> list;
  for (const at::Tensor& position : positions.unbind()) list.push_back(position.item().toSymInt());
  return {call.tensor(0).tensor_split_symint(list, call[2].toInt())};
}

/// `permute_copy` and its like: the view, and then a contiguous copy of it.
Stack copy_of_view(OpCall& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  const std::string view = schema.name().substr(0, schema.name().rfind("_copy"));
  Stack stack = call.arguments();
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(view.c_str(), schema.overload_name().c_str())
      .callBoxed(stack);
  return {stack[0].toTensor().clone(at::MemoryFormat::Contiguous)};
}

}  // namespace

void add_shape_handlers(Handlers& handlers) {
  auto& table = handlers.pure;
  table["reshape"] = by_strides<reshape_by_list>;
  table["reshape_as"] = by_strides<reshape_as>;
  table["flatten.using_ints"] = by_strides<flatten>;
  table["expand"] = expand;
  table["broadcast_tensors"] = broadcast_tensors;
  table["contiguous"] = by_strides<contiguous>;
  table["is_same_size"] = [](OpCall& call) -> Stack {
    const Sizes sizes = call.value(0).sizes();
    return {call.facts.guard_equal(sizes, call.value(1).sizes())};
  };
  // Forward mode would otherwise copy a tangent, for the sake of an `as_strided` beyond its end.
  table["_has_same_storage_numel"] = [](OpCall&) -> Stack { return {true}; };
  table["chunk"] = chunk;
  table["tensor_split.tensor_indices_or_sections"] = tensor_split;
  for (const char* view : {"alias", "t", "transpose", "permute", "squeeze", "unsqueeze", "expand",
                           "diagonal", "unfold", "select", "slice"})
    table[std::string(view) + "_copy"] = copy_of_view;
}

}  // namespace pliant::capture
