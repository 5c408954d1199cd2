#include "python/numbers.h"

#include "python/objects.h"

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

/// Tries `symbolic` on the operands' expressions. Returns null if it gives nothing.
object attempt(const py::tuple& operands,
               const std::function<Result(const std::vector<Expr>&)>& symbolic) {
  std::vector<Expr> in;
  for (const handle operand : operands) {
    const Result e = expression_of(operand);
    if (!e) return {};
    in.push_back(e->type() == Type::Bool ? Expr(e->hint()) : *e);
  }
  try {
    const Result result = symbolic(in);
    return result ? to_python(*result) : object();
  } catch (const shape::Unrepresentable&) {
    return {};
  }
}

object call_plain(handle function, const py::tuple& operands) {
  py::tuple plain(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) plain[i] = specialize(operands[i]);
  return function(*plain);
}

class Methods {
 public:
  py::dict table;

  /// With no `symbolic`, the number is always fixed first.
  void binary(const std::string& name, handle plain, Result (*symbolic)(Expr, Expr) = nullptr,
              bool reflects = true) {
    for (const bool reflected : {false, true}) {
      if (reflected && !reflects) break;
      add((reflected ? "__r" : "__") + name + "__", [=](const py::args& arguments) {
        const handle other = arguments[1];
        if (!is_symbolic(other) && !PyLong_Check(other.ptr()) && !PyFloat_Check(other.ptr()) &&
            !PyComplex_Check(other.ptr())) {
          return borrow(Py_NotImplemented);
        }
        const py::tuple operands =
            reflected ? py::tuple(py::make_tuple(other, arguments[0])) : py::tuple(arguments);
        const object result =
            symbolic != nullptr && operands.size() == 2
                ? attempt(operands, [&](const auto& in) { return symbolic(in[0], in[1]); })
                : object();
        return result ? result : call_plain(plain, operands);
      });
    }
  }

  void unary(const std::string& name, handle plain,
             const std::function<Result(Expr)>& symbolic = nullptr) {
    add("__" + name + "__", [=](const py::args& arguments) {
      const object result =
          symbolic && arguments.size() == 1
              ? attempt(arguments, [&](const auto& in) { return symbolic(in[0]); })
              : object();
      return result ? result : call_plain(plain, arguments);
    });
  }

 private:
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
  m.binary("divmod", builtin("divmod"));
  for (const char* name : {"lshift", "rshift", "and", "or", "xor"})
    m.binary(name, op(("__" + std::string(name) + "__").c_str()));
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
  m.unary("round", builtin("round"), [](Expr a) { return whole(Kind::Round, a); });
  m.unary("invert", op("invert"));
  for (const char* name : {"int", "float", "repr", "str", "format"}) m.unary(name, builtin(name));
  m.unary("hash", builtin("hash"), [](Expr a) -> Result {
    if (numbers_in_torch > 0 && !a.is_constant()) throw py::type_error("unhashable type: SymInt");
    return std::nullopt;
  });
  m.binary("sym_min", builtin("min"), [](Expr a, Expr b) -> Result { return min(a, b); }, false);
  m.binary("sym_max", builtin("max"), [](Expr a, Expr b) -> Result { return max(a, b); }, false);
  m.unary("sym_float", builtin("float"), [](Expr a) { return to_float(a); });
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
  return type_of(value) == as_type(int_class) || type_of(value) == as_type(float_class);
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

object plain_number(Type type, int64_t bits) {
  if (type == Type::Bool) return py::bool_(bits != 0);
  return steal(type == Type::Int ? PyLong_FromLongLong(bits)
                                 : PyFloat_FromDouble(std::bit_cast<double>(bits)));
}

object to_python(Expr e) {
  if (e.is_constant()) return plain_number(e.type(), e.hint());
  const c10::SymNode node = Recorder::current()->node_of(e);
  object number = steal(PyBaseObject_Type.tp_new(as_type(is_int(e) ? int_class : float_class),
                                                 py::tuple().ptr(), nullptr));
  number.attr("node") = is_int(e) ? py::cast(node) : py::cast(NodeAdapter{node});
  return number;
}

object specialize(handle value) {
  return is_symbolic(value) ? to_python(static_cast<SizeNode&>(*node_of(value)).specialize())
                            : borrow(value);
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
  return attempt(arguments, [&](const std::vector<Expr>& in) -> Result {
    const Expr a = in[0];
    if ((name == "min" || name == "max") && in.size() > 1) {
      // The result has the type of whichever operand wins.
      const auto is_like_a = [&](handle x) {
        return !PyBool_Check(x.ptr()) && expression_of(x).value_or(0).type() == a.type();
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
