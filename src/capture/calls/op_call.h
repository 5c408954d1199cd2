// One call of an operator, as a rule sees it.
#pragma once

#include "aten/operators.h"
#include "capture/record/recorder.h"

namespace pliant::capture {

class OpCall {
 public:
  OpCall(Recorder& recorder, const c10::OperatorHandle& op, Stack arguments);

  Recorder& recorder;
  Builder& builder;
  Facts& facts;
  const c10::OperatorHandle& op;

  /// Without the namespace, or the underscore of an in-place op: `add` for `aten::add_.Tensor`.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool is_in_place() const { return in_place_; }
  [[nodiscard]] const Stack& arguments() const { return arguments_; }
  [[nodiscard]] const c10::IValue& operator[](size_t i) const { return arguments_[i]; }
  [[nodiscard]] bool has(size_t i) const;
  /// The argument with this name, or None if there is no such thing.
  [[nodiscard]] c10::IValue named(std::string_view name) const;

  /// Whether an argument is a number, which may have been wrapped in a tensor.
  [[nodiscard]] bool is_number(size_t i) const {
    return !arguments_[i].isTensor() || Traced::of(arguments_[i].toTensor()) == nullptr;
  }
  [[nodiscard]] Expr number(size_t i) const { return number_of(arguments_[i]); }
  [[nodiscard]] Expr number_of(const c10::IValue& value) const;
  /// For an argument that eager converts to `dtype`, raising if it does not fit.
  [[nodiscard]] Expr fitting(size_t i, DType dtype) const;
  /// Whether an argument is a symbolic number that is not wrapped in a tensor.
  [[nodiscard]] bool is_symbolic(size_t i) const {
    return arguments_[i].isSymInt() || arguments_[i].isSymFloat();
  }
  [[nodiscard]] Sizes numbers(size_t i) const;
  [[nodiscard]] Traced& traced(size_t i) const;
  /// Declines if it is a number.
  [[nodiscard]] const at::Tensor& tensor(size_t i) const;
  /// A tensor, or a number as a value with no dimensions.
  [[nodiscard]] Val value(size_t i) const;
  [[nodiscard]] int dim(size_t i, size_t rank) const;
  /// Sorted. None, or an empty list, means all.
  [[nodiscard]] std::vector<int> dims(size_t i, size_t rank) const;

  /// The order that the `memory_format` argument asks of a result like the first argument.
  [[nodiscard]] ir::Order format_order() const;

  /// The GPU, if a tensor among the arguments is there.
  [[nodiscard]] ir::Device device() const;

  /// Whether an argument has one, or a result once the example has run.
  [[nodiscard]] bool has_opaque_dtype() const;
  /// The positions of the arguments that the op writes.
  [[nodiscard]] std::vector<size_t> written() const;
  /// Runs the op on the examples. That raises eager's errors, and shows what a rule must produce.
  void run_example();
  [[nodiscard]] const at::Tensor& example(size_t result = 0) const { return examples_.at(result); }
  [[nodiscard]] const Tensors& examples() const { return examples_; }
  /// As the op returns them, undefined ones included.
  [[nodiscard]] const Stack& example_results() const { return example_results_; }
  [[nodiscard]] DType dtype(size_t result = 0) const { return dtype_of(example(result)); }

  /// Yields the next result, in new memory with this order (contiguous if empty). For an in-place
  /// op, writes it to the first argument. Declines if it does not look like eager's.
  void yield(Val value, ir::Order order = {});
  /// Yields the next result as a view.
  void yield(Window window);
  void yield(at::Tensor traced);
  void forget_results() { results_.clear(); }
  /// The results yielded, arranged as the op returns them.
  [[nodiscard]] Stack results() const;

  /// Refuses a write that could meet its own operand in a way that depends on the order of
  /// elements.
  void separate_writes_from_reads() const;

 private:
  void separate(const Traced& target, const Traced& source, bool may_coincide) const;
  [[nodiscard]] c10::IValue example_of(const c10::IValue& value) const;
  void derive_strides(Traced& result);

  std::string name_;
  bool in_place_ = false;
  ir::ValueId first_value_;  // that this call adds
  Stack arguments_;
  Stack example_results_;
  Tensors examples_;  // the defined tensors among those
  Tensors results_;
  int operand_strides_ = -1;  // the step in UnitStrides that joins the operands'
};

/// A front end's parser fixes a symbolic number where an op's schema says `int` or `float`. So the
/// front end passes the number's value instead, and this puts the number back into the next call of
/// that op.
class SymbolicArgument {
 public:
  SymbolicArgument(std::string op, size_t position, Expr number);
  SymbolicArgument(const SymbolicArgument&) = delete;
  SymbolicArgument& operator=(const SymbolicArgument&) = delete;
  ~SymbolicArgument();

  /// If not, then the front end must fix the number after all.
  [[nodiscard]] bool was_taken() const { return was_taken_; }

 private:
  friend class OpCall;
  std::string op_;
  size_t position_;
  Expr number_;
  bool was_taken_ = false;
  SymbolicArgument* outer_;
};

/// An int or a float as an op's argument, symbolic unless it is a constant.
c10::IValue to_argument(const Recorder& recorder, Expr number);

/// Eager orders the result of many ops by rules of their own when an operand is not in row-major
/// order.
inline void require_usual_order(Val x) {
  if (x.builder->order(x) != ir::contiguous_order(x.rank())) throw Decline();
}

/// The entry for an op in a table of rules or handlers, or null.
template <class Table>
const typename Table::mapped_type* find_entry(const Table& table, const OpCall& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  if (!schema.name().starts_with("aten::") ||
      std::ranges::any_of(schema.arguments(), &c10::Argument::is_out))
    return nullptr;
  auto it = table.find(call.name() + "." + schema.overload_name());
  if (it == table.end()) it = table.find(call.name());
  return it == table.end() ? nullptr : &it->second;
}

}  // namespace pliant::capture
