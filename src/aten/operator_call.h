// The things that a library call can run.
#pragma once

#include "ir/graph.h"
#include "transaction/undo.h"

namespace pliant::runtime {

using Tensors = std::vector<at::Tensor>;

class Routine : public ir::Callee {
 public:
  /// Never changes an operand that something else holds. Called below autograd.
  [[nodiscard]] virtual Tensors run(Tensors operands, at::IntArrayRef numbers) const = 0;

  /// As `run`, but an operand for which `in_place` holds is written where it is. `save` is
  /// told first what may change of it.
  [[nodiscard]] virtual Tensors run_in_place(Tensors operands, at::IntArrayRef numbers,
                                             const std::vector<bool>& /*in_place*/,
                                             const std::function<void(Region)>& /*save*/) const {
    return run(std::move(operands), numbers);
  }

  /// Why it is not part of a fused kernel.
  const char* why = "it is one of pliant's own routines";
};

/// A routine written as a C++ function.
class FunctionCall final : public Routine {
 public:
  using Function = std::function<Tensors(Tensors&, at::IntArrayRef)>;
  FunctionCall(std::string name, Function function)
      : name_(std::move(name)), function_(std::move(function)) {}

  [[nodiscard]] Tensors run(Tensors operands, at::IntArrayRef numbers) const override {
    return function_(operands, numbers);
  }
  [[nodiscard]] std::string print(std::span<const std::string> tensors,
                                  std::span<const std::string> numbers) const override;

 private:
  std::string name_;
  Function function_;
};

/// What a custom operator's kernel can see of the place that it is called from.
struct CallSite {
  bool autocast = at::autocast::is_autocast_enabled(at::kCPU);
  at::ScalarType autocast_dtype = at::autocast::get_autocast_dtype(at::kCPU);
  bool grad = at::GradMode::is_enabled();
  bool inference = c10::InferenceMode::is_enabled();

  /// Calls the operator in that state, still below autograd.
  void call(const c10::OperatorHandle& op, torch::jit::Stack& stack) const;
};

/// An argument of an operator, with holes for the node's tensors and numbers.
struct Argument {
  enum class Kind : uint8_t {
    Constant,
    Tensor,
    Number,
    WrappedNumber,
    Ints,
    Tensors,
    OptionalTensors,
    Scalars
  };
  Kind kind = Kind::Constant;
  c10::IValue constant;
  size_t index = 0;
  shape::Type type = shape::Type::Int;
  std::vector<Argument> items;
};

/// An operator of the dispatcher. Its results are the new contents of the operands that it writes,
/// and then the tensors that it returns besides.
class OperatorCall final : public Routine {
 public:
  OperatorCall(c10::OperatorHandle op, std::vector<Argument> arguments, std::vector<size_t> written)
      : op_(std::move(op)), arguments_(std::move(arguments)), written_(std::move(written)) {}

  [[nodiscard]] Tensors run(Tensors operands, at::IntArrayRef numbers) const override {
    return run_in_place(std::move(operands), numbers, {}, nullptr);
  }
  [[nodiscard]] Tensors run_in_place(Tensors operands, at::IntArrayRef numbers,
                                     const std::vector<bool>& in_place,
                                     const std::function<void(Region)>& save) const override;
  [[nodiscard]] std::span<const size_t> written() const override { return written_; }
  [[nodiscard]] bool draws_random_numbers() const override;
  [[nodiscard]] bool groups_heads() const override {
    return op_.schema().name() == "pliant::_attention";
  }
  [[nodiscard]] std::string print(std::span<const std::string> tensors,
                                  std::span<const std::string> numbers) const override;

  [[nodiscard]] const c10::OperatorHandle& op() const { return op_; }
  /// The operator's arguments, with the holes filled.
  [[nodiscard]] torch::jit::Stack arguments(const Tensors& operands, at::IntArrayRef numbers) const;

  /// False for a custom operator that is the first in its call to touch what it writes. Nothing
  /// before it could tell that its writes were left in place, and it does not run again.
  bool needs_undo = true;
  std::optional<CallSite> site;  // of a custom operator
  /// By operand, the order that its size-1 dimensions have in eager, if the op picks a format by
  /// it.
  std::vector<ir::Order> operand_orders;

 private:
  c10::OperatorHandle op_;
  std::vector<Argument> arguments_;
  std::vector<size_t> written_;  // positions among the operands
};

/// Calls `visit` on each defined tensor in a value, which may be a list.
void for_each_tensor(const c10::IValue& value, const std::function<void(const at::Tensor&)>& visit);

/// Replaces each of them.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change);

/// Whether an operator's schema says that it writes this argument.
bool is_written(const c10::Argument& argument);

/// A result with torch's lazy conjugation or negation carried out, unless it is a view.
at::Tensor resolved(const at::Tensor& result);

}  // namespace pliant::runtime
