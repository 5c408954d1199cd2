// The end of a capture: which tensors leave it and how, which inputs changed, and the backward.
#include "capture/recorder.h"
#include "passes/simplify.h"

namespace pliant::capture {

using runtime::Handout;
using Kind = Handout::Kind;

class Finisher {
 public:
  Finisher(Recorder& recorder, runtime::Trace& trace)
      : recorder_(recorder), graph_(recorder.builder().graph()), trace_(trace) {}

  std::vector<size_t> hand_out(const runtime::Tensors& escaping) {
    for (const Recorder::Input& input : recorder_.inputs_)
      viewers_[memory_of(input.traced)].insert(Traced::of(input.traced));
    for (const at::Tensor& tensor : escaping)
      viewers_[memory_of(tensor)].insert(Traced::of(tensor));
    settle_visible_aliases();
    // A view whose base can be seen too must be a view of it again. Those come after all the rest.
    const auto is_view = [&](const at::Tensor& tensor) {
      return tensor.is_view() && viewers_[memory_of(tensor)].size() > 1;
    };
    for (const at::Tensor& tensor : escaping)
      add(is_view(tensor) ? at::Tensor(tensor._base()) : tensor);
    std::vector<size_t> positions;
    for (const at::Tensor& tensor : escaping)
      positions.push_back(is_view(tensor) ? add_view(tensor) : add(tensor));
    return positions;
  }

  void store_inputs() {
    const std::vector<Recorder::Input>& inputs = recorder_.inputs_;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const at::Tensor& traced = inputs[i].traced;
      if (traced.grad_fn() || traced.requires_grad() != inputs[i].real.requires_grad()) {
        throw Refusal("it changes the autograd history of an input");
      }
      const Memory& memory = *memory_of(traced);
      if (!memory.written) continue;
      for (size_t other = 0; other < inputs.size(); ++other) {
        if (other != i && runtime::may_overlap(inputs[i].real, inputs[other].real))
          recorder_.refuse_overlap(inputs[i].real, inputs[other].real);
      }
      trace_.stores.push_back(
          {i, graph_.outputs.size(), !traced.is_inference() && traced._version() > 0});
      graph_.outputs.push_back(memory.contents.id);
    }
    for (const ir::Node& node : graph_.nodes) {
      const auto* input = node.as<ir::Input>();
      if (input != nullptr && inputs[input->index].backup.defined())
        trace_.joint.overwritten.push_back(node.results[0]);
    }
  }

  void trace_backward() {
    if (differentiable_.empty()) return;
    Builder& builder = recorder_.builder();
    builder.facts().begin_backward();
    runtime::Tensors tangents;
    for (const at::Tensor& output : differentiable_) {
      const Traced& traced = *Traced::of(output);
      const Sizes sizes = recorder_.sizes_of(output);
      const ir::Value value{dtype_of(traced.example()),
                            sizes,
                            {ir::pointwise_order(sizes, {traced.window().layout.strides})},
                            sizes};
      const Val tangent =
          builder.add_external(ir::Input{static_cast<int>(tangents.size())}, {}, {value})[0];
      trace_.joint.tangents.push_back(tangent.id);
      tangents.push_back(recorder_.make_tensor(recorder_.window_on(tangent),
                                               ones(traced.example(), value.packing.order)));
    }
    runtime::Tensors sources;
    std::vector<size_t> indices;
    for (size_t i = 0; i < recorder_.inputs_.size(); ++i) {
      if (!recorder_.inputs_[i].traced.requires_grad()) continue;
      sources.push_back(recorder_.inputs_[i].traced);
      indices.push_back(i);
    }
    if (sources.empty()) return;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const runtime::Tensors gradients =
        torch::autograd::grad(differentiable_, sources, tangents, false, false, true);
    for (size_t k = 0; k < gradients.size(); ++k) {
      if (!gradients[k].defined()) continue;
      trace_.gradient_inputs.push_back(indices[k]);
      trace_.joint.gradients.push_back(Traced::of(gradients[k])->read().id);
    }
  }

 private:
  static const Memory* memory_of(const at::Tensor& tensor) {
    return Traced::of(tensor)->window().memory.get();
  }

  static at::Tensor ones(const at::Tensor& like, const ir::Order& order) {
    const Recorder::Pause pause;
    return runtime::allocate(like.sizes(), order, like.scalar_type()).fill_(1);
  }

  void settle_visible_aliases() {
    std::unordered_map<const void*, int> visible;
    for (const auto& [memory, tensors] : viewers_) ++visible[memory->pending.get()];
    for (const auto& [memory, tensors] : viewers_) {
      const bool alone = visible[memory->pending.get()] == 1;
      // A library call's view is handed out as a copy, which is right only if nothing can tell.
      if (memory->aliases && (!alone || !graph_[memory->contents.id].packing.is_dense())) {
        throw Refusal("it returns a view made by as_strided, or a like op");
      }
      if (!alone) recorder_.settle(*memory);
    }
  }

  size_t add(const at::Tensor& tensor) {
    const Traced* traced = Traced::of(tensor);
    if (const auto it = positions_.find(traced); it != positions_.end()) return it->second;
    const Window& window = traced->window();
    const Memory& memory = *window.memory;
    if (recorder_.is_input(tensor)) {
      return append(traced, {Kind::Input, static_cast<size_t>(memory.input)});
    }
    Handout handout{Kind::AliasOfInput, static_cast<size_t>(memory.input), window.sizes,
                    window.layout, tensor.grad_fn() != nullptr};
    if (tensor.requires_grad() && !handout.differentiable)
      throw Refusal("it makes a leaf that requires a gradient, and keeps it");
    if (handout.differentiable) differentiable_.push_back(tensor);
    if (memory.input >= 0) return append(traced, std::move(handout));

    const auto [output, is_new] = outputs_.try_emplace(&memory, graph_.outputs.size());
    if (is_new) graph_.outputs.push_back(memory.contents.id);
    handout.kind = Kind::AliasOfOutput;
    handout.index = output->second;
    if (is_new && window.steps.empty())
      handout = {
          .kind = Kind::Output, .index = handout.index, .differentiable = handout.differentiable};
    return append(traced, std::move(handout));
  }

  size_t add_view(const at::Tensor& tensor) {
    const Traced* traced = Traced::of(tensor);
    if (const auto it = positions_.find(traced); it != positions_.end()) return it->second;
    return append(traced, {Kind::View, add(at::Tensor(tensor._base())), traced->window().sizes,
                           traced->window().layout, tensor.grad_fn() != nullptr});
  }

  size_t append(const Traced* traced, Handout handout) {
    trace_.handouts.push_back(std::move(handout));
    return positions_[traced] = trace_.handouts.size() - 1;
  }

  Recorder& recorder_;
  ir::Graph& graph_;
  runtime::Trace& trace_;
  std::unordered_map<const Memory*, std::unordered_set<const Traced*>>
      viewers_;  // that the caller has
  std::unordered_map<const Traced*, size_t> positions_;
  std::unordered_map<const Memory*, size_t> outputs_;
  runtime::Tensors differentiable_;
};

runtime::Trace Recorder::start_trace() {
  runtime::Trace trace{.number_inputs = numbers_};
  for (const Input& input : inputs_)
    trace.inputs.push_back({input.real.key_set(), input.real.requires_grad()});
  return trace;
}

runtime::Trace Recorder::finish(const runtime::Tensors& escaping, std::vector<Expr> numbers,
                                std::vector<size_t>& positions) {
  runtime::Trace trace = start_trace();
  trace.number_results = std::move(numbers);
  Finisher finisher(*this, trace);
  positions = finisher.hand_out(escaping);
  finisher.store_inputs();
  builder_.test_failures();
  const ir::Graph& graph = builder_.graph();
  // Before the backward is traced, which may learn more about the sizes.
  trace.canonical_text = passes::canonical_text(graph);
  trace.joint.forward_nodes = graph.nodes.size();
  trace.joint.forward_symbols = graph.scope->symbols().size();
  finisher.trace_backward();
  trace.joint.graph = graph;
  return trace;
}

runtime::Trace Recorder::entry_conditions() {
  runtime::Trace trace = start_trace();
  ir::Graph& graph = trace.joint.graph = builder_.graph();
  graph.outputs.clear();
  std::erase_if(graph.nodes, [](const ir::Node& node) { return !node.is<ir::Input>(); });
  graph.nodes.resize(inputs_.size());  // any others are tangents
  std::erase_if(graph.checks,
                [](const ir::Check& check) { return !is_known_on_entry(check.condition); });
  return trace;
}

}  // namespace pliant::capture
