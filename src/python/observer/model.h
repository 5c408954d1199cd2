// A model stands for a function that is written in C. One with no model ends the capture.
#pragma once

#include "python/observer/calls.h"
#include "python/state/exposure.h"

namespace pliant::python {

struct NativeCall {
  Observer& observer;
  PythonState& state;
  handle callee;
  std::string owner;  // the module, or the class that defines the method
  std::string name;
  /// A method's receiver comes first here, whether or not the callee is bound to it.
  py::tuple operands;
  py::dict keywords;
  bool is_bound = false;

  [[nodiscard]] size_t size() const { return operands.size(); }
  handle operator[](size_t i) const {
    return i < size() ? PyTuple_GET_ITEM(operands.ptr(), i) : Py_None;
  }
  [[nodiscard]] py::tuple from(size_t first) const {
    return steal(
        PyTuple_GetSlice(operands.ptr(), static_cast<Py_ssize_t>(first), std::ssize(*this)));
  }

  /// Exposes the operands from `first` on, and the keywords.
  void expose(Depth depth, size_t first = 0) const {
    for (size_t i = first; i < size(); ++i) python::expose(state, (*this)[i], depth);
    for (const auto& [key, value] : keywords) python::expose(state, value, depth);
  }

  [[nodiscard]] object run() const {
    return call_plainly(callee, is_bound ? from(1) : operands, keywords);
  }
};

using Model = std::function<object(NativeCall&)>;
/// By `owner.name`, or by `owner.*` for the rest of an owner's functions.
using Models = std::unordered_map<std::string, Model>;

/// For a function that only stores or passes on its operands.
inline object just_run(NativeCall& call) { return call.run(); }

/// Runs the function after exposing its operands to this depth.
inline Model exposing(Depth depth) {
  return [depth](NativeCall& call) {
    call.expose(depth);
    return call.run();
  };
}

/// Runs a Python function in its place.
inline Model by_shim(const char* module, const char* name) {
  return [shim = import_name(module, name)](NativeCall& call) {
    return follow_call(call.observer, shim, call.operands, call.keywords);
  };
}

[[noreturn]] inline void refuse(const NativeCall& call) {
  const bool is_bare = call.owner.empty() || call.owner == "builtins" || call.owner == "class";
  std::string name = (is_bare ? "" : call.owner + ".") + call.name;
  if (call.name == "__call__")  // of a function's class, such as Cython's
    name = py::str(py::getattr(call[0], "__qualname__", py::str(name)));
  throw capture::Refusal("it calls `" + name + "`, whose effects cannot be followed");
}

/// What the observer runs in place of code that it cannot follow. The layers above it supply these
/// when the module is loaded.
struct Substitutes {
  const Models& (*models)();
  /// Whether it has dealt with a frame that is starting, which then runs unobserved.
  bool (*takes_frame)(Observer& observer, Frame frame);
  /// The function that a compiled one wraps, or null for anything else.
  object (*unwrap_compiled)(PythonState& state, handle callee);
  /// A dict from torch's Python functions and classes to their shims.
  handle shims;
  /// Likewise by the qualified name of their code. Such a shim gets the wrapper first.
  handle wrapper_shims;
};
inline Substitutes substitutes;

}  // namespace pliant::python
