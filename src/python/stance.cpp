#include "python/stance.h"

#include "python/cpython/cpython.h"

namespace pliant::python {

using driver::Stance;

namespace {

/// The stance cannot change unless one dict does: Dynamo's globals, or `sys.modules` before that.
struct Reading {
  PyObject* watched = nullptr;  // kept for good
  uint64_t version = 0;
  Stance stance = Stance::Default;
};

Reading read_stance() {
  PyObject* const modules = PyImport_GetModuleDict();
  PyObject* const dynamo = PyDict_GetItemString(modules, "torch._dynamo.eval_frame");
  if (dynamo == nullptr || !PyModule_Check(dynamo))
    return {Py_NewRef(modules), dict_version(modules)};
  PyObject* const globals = PyModule_GetDict(dynamo);
  Reading reading{Py_NewRef(globals), dict_version(globals)};
  if (const handle stance = PyDict_GetItemString(globals, "_stance")) {
    const auto name = stance.attr("stance").cast<std::string>();
    if (name == "force_eager") reading.stance = Stance::ForceEager;
    if (name == "eager_on_recompile") reading.stance = Stance::EagerOnRecompile;
    if (name == "fail_on_recompile") reading.stance = Stance::FailOnRecompile;
  }
  return reading;
}

}  // namespace

Stance current_stance() {
  static Reading last;  // guarded by the GIL
  if (last.watched == nullptr || dict_version(last.watched) != last.version) last = read_stance();
  return last.stance;
}

}  // namespace pliant::python
