#include "capture/autograd/derivative.h"

#include <ranges>

#include "aten/arguments.h"
#include "aten/devices.h"
#include "capture/autograd/autograd.h"
#include "capture/autograd/taping.h"
#include "runtime/autograd/rerun.h"

namespace pliant::capture {
namespace {

using torch::autograd::edge_list;

class FormulaBackward final : public torch::autograd::Node {
 public:
  explicit FormulaBackward(Formula formula) : formula_(std::move(formula)) {}

  /// To be called once the outputs have this history, so that saving one makes no cycle.
  void save(const Tensors& tensors) {
    for (const at::Tensor& tensor : tensors)
      saved_.emplace_back(tensor, tensor.defined() && tensor.grad_fn().get() == this);
  }

  void release_variables() override {
    saved_.clear();
    formula_ = nullptr;
  }

 private:
  Tensors apply(Tensors&& gradients) override {
    if (std::ranges::none_of(gradients, &at::Tensor::defined)) return Tensors(num_outputs());
    TORCH_CHECK(formula_, torch::autograd::ERR_BACKWARD_TWICE);
    Recorder& recorder = *Recorder::current();
    Tensors saved;
    for (const torch::autograd::SavedVariable& variable : saved_) {
      saved.push_back(variable.unpack(getptr()));
      if (recorder.facts().traces_backward()) recorder.autograd().taping.note_saved(saved.back());
    }
    std::vector<bool> wanted(num_outputs());
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
    return formula_(gradients, saved, wanted);
  }

  std::vector<torch::autograd::SavedVariable> saved_;
  Formula formula_;
};

void attach(edge_list edges, const Tensors& outputs, const Tensors& saved, Formula formula) {
  const auto node = aten::make_node<FormulaBackward>(std::move(formula));
  node->set_next_edges(std::move(edges));
  torch::autograd::set_history(outputs, node);
  node->save(saved);
}

/// As `differentiate`, for what is no op's result. On the tape it is the ATen op of this name.
void differentiate_as(Recorder& recorder, const char* name, Stack arguments,
                      const at::Tensor& output, const Tensors& saved, Formula formula) {
  Tensors inputs;
  for (const c10::IValue& argument : arguments)
    aten::for_each_tensor(argument, [&](const at::Tensor& x) { inputs.push_back(x); });
  if (std::ranges::none_of(inputs, needs_gradient)) return;
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  recorder.autograd().taping.record(OpCall(recorder, op, std::move(arguments)), [&] {
    attach(torch::autograd::collect_next_edges(inputs), {output}, saved, std::move(formula));
    return Stack{output};
  });
}

bool is_product(Recorder& recorder, const at::Tensor& tensor) {
  const ir::ValueId value = Traced::of(tensor)->window().memory->contents.id;
  for (const ir::Node& node : recorder.builder().graph().nodes | std::views::reverse) {
    if (!node.results.empty() && node.results[0] <= value) return node.is<ir::Matmul>();
  }
  return false;
}

/// That of an op on this tensor, if autocast is on.
std::optional<DType> autocast_dtype(const at::Tensor& tensor) {
  const ir::Autocast autocast = aten::autocast_of(aten::kind_of(tensor.device()));
  return autocast.is_on ? std::optional(autocast.dtype) : std::nullopt;
}

/// The products of eager's formula are cast if the backward runs under autocast.
Formula with_autocast(Formula formula) {
  return [formula = std::move(formula)](Tensors gradients, Tensors saved,
                                        const std::vector<bool>& wanted) {
    for (Tensors* list : {&gradients, &saved}) {
      for (at::Tensor& x : *list) {
        if (!x.defined() || x.scalar_type() == at::kDouble) continue;
        if (const std::optional<DType> lower = autocast_dtype(x)) x = x.to(aten::to_torch(*lower));
      }
    }
    return formula(gradients, saved, wanted);
  };
}

/// Whether an op's derivative yields a gradient at all may depend on which operands are empty. That
/// is guarded if one is missing now, and else only where an empty operand leaves a result that is
/// not.
void guard_empty_operands(Facts& facts, std::span<const Sizes> operands, const Sizes& result,
                          bool lacks_gradient) {
  if (!lacks_gradient && operands.size() == 1) return;
  for (const Sizes& sizes : operands) {
    const Expr is_empty = eq(product(sizes), 0);
    facts.guard(lacks_gradient ? is_empty : is_empty && !eq(product(result), 0));
  }
}

/// The derivative of a library call, as one more library call.
class RerunFormula {
 public:
  RerunFormula(const OpCall& call, const Stack& results, const Tensors& outputs)
      : recorder_(call.recorder) {
    const LibraryArguments split(call, false);
    ir::Gradient op{
        .op = split.op, .operands = split.tensors.size(), .numbers = split.numbers.size()};
    Tensors tensors = split.tensors;
    if (has_one_kernel(call.op)) {
      op.answer = aten::arrange_results(results, [&](const at::Tensor& result) {
        tensors.push_back(result);
        return tensors.size() - 1;
      });
    }
    std::vector<std::vector<int64_t>> hints;
    std::vector<bool> needs;
    for (const at::Tensor& tensor : tensors) {
      op.tensors.push_back({aten::from_torch(tensor.scalar_type()).value(),
                            static_cast<size_t>(tensor.dim()), aten::kind_of(tensor.device())});
      const Dims sizes = hints_of(sizes_.emplace_back(recorder_.sizes_of(tensor)));
      hints.emplace_back(sizes.begin(), sizes.end());
      needs.push_back(needs_gradient(tensor));
    }
    numbers_ = split.numbers;
    if (op.answer)
      run_for_real(recorder_, [&] {
        runtime::find_saved(op, hints, needs, hints_of(numbers_), recorder_.backends().devices());
      });

    for (size_t i = 0; i < tensors.size(); ++i) {
      if (!op.tensors[i].is_saved) {
        numbers_.insert(numbers_.end(), sizes_[i].begin(), sizes_[i].end());
      } else if (op.answer) {
        saved.push_back(tensors[i]);
      } else {
        Traced& traced = *Traced::of(tensors[i]);
        operands_.push_back(
            {tensors[i].tensor_data(), traced.read(), traced.window().memory->contents.id});
      }
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].defined()) positions_.push_back(i);
    }
    edges = torch::autograd::collect_next_edges(split.tensors);
    op_ = std::move(op);
  }

  Tensors operator()(const Tensors& gradients, const Tensors& unpacked,
                     const std::vector<bool>& wanted) const {
    Tensors examples;
    std::vector<Val> operands;
    const auto pass = [&](const at::Tensor& tensor, Val value) {
      examples.push_back(Traced::of(tensor)->example());
      operands.push_back(value);
    };
    for (const at::Tensor& tensor : unpacked) pass(tensor, Traced::of(tensor)->read());
    for (const auto& [tensor, value, memory] : operands_) {
      pass(tensor, value);
      if (recorder_.facts().traces_backward()) recorder_.autograd().taping.note_saved(memory);
    }
    std::vector<size_t> present;
    for (size_t k = 0; k < gradients.size(); ++k) {
      if (!gradients[k].defined()) continue;
      present.push_back(positions_[k]);
      pass(gradients[k], Traced::of(gradients[k])->read());
    }
    std::vector<size_t> inputs;
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) inputs.push_back(i);
    }
    ir::Gradient call = op_;
    call.inputs = inputs;
    call.outputs = present;
    call.autocast = autocast_dtype(examples.back());
    Tensors found;
    run_for_real(recorder_, [&] {
      found = runtime::take_gradients(call, examples, hints_of(numbers_),
                                      recorder_.backends().devices());
    });

    std::vector<size_t> reached;
    std::vector<std::optional<Sizes>> sizes;
    Tensors results;
    for (size_t k = 0; k < inputs.size(); ++k) {
      const size_t i = inputs[k];
      if (!found[k].defined() && product(sizes_[i]).hint() > 0) continue;
      if (found[k].defined() && found[k].layout() != at::kStrided)
        throw Refusal("the gradient of " + name() + " is sparse");
      reached.push_back(i);
      sizes.emplace_back(sizes_[i]);
      run_for_real(recorder_, [&] {
        results.push_back(
            found[k].defined()
                ? runtime::packed(found[k])
                : at::empty(hints_of(sizes_[i]),
                            examples.back().options().dtype(aten::to_torch(op_.tensors[i].dtype))));
      });
    }
    guard_empty_operands(recorder_.facts(), std::span(sizes_).first(op_.operands),
                         operands.back().sizes(), reached.size() < inputs.size());
    call.inputs = reached;
    const char* why = call.answer ? "it is torch's own derivative"
                                  : "its derivative is taken by running torch's op again";
    const std::vector<Val> roots =
        record_routine(recorder_, "gradient", ir::Library({std::move(call), why}, numbers_),
                       operands, results, sizes);
    Tensors all(wanted.size());
    for (size_t k = 0; k < reached.size(); ++k)
      all[reached[k]] = recorder_.make_tensor(recorder_.window_on(roots[k]), results[k]);
    if (at::GradMode::is_enabled()) refuse_derivative(gradients, all);
    return all;
  }

  edge_list edges;
  Tensors saved;  // for the node, which takes them

 private:
  /// One of an op that runs again. It is kept as it is now, so a later write to it does no harm.
  struct Operand {
    at::Tensor tensor;
    Val value;
    ir::ValueId memory;
  };

  [[nodiscard]] const std::string& name() const { return op_.op.name; }

  /// Gives the results a history that ends the capture if a backward comes to it.
  void refuse_derivative(const Tensors& gradients, const Tensors& results) const {
    edge_list causes = torch::autograd::collect_next_edges(gradients);
    causes.insert(causes.end(), edges.begin(), edges.end());
    attach(std::move(causes), results, {}, [op = name()](auto&&...) -> Tensors {
      throw Refusal("it takes a second derivative of " + op);
    });
  }

  Recorder& recorder_;
  ir::Gradient op_;           // with no inputs or outputs chosen
  std::vector<Sizes> sizes_;  // of its tensors
  Sizes numbers_;
  std::vector<Operand> operands_;
  std::vector<size_t> positions_;  // of the outputs among the results
};

}  // namespace

bool needs_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled() &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

void differentiate(const Tensors& inputs, const Tensors& outputs, const Tensors& saved,
                   Formula formula) {
  if (std::ranges::none_of(inputs, needs_gradient)) return;
  Recorder& recorder = *Recorder::current();
  if (inputs.size() == 2 && is_product(recorder, outputs[0])) {
    differentiate_as(recorder, "aten::matmul", {inputs[0], inputs[1]}, outputs[0], saved,
                     with_autocast(std::move(formula)));
  } else {
    attach(torch::autograd::collect_next_edges(inputs), outputs, saved, std::move(formula));
  }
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
  differentiate_as(
      recorder, "aten::expand", {tensor, recorder.sym_ints(to), false}, result, {},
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
        differentiate_as(
            recorder, "aten::sum_to_size", {gradients[0], recorder.sym_ints(from)}, sum[0], {},
            [&recorder, to = gradient.window().sizes](const Tensors& second, auto&&, auto&&) {
              return Tensors{broadcast_to(recorder, second[0], to)};
            });
        return sum;
      });
  return result;
}

void differentiate_by_rerun(const OpCall& call, const Tensors& outputs) {
  if (needs_own_node(call)) return;
  const auto give_history = [call, outputs](const Stack& results) {
    RerunFormula formula(call, results, outputs);
    Tensors differentiable;
    std::ranges::copy_if(outputs, std::back_inserter(differentiable), &at::Tensor::defined);
    const Tensors saved = std::exchange(formula.saved, {});
    edge_list edges = formula.edges;
    attach(std::move(edges), differentiable, saved, std::move(formula));
  };
  // A node may save a result that has no gradient, such as the indices of a sort.
  call.examples().empty() ? call.recorder.autograd().taping.when_op_returns(give_history)
                          : give_history(call.results());
}

}  // namespace pliant::capture
