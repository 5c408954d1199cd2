#include "python/values/numbers.h"

#include "python/values/objects.h"

namespace pliant::python {
namespace {

using capture::Recorder;
using capture::SizeNode;
using shape::Kind;
using shape::Type;
using Result = std::optional<Expr>;

/// Torch takes a float's node only as a Python object, whose methods it calls by name.
struct NodeAdapter {
  c10::SymNode node;
};

handle int_class;
handle float_class;
thread_local int numbers_in_torch = 0;

/// A subclass of one of those two, which stands for a class of NumPy's.
struct NumpyKind {
  PyTypeObject* real;
  PyTypeObject* symbolic;
};
std::vector<NumpyKind> numpy_kinds;  // guarded by the GIL

/// The NumPy class that a number has or stands for, or null.
PyTypeObject* numpy_class_of(handle number) {
  const auto it = std::ranges::find(numpy_kinds, type_of(number), &NumpyKind::symbolic);
  if (it != numpy_kinds.end()) return it->real;
  return is_numpy_scalar(type_of(number)) ? type_of(number) : nullptr;
}

bool is_named(PyTypeObject* type, std::string_view name) { return type->tp_name == name; }

/// Whether it computes in 64 bits, as expressions do.
bool is_wide(handle number) {
  PyTypeObject* type = numpy_class_of(number);
  return type == nullptr || is_named(type, "numpy.float64") || is_named(type, "numpy.int64");
}

object make_number(Expr e, PyTypeObject* type) {
  const c10::SymNode node = Recorder::current()->node_of(e);
  object number = steal(PyBaseObject_Type.tp_new(type, py::tuple().ptr(), nullptr));
  number.attr("node") = e.type() == Type::Int ? py::cast(node) : py::cast(NodeAdapter{node});
  return number;
}

c10::SymNode node_of(handle number) {
  const object node = steal(PyObject_GenericGetAttr(number.ptr(), py::str("node").ptr()));
  return py::isinstance<NodeAdapter>(node) ? node.cast<NodeAdapter&>().node
                                           : node.cast<c10::SymNode>();
}

bool holds(Expr condition) {
  return condition.is_constant() ? condition.is_true()
                                 : Recorder::current()->facts().guard(condition);
}
bool is_int(Expr e) { return e.type() == Type::Int; }

/// Whether converting to a float loses nothing, as mixed comparisons and true division need.
bool is_exact(Expr e) {
  constexpr int64_t kLimit = int64_t{1} << 53;
  return !is_int(e) || holds(le(e, kLimit) && ge(e, -kLimit));
}

bool is_finite(Expr e) { return is_int(e) || holds(lt(abs(e), Expr::real(INFINITY))); }

// Each of these gives nothing where Python would raise, or would leave 64 bits.
Result true_divide(Expr a, Expr b) {
  if (holds(eq(b, 0)) || !is_exact(a) || !is_exact(b)) return std::nullopt;
  return float_op(Kind::FloatDiv, {a, b});
}

Result floor_divide(Expr a, Expr b) {
  return is_int(a) && is_int(b) && !holds(eq(b, 0)) ? Result(floordiv(a, b)) : std::nullopt;
}
Result modulo(Expr a, Expr b) {
  return is_int(a) && is_int(b) && !holds(eq(b, 0)) ? Result(mod(a, b)) : std::nullopt;
}

Result real_power(Expr a, Expr b) {
  if (!holds(gt(a, 0))) return std::nullopt;
  const Expr power = float_op(Kind::FloatPow, {a, b});
  return is_finite(power) ? Result(power) : std::nullopt;
}

Result power(Expr a, Expr b) {
  constexpr int64_t kLargestExponent = 8;
  if (!is_int(a) || !is_int(b)) return real_power(a, b);
  if (!b.is_constant() || b.hint() > kLargestExponent) return std::nullopt;
  return b.hint() < 0 ? real_power(a, b) : product(std::vector(b.hint(), a));
}

Result whole(Kind kind, Expr a) {
  if (is_int(a)) return a;
  return holds(lt(abs(a), Expr::real(0x1p62))) ? Result(float_op(kind, {a})) : std::nullopt;
}

template <Expr (*kCompare)(Expr, Expr)>
Result compare(Expr a, Expr b) {
  if (a.type() != b.type() && (!is_exact(a) || !is_exact(b))) return std::nullopt;
  return Expr::boolean(holds(kCompare(a, b)));
}

/// `round(n, digits)` of an integer, which takes halves to even.
Result round_to_digits(Expr n, Expr digits) {
  constexpr int64_t kMostDigits = 18;
  if (!is_int(n) || !is_int(digits) || !digits.is_constant() || digits.hint() < -kMostDigits)
    return std::nullopt;
  if (digits.hint() >= 0) return n;
  const Expr unit = product(std::vector<Expr>(-digits.hint(), 10));
  const Expr tie_break = mod(floordiv(n, unit), 2);
  return floordiv(n + floordiv(unit, 2) - 1 + tie_break, unit) * unit;
}

/// Two to the power of a constant that is small enough.
Result shift_factor(Expr a, Expr b) {
  constexpr int64_t kLargestShift = 62;
  const bool fits = is_int(a) && is_int(b) && b.is_constant() && b.hint() >= 0;
  return fits && b.hint() <= kLargestShift ? Result(int64_t{1} << b.hint()) : std::nullopt;
}
Result shift_left(Expr a, Expr b) {
  const Result factor = shift_factor(a, b);
  return factor ? Result(a * *factor) : std::nullopt;
}
Result shift_right(Expr a, Expr b) {
  const Result factor = shift_factor(a, b);
  return factor ? Result(floordiv(a, *factor)) : std::nullopt;
}

/// `a & mask`, where the mask keeps all the low bits or all the high ones.
Result bitwise_and(Expr a, Expr b) {
  if (a.is_constant()) std::swap(a, b);
  if (!is_int(a) || !is_int(b) || !b.is_constant()) return std::nullopt;
  const int64_t low_bits = b.hint() < 0 ? ~b.hint() : b.hint();
  if (low_bits == shape::Range::kHighest ||
      !std::has_single_bit(static_cast<uint64_t>(low_bits + 1)))
    return std::nullopt;
  return b.hint() < 0 ? floordiv(a, low_bits + 1) * (low_bits + 1) : mod(a, low_bits + 1);
}

/// Expressions take the largest int64 to bound every integer, which Python's can pass.
bool stays_below_highest(const std::vector<Expr>& operands) {
  constexpr int64_t kHighest = shape::Range::kHighest;
  return std::ranges::count(operands, Expr(kHighest)) == 0 ||
         std::ranges::all_of(operands, [](Expr e) {
           return !is_int(e) || e.is_constant() || e.kind() == Kind::Symbol ||
                  holds(le(floordiv(e, 2), kHighest / 2));
         });
}

object call_on(handle function, const py::tuple& operands, object (*convert)(handle)) {
  py::tuple plain(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) plain[i] = convert(operands[i]);
  return function(*plain);
}

/// Tries `symbolic` on the operands' expressions. Returns null if it gives nothing. `plain` does
/// the same to plain numbers, and tells the class of the result if some are NumPy's.
object attempt(const py::tuple& operands, handle plain,
               const std::function<Result(const std::vector<Expr>&)>& symbolic) {
  std::vector<Expr> in;
  bool has_numpy = false;
  for (const handle operand : operands) {
    const Result e = variable_expression_of(operand);
    if (!e || (plain && !is_wide(operand))) return {};
    has_numpy = has_numpy || numpy_class_of(operand) != nullptr;
    in.push_back(e->type() == Type::Bool ? Expr(e->hint()) : *e);
  }
  try {
    const Result result = stays_below_highest(in) ? symbolic(in) : std::nullopt;
    if (!result) return {};
    PyTypeObject* type =
        has_numpy && plain ? type_of(call_on(plain, operands, example_of)) : nullptr;
    return type != nullptr && is_numpy_scalar(type) ? to_numpy(*result, type) : to_python(*result);
  } catch (const shape::Unrepresentable&) {
    return {};
  }
}

class Methods {
 public:
  using Binary = Result (*)(Expr, Expr);

  py::dict table;

  /// With no `symbolic`, the number is always fixed first.
  void binary(const std::string& name, handle plain, Binary symbolic = nullptr,
              bool reflects = true) {
    binary(name, reflects, plain, [=](const py::tuple& operands) {
      return symbolic != nullptr ? attempt_binary(operands, plain, symbolic) : object();
    });
  }

  void division_with_remainder() {
    static const handle quotient_of = import_name("operator", "floordiv");
    static const handle remainder_of = import_name("operator", "mod");
    binary("divmod", true, import_name("builtins", "divmod"), [](const py::tuple& operands) {
      const object quotient = attempt_binary(operands, quotient_of, floor_divide);
      const object remainder = attempt_binary(operands, remainder_of, modulo);
      return quotient && remainder ? object(py::make_tuple(quotient, remainder)) : object();
    });
  }

  void rounding() {
    add("__round__", [plain = import_name("builtins", "round")](const py::args& arguments) {
      const object result = attempt(arguments, plain, [](const std::vector<Expr>& in) {
        return in.size() == 1 ? whole(Kind::Round, in[0]) : round_to_digits(in[0], in[1]);
      });
      return result ? result : call_on(plain, arguments, specialize);
    });
  }

  void unary(const std::string& name, handle plain,
             const std::function<Result(Expr)>& symbolic = nullptr) {
    add("__" + name + "__", [=](const py::args& arguments) {
      const object result =
          symbolic && arguments.size() == 1
              ? attempt(arguments, plain, [&](const auto& in) { return symbolic(in[0]); })
              : object();
      return result ? result : call_on(plain, arguments, specialize);
    });
  }

 private:
  static object attempt_binary(const py::tuple& operands, handle plain, Binary symbolic) {
    return attempt(operands, plain, [&](const auto& in) { return symbolic(in[0], in[1]); });
  }

  void binary(const std::string& name, bool reflects, handle plain,
              const std::function<object(const py::tuple&)>& symbolic) {
    for (const bool reflected : {false, true}) {
      if (reflected && !reflects) break;
      add((reflected ? "__r" : "__") + name + "__", [=](const py::args& arguments) {
        const handle other = arguments[1];
        if (!is_symbolic(other) && !PyLong_Check(other.ptr()) && !PyFloat_Check(other.ptr()) &&
            !PyComplex_Check(other.ptr()) && !is_numpy_scalar(type_of(other))) {
          return borrow(Py_NotImplemented);
        }
        const py::tuple operands =
            reflected ? py::tuple(py::make_tuple(other, arguments[0])) : py::tuple(arguments);
        const object result = operands.size() == 2 ? symbolic(operands) : object();
        return result ? result : call_on(plain, operands, specialize);
      });
    }
  }

  void add(const std::string& name, const std::function<object(const py::args&)>& method) {
    table[name.c_str()] = steal(PyInstanceMethod_New(
        py::cpp_function([method](const py::args& arguments) { return method(arguments); }).ptr()));
  }
};

py::dict number_methods() {
  const auto op = [](const char* name) { return import_name("operator", name); };
  const auto builtin = [](const char* name) { return import_name("builtins", name); };
  Methods m;
  m.binary("add", op("add"), [](Expr a, Expr b) -> Result { return a + b; });
  m.binary("sub", op("sub"), [](Expr a, Expr b) -> Result { return a - b; });
  m.binary("mul", op("mul"), [](Expr a, Expr b) -> Result { return a * b; });
  m.binary("truediv", op("truediv"), true_divide);
  m.binary("floordiv", op("floordiv"), floor_divide);
  m.binary("mod", op("mod"), modulo);
  m.binary("pow", builtin("pow"), power);
  m.division_with_remainder();
  m.binary("lshift", op("lshift"), shift_left);
  m.binary("rshift", op("rshift"), shift_right);
  m.binary("and", op("and_"), bitwise_and);
  m.binary("or", op("or_"));
  m.binary("xor", op("xor"));
  m.binary("eq", op("eq"), compare<shape::eq>, false);
  m.binary("ne", op("ne"), compare<shape::ne>, false);
  m.binary("lt", op("lt"), compare<shape::lt>, false);
  m.binary("le", op("le"), compare<shape::le>, false);
  m.binary("gt", op("gt"), compare<shape::gt>, false);
  m.binary("ge", op("ge"), compare<shape::ge>, false);
  m.unary("neg", op("neg"), [](Expr a) { return -a; });
  m.unary("pos", op("pos"), [](Expr a) { return a; });
  m.unary("abs", op("abs"), [](Expr a) { return abs(a); });
  m.unary("bool", builtin("bool"), [](Expr a) { return Expr::boolean(holds(ne(a, 0))); });
  m.unary("floor", import_name("math", "floor"), [](Expr a) { return whole(Kind::Floor, a); });
  m.unary("ceil", import_name("math", "ceil"), [](Expr a) { return whole(Kind::Ceil, a); });
  m.unary("trunc", import_name("math", "trunc"), [](Expr a) { return whole(Kind::Trunc, a); });
  m.rounding();
  m.unary("invert", op("invert"), [](Expr a) { return is_int(a) ? Result(-a - 1) : std::nullopt; });
  for (const char* name : {"int", "float", "repr", "str", "format"}) m.unary(name, builtin(name));
  m.unary("hash", builtin("hash"), [](Expr a) -> Result {
    if (numbers_in_torch > 0 && !a.is_constant()) throw py::type_error("unhashable type: SymInt");
    return std::nullopt;
  });
  m.binary("sym_min", builtin("min"), [](Expr a, Expr b) -> Result { return min(a, b); }, false);
  m.binary("sym_max", builtin("max"), [](Expr a, Expr b) -> Result { return max(a, b); }, false);
  m.unary("sym_float", builtin("float"), [](Expr a) { return to_float(a); });
  m.table["__array_ufunc__"] = py::none();  // so that NumPy's scalars leave an operation to these
  m.table["__slots__"] = py::tuple();
  m.table["__module__"] = "pliant";
  return m.table;
}

void define_adapter(py::module_& module) {
  using Impl = c10::SymNodeImpl;
  py::class_<NodeAdapter> adapter(module, "_Node");
  const auto forward = [&]<class R, class... Arguments>(const char* name,
                                                        R (Impl::*method)(Arguments...)) {
    adapter.def(name, [method](const NodeAdapter& self, Arguments... arguments) {
      if constexpr (std::is_same_v<R, c10::SymNode>) {
        return NodeAdapter{(*self.node.*method)(arguments...)};
      } else {
        return (*self.node.*method)(arguments...);
      }
    });
  };
#define PLIANT_FORWARD(name) forward(#name, &Impl::name)
  PLIANT_FORWARD(is_int), PLIANT_FORWARD(is_float), PLIANT_FORWARD(is_bool),
      PLIANT_FORWARD(has_hint), PLIANT_FORWARD(str);
  PLIANT_FORWARD(neg), PLIANT_FORWARD(sym_not), PLIANT_FORWARD(clone), PLIANT_FORWARD(bool_),
      PLIANT_FORWARD(wrap_float);
  PLIANT_FORWARD(wrap_bool), PLIANT_FORWARD(guard_float), PLIANT_FORWARD(guard_bool),
      PLIANT_FORWARD(expect_true);
  PLIANT_FORWARD(guard_or_false), PLIANT_FORWARD(guard_or_true),
      PLIANT_FORWARD(statically_known_true);
#undef PLIANT_FORWARD
  adapter.def("is_nested_int", [](const NodeAdapter&) { return false; });
  for (const auto& [name, method] : {std::pair("add", &Impl::add),
                                     {"sub", &Impl::sub},
                                     {"mul", &Impl::mul},
                                     {"truediv", &Impl::truediv},
                                     {"eq", &Impl::eq},
                                     {"ne", &Impl::ne},
                                     {"lt", &Impl::lt},
                                     {"le", &Impl::le},
                                     {"gt", &Impl::gt},
                                     {"ge", &Impl::ge},
                                     {"sym_and", &Impl::sym_and},
                                     {"sym_or", &Impl::sym_or}}) {
    adapter.def(name, [method = method](const NodeAdapter& a, const NodeAdapter& b) {
      return NodeAdapter{(*a.node.*method)(b.node)};
    });
  }
}

}  // namespace

void define_numbers(py::module_& module) {
  define_adapter(module);
  const auto subclass = [](const char* name, handle base, const py::dict& methods) {
    return as_object(&PyType_Type)(name, py::make_tuple(base), methods).release();
  };
  Methods ints{number_methods()};
  ints.unary("index", import_name("operator", "index"));
  int_class = subclass("int", torch::get_symint_class(), ints.table);
  float_class = subclass("float", torch::get_symfloat_class(), number_methods());
}

bool is_symbolic(handle value) {
  const auto is_ours = [](PyTypeObject* type) {
    return type == as_type(int_class) || type == as_type(float_class);
  };
  return is_ours(type_of(value)) || is_ours(type_of(value)->tp_base);
}

std::optional<Expr> expression_of(handle value) {
  if (is_symbolic(value)) return static_cast<SizeNode&>(*node_of(value)).expr();
  if (PyBool_Check(value.ptr())) return Expr::boolean(value.ptr() == Py_True);
  if (PyFloat_CheckExact(value.ptr())) return Expr::real(PyFloat_AS_DOUBLE(value.ptr()));
  if (!PyLong_CheckExact(value.ptr())) return std::nullopt;
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  return overflow == 0 ? Result(number) : std::nullopt;
}

std::optional<Expr> variable_expression_of(handle value) {
  PyTypeObject* type = type_of(value);
  if (!is_numpy_scalar(type)) return expression_of(value);
  if (is_named(type, "numpy.float64") || is_named(type, "numpy.float32"))
    return Expr::real(PyFloat_AsDouble(value.ptr()));
  if (is_named(type, "numpy.int64") || is_named(type, "numpy.int32"))
    return PyLong_AsLongLong(value.ptr());
  return std::nullopt;
}

object plain_number(Type type, int64_t bits) {
  if (type == Type::Bool) return py::bool_(bits != 0);
  return steal(type == Type::Int ? PyLong_FromLongLong(bits)
                                 : PyFloat_FromDouble(std::bit_cast<double>(bits)));
}

object to_python(Expr e) {
  if (e.is_constant()) return plain_number(e.type(), e.hint());
  return make_number(e, as_type(is_int(e) ? int_class : float_class));
}

py::tuple to_python(const capture::Sizes& list) {
  py::list items;
  for (const Expr e : list) items.append(to_python(Recorder::current()->facts().simplify(e)));
  return {items};
}

capture::Sizes sizes_from(handle numbers) {
  capture::Sizes sizes;
  for (const handle number : numbers) {
    const std::optional<Expr> e = expression_of(number);
    if (!e || !is_int(*e))
      throw capture::Refusal("a tensor has " + describe(number) + " as a size");
    sizes.push_back(*e);
  }
  return sizes;
}

object to_numpy(Expr e, PyTypeObject* type) {
  if (e.is_constant()) return as_object(type)(to_python(e));
  if (std::ranges::count(numpy_kinds, type, &NumpyKind::real) == 0) {
    const Untraced untraced;
    const handle base = is_int(e) ? int_class : float_class;
    const py::dict methods(py::arg("__slots__") = py::tuple(), py::arg("__module__") = "pliant");
    object symbolic = as_object(&PyType_Type)(type->tp_name, py::make_tuple(base), methods);
    numpy_kinds.push_back({type, as_type(symbolic.release())});
  }
  return make_number(e, std::ranges::find(numpy_kinds, type, &NumpyKind::real)->symbolic);
}

object example_of(handle value) {
  if (!is_symbolic(value)) return borrow(value);
  const Expr e = static_cast<SizeNode&>(*node_of(value)).expr();
  const object plain = plain_number(e.type(), e.hint());
  return numpy_class_of(value) != nullptr ? as_object(numpy_class_of(value))(plain) : plain;
}

object specialize(handle value) {
  if (is_symbolic(value)) std::ignore = static_cast<SizeNode&>(*node_of(value)).specialize();
  return example_of(value);
}

bool claim_number(PyCodeObject* code, handle self) {
  static const auto initializer = [](handle type) {
    return PyFunction_GET_CODE(lookup(as_type(type), "__init__").ptr());
  };
  static const std::array codes = {initializer(torch::get_symint_class()),
                                   initializer(torch::get_symfloat_class())};
  const auto* it = std::ranges::find(codes, reinterpret_cast<PyObject*>(code));
  if (it != codes.end()) self.attr("__class__") = it == codes.begin() ? int_class : float_class;
  return it != codes.end();
}

NumbersInTorch::NumbersInTorch()
    : claiming_([](PyObject*, PyFrameObject* raw, int event, PyObject*) {
        if (event != PyTrace_CALL) return 0;
        const Frame frame(raw);
        frame.trace_instructions(false);
        if (frame.code()->co_argcount > 0 && !frame.generator())
          claim_number(frame.code(), frame.local(0));
        return 0;
      }) {
  ++numbers_in_torch;
}

NumbersInTorch::~NumbersInTorch() { --numbers_in_torch; }

object symbolic_call(std::string_view name, const py::tuple& arguments) {
  if (std::ranges::none_of(std::span(PySequence_Fast_ITEMS(arguments.ptr()), arguments.size()),
                           is_symbolic))
    return {};
  static const handle either = import_name("builtins", "min");
  const bool picks = name == "min" || name == "max";  // the others give Python's own numbers
  return attempt(arguments, picks ? either : handle(), [&](const std::vector<Expr>& in) -> Result {
    const Expr a = in[0];
    if (picks && in.size() > 1) {
      // The result has the type of whichever operand wins.
      const auto is_like_a = [&](handle x) {
        return type_of(example_of(x)) == type_of(example_of(arguments[0]));
      };
      if (!std::ranges::all_of(std::span(PySequence_Fast_ITEMS(arguments.ptr()), arguments.size()),
                               is_like_a))
        return std::nullopt;
      return std::accumulate(in.begin() + 1, in.end(), a, name == "min" ? shape::min : shape::max);
    }
    if (name == "pow" && in.size() == 2) return real_power(a, in[1]);
    if (in.size() != 1) return std::nullopt;
    if (name == "int") return whole(Kind::Trunc, a);
    if (name == "float") return to_float(a);
    if (name == "isnan") return Expr::boolean(!holds(eq(a, a)));
    if (name == "isfinite") return Expr::boolean(is_finite(a));
    if (name == "isinf") return Expr::boolean(holds(eq(a, a)) && !is_finite(a));
    if (name == "index" && is_int(a)) return a;
    if (name == "sqrt" && holds(ge(a, 0))) return float_op(Kind::FloatSqrt, {a});
    if (name == "log" && holds(gt(a, 0))) return float_op(Kind::FloatLog, {a});
    if ((name == "sin" || name == "cos") && is_finite(a))
      return float_op(name == "sin" ? Kind::FloatSin : Kind::FloatCos, {a});
    if (name == "exp" && is_finite(float_op(Kind::FloatExp, {a})))
      return float_op(Kind::FloatExp, {a});
    return std::nullopt;
  });
}

c10::SymNode unwrap_node(const c10::SymNode& node) {
  auto* foreign = dynamic_cast<torch::impl::PythonSymNodeImpl*>(node.get());
  const py::gil_scoped_acquire gil;
  if (foreign == nullptr || !py::isinstance<NodeAdapter>(foreign->getPyObj())) return {};
  return foreign->getPyObj().cast<NodeAdapter&>().node;
}

c10::SymNode wrap_float_node(const c10::SymNode& node) {
  const py::gil_scoped_acquire gil;
  return c10::make_intrusive<torch::impl::PythonSymNodeImpl>(py::cast(NodeAdapter{node}));
}

c10::SymNode node_behind(const at::Tensor& wrapped) {
  // For `x * n` torch passes a placeholder, with `n` in an attribute of its Python object.
  PyObject* owner = wrapped.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (owner == nullptr) return {};
  const py::gil_scoped_acquire gil;
  PyObject* attributes = existing_dict(owner);
  const handle number =
      attributes != nullptr ? get_item(attributes, py::str("_wrapped_number")) : handle();
  return number ? node_of(number) : c10::SymNode();
}

}  // namespace pliant::python
