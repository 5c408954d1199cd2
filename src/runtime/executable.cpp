#include "runtime/executable.h"

#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "aten/aliasing.h"
#include "aten/devices.h"
#include "aten/keys.h"
#include "passes/narrow.h"
#include "passes/padding/padding.h"
#include "passes/products.h"
#include "passes/simplify.h"
#include "runtime/executor/self_check.h"
#include "transaction/communicator.h"
#include "transaction/transaction.h"

namespace pliant::runtime {

using Kind = OutputSpec::Kind;

namespace {

void set_history(const at::Tensor& tensor, const Link& link, const std::vector<NodePtr>& nodes) {
  if (link.kind == Link::Kind::Stage)
    torch::autograd::impl::set_gradient_edge(tensor, Edge(nodes[link.index], link.grad_input));
}

bool is_left_to_torch(const Trace::Store& store, Inputs inputs) {
  return store.history.kind != Link::Kind::None && inputs[store.input]->is_view();
}

/// The same elements, as if they had been made in inference mode.
at::Tensor as_inference(const at::Tensor& tensor) {
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(tensor.storage()),
      tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView, tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      tensor.storage_offset());
  return result;
}

ir::Graph forward_of(const passes::JointGraph& joint) {
  ir::Graph graph = joint.graph.without_nodes();
  const auto nodes = std::span(joint.graph.nodes).first(joint.forward_nodes);
  graph.nodes.assign(nodes.begin(), nodes.end());
  std::erase_if(graph.checks, [&](const ir::Check& check) {
    const shape::Term* term = check.condition.term();
    return term != nullptr && std::cmp_greater_equal(term->newest_symbol, joint.forward_symbols);
  });
  return passes::prune(graph);
}

passes::DroppedPadding without_padding(passes::JointGraph joint, const Trace& trace,
                                       const passes::Options& options) {
  if (options.reference || !passes::may_have_padding(joint.graph)) return {std::move(joint)};
  // What is cut down to one token needs no packing, and could not be cut afterwards.
  if (trace.stages.empty() && trace.stores.empty()) {
    joint.graph =
        passes::narrow_to_slices(passes::skip_repeated_heads(passes::simplify(joint.graph)));
    joint.forward_nodes = joint.graph.nodes.size();
    joint.checkpoints.clear();
  }
  return passes::drop_padding(std::move(joint), options.zero_padding);
}

}  // namespace

// The plan reports the number results, each output spec's geometry, the counts of tokens, and what
// the backward needs.
Executable::Executable(Trace trace, const CompileOptions& options)
    : trace_(std::move(trace)), captured_(forward_of(trace_.joint)) {
  const backend::Backends& backends = trace_.backends;
  backends.cpu->require_usable();
  if (backends.gpu != nullptr) require_sound_kernels(*backends.gpu);
  auto [joint, counts, account] = without_padding(std::move(trace_.joint), trace_, options.passes);
  padding_ = std::move(account);
  plan::Interface interface{
      .given = trace_.number_inputs, .reports = trace_.number_results, .conforms = trace_.conforms};
  for (const Trace::Store& store : trace_.stores) {
    interface.written.push_back({store.input, store.output});
    written_.push_back(store.input);
  }
  const auto report = [&](const ir::Sizes& list) {
    std::ranges::copy(list, std::back_inserter(interface.reports));
  };
  for (const OutputSpec& spec : trace_.output_specs) {
    report(spec.sizes);
    report(spec.layout.strides);
    report({spec.layout.offset});
  }
  token_reports_ = {interface.reports.size(), interface.reports.size() + counts.size()};
  report(counts);
  if (trace_.stages.empty()) {
    forward_.emplace(joint.graph, interface, backends, options);
    return;
  }
  std::vector<ir::Expr> symbols;
  for (size_t i = 0; i < joint.forward_symbols; ++i)
    symbols.push_back(joint.graph.scope->symbols()[i].expr);
  std::ranges::copy(joint.later_symbols, std::back_inserter(symbols));
  passes::Partition parts = passes::partition(joint);
  backward_ =
      std::make_shared<Backward>(std::move(parts.subgraphs), std::move(trace_.stages),
                                 std::move(trace_.tape), std::move(symbols), backends, options);
  backward_reports_.begin = interface.reports.size();
  std::vector<ir::Expr> numbers = backward_->numbers();
  for (ir::Expr& e : numbers) e = joint.graph.scope->simplify(e);  // some symbols were abandoned
  report(numbers);
  backward_reports_.end = interface.reports.size();
  forward_.emplace(std::move(parts.forward), interface, backends, options);
}

std::optional<Miss> Executable::admit(Inputs inputs) const {
  const auto refuse = [](size_t i) { return Miss{Miss::Cause::Input, static_cast<int>(i)}; };
  for (size_t i = 0; i < inputs.size(); ++i) {
    const InputKind& kind = trace_.inputs[i];
    if (inputs[i]->key_set() != kind.keys || inputs[i]->requires_grad() != kind.requires_grad ||
        aten::has_tangent(*inputs[i]))
      return refuse(i);
  }
  if (const backend::Backend* gpu = trace_.backends.gpu) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i]->device() != trace_.inputs[i].device) return refuse(i);
    }
    if (aten::current_gpu() != trace_.current_gpu) return Miss{Miss::Cause::Device};
    try {
      gpu->require_ready();
    } catch (const c10::Error&) {
      return Miss{
          .cause = Miss::Cause::Raised, .error = std::current_exception(), .step = SIZE_MAX};
    }
  }
  const auto clash = written_.empty() ? std::nullopt : aten::find_overlap(inputs, written_);
  return clash ? std::optional(refuse(clash->second)) : std::nullopt;
}

std::optional<Miss> Executable::prepare_stores(Inputs inputs) const {
  for (const Trace::Store& store : trace_.stores) {
    const at::Tensor& input = *inputs[store.input];
    if (aten::has_elements(input))
      std::ignore = input.mutable_data_ptr();  // it may be copy-on-write
    if (store.history.kind == Link::Kind::None) continue;
    try {
      const at::AutoGradMode mode(true);
      torch::autograd::check_inplace(input, true);  // it may be a leaf this time
      // Eager's gradient passes by the view's own node from the write on.
      TORCH_CHECK(
          !input.is_view() || !input.grad_fn() || input.grad_fn()->tensor_pre_hooks().empty(),
          "it writes to a view that has a hook");
    } catch (const c10::Error&) {
      return Miss{.cause = Miss::Cause::Raised, .error = std::current_exception()};
    }
  }
  return std::nullopt;
}

std::optional<Miss> Executable::run(Inputs inputs, at::IntArrayRef numbers, Frame& frame,
                                    Results& results) const {
  if (auto miss = admit(inputs)) return miss;
  const Executor& executor = forward_->executor;
  std::optional<Miss> miss = prepare_stores(inputs);
  if (auto unfit = executor.enter(frame, inputs, numbers)) return unfit;
  if (miss) return miss;

  transaction::communicator->begin_attempt();
  {
    std::optional<transaction::Transaction> transaction;
    if (executor.plan().library_calls > 0 || !written_.empty())
      transaction.emplace(transaction::Transaction::Kind::Plan);
    try {
      miss = executor.run(frame, transaction ? &*transaction : nullptr);
    } catch (...) {  // an interrupt, which may come after writes that are not undone
      bump_versions(inputs);
      throw;
    }
    if (miss) return miss;
    if (transaction) transaction->commit();
  }

  bump_versions(inputs);  // first, since what the backward keeps is of the new versions
  const Nodes nodes = backward_ ? connect(inputs, frame, results) : Nodes();
  store(inputs, frame, nodes);
  for (size_t i = 0; i < trace_.number_results.size(); ++i)
    results.numbers.push_back(executor.report(frame, i));
  make_outputs(inputs, frame, nodes, results);
  for (size_t i = token_reports_.begin; i < token_reports_.end; i += 2) {
    computed_tokens_ += executor.report(frame, i);
    given_tokens_ += executor.report(frame, i + 1);
  }
  return std::nullopt;
}

std::string Executable::padding() const {
  if (token_reports_.begin == token_reports_.end) return padding_;
  return c10::str(padding_, "so far ", computed_tokens_.load(), " of ", given_tokens_.load(),
                  " tokens were computed\n");
}

Executable::Nodes Executable::connect(Inputs inputs, const Frame& frame, Results& results) const {
  const Executor& executor = forward_->executor;
  auto numbers = std::make_shared<std::vector<int64_t>>();
  for (size_t i = backward_reports_.begin; i < backward_reports_.end; ++i)
    numbers->push_back(executor.report(frame, i));
  std::vector<const Trace::Store*> views;
  for (const Trace::Store& store : trace_.stores) {
    if (is_left_to_torch(store, inputs)) views.push_back(&store);
  }
  const auto output = [&](size_t i) {
    const at::Tensor tensor = executor.output(frame, i);
    const auto is_written_again = [&](const Trace::Store* store) { return store->output == i; };
    return executor.plan().is_in_place(i) && std::ranges::any_of(views, is_written_again)
               ? tensor.variable_data().clone()
               : tensor;
  };
  // Torch gives a written view its history, and its base too. The function's later uses are uses
  // of the view, for whoever asks for its gradient.
  std::unordered_set<const Trace::Store*> stored;
  const auto store_view = [&](const Trace::Store* store, const NodePtr& node) {
    const at::Tensor& input = *inputs[store->input];
    if (stored.insert(store).second) {
      const at::Tensor contents = aten::alias_of(executor.plan().is_in_place(store->output)
                                                     ? input
                                                     : executor.output(frame, store->output));
      torch::autograd::impl::set_gradient_edge(contents, Edge(node, store->history.grad_input));
      const at::AutoGradMode mode(true);
      input.copy_(contents);
    }
    return torch::autograd::impl::gradient_edge(input);
  };
  const auto edge_to = [&](const Link& link, const NodePtr& node) {
    const auto view = std::ranges::find_if(views, [&](const Trace::Store* store) {
      return store->history.index == link.index && store->history.grad_input == link.grad_input;
    });
    return view != views.end() ? store_view(*view, node) : Edge(node, link.grad_input);
  };
  Nodes nodes = backward_->connect(inputs, {std::move(numbers), output, edge_to});
  for (const Trace::Store* store : views) store_view(store, nodes[store->history.index]);
  for (size_t i = 0; i < nodes.size(); ++i) {
    const BackwardStage& stage = backward_->stages()[i];
    if (!stage.is_user_backward) continue;
    results.user_backwards.resize(std::max(results.user_backwards.size(), stage.index + 1));
    results.user_backwards[stage.index] = aten::static_node_cast<UserBackward>(nodes[i]);
  }
  return nodes;
}

void Executable::bump_versions(Inputs inputs) const {
  for (const Trace::Store& store : trace_.stores) {
    if (store.bumps_version && !is_left_to_torch(store, inputs))
      inputs[store.input]->unsafeGetTensorImpl()->bump_version();
  }
}

void Executable::store(Inputs inputs, const Frame& frame, const Nodes& nodes) const {
  for (const Trace::Store& store : trace_.stores) {
    if (is_left_to_torch(store, inputs)) continue;
    const auto& [index, output, bumps_version, history] = store;
    const at::Tensor& input = *inputs[index];
    if (!forward_->executor.plan().is_in_place(output)) {
      const aten::BelowAutograd below;
      input.copy_(forward_->executor.output(frame, output));
    }
    if (history.kind != Link::Kind::None)
      torch::autograd::impl::rebase_history(input, Edge(nodes[history.index], history.grad_input));
  }
}

void Executable::make_outputs(Inputs inputs, const Frame& frame, const Nodes& nodes,
                              Results& results) const {
  const Executor& executor = forward_->executor;
  size_t next = trace_.number_results.size();
  const auto reported = [&](size_t count) {
    Dims values;
    while (values.size() < count) values.push_back(executor.report(frame, next++));
    return values;
  };
  const auto behind = [&](const OutputSpec& spec) {
    const bool is_input = spec.kind == Kind::Input || spec.kind == Kind::AliasOfInput;
    return is_input ? *inputs[spec.index] : executor.output(frame, spec.index);
  };
  for (const OutputSpec& spec : trace_.output_specs) {
    const Dims sizes = reported(spec.sizes.size());
    const Dims strides = reported(spec.sizes.size());
    const int64_t offset = executor.report(frame, next++);
    at::Tensor tensor;
    if (spec.kind == Kind::View) {
      const OutputSpec& of = trace_.output_specs[spec.index];
      const at::Tensor& base =
          of.kind == Kind::Input ? *inputs[of.index] : results.tensors[spec.index];
      const at::AutoGradMode mode(spec.history.kind != Link::Kind::None || !base.requires_grad());
      tensor = base.as_strided(sizes, strides, behind(of).storage_offset() + offset);
      if (spec.creation != torch::autograd::CreationMeta::DEFAULT && tensor.is_view())
        torch::autograd::impl::get_view_autograd_meta(tensor)->set_creation_meta(spec.creation);
    } else if (spec.kind == Kind::Sharded) {
      const OutputSpec& of = trace_.output_specs[spec.index];
      tensor = spec.sharding->wrap(
          of.kind == Kind::Input ? *inputs[of.index] : results.tensors[spec.index], sizes, strides);
    } else if (spec.kind != Kind::Input) {
      tensor = behind(spec);
      if (spec.kind != Kind::Output)
        tensor = aten::alias_of(tensor, sizes, strides, tensor.storage_offset() + offset);
      if (spec.is_inference && !tensor.is_inference()) tensor = as_inference(tensor);
      if (const auto first = spec.counts_with; first && !tensor.is_inference()) {
        tensor.unsafeGetTensorImpl()->set_version_counter(
            *first < results.tensors.size()
                ? results.tensors[*first].unsafeGetTensorImpl()->version_counter()
                : c10::VariableVersion(0));
      }
    }
    set_history(tensor, spec.history, nodes);
    results.tensors.push_back(std::move(tensor));
  }
}

}  // namespace pliant::runtime
