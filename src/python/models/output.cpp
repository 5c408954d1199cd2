// Making strings, and sending them out: `print`, streams and logging. What is sent is
// deferred until after each run.
#include <regex>

#include "python/models/models.h"
#include "python/state/adopt.h"
#include "python/state/reads.h"
#include "python/state/texts.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

/// Keeps the result a text if it can, and else does what `otherwise` does.
Model formatting(const Model& otherwise) {
  return [otherwise](NativeCall& call) {
    const object function =
        call.is_bound ? as_object(&PyUnicode_Type).attr(call.name.c_str()) : borrow(call.callee);
    const object text =
        call.keywords.empty() ? make_text(call.state, function, call.operands) : object();
    return text ? text : otherwise(call);
  };
}

/// `str(x)` and `repr(x)`. A method that is written in Python may return a text.
object show(NativeCall& call) {
  if (call.size() != 1 || !call.keywords.empty() ||
      (call.name == "str" && as_type(call.callee) != &PyUnicode_Type))
    return exposing(Depth::All)(call);
  if (call.name == "str" && is_text(call[0])) return borrow(call[0]);
  if (object text = make_text(call.state, call.callee, call.operands)) return text;
  PyTypeObject* type = type_of(call[0]);
  const bool has_own_str = call.name == "str" && type->tp_str != PyBaseObject_Type.tp_str;
  const object method =
      read_class_attribute(call.state, type, py::str(has_own_str ? "__str__" : "__repr__"));
  if (!PyFunction_Check(method.ptr())) return exposing(Depth::All)(call);
  object result = follow_call(call.observer, method, call.operands, {});
  if (!PyUnicode_Check(result.ptr())) throw std::runtime_error("it shows itself as no string");
  return result;
}

void defer_method(NativeCall& call, handle receiver, handle name, const py::tuple& arguments) {
  static const handle call_method = import_name("pliant._shims.output", "call_method");
  pin(call.state, call_method);
  call.state.writes.defer(call_method, py::make_tuple(receiver, name) + arguments);
}

/// `write(text)` and `flush()` of a stream from outside.
object use_stream(NativeCall& call) {
  const bool writes = call.name == "write";
  if (!call.state.objects.knows(call[0]) || call.size() != (writes ? 2 : 1) ||
      (writes && !PyUnicode_Check(call[1].ptr())))
    refuse(call);
  defer_method(call, call[0], py::str(call.name), call.from(1));
  if (!writes) return py::none();
  const std::optional<Frame> caller = call.observer.frame(0);
  if (!caller || !caller->drops_result()) fix_text(call[1]);
  return py::int_(PyUnicode_GET_LENGTH(call[1].ptr()));
}

/// `defer(receiver, name, *arguments)`, for the shims. False if it must be called now, since its
/// state may be part of the program's.
object defer_if_opaque(NativeCall& call) {
  if (categorize(call[0]) != Category::Opaque) return py::bool_(false);
  if (!call.state.objects.knows(call[0])) refuse(call);
  defer_method(call, call[0], call[1], call.from(2));
  return py::bool_(true);
}

/// The file, the line and the function that are this many calls out from a logging call.
object logging_place(NativeCall& call) {
  static const std::string library = py::str(import_name("logging", "__file__"));
  int level = specialize(call[0]).cast<int>();
  py::tuple place = py::make_tuple("(unknown file)", 0, "(unknown function)");
  for (size_t i = 1; const std::optional<Frame> frame = call.observer.frame(i); ++i) {
    const handle file = frame->code()->co_filename;
    if (std::string(py::str(file)) == library) continue;
    place = py::make_tuple(file, frame->line(), handle(frame->code()->co_name));
    if (--level <= 0) break;
  }
  return std::move(place);
}

}  // namespace

void add_output_models(Models& models) {
  models["class.str"] = models["builtins.repr"] = show;
  models["str.join"] = models["builtins.format"] = formatting(exposing(Depth::All));
  // A field such as `{0.z}` reads an attribute out of the observer's sight.
  const auto without_fields = [](const Model& model) {
    return [model](NativeCall& call) {
      static const std::regex reaches_inside(R"(\{[^{}:!]*[.\[])");
      if (PyUnicode_Check(call[0].ptr()) &&
          std::regex_search(call[0].cast<std::string>(), reaches_inside))
        refuse(call);
      return model(call);
    };
  };
  models["str.format"] = without_fields(formatting(exposing(Depth::All)));
  models["str.format_map"] = without_fields(exposing(Depth::All));

  models["builtins.print"] = by_shim("pliant._shims.output", "print_later");
  for (const char* owner : {"_io.TextIOWrapper", "_io.StringIO"})
    models[std::string(owner) + ".write"] = use_stream;
  models["_io.TextIOWrapper.flush"] = models["_io._IOBase.flush"] = use_stream;

  models["pliant._C.defer"] = [](NativeCall& call) {
    call.state.writes.defer(call[0], call.from(1));
    return py::none();
  };
  models["pliant._C.defer_if_opaque"] = defer_if_opaque;
  models["pliant._C.logging_place"] = logging_place;
  models["pliant._C.snapshot"] = [](NativeCall& call) {
    const object copy = snapshot(call.state, call[0]);
    return copy ? copy : py::none();
  };
}

}  // namespace pliant::python
