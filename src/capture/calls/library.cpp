#include "capture/calls/library.h"

#include "capture/autograd/taping.h"
#include "capture/calls/result_sizes.h"
#include "capture/record/memory_format.h"

namespace pliant::capture {
namespace {

using runtime::Argument;
using Kind = Argument::Kind;
using Prediction = std::vector<std::optional<Sizes>>;  // for the first few results

Argument split(const OpCall& call, const c10::IValue& value, bool is_written,
               LibraryArguments& into) {
  const auto number = [&](Kind kind) {
    const Expr e = into.numbers.emplace_back(call.number_of(value));
    return Argument{.kind = kind, .index = into.numbers.size() - 1, .type = e.type()};
  };
  if (value.isSymInt() || value.isSymFloat() || value.isSymBool()) return number(Kind::Number);
  if (value.isTensor() && value.toTensor().defined()) {
    if (Traced::of(value.toTensor()) == nullptr)
      return value.toTensor().is_complex() ? Argument{.constant = value}
                                           : number(Kind::WrappedNumber);
    if (is_written) into.written.push_back(into.tensors.size());
    into.tensors.push_back(value.toTensor());
    return {.kind = Kind::Tensor, .index = into.tensors.size() - 1};
  }
  if (!value.isList()) return {.constant = value};
  Argument list;
  for (const c10::IValue& item : value.toListRef())
    list.items.push_back(split(call, item, is_written, into));
  if (std::ranges::all_of(list.items,
                          [](const Argument& item) { return item.kind == Kind::Constant; }) &&
      !value.isSymIntList()) {
    return {.constant = value};
  }
  list.kind = value.isSymIntList() ? Kind::Ints : Kind::Scalars;
  if (value.isTensorList()) list.kind = Kind::Tensors;
  if (value.isOptionalTensorList()) list.kind = Kind::OptionalTensors;
  return list;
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

LibraryArguments::LibraryArguments(const OpCall& call, bool reads) {
  const std::vector<size_t> positions = call.written();
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    arguments.push_back(
        split(call, call[i], std::ranges::find(positions, i) != positions.end(), *this));
  }
  for (const at::Tensor& tensor : reads ? tensors : Tensors())
    operands.push_back(Traced::of(tensor)->read());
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
      recorder.write_back(*operand.window().memory);
  }
  const LibraryArguments split(call);
  Tensors examples;
  Prediction sizes;
  for (const size_t i : split.written) {
    const Traced& target = *Traced::of(split.tensors[i]);
    // A later version of a tensor with gaps may be dense, so a plan takes any layout here.
    const at::Tensor& example = target.example();
    examples.push_back(runtime::alias_of(
        example, example.sizes(),
        runtime::dense_strides(example.sizes(), runtime::classify(example).order), 0));
    sizes.emplace_back(split.operands[i].sizes());
    if (!std::ranges::equal(target.window().sizes, target.example().sizes(), {}, &Expr::hint)) {
      throw Refusal(call.name() + " resizes its output");
    }
  }
  // A result that is a written operand is not returned a second time.
  const auto written_as = [&](const at::Tensor& example) {
    return std::ranges::find_if(split.written, [&](size_t i) {
      return Traced::of(split.tensors[i])->example().is_same(example);
    });
  };
  std::ranges::copy_if(call.examples(), std::back_inserter(examples),
                       [&](const at::Tensor& x) { return written_as(x) == split.written.end(); });
  std::ranges::copy(predict_sizes(call), std::back_inserter(sizes));

  const auto routine =
      std::make_shared<runtime::OperatorCall>(call.op, split.arguments, split.written);
  routine->operand_orders = operand_orders(call, split.tensors);
  routine->why = why;
  if (call.has_opaque_dtype()) routine->why = "kernels do not compute in its dtype";
  if (routine->draws_random_numbers()) routine->why = "it draws from torch's generator";
  if (!call.op.schema().name().starts_with("aten::")) routine->why = "it is a custom operator";
  if (runtime::is_custom(call.op)) {
    Tensors targets;
    for (const size_t i : split.written) targets.push_back(split.tensors[i]);
    routine->needs_undo = recorder.needs_undo(targets);
    routine->site.emplace();
  }
  const std::vector<Val> results = record_routine(recorder, call.name(), {routine, split.numbers},
                                                  split.operands, examples, sizes);
  size_t next = 0;
  for (const size_t i : split.written)
    recorder.write(*Traced::of(split.tensors[i]), results[next++]);
  Tensors neighbours = split.tensors;
  for (const at::Tensor& example : call.examples()) {
    if (const auto it = written_as(example); it != split.written.end()) {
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
      recorder.settle(base);
    }
    call.yield(neighbours.emplace_back(
        recorder.make_tensor(std::move(window), runtime::alias_of(example))));
  }
}

at::Tensor record_constant(Recorder& recorder, const at::Tensor& real) {
  const DType dtype = dtype_of(real);
  Builder& builder = recorder.builder();
  at::Tensor constant;
  at::Tensor example;
  at::Scalar only;
  run_for_real(recorder, [&] {
    constant = real.clone();
    example = real.clone();
    if (real.numel() == 1) only = real.item();
  });
  const Sizes sizes(real.sizes().begin(), real.sizes().end());
  const auto tensor = [&](Val value) {
    const at::Tensor traced = recorder.make_tensor(recorder.window_on(value), example);
    recorder.taping().add_constant(traced, constant);
    return traced;
  };
  if (real.numel() <= 1 && !is_opaque(dtype))
    return tensor(builder.fill(recorder.expr_of(only), dtype, sizes));
  const size_t digest = std::hash<std::string_view>()(
      {static_cast<const char*>(constant.const_data_ptr()), constant.nbytes()});
  const auto routine = std::make_shared<runtime::FunctionCall>(
      c10::str("constant_", std::hex, digest),
      [constant](Tensors&, at::IntArrayRef) { return Tensors{constant.clone()}; });
  routine->why = "it copies a constant";
  return tensor(record_routine(recorder, "constant", {routine}, {}, {example}, {sizes})[0]);
}

}  // namespace pliant::capture
