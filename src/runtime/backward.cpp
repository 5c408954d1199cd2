#include "runtime/backward.h"

namespace pliant::runtime {
namespace {

class CompiledBackward final : public torch::autograd::Node {
 public:
  CompiledBackward(std::shared_ptr<const Backward> backward, const Tensors& saved,
                   std::vector<int64_t> symbols)
      : backward_(std::move(backward)), symbols_(std::move(symbols)) {
    // An alias shares the version counter, and makes no cycle when an output is saved.
    for (const at::Tensor& tensor : saved) {
      saved_.push_back(alias_of(tensor));
      versions_.push_back(version_of(tensor));
    }
  }

  [[nodiscard]] std::string name() const override { return "PliantBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    saved_.clear();
  }

 private:
  static int64_t version_of(const at::Tensor& tensor) {
    return tensor.is_inference() ? 0 : tensor._version();
  }

  Tensors unpack() {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(saved_.size() == versions_.size(),
                "Trying to backward through the graph a second time, but its saved tensors were "
                "freed. Specify "
                "retain_graph=True in the first backward.");
    for (size_t i = 0; i < saved_.size(); ++i) {
      TORCH_CHECK(version_of(saved_[i]) == versions_[i],
                  "one of the variables needed for gradient computation has been modified by an "
                  "inplace operation: [",
                  saved_[i].toString(), " ", saved_[i].sizes(), "] is at version ",
                  version_of(saved_[i]), "; expected version ", versions_[i], " instead.");
    }
    return saved_;
  }

  Tensors apply(Tensors&& tangents) override {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !at::GradMode::is_enabled(),
        "pliant: create_graph=True is not supported through a compiled function. Call the "
        "original function where you need higher derivatives.");
    std::vector<bool> wanted(num_outputs());
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
    for (at::Tensor& tangent : tangents) {
      if (!tangent.defined()) continue;
      if (tangent.is_sparse()) tangent = tangent.to_dense();
      if (tangent.is_neg() || tangent._is_zerotensor()) tangent = tangent.clone();
      TORCH_CHECK_NOT_IMPLEMENTED(is_plain(tangent),
                                  "pliant: the backward of a compiled function takes plain CPU "
                                  "gradients, but got one with ",
                                  tangent.key_set());
    }
    return backward_->run(std::move(tangents), unpack(), symbols_, wanted);
  }

  std::shared_ptr<const Backward> backward_;
  std::vector<int64_t> symbols_;
  Tensors saved_;
  std::vector<int64_t> versions_;
};

}  // namespace

Backward::Backward(passes::Partition parts, std::vector<ir::Expr> forward_symbols,
                   CompileOptions options)
    : parts_(std::move(parts)),
      interface_{.given = std::move(forward_symbols), .conforms = true},
      options_(std::move(options)),
      whole_(&variant(std::vector(parts_.tangents.size(), true),
                      std::vector(parts_.gradients.size(), true))) {}

const Backward::Variant& Backward::variant(const std::vector<bool>& present,
                                           const std::vector<bool>& wanted) const {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Variant>& found = variants_[{present, wanted}];
  if (!found) {
    std::vector<bool> yields = wanted;
    ir::Graph graph = specialize_backward(parts_, present, yields);
    found.reset(new Variant{std::move(yields), Plan(std::move(graph), interface_,
                                                    options_)});  // NOLINT(modernize-make-unique)
  }
  return *found;
}

Tensors Backward::run(Tensors tangents, const Tensors& saved, at::IntArrayRef symbols,
                      const std::vector<bool>& wanted) const {
  std::vector<bool> present;
  std::vector<const at::Tensor*> inputs;
  for (const at::Tensor& tangent : tangents) {
    present.push_back(tangent.defined());
    inputs.push_back(&tangent);
  }
  for (const at::Tensor& tensor : saved) inputs.push_back(&tensor);
  const auto& [yields, plan] = variant(present, wanted);
  Frame frame;
  std::optional<Miss> miss = plan.enter(frame, inputs, symbols);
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

void attach_backward(std::shared_ptr<const Backward> backward, const Tensors& inputs,
                     const Tensors& outputs, const Tensors& saved, std::vector<int64_t> symbols) {
  const c10::intrusive_ptr<torch::autograd::Node> node =
      c10::make_intrusive<CompiledBackward>(std::move(backward), saved, std::move(symbols));
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  torch::autograd::set_history(outputs, node);
}

}  // namespace pliant::runtime
