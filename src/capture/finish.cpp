#include "capture/finish.h"

#include "aten/aliasing.h"
#include "aten/devices.h"
#include "capture/autograd/autograd.h"
#include "capture/calls/library.h"
#include "capture/record/sharded.h"
#include "capture/record/writes.h"
#include "passes/simplify.h"

namespace pliant::capture {
namespace {

using runtime::OutputSpec;
using Kind = OutputSpec::Kind;

class Finisher {
 public:
  Finisher(Recorder& recorder, runtime::Trace& trace)
      : recorder_(recorder), graph_(recorder.builder().graph()), trace_(trace) {}

  std::vector<size_t> specify_outputs(const Tensors& escaping) {
    for (const Inputs::Tensor& input : recorder_.inputs().tensors())
      viewers_[input.memory.get()].insert(Traced::of(input.traced));
    for (const at::Tensor& tensor : escaping) {
      viewers_[memory_of(tensor)].insert(Traced::of(tensor));
      trace_.aliases_by_strides |= memory_of(tensor)->input >= 0 && memory_of(tensor)->is_reshaped;
      if (const at::Tensor& local = Traced::of(tensor)->shard().local; local.defined())
        viewers_[memory_of(local)].insert(Traced::of(local));
    }
    settle_visible_aliases();
    // A view whose base can be seen too must be a view of it again. Those come after all the rest.
    const auto is_view = [&](const at::Tensor& tensor) {
      return tensor.is_view() && !Traced::of(tensor)->is_sharded() &&
             !recorder_.inputs().contains(tensor) && viewers_[memory_of(tensor)].size() > 1 &&
             memory_of(at::Tensor(tensor._base())) == memory_of(tensor) &&
             !Traced::of(at::Tensor(tensor._base()))->is_rebound();
    };
    for (const at::Tensor& tensor : escaping)
      add(is_view(tensor) ? at::Tensor(tensor._base()) : tensor);
    std::vector<size_t> positions;
    for (const at::Tensor& tensor : escaping)
      positions.push_back(is_view(tensor) ? add_view(tensor) : add(tensor));
    return positions;
  }

  void store_inputs() {
    const std::vector<Inputs::Tensor>& inputs = recorder_.inputs().tensors();
    std::vector<size_t> written;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const at::Tensor& traced = inputs[i].traced;
      Memory& memory = *inputs[i].memory;
      const bool has_history = !recorder_.autograd().stages.is_untouched(traced);
      if (has_history ? !memory.written
                      : traced.requires_grad() != inputs[i].real.requires_grad()) {
        throw Refusal("it changes the autograd history of an input");
      }
      if (!memory.written) continue;
      written.push_back(i);
      if (inputs[i].resident.id != inputs[i].first.id) recorder_.inputs().write_back(memory);
      if (has_history) add_root(traced, true, trace_.stores.size());
      trace_.stores.push_back(
          {i, graph_.outputs.size(), !traced.is_inference() && traced._version() > 0});
      graph_.outputs.push_back(memory.contents.id);
    }
    for (const size_t i : written) trace_.joint.overwritten.push_back(inputs[i].first.id);
    refuse_overlap(written);
  }

  void trace_backward() {
    // No later attempt repeats what happens here.
    const transaction::OutsideCall outside;
    const transaction::Transaction transaction(transaction::Transaction::Kind::Capture);
    const std::vector<runtime::Link> links = recorder_.autograd().stages.trace(roots_, trace_);
    for (size_t i = 0; i < links.size(); ++i) {
      const auto [is_store, position] = owners_[i];
      if (is_store && trace_.stages[links[i].index].is_hook)
        throw Refusal("it adds a hook to an input that it has written");
      (is_store ? trace_.stores[position].history : trace_.output_specs[position].history) =
          links[i];
    }
  }

 private:
  static const Memory* memory_of(const at::Tensor& tensor) {
    return Traced::of(tensor)->window().memory.get();
  }

  void refuse_overlap(std::span<const size_t> written) const {
    std::vector<const at::Tensor*> inputs;
    for (const Inputs::Tensor& input : recorder_.inputs().tensors()) inputs.push_back(&input.real);
    const auto clash = aten::find_overlap(inputs, written);
    if (!clash) return;
    if (inputs[clash->first]->is_same(*inputs[clash->second]) &&
        recorder_.assumptions().distinct_inputs)
      throw Retry(&Assumptions::distinct_inputs);
    throw Refusal("it writes to an input that overlaps another", true);
  }

  /// Torch has no name for a version counter, so this sees whether one moves with the other.
  static bool count_together(const at::Tensor& a, const at::Tensor& b) {
    c10::VariableVersion counter = a.unsafeGetTensorImpl()->version_counter();
    const int64_t before = b._version();
    const uint32_t version = counter.current_version();
    counter.set_version(version + 1);
    const bool has_moved = b._version() != before;
    counter.set_version(version);
    return has_moved;
  }

  /// For the next output spec, if it does not count its versions with its memory's input or output.
  std::optional<size_t> own_counter(const at::Tensor& tensor) {
    const Memory& memory = *memory_of(tensor);
    std::vector<std::pair<at::Tensor, std::optional<size_t>>>& known = counters_[&memory];
    if (known.empty())
      known.emplace_back(
          memory.input >= 0 ? recorder_.inputs().tensors()[memory.input].traced : tensor,
          std::nullopt);
    for (const auto& [other, first] : known) {
      if (other.is_inference() || tensor.is_inference() || count_together(other, tensor))
        return first;
    }
    return known.emplace_back(tensor, trace_.output_specs.size()).second;
  }

  void add_root(const at::Tensor& tensor, bool is_store, size_t position) {
    roots_.push_back(tensor);
    owners_.emplace_back(is_store, position);
  }

  /// Whether a library call made this memory as a view of an input, and can do so again.
  [[nodiscard]] bool is_view_of_input(const Memory& memory) const {
    return std::ranges::any_of(recorder_.inputs().tensors(), [&](const Inputs::Tensor& input) {
      return input.memory->storage.unsafeGetStorageImpl() == memory.storage.unsafeGetStorageImpl();
    });
  }

  void settle_visible_aliases() {
    std::unordered_map<const void*, int> visible;
    for (const auto& [memory, tensors] : viewers_) ++visible[memory->pending.get()];
    for (const auto& [memory, tensors] : viewers_) {
      const bool alone = visible[memory->pending.get()] == 1;
      // Any other view that a library call made is handed out as a copy, if nothing can tell.
      if (memory->aliases && !is_view_of_input(*memory) &&
          (!alone || !graph_[memory->contents.id].packing.is_dense())) {
        throw Refusal("it returns a view made by as_strided, or a like op");
      }
      if (!alone) settle_aliases(recorder_, *memory);
    }
  }

  /// A write gives a dense version, also of a library call's result that has gaps in eager.
  Val with_gaps(const Memory& memory) {
    const Val first{&recorder_.builder(), memory.first};
    if (!memory.written || graph_[first.id].packing.is_dense()) return memory.contents;
    const Sizes sizes = first.sizes();
    const Sizes strides = recorder_.builder().layout(first).strides;
    ir::Argument::Items holes;
    for (size_t d = 0; d < strides.size(); ++d)
      holes.all.push_back({ir::Argument::Number{d, shape::Type::Int}});
    const ir::Operator restride{.name = "pliant::_restride",
                                .arguments = {{ir::Argument::Tensor{0}}, {holes}}};
    at::Tensor example;
    run_for_real(recorder_, [&] {
      example = at::empty_strided(hints_of(sizes), hints_of(strides),
                                  at::dtype(aten::to_torch(first.dtype()))
                                      .device(recorder_.backends()[first.device()]->device()));
    });
    return record_routine(recorder_, "restride", ir::Library({restride}, strides),
                          {memory.contents}, {example}, {sizes})[0];
  }

  size_t add(const at::Tensor& tensor) {
    const Traced* traced = Traced::of(tensor);
    if (const auto it = positions_.find(traced); it != positions_.end()) return it->second;
    const Window& window = traced->window();
    const Memory& memory = *window.memory;
    if (recorder_.inputs().contains(tensor))
      return append(tensor, {Kind::Input, static_cast<size_t>(traced->input)});
    if (memory.imitates != nullptr) throw Refusal(c10::str("it keeps ", memory.imitates));
    if (tensor.requires_grad() && !tensor.grad_fn())
      throw Refusal("it makes a leaf that requires a gradient, and keeps it");
    if (traced->is_sharded()) return add_sharded(tensor);
    OutputSpec spec{Kind::AliasOfInput, static_cast<size_t>(memory.input), window.sizes,
                    window.layout};
    if (memory.input >= 0) return append(tensor, std::move(spec));

    const auto [output, is_new] = outputs_.try_emplace(&memory, graph_.outputs.size());
    if (is_new) graph_.outputs.push_back(with_gaps(memory).id);
    spec.kind = Kind::AliasOfOutput;
    spec.index = output->second;
    if (is_new && window.steps.empty()) spec = {Kind::Output, spec.index};
    return append(tensor, std::move(spec));
  }

  size_t add_sharded(const at::Tensor& tensor) {
    const Traced& traced = *Traced::of(tensor);
    if (tensor.requires_grad() && tensor.is_view()) {
      const at::Tensor base(tensor._base());
      if (!base.is_leaf() && viewers_.contains(memory_of(base)))
        throw Refusal("it returns a view of a DTensor that has a history and can be seen too");
    }
    return append(tensor, {.kind = Kind::Sharded,
                           .index = add(traced.shard().local),
                           .sizes = traced.window().sizes,
                           .layout = traced.window().layout,
                           .sharding = traced.shard().sharding});
  }

  size_t add_view(const at::Tensor& tensor) {
    const Traced* traced = Traced::of(tensor);
    if (const auto it = positions_.find(traced); it != positions_.end()) return it->second;
    return append(
        tensor,
        {.kind = Kind::View,
         .index = add(at::Tensor(tensor._base())),
         .sizes = traced->window().sizes,
         .layout = traced->window().layout,
         .creation = torch::autograd::impl::get_view_autograd_meta(tensor)->get_creation_meta()});
  }

  size_t append(const at::Tensor& tensor, OutputSpec spec) {
    if (spec.kind != Kind::Input && tensor.grad_fn())
      add_root(tensor, false, trace_.output_specs.size());
    spec.is_inference = tensor.is_inference();
    if (spec.kind != Kind::View && spec.kind != Kind::Sharded && !Traced::of(tensor)->is_rebound())
      spec.counts_with = own_counter(tensor);
    trace_.output_specs.push_back(std::move(spec));
    return positions_[Traced::of(tensor)] = trace_.output_specs.size() - 1;
  }

  Recorder& recorder_;
  ir::Graph& graph_;
  runtime::Trace& trace_;
  std::unordered_map<const Memory*, std::unordered_set<const Traced*>>
      viewers_;  // that the caller has
  std::unordered_map<const Traced*, size_t> positions_;
  std::unordered_map<const Memory*, size_t> outputs_;
  std::unordered_map<const Memory*, std::vector<std::pair<at::Tensor, std::optional<size_t>>>>
      counters_;
  Tensors roots_;
  std::vector<std::pair<bool, size_t>> owners_;  // of each root: a store or else an output spec
};

runtime::Trace start_trace(Recorder& recorder) {
  runtime::Trace trace{.backends = recorder.backends(),
                       .number_inputs = recorder.inputs().numbers()};
  if (trace.backends.gpu != nullptr) trace.current_gpu = aten::current_gpu();
  for (const Inputs::Tensor& input : recorder.inputs().tensors())
    trace.inputs.push_back({input.real.key_set(), input.real.requires_grad(), input.real.device()});
  return trace;
}

}  // namespace

runtime::Trace finish(Recorder& recorder, const Tensors& escaping, std::vector<Expr> numbers,
                      std::vector<size_t>& positions) {
  runtime::Trace trace = start_trace(recorder);
  trace.number_results = std::move(numbers);
  trace.aliases_by_strides = recorder.aliases_by_strides;
  Finisher finisher(recorder, trace);
  positions = finisher.specify_outputs(escaping);
  finisher.store_inputs();
  recorder.builder().test_failures();
  const ir::Graph& graph = recorder.builder().graph();
  // Before the backward is traced, which may learn more about the sizes.
  trace.canonical_text = passes::canonical_text(graph);
  Tensors inputs;
  for (const Inputs::Tensor& input : recorder.inputs().tensors()) inputs.push_back(input.traced);
  trace.sharded_text = recorder.distribution().text(inputs, escaping);
  trace.joint.forward_nodes = graph.nodes.size();
  trace.joint.forward_symbols = graph.scope->symbols().size();
  trace.joint.checkpoints = recorder.checkpoints().ended();
  finisher.trace_backward();
  trace.joint.graph = graph;
  return trace;
}

runtime::Trace entry_conditions(Recorder& recorder) {
  runtime::Trace trace = start_trace(recorder);
  ir::Graph& graph = trace.joint.graph = recorder.builder().graph();
  graph.outputs.clear();
  std::erase_if(graph.nodes, [](const ir::Node& node) { return !node.is<ir::Input>(); });
  graph.nodes.resize(recorder.inputs().tensors().size());  // any others are tangents
  std::erase_if(graph.checks, [&](const ir::Check& check) {
    if (is_known_on_entry(check.condition)) return false;
    trace.omits_branches |= check.kind == ir::Check::Kind::Branch;
    return true;
  });
  return trace;
}

}  // namespace pliant::capture
