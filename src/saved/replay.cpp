#include "saved/replay.h"

#include "aten/arguments.h"
#include "aten/operators.h"
#include "aten/tensors.h"
#include "explain/misses.h"
#include "transaction/operator_runs.h"

namespace pliant::saved {
namespace {

using format::Invalid;
using format::Route;
using runtime::OutputSpec;

c10::DispatchKeySet ordinary_keys() {
  static const c10::DispatchKeySet keys = [] {
    const c10::InferenceMode outside(false);
    return at::detail::empty_cpu({0}, at::kFloat).key_set();
  }();
  return keys;
}

/// A later torch may have given the operator more parameters, with defaults.
void look_up(ir::Library& call) {
  ir::Callee callee = *call.callee;
  auto& op = std::get<ir::Operator>(callee.what);
  const std::string name = op.name + (op.overload.empty() ? "" : "." + op.overload);
  const auto handle = c10::Dispatcher::singleton().findSchema({op.name, op.overload});
  if (!handle)
    throw Invalid("it needs the operator " + name + ". Load the library that defines it first");
  const std::vector<c10::Argument>& declared = handle->schema().arguments();
  while (op.arguments.size() < declared.size() && declared[op.arguments.size()].default_value()) {
    op.arguments.push_back(aten::to_argument(*declared[op.arguments.size()].default_value(),
                                             [](const c10::IValue&) { return ir::Argument(); }));
  }
  if (op.arguments.size() != declared.size() || aten::is_custom(*handle) != op.site.has_value() ||
      (op.site && !transaction::journal_runs_of(*handle)))
    throw Invalid(name + " is not here as it was when the model was saved");
  if (callee.draws_random_numbers) backend::Backend::of(c10::kCPU).journal_draws();
  call.callee = std::make_shared<const ir::Callee>(std::move(callee));
}

runtime::Trace for_runtime(const format::Trace& stored) {
  runtime::Trace trace{
      .joint = {stored.graph, stored.graph.nodes.size(), stored.graph.scope->symbols().size()},
      .conforms = stored.conforms,
      .number_results = stored.numbers};
  for (ir::Node& node : trace.joint.graph.nodes) {
    if (auto* call = std::get_if<ir::Library>(&node.op)) look_up(*call);
  }
  trace.inputs.assign(stored.tensor_inputs.size(), {ordinary_keys(), false, c10::kCPU});
  for (const format::NumberInput& input : stored.number_inputs)
    trace.number_inputs.push_back(input.symbol);
  const std::vector<ir::ValueId> inputs = stored.graph.inputs();
  for (const auto [input, output, bumps_version] : stored.stores) {
    trace.stores.push_back({input, output, bumps_version});
    trace.joint.overwritten.push_back(inputs[input]);
  }
  for (const format::Output& output : stored.tensors) {
    using enum OutputSpec::Kind;
    trace.output_specs.push_back(
        {output.is_input ? AliasOfInput : (output.layout ? AliasOfOutput : Output), output.index,
         output.sizes, output.layout.value_or(ir::Affine())});
  }
  return trace;
}

at::Tensor as_ordinary(const at::Tensor& x) {
  const bool differs = x.is_inference() || x.requires_grad();
  if (!differs || !x.is_cpu() || !aten::is_plain(x) || aten::has_tangent(x)) return x;
  return x.is_inference() ? ordinary_tensor(x.storage(), x.scalar_type(), x.sizes(), x.strides(),
                                            x.storage_offset())
                          : aten::alias_of(x);
}

bool is_index(at::ScalarType type) { return type == at::kInt || type == at::kLong; }

/// Whether a graph only passes int32 on to other types, so that int64 would give it the same.
bool never_computes_in_int32(const ir::Graph& graph) {
  const auto is_narrow = [&](ir::ValueId id) { return graph[id].dtype == ir::DType::I32; };
  return std::ranges::none_of(graph.outputs, is_narrow) &&
         std::ranges::all_of(graph.nodes, [&](const ir::Node& node) {
           const auto* map = node.as<ir::Map>();
           const auto* reduce = node.as<ir::Reduce>();
           const bool picks = (map != nullptr && info(map->op).signature == ir::Signature::Move) ||
                              (reduce != nullptr && reduce->op == ir::PointOp::Max);
           return picks || node.is<ir::Input, ir::Fill, ir::View, ir::Reshape, ir::Gather>() ||
                  std::ranges::none_of(node.results, is_narrow);
         });
}

int64_t bits_of(const format::Literal& number) {
  const auto* real = std::get_if<double>(&number);
  return real != nullptr ? std::bit_cast<int64_t>(*real) : std::get<int64_t>(number);
}

}  // namespace

at::Tensor ordinary_tensor(c10::Storage storage, at::ScalarType type, at::IntArrayRef sizes,
                           at::IntArrayRef strides, int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, std::move(storage), ordinary_keys(), c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  tensor.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(0));
  return tensor;
}

Replay::Replay(const format::Trace& trace, const Tensors& weights,
               const runtime::CompileOptions& options)
    : trace(trace),
      executable(for_runtime(trace), options),
      branches(executable.forward()),
      may_narrow_(never_computes_in_int32(trace.graph)) {
  for (const format::TensorInput& input : trace.tensor_inputs) {
    if (!input.is_weight) arguments_.push_back(weights_.size());
    weights_.push_back(input.is_weight ? &weights[input.index] : nullptr);
  }
}

at::Tensor Replay::with_type_of(size_t input, const at::Tensor& given) const {
  const Route route = trace.sources[trace.tensor_inputs[input].index].route;
  const at::ScalarType type = aten::to_torch(trace.graph[trace.graph.inputs()[input]].dtype);
  if ((route != Route::Offsets && route != Route::Lengths) || given.key_set() != ordinary_keys() ||
      !is_index(given.scalar_type()) || !is_index(type) || (type == at::kInt && !may_narrow_) ||
      std::ranges::count(trace.stores, input, &format::Store::input) > 0)
    return given;
  const at::Tensor converted = given.to(type);
  return converted.to(given.scalar_type()).equal(given) ? as_ordinary(converted) : given;
}

std::optional<runtime::Miss> Replay::run(const Sources& found, Call& call, Attempt& attempt,
                                         runtime::Results& results) const {
  attempt.inputs.assign(weights_.begin(), weights_.end());
  attempt.arguments.reserve(arguments_.size());
  for (const size_t i : arguments_) {
    at::Tensor& given =
        attempt.arguments.emplace_back(as_ordinary(found[trace.tensor_inputs[i].index].tensor));
    if (attempt.converts) given = with_type_of(i, given);
    attempt.inputs[i] = &given;
  }
  Dims numbers;
  for (const format::NumberInput& input : trace.number_inputs)
    numbers.push_back(input.source ? bits_of(*found[*input.source].literal) : input.bits);

  attempt.frame.before_long_work = [&call] { call.before_long_work(); };
  const auto done = c10::make_scope_exit([&call] { call.after_work(); });
  return executable.run(attempt.inputs, numbers, attempt.frame, results);
}

std::string Replay::describe(const runtime::Miss& miss, const Attempt& attempt,
                             const format::Model& model) const {
  const std::string name =
      miss.input >= 0 ? name_of(trace.tensor_inputs[miss.input], trace, model) : "";
  const auto [where, text] =
      explain::describe_miss(executable, miss, attempt.inputs, attempt.frame, name);
  std::string lead;
  if (miss.fails(ir::Check::Kind::Error)) lead = "eager would raise an error here: ";
  if (miss.fails(ir::Check::Kind::Branch)) lead = "it takes the other side of a branch: ";
  return (where.empty() ? model.home : where) + ": " + lead + text;
}

}  // namespace pliant::saved
