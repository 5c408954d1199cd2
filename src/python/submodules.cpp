#include "python/submodules.h"

#include "python/function.h"
#include "python/observer/observer.h"

namespace pliant::python {
namespace {

thread_local SubmodulesInFallback* innermost = nullptr;

// What `torch.compiler.disable` wraps a function in.
constexpr const char* kDisabled = "DisableContext.__call__.<locals>._fn";

handle module_call() {
  static const handle function =
      lookup(as_type(import_name("torch.nn", "Module")), "_wrapped_call_impl").inc_ref();
  return function;
}

object call_submodule(Function& owner, handle module, handle arguments, handle keywords) {
  std::vector<PyObject*> all = {module.ptr()};
  for (const handle argument : arguments) all.push_back(argument.ptr());
  const size_t positional = all.size();
  for (const auto& [name, argument] : py::reinterpret_borrow<py::dict>(keywords))
    all.push_back(argument.ptr());
  const object names =
      all.size() > positional ? tuple_of(&PyTuple_Type, keys_of(keywords)) : object();
  const SubmodulesInFallback none(nullptr, {});  // for whatever Python the plan runs
  return owner.function_for(module)->call(
      {module_call().ptr(), all.data(), positional, names.ptr()});
}

}  // namespace

SubmodulesInFallback::SubmodulesInFallback(Function* owner, handle entered)
    : owner_(owner), entered_(entered), outer_(std::exchange(innermost, this)) {
  if (owner != nullptr) diversion_.emplace(module_call(), divert);
}

SubmodulesInFallback::~SubmodulesInFallback() { innermost = outer_; }

/// Torch's function passes its arguments to `self._compiled_call_impl`, if there is one.
object SubmodulesInFallback::divert(handle module) {
  SubmodulesInFallback* self = innermost;
  if (self == nullptr || !self->diversion_ || Observer::current() != nullptr ||
      std::exchange(self->entered_, {}).is(module) || self->diversion_->is_inside(kDisabled))
    return {};
  PyObject* (*const call)(PyObject*, PyObject*, PyObject*) = [](auto callee, auto arguments,
                                                                auto keywords) {
    return raising_in_python([&] {
      return call_submodule(*innermost->owner_, callee, arguments,
                            keywords != nullptr ? borrow(keywords) : py::dict());
    });
  };
  static PyMethodDef definition = {"call_submodule",
                                   reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)),
                                   METH_VARARGS | METH_KEYWORDS};
  static const handle name_space = import_name("types", "SimpleNamespace");
  return name_space(py::arg("_compiled_call_impl") =
                        steal(PyCFunction_New(&definition, module.ptr())));
}

}  // namespace pliant::python
