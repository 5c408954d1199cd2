// Symbolic ints and floats as Python objects. They subclass torch.SymInt and torch.SymFloat, so
// that torch's argument parser takes them, but they behave as int and float do: a comparison gives
// a bool and a guard, and whatever cannot stay symbolic fixes the number and goes on with that.
#pragma once

#include "capture/record/recorder.h"
#include "python/cpython/cpython.h"

namespace pliant::python {

using capture::Expr;

void define_numbers(py::module_& module);

bool is_symbolic(handle value);
/// The expression of a symbolic number, a bool, a float, or an int that fits 64 bits.
std::optional<Expr> expression_of(handle value);
/// Likewise, and also of a NumPy scalar that can be a variable.
std::optional<Expr> variable_expression_of(handle value);
/// A plain number if the expression is a constant.
object to_python(Expr e);
py::tuple to_python(const capture::Sizes& list);
/// The expressions of a sequence of integers. Refuses anything else.
capture::Sizes sizes_from(handle numbers);
/// A number that behaves as NumPy's scalars of this class do.
object to_numpy(Expr e, PyTypeObject* type);
/// A symbolic number's value in this call, with no guard. Anything else is returned as it is.
object example_of(handle value);
object plain_number(shape::Type type, int64_t bits);
/// A symbolic number's value in this call, under a guard. Anything else is returned as it is.
object specialize(handle value);

/// If this is the frame in which torch initialises a SymInt or SymFloat, makes that one of ours.
bool claim_number(PyCodeObject* code, handle self);

/// For torch's Python that expects its own symbolic numbers, and runs unobserved. While this lives,
/// the numbers that torch makes on this thread become ours, and ours have no hash, as torch's have
/// none.
class NumbersInTorch {
 public:
  NumbersInTorch();
  NumbersInTorch(const NumbersInTorch&) = delete;
  NumbersInTorch& operator=(const NumbersInTorch&) = delete;
  ~NumbersInTorch();

 private:
  TraceFunction claiming_;
};

/// `f(arguments)` for a function of the `math` module or a builtin, if it can stay symbolic.
object symbolic_call(std::string_view name, const py::tuple& arguments);

// For capture::Frontend.
c10::SymNode unwrap_node(const c10::SymNode& node);
c10::SymNode wrap_float_node(const c10::SymNode& node);
c10::SymNode node_behind(const at::Tensor& wrapped);

}  // namespace pliant::python
