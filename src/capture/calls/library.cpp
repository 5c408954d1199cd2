#include "capture/calls/library.h"

#include "aten/arguments.h"
#include "aten/operator_call.h"
#include "capture/calls/result_sizes.h"
#include "capture/record/memory_format.h"
#include "capture/record/writes.h"

namespace pliant::capture {
namespace {

using ir::Argument;
using Prediction = std::vector<std::optional<Sizes>>;  // for the first few results

Argument make_hole(const OpCall& call, const c10::IValue& value, bool is_written,
                   LibraryArguments& into) {
  if (value.isTensor() && Traced::of(value.toTensor()) != nullptr) {
    if (is_written) into.op.written.push_back(into.tensors.size());
    into.tensors.push_back(value.toTensor());
    return {Argument::Tensor{into.tensors.size() - 1}};
  }
  if (value.isTensor() && value.toTensor().is_complex()) {
    const at::Scalar wrapped = at::native::_local_scalar_dense_cpu(value.toTensor());
    return {Argument::Complex{std::complex<double>(wrapped.toComplexDouble()), true}};
  }
  const Expr e = into.numbers.emplace_back(call.number_of(value));
  return {Argument::Number{into.numbers.size() - 1, e.type(), value.isTensor()}};
}

/// Any of torch's kernels may ask for a format, but for those that are known not to.
bool may_pick_format(const OpCall& call) {
  return call.op.schema().name().starts_with("aten::") && !call.op.hasTag(at::Tag::pointwise) &&
         !call.is_in_place() && !aten::is_view_op(call.op) && call.name() != "einsum" &&
         call.name() != "linear" && call.name().find("attention") == std::string::npos;
}

/// For each operand of a library call, the order that its size-1 dimensions must be given before
/// the call (`aten::order_unit_strides`), or an empty one where that does not matter.
std::vector<ir::Order> operand_orders(const OpCall& call, const Tensors& operands) {
  if (!may_pick_format(call)) return {};
  const int64_t least_rank = call.name().starts_with("conv") ? 3 : 4;
  std::vector<ir::Order> orders(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    const Traced& operand = *Traced::of(operands[i]);
    if (operands[i].dim() >= least_rank && operands[i].dim() <= 5 && guard_memory_format(operand))
      orders[i] = aten::stride_order(operand.example());
  }
  return orders;
}

bool draws_random_numbers(const OpCall& call) {
  if (aten::is_custom(call.op)) return true;  // nothing says whether it does
  if (!call.op.hasTag(at::Tag::nondeterministic_seeded)) return false;
  const c10::IValue dropout = call.named("dropout_p");
  return !dropout.isDouble() || dropout.toDouble() != 0;
}

}  // namespace

void refuse_hidden_effects(const OpCall& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  const std::string space = schema.name().substr(0, schema.name().find("::"));
  const bool is_check = space == "aten" && (call.name().starts_with("_assert") ||
                                            call.name() == "_linalg_check_errors");
  if (space.find("c10d") != std::string::npos ||
      (schema.returns().empty() && !schema.is_mutable() && !is_check)) {
    throw Refusal(schema.name() + " has effects that cannot be replayed");
  }
  for (const c10::IValue& value : call.arguments()) {
    if (value.isGenerator()) throw Refusal(call.name() + " is given a generator of its own");
    if (value.isStorage() || value.isObject() || value.isPyObject())
      throw Refusal(call.name() + " is given an object with state");
  }
  if (call.op.hasTag(at::Tag::inplace_view))
    throw Refusal(call.name() + "_ changes a tensor's shape in place");
  if (!returns_only_tensors(schema))
    throw Refusal(call.name() + " returns a Python value that depends on a tensor's values");
}

bool returns_only_tensors(const c10::FunctionSchema& schema) {
  return std::ranges::all_of(schema.returns(), [](const c10::Argument& result) {
    return result.type()->isSubtypeOf(*c10::OptionalType::ofTensor()) ||
           result.type()->isSubtypeOf(*c10::ListType::ofTensors());
  });
}

LibraryArguments::LibraryArguments(const OpCall& call, bool reads)
    : op{call.op.schema().name(), call.op.schema().overload_name()} {
  const std::vector<size_t> positions = call.written();
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    op.arguments.push_back(aten::to_argument(call[i], [&](const c10::IValue& value) {
      return make_hole(call, value, std::ranges::count(positions, i) > 0, *this);
    }));
  }
  for (const at::Tensor& tensor : reads ? tensors : Tensors())
    operands.push_back(Traced::of(tensor)->read());
}

ir::Library LibraryArguments::library(const OpCall& call, const char* why) const {
  if (std::ranges::any_of(op.arguments, &Argument::contains<Argument::Opaque>))
    throw Refusal(call.name() + " is given an object with state");
  ir::Callee callee{op, why, draws_random_numbers(call)};
  if (call.has_opaque_dtype()) callee.why = "kernels do not compute in its dtype";
  if (callee.draws_random_numbers) callee.why = "it draws from torch's generator";
  if (aten::is_custom(call.op)) callee.why = "it is a custom operator";
  return ir::Library(std::move(callee), numbers);
}

std::vector<Val> record_routine(Recorder& recorder, const std::string& name, ir::Library library,
                                const std::vector<Val>& operands, const Tensors& examples,
                                const Prediction& sizes) {
  std::vector<ir::Value> values;
  for (size_t k = 0; k < examples.size(); ++k) {
    std::vector<std::optional<Expr>> known(examples[k].dim());
    if (const auto predicted = k < sizes.size() ? sizes[k] : std::nullopt) {
      if (std::ranges::equal(*predicted, examples[k].sizes(), {}, &Expr::hint))
        known.assign(predicted->begin(), predicted->end());
    }
    const int producer = recorder.builder().next_producer();
    values.push_back(recorder.describe(
        examples[k], name + std::to_string(producer), known,
        [&](shape::Field field, int dim) { return shape::Computed{producer, field, dim}; }));
  }
  return recorder.builder().add_external(std::move(library), operands, std::move(values));
}

void record_library_call(OpCall& call, const char* why) {
  Recorder& recorder = call.recorder;
  // A view that no index map describes may show any of the storage, so that must be the real one.
  for (const at::Tensor& tensor :
       call.written().empty() ? LibraryArguments(call, false).tensors : Tensors()) {
    const Traced& operand = *Traced::of(tensor);
    const auto is_view = [&](const at::Tensor& x) { return x.is_alias_of(operand.example()); };
    if (std::ranges::any_of(call.examples(), is_view))
      recorder.inputs().write_back(*operand.window().memory);
  }
  LibraryArguments split(call);
  Tensors examples;
  Prediction sizes;
  for (const size_t i : split.op.written) {
    const Traced& target = *Traced::of(split.tensors[i]);
    // A later version of a tensor with gaps may be dense, so a plan takes any layout here.
    const at::Tensor& example = target.example();
    examples.push_back(
        aten::alias_of(example, example.sizes(),
                       aten::dense_strides(example.sizes(), aten::classify(example).order), 0));
    sizes.emplace_back(split.operands[i].sizes());
    if (!std::ranges::equal(target.window().sizes, target.example().sizes(), {}, &Expr::hint)) {
      throw Refusal(call.name() + " resizes its output");
    }
  }
  // A result that is a written operand is not returned a second time.
  const auto written_as = [&](const at::Tensor& example) {
    return std::ranges::find_if(split.op.written, [&](size_t i) {
      return Traced::of(split.tensors[i])->example().is_same(example);
    });
  };
  std::ranges::copy_if(call.examples(), std::back_inserter(examples), [&](const at::Tensor& x) {
    return written_as(x) == split.op.written.end();
  });
  std::ranges::copy(predict_sizes(call), std::back_inserter(sizes));

  split.op.operand_orders = operand_orders(call, split.tensors);
  if (aten::is_custom(call.op)) {
    Tensors targets;
    for (const size_t i : split.op.written) targets.push_back(split.tensors[i]);
    split.op.needs_undo = recorder.inputs().needs_undo(targets);
    split.op.site = aten::current_call_site();
  }
  const std::vector<Val> results = record_routine(recorder, call.name(), split.library(call, why),
                                                  split.operands, examples, sizes);
  size_t next = 0;
  for (const size_t i : split.op.written)
    record_write(recorder, *Traced::of(split.tensors[i]), results[next++]);
  Tensors neighbours = split.tensors;
  for (const at::Tensor& example : call.examples()) {
    if (const auto it = written_as(example); it != split.op.written.end()) {
      call.yield(split.tensors[*it]);
      continue;
    }
    const Val result = results[next++];
    Window window = recorder.window_on(result);
    for (const at::Tensor& neighbour : neighbours) {
      const Traced& other = *Traced::of(neighbour);
      if (!example.is_alias_of(other.example())) continue;
      Memory& base = *other.window().memory;
      call.builder.graph().values[result.id].is_alias = window.memory->aliases =
          base.has_opaque_alias = true;
      window.memory->storage = base.storage;
      window.memory->pending = base.pending;
      window.memory->imitates = base.imitates;
      settle_aliases(recorder, base);
    }
    call.yield(
        neighbours.emplace_back(recorder.make_tensor(std::move(window), aten::alias_of(example))));
  }
}

}  // namespace pliant::capture
