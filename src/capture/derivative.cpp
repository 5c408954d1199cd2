#include "capture/derivative.h"

#include "capture/library.h"

namespace pliant::capture {
namespace {

class FormulaBackward final : public torch::autograd::Node {
 public:
  FormulaBackward(const Tensors& saved, Formula formula) : formula_(std::move(formula)) {
    for (const at::Tensor& tensor : saved) saved_.emplace_back(tensor, false);
  }

 private:
  Tensors apply(Tensors&& gradients) override {
    if (std::ranges::none_of(gradients, &at::Tensor::defined)) return Tensors(num_outputs());
    Tensors saved;
    for (const torch::autograd::SavedVariable& variable : saved_)
      saved.push_back(variable.unpack());
    std::vector<bool> wanted(num_outputs());
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
    return formula_(gradients, saved, wanted);
  }

  std::vector<torch::autograd::SavedVariable> saved_;
  Formula formula_;
};

/// Its operands are the op's, and then the gradient of each result in `outputs`.
class Rerun final : public runtime::Routine {
 public:
  Rerun(std::shared_ptr<const runtime::OperatorCall> call, std::vector<size_t> inputs,
        std::vector<size_t> outputs)
      : call_(std::move(call)), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {
    why = "its derivative is taken by running torch's op again";
  }

  /// Leaves a gradient undefined where autograd does.
  [[nodiscard]] Tensors gradients(Tensors operands, at::IntArrayRef numbers) const {
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    const c10::impl::ForceDispatchKeyGuard autograd(
        keys.included_, keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    const at::AutoGradMode mode(true);
    const Tensors tangents(operands.end() - std::ssize(outputs_), operands.end());
    for (at::Tensor& operand : operands) operand = runtime::alias_of(operand);
    Tensors leaves;
    for (const size_t i : inputs_) leaves.push_back(operands[i].requires_grad_());
    const Tensors all = call_->run(operands, numbers);
    Tensors results;
    for (const size_t i : outputs_) results.push_back(all[i]);
    // At some sizes an op returns a constant.
    if (!std::ranges::all_of(results, &at::Tensor::requires_grad)) return Tensors(leaves.size());
    Tensors found = torch::autograd::grad(results, leaves, tangents, false, false, true);
    for (at::Tensor& gradient : found) {
      if (gradient.defined()) gradient = gradient.resolve_conj().resolve_neg();
    }
    return found;
  }

  [[nodiscard]] Tensors run(Tensors operands, at::IntArrayRef numbers) const override {
    Tensors results = gradients(operands, numbers);
    for (size_t k = 0; k < results.size(); ++k) {
      const at::Tensor& input = operands[inputs_[k]];
      results[k] = results[k].defined() ? results[k].to_dense().contiguous()
                                        : at::zeros(input.sizes(), input.options());
    }
    return results;
  }

  [[nodiscard]] std::string print(std::span<const std::string> tensors,
                                  std::span<const std::string> numbers) const override {
    std::string text = "backward of " + call_->print(tensors, numbers);
    for (const std::string& tangent : tensors.last(outputs_.size())) text += " " + tangent;
    return text;
  }

 private:
  std::shared_ptr<const runtime::OperatorCall> call_;
  std::vector<size_t> inputs_;
  std::vector<size_t> outputs_;
};

/// Whether an op's derivative yields a gradient at all may depend on which operands are empty. That
/// is guarded if one is missing now, and else only where an empty operand leaves a result that is
/// not. The tangents follow the first `count` values.
void guard_empty_operands(Facts& facts, const std::vector<Val>& values, size_t count,
                          bool lacks_gradient) {
  std::vector<Expr> is_empty;
  for (const Val value : values) is_empty.push_back(eq(product(value.sizes()), 0));
  for (size_t i = 0; i < count && (lacks_gradient || count > 1); ++i)
    facts.guard(lacks_gradient ? is_empty[i] : is_empty[i] && !is_empty.back());
}

/// Gives the outputs a history that ends the capture if a backward comes to it.
void refuse_derivative(const Tensors& inputs, const Tensors& outputs, const std::string& op) {
  differentiate(inputs, outputs, {}, [op](auto&&...) -> Tensors {
    throw Refusal("it takes a second derivative of " + op);
  });
}

}  // namespace

bool needs_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled() &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

void differentiate(const Tensors& inputs, const Tensors& outputs, const Tensors& saved,
                   Formula formula) {
  if (std::ranges::none_of(inputs, needs_gradient)) return;
  const c10::intrusive_ptr<torch::autograd::Node> node =
      c10::make_intrusive<FormulaBackward>(saved, std::move(formula));
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  torch::autograd::set_history(outputs, node);
}

at::Tensor broadcast_to(Recorder& recorder, const at::Tensor& tensor, const Sizes& sizes) {
  const Sizes from = recorder.sizes_of(tensor);
  const Sizes to = recorder.facts().simplify(sizes);
  if (from == to) return tensor;
  const Traced& traced = *Traced::of(tensor);
  at::Tensor example;
  run_for_real(recorder, [&] { example = traced.example().expand(hints_of(to)); });
  const at::Tensor result = recorder.make_tensor(traced.window().broadcast(from, to), example);
  if (!result.is_inference())
    result.unsafeGetTensorImpl()->set_version_counter(traced.version_counter());
  differentiate(
      {tensor}, {result}, {},
      [&recorder, from, shape = traced.example().sizes().vec()](const Tensors& gradients, auto&&,
                                                                auto&&) {
        Traced& gradient = *Traced::of(gradients[0]);
        at::Tensor summed;
        run_for_real(recorder, [&] {
          summed = at::sum_to(gradient.example(), shape).clone(at::MemoryFormat::Contiguous);
        });
        const Val total = recorder.builder().sum_to(gradient.read(), from);
        Tensors sum = {recorder.make_tensor(
            recorder.window_on(recorder.builder().copy(total, total.dtype(), {})), summed)};
        differentiate(
            gradients, sum, {},
            [&recorder, to = gradient.window().sizes](const Tensors& second, auto&&, auto&&) {
              return Tensors{broadcast_to(recorder, second[0], to)};
            });
        return sum;
      });
  return result;
}

void differentiate_by_rerun(const Call& call, const Tensors& outputs) {
  const LibraryArguments split(call);
  const auto op = std::make_shared<runtime::OperatorCall>(call.op, split.arguments, split.written);
  Tensors differentiable;
  std::vector<size_t> positions;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].defined()) continue;
    differentiable.push_back(outputs[i]);
    positions.push_back(i);
  }
  // It keeps the operands' values as they are now, so a later write to one does no harm.
  Tensors snapshot;
  run_for_real(call.recorder, [&] {
    for (const at::Tensor& tensor : split.tensors)
      snapshot.push_back(Traced::of(tensor)->example().clone());
  });
  const auto formula = [&recorder = call.recorder, op, positions, snapshot, values = split.operands,
                        originals = split.tensors,
                        numbers = split.numbers](const Tensors& gradients, const Tensors& /*saved*/,
                                                 const std::vector<bool>& wanted) {
    Tensors examples = snapshot;
    std::vector<Val> operands = values;
    std::vector<size_t> present;
    for (size_t k = 0; k < gradients.size(); ++k) {
      if (!gradients[k].defined()) continue;
      present.push_back(positions[k]);
      examples.push_back(Traced::of(gradients[k])->example());
      operands.push_back(Traced::of(gradients[k])->read());
    }
    std::vector<size_t> inputs;
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) inputs.push_back(i);
    }
    Tensors found;
    run_for_real(recorder, [&] {
      found = Rerun(op, inputs, present).gradients(examples, hints_of(numbers));
    });
    std::vector<size_t> reached;
    std::vector<std::optional<Sizes>> sizes;
    Tensors results;
    for (size_t k = 0; k < inputs.size(); ++k) {
      if (!found[k].defined() && snapshot[inputs[k]].numel() > 0) continue;
      reached.push_back(inputs[k]);
      sizes.emplace_back(values[inputs[k]].sizes());
      run_for_real(recorder, [&] {
        results.push_back((found[k].defined() ? found[k] : snapshot[inputs[k]]).contiguous());
      });
    }
    guard_empty_operands(recorder.facts(), operands, values.size(), reached.size() < inputs.size());
    const std::vector<Val> roots = record_routine(
        recorder, "gradient", {std::make_shared<Rerun>(op, reached, present), numbers}, operands,
        results, sizes);
    Tensors all(wanted.size());
    for (size_t k = 0; k < reached.size(); ++k)
      all[reached[k]] = recorder.make_tensor(recorder.window_on(roots[k]), results[k]);
    Tensors causes = originals;
    causes.insert(causes.end(), gradients.begin(), gradients.end());
    if (at::GradMode::is_enabled()) refuse_derivative(causes, all, op->op().schema().name());
    return all;
  };
  differentiate(split.tensors, differentiable, {}, formula);
}

}  // namespace pliant::capture
