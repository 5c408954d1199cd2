// Warnings, which are issued after each run: the program's own, and those of torch's C++.
#include "python/models/models.h"
#include "python/state/adopt.h"
#include "python/state/reads.h"
#include "python/state/texts.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

thread_local bool is_in_variance = false;

/// `(category, text, module, line)`: whether the filters may turn such a warning into an exception.
/// The last three are None where they are not known.
object may_be_error(const py::tuple& warning) {
  static const handle settings = import_name("warnings", "__dict__");
  const auto is_error = [](const object& action) { return action.equal(py::str("error")); };
  for (const object& entry : keys_of(object(settings["filters"]))) {
    const std::vector<object> filter = keys_of(entry);  // action, text, category, module, line
    bool is_certain = true;
    const auto fits = [&](handle pattern, const object& value) {
      if (!py::bool_(borrow(pattern))) return true;
      is_certain = is_certain && !value.is_none();
      if (value.is_none() || pattern.equal(value)) return true;
      return py::hasattr(pattern, "match") && !pattern.attr("match")(value).is_none();
    };
    if (PyType_IsSubtype(as_type(object(warning[0])), as_type(filter.at(2))) == 0 ||
        !fits(filter.at(1), warning[1]) || !fits(filter.at(3), warning[2]) ||
        !fits(filter.at(4), warning[3]))
      continue;
    if (is_error(filter[0]) || is_certain) return py::bool_(is_error(filter[0]));
  }
  return py::bool_(is_error(settings["defaultaction"]));
}

/// If a filter makes the warning an exception, the program must get that now.
void raise_if_error(PythonState& state, handle message, handle category,
                    std::optional<Frame> frame) {
  static const handle query =
      py::cpp_function([](const py::args& warning) { return may_be_error(warning); },
                       py::name("warnings.filters"))
          .release();
  const auto asks = [&](handle text) {
    const object module =
        frame ? read_item(state, frame->globals(), py::str("__name__")) : object();
    return read_query(state, query,
                      py::make_tuple(category, text, module ? module : py::none(),
                                     frame ? object(py::int_(frame->line())) : py::none()))
        .cast<bool>();
  };
  if (maker_of(message) && !asks(py::none())) return;
  fix_text(message);
  if (!asks(characters_of(message))) return;
  if (!frame) throw capture::Refusal("it warns of its caller, and a filter may raise that");
  PyErr_SetObject(category.ptr(), characters_of(message).ptr());
  throw py::error_already_set();
}

/// Has a warning issued from the line that is this many calls out. One of torch's own has a
/// condition.
void defer_warning(Observer& observer, handle message, handle category, size_t outwards,
                   std::optional<Expr> torchs = std::nullopt) {
  static const handle replay = import_name("pliant._shims.output", "warn_from");
  py::tuple place = py::make_tuple(py::none(), 0, py::none());
  size_t inside = 0;
  while (inside <= outwards && observer.frame(inside)) ++inside;
  if (const std::optional<Frame> frame = observer.frame(outwards))
    place = py::make_tuple(handle(frame->code()->co_filename), frame->line(), frame->globals());
  pin(observer.state(), replay);
  const py::tuple arguments = py::make_tuple(message, category, outwards + 1 - inside) + place;
  WriteLog& writes = observer.state().writes;
  torchs ? writes.defer_if(*torchs, replay, arguments) : writes.defer(replay, arguments);
}

object warn(NativeCall& call) {
  const auto argument = [&](size_t i, const char* name) {
    return i < call.size() ? borrow(call[i]) : call.keywords.attr("get")(name);
  };
  const object level = specialize(argument(2, "stacklevel"));
  const size_t outwards = level.is_none() ? 0 : std::max(level.cast<int>(), 1) - 1;
  const object message = argument(0, "message");
  object category = argument(1, "category");
  if (category.is_none()) category = borrow(PyExc_UserWarning);
  if (!PyUnicode_Check(message.ptr()) || !PyType_Check(category.ptr()) ||
      PyType_IsSubtype(as_type(category), as_type(PyExc_Warning)) == 0)
    refuse(call);
  raise_if_error(call.state, message, category, call.observer.frame(outwards));
  defer_warning(
      call.observer, message, category, outwards,
      call.observer.is_inside_torch() ? std::optional(Expr::boolean(true)) : std::nullopt);
  return py::none();
}

/// The correction that a call of `var` or one of its like asks for.
std::optional<Expr> correction_of(const NativeCall& call) {
  object given = call.keywords.attr("get")("correction", call.keywords.attr("get")("unbiased"));
  for (size_t i = 1; given.is_none() && i < std::min<size_t>(call.size(), 3); ++i) {
    if (PyBool_Check(call[i].ptr())) given = borrow(call[i]);
  }
  if (given.is_none() || PyBool_Check(given.ptr())) return given.ptr() == Py_False ? 0 : 1;
  return variable_expression_of(given);
}

/// These warn if there are too few elements, which differs from call to call, while their kernels
/// serve every size.
object variance(NativeCall& call, const Model& run_op) {
  capture::Recorder& recorder = call.observer.recorder();
  const std::optional<Expr> correction = correction_of(call);
  const bool was_in_variance = std::exchange(is_in_variance, true);
  const auto leave = c10::make_scope_exit([&] { is_in_variance = was_in_variance; });
  object result = run_op(call);
  const object input = call.size() > 0 ? borrow(call[0]) : call.keywords.attr("get")("input");
  const object output = PyTuple_Check(result.ptr()) ? keys_of(result).at(0) : result;
  if (!correction || !is_tensor(input) || !is_tensor(output) || recorder.checkpoints().is_open())
    return result;
  const auto count = [&](handle x) {
    return product(recorder.sizes_of(THPVariable_Unpack(x.ptr())));
  };
  const py::str message(call.name +
                        "(): degrees of freedom is <= 0. Correction should be strictly less than "
                        "the reduction factor (input numel divided by output numel).");
  defer_warning(call.observer, message, PyExc_UserWarning, 0,
                le(count(input), count(output) * *correction));
  return result;
}

}  // namespace

bool defer_warning_of_op(Observer& observer, Frame frame) {
  static const handle show = import_name("warnings", "_showwarnmsg");
  // Torch may call this as it unwinds, when an exception could only be printed.
  static const handle make = lookup(as_type(import_name("warnings", "WarningMessage")), "__init__");
  if (frame.function().is(make)) return true;
  if (!frame.function().is(show)) return false;
  // With these globals, that function passes its argument to `id` and does nothing else.
  static const handle silent =
      py::dict(py::arg("_showwarnmsg_impl") = import_name("builtins", "id"),
               py::arg("__builtins__") = py::module_::import("builtins"))
          .release();
  frame.set_namespaces(silent, frame.builtins());
  const py::str text(frame.local(0).attr("message"));
  if (!is_in_variance || !text.contains("degrees of freedom"))
    defer_warning(observer, text, frame.local(0).attr("category"), 0, Expr::boolean(true));
  return true;
}

void add_warning_models(Models& models) {
  models["_warnings.warn"] = warn;
  for (const std::string owner : {"torch._C._VariableFunctionsClass.", "torch._C.TensorBase."}) {
    for (const char* name : {"var", "std", "var_mean", "std_mean"}) {
      models[owner + name] = [run_op = models.at(owner + "*")](NativeCall& call) {
        return variance(call, run_op);
      };
    }
  }
}

}  // namespace pliant::python
