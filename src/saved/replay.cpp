#include "saved/replay.h"

#include "aten/aliasing.h"
#include "aten/arguments.h"
#include "aten/keys.h"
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

/// A copy that an input of the graph takes, if the tensor is none and there can be one.
at::Tensor conformed(const at::Tensor& x, const ir::Value& input, bool counts_tokens) {
  ir::Packing packing = input.packing;
  const auto shares = [](ir::Spacing spacing) {
    return spacing == ir::Spacing::Repeated || spacing == ir::Spacing::Overlapping;
  };
  if (x.dim() != std::ssize(input.sizes) || std::ranges::any_of(packing.spacing, shares)) return x;
  for (ir::Expr& gap : packing.gaps) gap = gap.hint();
  Dims strides;
  for (const ir::Expr stride : layout_of(packing, {x.sizes().begin(), x.sizes().end()}).strides)
    strides.push_back(stride.hint());
  const at::ScalarType wanted = aten::to_torch(input.dtype);
  const bool converts = counts_tokens && is_index(wanted) && is_index(x.scalar_type());
  const at::ScalarType type = converts ? wanted : x.scalar_type();
  if (x.strides().equals(strides) && type == x.scalar_type()) return x;
  const aten::BelowAutograd below;
  const at::Tensor copy = at::empty_strided(x.sizes(), strides, at::dtype(type)).copy_(x);
  return type == x.scalar_type() || copy.to(x.scalar_type()).equal(x) ? as_ordinary(copy) : x;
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
    : trace(trace), executable(for_runtime(trace), options), branches(executable.forward()) {
  for (const auto [is_weight, index] : trace.tensor_inputs) {
    if (!is_weight) arguments_.push_back(weights_.size());
    weights_.push_back(is_weight ? &weights[index] : nullptr);
  }
  for (const format::Store& store : trace.stores) written_.push_back(store.input);
  shows_strides_ = std::ranges::any_of(trace.graph.nodes, ir::draws_random_numbers) ||
                   std::ranges::any_of(trace.graph.values, &ir::Value::is_alias);
}

void Replay::conform(Attempt& attempt) const {
  const auto is_foreign = [](const at::Tensor& x) { return x.key_set() != ordinary_keys(); };
  if (std::ranges::any_of(attempt.arguments, is_foreign)) return;
  if (!written_.empty() && aten::find_overlap(attempt.inputs, written_)) return;  // a copy hides it
  const std::vector<ir::ValueId> ids = trace.graph.inputs();
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const Route route = trace.sources[trace.tensor_inputs[arguments_[i]].index].route;
    const bool counts_tokens = route == Route::Offsets || route == Route::Lengths;
    if (counts_tokens || !shows_strides_)
      attempt.arguments[i] =
          conformed(attempt.arguments[i], trace.graph[ids[arguments_[i]]], counts_tokens);
  }
}

std::optional<runtime::Miss> Replay::run(const Sources& found, Call& call, Attempt& attempt,
                                         runtime::Results& results) const {
  const auto given = [&](size_t input) -> const at::Tensor& {
    return found[trace.tensor_inputs[input].index].tensor;
  };
  attempt.inputs.assign(weights_.begin(), weights_.end());
  attempt.arguments.reserve(arguments_.size());
  for (const size_t i : arguments_)
    attempt.inputs[i] = &attempt.arguments.emplace_back(as_ordinary(given(i)));
  if (attempt.conforms) conform(attempt);
  Dims numbers;
  for (const format::NumberInput& input : trace.number_inputs)
    numbers.push_back(input.source ? bits_of(*found[*input.source].literal) : input.bits);

  attempt.frame.before_long_work = [&call] { call.before_long_work(); };
  const auto done = c10::make_scope_exit([&call] { call.after_work(); });
  if (auto miss = executable.run(attempt.inputs, numbers, attempt.frame, results)) return miss;
  for (const size_t i : written_) {
    if (weights_[i] != nullptr || attempt.inputs[i]->is_alias_of(given(i))) continue;
    const at::NoGradGuard no_grad;
    as_ordinary(given(i)).copy_(*attempt.inputs[i]);
  }
  return std::nullopt;
}

std::string Replay::describe(const runtime::Miss& miss, const Attempt& attempt,
                             const format::Model& model) const {
  std::string name;
  if (miss.input >= 0) {
    const auto [is_weight, index] = trace.tensor_inputs[miss.input];
    name = is_weight ? model.weights[index].name : trace.sources[index].name;
  }
  const auto [where, text] =
      explain::describe_miss(executable, miss, attempt.inputs, attempt.frame, name);
  std::string lead;
  if (miss.fails(ir::Check::Kind::Error)) lead = "eager would raise an error here: ";
  if (miss.fails(ir::Check::Kind::Branch)) lead = "it takes the other side of a branch: ";
  return (where.empty() ? model.home : where) + ": " + lead + text;
}

}  // namespace pliant::saved
