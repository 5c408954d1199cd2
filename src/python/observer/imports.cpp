#include "python/observer/imports.h"

#include "python/state/adopt.h"
#include "python/state/exposure.h"
#include "python/state/reads.h"
#include "python/state/texts.h"

namespace pliant::python {
namespace {

object resolve(const std::string& name, handle package) {
  static const handle resolve_name = import_name("importlib.util", "resolve_name");
  try {
    return resolve_name(name, package ? package : py::none());
  } catch (const py::error_already_set&) {
    return {};
  }
}

}  // namespace

object name_imported_by(PythonState& state, Frame frame, handle name) {
  read_item(state, frame.builtins(), py::str("__import__"));
  return resolve(std::string(frame.peek(1).cast<size_t>(), '.') + name.cast<std::string>(),
                 get_item(frame.globals(), py::str("__package__")));
}

object name_passed_to(Frame frame) {
  const auto parameter = [&](int i, const char* name) {
    const bool is_named = i < frame.code()->co_argcount &&
                          PyUnicode_CompareWithASCIIString(
                              PyTuple_GET_ITEM(frame.code()->co_localsplusnames, i), name) == 0;
    return is_named ? frame.local(i) : handle();
  };
  const handle name = parameter(0, "name");
  if (!name || !PyUnicode_Check(name.ptr())) return {};
  fix_text(name);
  return resolve(name.cast<std::string>(), parameter(1, "package"));
}

void guard_import(PythonState& state, handle name) {
  const object modules = stand_in_of(state, PyImport_GetModuleDict());
  const std::string text = py::str(name);
  for (size_t end = 0; end != std::string::npos;) {  // each package on the way, and then the module
    end = text.find('.', end + 1);
    const py::str key(text.substr(0, end));
    const object module = read_item(state, modules, key);
    if (module.ptr() != get_item(PyImport_GetModuleDict(), key).ptr())
      throw capture::Refusal("it changes sys.modules, and then imports " + text);
    if (module) continue;
    static const handle system = import_name("sys", "__dict__");
    expose(state, read_item(state, stand_in_of(state, system), py::str("path")), Depth::Top);
    return;
  }
}

}  // namespace pliant::python
