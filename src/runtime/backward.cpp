#include "runtime/backward.h"

#include "runtime/exchange.h"

namespace pliant::runtime {
namespace {

void check_versions(const Tensors& saved, const std::vector<int64_t>& versions) {
  for (size_t i = 0; i < saved.size(); ++i) {
    TORCH_CHECK(version_of(saved[i]) == versions[i],
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: [",
                saved[i].toString(), " ", saved[i].sizes(), "] is at version ",
                version_of(saved[i]), "; expected version ", versions[i], " instead.");
  }
}

void make_plain(at::Tensor& tangent) {
  if (!tangent.defined()) return;
  if (tangent.is_sparse()) tangent = tangent.to_dense();
  if (tangent.is_neg() || tangent.is_conj() || tangent._is_zerotensor()) tangent = tangent.clone();
  TORCH_CHECK_NOT_IMPLEMENTED(is_plain(tangent),
                              "pliant: the backward of a compiled function takes plain CPU "
                              "gradients, but got one with ",
                              tangent.key_set());
}

/// The local parts of the tangents, if each is spread as its entrance expects.
std::optional<Tensors> local_tangents(const Stage& stage, Tensors tangents) {
  bool fit = true;
  for (size_t i = 0; i < tangents.size(); ++i) {
    at::Tensor& tangent = tangents[i];
    if (!tangent.defined()) continue;
    const auto& entrance = stage.entrances[i];
    if (entrance && entrance->sharding) {
      tangent = entrance->sharding->local_of(tangent);
    } else if (is_wrapper(tangent)) {
      tangent = tangent.clone();  // which is a plain tensor if it only awaits a collective
    }
    fit &= tangent.defined() && !is_wrapper(tangent);
  }
  return fit ? std::optional(std::move(tangents)) : std::nullopt;
}

at::Tensor global_gradient(const Link& exit, const Edge& edge, const at::Tensor& local) {
  const auto shape = edge.function->input_metadata(edge.input_nr).shape_as_dim_vector();
  const at::IntArrayRef sizes = c10::asIntArrayRefUnchecked(shape);
  return exit.sharding->wrap(local, sizes, dense_strides(sizes, exit.order));
}

}  // namespace

class Backward::Node final : public torch::autograd::Node {
 public:
  Node(std::shared_ptr<const Backward> backward, size_t stage,
       std::shared_ptr<const Context> context)
      : backward_(std::move(backward)), stage_(stage), context_(std::move(context)) {}

  /// An alias shares the version counter, and makes no cycle when an output is kept.
  void keep(const at::Tensor& tensor) {
    kept_.push_back(alias_of(tensor));
    versions_.push_back(version_of(tensor));
  }

  [[nodiscard]] std::string name() const override { return "PliantBackward"; }
  void will_release_variables() override { is_last_run_ = true; }
  void release_variables() override {
    const std::lock_guard lock(mutex_);
    kept_.clear();
    // A backward that keeps nothing may be run again, as in eager.
    context_ = std::make_shared<const Context>(Context{context_->numbers});
  }

 private:
  Tensors apply(Tensors&& tensors) override {
    if (std::ranges::none_of(tensors, &at::Tensor::defined)) return Tensors(num_outputs());
    // A rank that fell back runs eager's backward, outside any call. So nothing may be merged here.
    const exchange::Call call(0);
    exchange::commit();
    const Stage& stage = backward_->stages_[stage_];
    std::optional<Tensors> locals =
        at::GradMode::is_enabled() ? std::nullopt : local_tangents(stage, tensors);

    std::unique_lock lock(mutex_);
    TORCH_CHECK(kept_.size() == versions_.size(), torch::autograd::ERR_BACKWARD_TWICE);
    check_versions(kept_, versions_);
    const std::shared_ptr<const Context> context = context_;
    if (!locals) {
      lock.unlock();
      return backward_->run_from_tape(stage_, tensors, *context, next_edges());
    }
    tensors = std::move(*locals);
    std::ranges::for_each(tensors, make_plain);
    tensors.insert(tensors.end(), kept_.begin(), kept_.end());
    if (is_last_run_) kept_.clear();
    lock.unlock();

    std::vector<bool> wanted(num_outputs());
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
    Tensors gradients = backward_->run(stage.index, std::move(tensors), *context, wanted);
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (stage.exits[i].sharding && gradients[i].defined())
        gradients[i] = global_gradient(stage.exits[i], next_edge(i), gradients[i]);
    }
    return gradients;
  }

  std::shared_ptr<const Backward> backward_;
  size_t stage_;
  std::shared_ptr<const Context> context_;
  Tensors kept_;
  std::vector<int64_t> versions_;
  std::atomic<bool> is_last_run_ = false;
};

Backward::Backward(std::vector<passes::BackwardGraph> segments, std::vector<Stage> stages,
                   Tape tape, std::vector<ir::Expr> forward_symbols, CompileOptions options)
    : segments_(std::move(segments)),
      stages_(std::move(stages)),
      tape_(std::move(tape)),
      interface_{.given = std::move(forward_symbols), .conforms = true},
      options_(std::move(options)) {
  // Now, while a failure can still become a fallback.
  for (size_t i = 0; i < segments_.size(); ++i) std::ignore = whole(i);
}

std::vector<ir::Expr> Backward::numbers() const {
  std::vector<ir::Expr> list = interface_.given;
  for (const Stage& stage : stages_) {
    for (const auto& entrance : stage.entrances) {
      if (entrance) std::ranges::copy(entrance->sizes, std::back_inserter(list));
    }
  }
  return list;
}

std::vector<NodePtr> Backward::connect(Inputs inputs, Context context,
                                       const Forward& forward) const {
  if (!std::ranges::all_of(stages_, &Stage::is_callout)) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      const at::Tensor& input = *inputs[i];
      at::Tensor kept = forward.overwritten(i);
      if (!kept.defined()) kept = is_wrapper(input) ? input : alias_of(input);
      context.inputs.push_back(std::move(kept));
    }
    std::ranges::transform(context.inputs, std::back_inserter(context.versions), version_of);
    context.received = exchange::results();
    std::ranges::transform(context.received, std::back_inserter(context.received_versions),
                           version_of);
  }
  const auto shared = std::make_shared<const Context>(std::move(context));
  const int64_t* size = shared->numbers.data() + interface_.given.size();
  std::vector<NodePtr> nodes;
  for (const Stage& stage : stages_) {
    NodePtr node;
    if (stage.is_callout) {
      node = c10::make_intrusive<Callout>();
    } else {
      auto compiled = c10::make_intrusive<Node>(shared_from_this(), nodes.size(), shared);
      for (const auto [is_input, index] : segments_[stage.index].kept)
        is_input ? compiled->keep(*inputs[index]) : compiled->keep(forward.output(index));
      node = std::move(compiled);
    }
    for (const auto& entrance : stage.entrances) {
      if (!entrance) {
        node->add_input_metadata(torch::autograd::Node::undefined_input());
        continue;
      }
      const at::IntArrayRef sizes(size, entrance->sizes.size());
      size += sizes.size();
      const at::ScalarType type = to_torch(entrance->dtype);
      node->add_input_metadata(at::device(at::kCPU).dtype(type),
                               c10::fromIntArrayRefKnownNonNegative(sizes),
                               entrance->sharding != nullptr, false, type);
    }
    for (const Link& exit : stage.exits) {
      Edge edge;
      if (exit.kind == Link::Kind::Input)
        edge = torch::autograd::impl::gradient_edge(*inputs[exit.index]);
      if (exit.kind == Link::Kind::Stage) edge = Edge(nodes[exit.index], exit.entrance);
      node->add_next_edge(std::move(edge));
    }
    nodes.push_back(std::move(node));
  }
  return nodes;
}

const Plan& Backward::whole(size_t segment) const {
  return variant(segment, std::vector(segments_[segment].tangents.size(), true),
                 std::vector(segments_[segment].gradients.size(), true))
      .plan;
}

const Backward::Variant& Backward::variant(size_t segment, const std::vector<bool>& present,
                                           const std::vector<bool>& wanted) const {
  const std::lock_guard lock(mutex_);
  return variants_
      .try_emplace({segment, present, wanted}, segments_[segment], present, wanted, interface_,
                   options_)
      .first->second;
}

Tensors Backward::run(size_t segment, Tensors tensors, const Context& context,
                      const std::vector<bool>& wanted) const {
  std::vector<bool> present(segments_[segment].tangents.size());
  for (size_t i = 0; i < present.size(); ++i) present[i] = tensors[i].defined();
  std::vector<const at::Tensor*> inputs;
  for (const at::Tensor& tensor : tensors) inputs.push_back(&tensor);

  const auto& [yields, plan] = variant(segment, present, wanted);
  Frame frame;
  std::optional<Miss> miss = plan.enter(frame, inputs, context.numbers);
  frame.take_inputs();
  tensors.clear();
  if (!miss) miss = plan.run(frame);
  if (miss && miss->error) std::rethrow_exception(miss->error);
  TORCH_CHECK(!miss, "pliant: the backward met sizes that it was not captured for",
              miss->check != nullptr ? ": it needs " + to_string(miss->check->condition) : "");

  Tensors gradients(yields.size());
  for (size_t i = 0, next = 0; i < yields.size(); ++i) {
    if (yields[i]) gradients[i] = plan.output(frame, next++);
  }
  return gradients;
}

Tensors Backward::run_from_tape(size_t stage, const Tensors& tangents, const Context& context,
                                const std::vector<Edge>& exits) const {
  TORCH_CHECK(!context.inputs.empty(), torch::autograd::ERR_BACKWARD_TWICE);
  check_versions(context.inputs, context.versions);
  check_versions(context.received, context.received_versions);
  const auto evaluate = [&](ir::Expr e) {
    shape::Program program;
    std::vector<std::pair<shape::Register, int>> symbols;
    for_each_symbol(e, [&](ir::Expr symbol) {
      symbols.emplace_back(program.bind(symbol), symbol.term()->newest_symbol);
    });
    const shape::Register result = program.add(e);
    std::vector<int64_t> registers = program.initial();
    for (const auto& [into, number] : symbols) registers[into] = context.numbers[number];
    TORCH_CHECK(program.run(registers.data(), 0, program.size()),
                "pliant: a size does not fit 64 bits");
    return registers[result];
  };
  return tape_.differentiate({context.inputs, context.generator_state, context.received, evaluate},
                             stage, tangents, exits);
}

}  // namespace pliant::runtime
