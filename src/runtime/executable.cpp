#include "runtime/executable.h"

namespace pliant::runtime {

using Kind = Handout::Kind;

namespace {

at::Tensor generator_state() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

}  // namespace

GeneratorRollback::GeneratorRollback() { mark(); }
void GeneratorRollback::mark() { state_ = generator_state(); }
bool GeneratorRollback::has_drawn() const {
  return std::memcmp(state_.const_data_ptr(), generator_state().const_data_ptr(),
                     state_.nbytes()) != 0;
}

GeneratorRollback::~GeneratorRollback() {  // NOLINT(bugprone-exception-escape): the state is its
                                           // own
  if (!state_.defined()) return;
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  generator.set_state(state_);
}

// The plan reports the number results, then each handout's geometry, then the forward's symbols.
Executable::Executable(Trace trace, const CompileOptions& options)
    : trace_(std::move(trace)), forward_symbols_(trace_.joint.forward_symbols) {
  const passes::JointGraph joint = std::move(trace_.joint);
  Plan::Interface interface{.given = trace_.number_inputs, .reports = trace_.number_results};
  const auto report = [&](const ir::Sizes& list) {
    std::ranges::copy(list, std::back_inserter(interface.reports));
  };
  for (const Handout& handout : trace_.handouts) {
    report(handout.sizes);
    report(handout.layout.strides);
    report({handout.layout.offset});
  }
  if (joint.tangents.empty()) {
    forward_.emplace(joint.graph, interface, options);
    return;
  }
  std::vector<ir::Expr> symbols;
  for (size_t i = 0; i < forward_symbols_; ++i)
    symbols.push_back(joint.graph.scope->symbols()[i].expr);
  report(symbols);
  passes::Partition parts = passes::partition(joint);
  forward_.emplace(std::move(parts.forward), interface, options);
  backward_ = std::make_shared<Backward>(std::move(parts), std::move(symbols), options);
}

std::optional<Miss> Executable::admit(Inputs inputs) const {
  const auto refuse = [](size_t i) { return Miss{Miss::Cause::Input, static_cast<int>(i)}; };
  for (size_t i = 0; i < inputs.size(); ++i) {
    const InputKind& kind = trace_.inputs[i];
    if (inputs[i]->key_set() != kind.keys || inputs[i]->requires_grad() != kind.requires_grad ||
        has_tangent(*inputs[i]))
      return refuse(i);
  }
  for (const Trace::Store& store : trace_.stores) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (i != store.input && may_overlap(*inputs[i], *inputs[store.input])) return refuse(i);
    }
  }
  return std::nullopt;
}

std::optional<Miss> Executable::run(Inputs inputs, at::IntArrayRef numbers, Frame& frame,
                                    Results& results) const {
  if (auto miss = admit(inputs)) return miss;
  const Plan& plan = forward();
  if (auto miss = plan.enter(frame, inputs, numbers)) return miss;
  std::optional<GeneratorRollback> generator;
  if (plan.draws_random_numbers()) generator.emplace();
  if (auto miss = plan.run(frame)) return miss;
  if (generator) generator->keep();

  store(inputs, frame);
  for (size_t i = 0; i < trace_.number_results.size(); ++i)
    results.numbers.push_back(plan.report(frame, i));
  hand_out(inputs, frame, results);
  return std::nullopt;
}

void Executable::store(Inputs inputs, const Frame& frame) const {
  for (const auto& [input, output, bumps_version] : trace_.stores) {
    const BelowAutograd below;
    inputs[input]->copy_(forward().output(frame, output));
    if (bumps_version) inputs[input]->unsafeGetTensorImpl()->bump_version();
  }
}

void Executable::hand_out(Inputs inputs, const Frame& frame, Results& results) const {
  const Plan& plan = forward();
  size_t next = trace_.number_results.size();
  const auto reported = [&](size_t count) {
    Dims values;
    while (values.size() < count) values.push_back(plan.report(frame, next++));
    return values;
  };
  const auto behind = [&](const Handout& handout) {
    const bool is_input = handout.kind == Kind::Input || handout.kind == Kind::AliasOfInput;
    return is_input ? *inputs[handout.index] : plan.output(frame, handout.index);
  };
  const auto views = std::ranges::find(trace_.handouts, Kind::View, &Handout::kind);
  for (const Handout& handout : std::span(trace_.handouts.begin(), views)) {
    const Dims sizes = reported(handout.sizes.size());
    const Dims strides = reported(handout.sizes.size());
    const int64_t offset = plan.report(frame, next++);
    at::Tensor& tensor = results.tensors.emplace_back();
    if (handout.kind == Kind::Input) continue;
    tensor = behind(handout);
    if (handout.kind != Kind::Output)
      tensor = alias_of(tensor, sizes, strides, tensor.storage_offset() + offset);
  }
  // Views come last, so that they are taken of tensors that have their history already.
  if (backward_) {
    size_t symbols = next;
    for (const Handout& view : std::span(views, trace_.handouts.end()))
      symbols += 2 * view.sizes.size() + 1;
    attach(inputs, frame, results, symbols);
  }
  for (const Handout& view : std::span(views, trace_.handouts.end())) {
    const Handout& of = trace_.handouts[view.index];
    const at::Tensor base =
        of.kind == Kind::Input ? *inputs[of.index] : results.tensors[view.index];
    const Dims sizes = reported(view.sizes.size());
    const Dims strides = reported(view.sizes.size());
    const at::AutoGradMode mode(view.differentiable);
    results.tensors.push_back(
        base.as_strided(sizes, strides, behind(of).storage_offset() + plan.report(frame, next++)));
  }
}

void Executable::attach(Inputs inputs, const Frame& frame, const Results& results,
                        size_t first_report) const {
  const Plan& plan = forward();
  Tensors sources;
  for (const size_t i : trace_.gradient_inputs) sources.push_back(*inputs[i]);
  Tensors outputs;
  for (size_t i = 0; i < results.tensors.size(); ++i) {
    if (trace_.handouts[i].differentiable) outputs.push_back(results.tensors[i]);
  }
  Tensors saved;
  for (size_t i = 0; i < plan.graph().saved.size(); ++i)
    saved.push_back(plan.output(frame, plan.graph().outputs.size() + i));
  std::vector<int64_t> symbols(forward_symbols_);
  for (size_t i = 0; i < symbols.size(); ++i) symbols[i] = plan.report(frame, first_report + i);
  attach_backward(backward_, sources, outputs, saved, std::move(symbols));
}

}  // namespace pliant::runtime
