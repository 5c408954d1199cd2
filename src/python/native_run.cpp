#include "python/native_run.h"

#include "python/function.h"
#include "python/hooks.h"
#include "python/observer/observer.h"

namespace pliant::python {
namespace {

thread_local NativeRun* innermost = nullptr;

// What `torch.compiler.disable` wraps a function in.
constexpr const char* kDisabled = "DisableContext.__call__.<locals>._fn";

handle module_call() {
  static const handle function =
      lookup(as_type(import_name("torch.nn", "Module")), "_wrapped_call_impl").inc_ref();
  return function;
}

}  // namespace

NativeRun::NativeRun(Options options)
    : options_(std::move(options)), outer_(std::exchange(innermost, this)) {
  if (options_.owner != nullptr) diversion_.emplace(module_call(), divert_module, divert_code);
}

NativeRun::~NativeRun() { innermost = outer_; }

NativeRun* NativeRun::active() {
  const bool is_active = innermost != nullptr && innermost->diversion_ &&
                         Observer::current() == nullptr &&
                         !innermost->diversion_->is_inside(kDisabled);
  return is_active ? innermost : nullptr;
}

object NativeRun::call_submodule(handle module, handle arguments, handle keywords) {
  std::vector<PyObject*> all = {module.ptr()};
  for (const handle argument : arguments) all.push_back(argument.ptr());
  const size_t positional = all.size();
  for (const auto& [name, argument] : py::reinterpret_borrow<py::dict>(keywords))
    all.push_back(argument.ptr());
  const object names =
      all.size() > positional ? tuple_of(&PyTuple_Type, keys_of(keywords)) : object();
  const Options& options = innermost->options_;
  const NativeRun none({});  // for whatever Python the plan runs
  return options.owner->function_for(module)->call(
      {module_call().ptr(), all.data(), positional, names.ptr()}, options.is_method);
}

object NativeRun::run_piece(handle piece) {
  Function* const owner = innermost != nullptr ? innermost->options_.owner : nullptr;
  const std::shared_ptr<Function> function =
      owner != nullptr ? owner->function_for(piece) : nullptr;
  try {
    if (!function || function->is_idle()) return piece();
    const NativeRun none({});
    return function->call({piece.ptr(), nullptr, 0, nullptr});
  } catch (const py::error_already_set& error) {
    if (error.type().ptr() != PyExc_NameError) throw;
    const object other = hooks.as_if_whole(error.value(), error.trace(), piece);
    if (other.is_none()) throw;
    py::set_error(py::type::of(other), other);
    throw py::error_already_set();
  }
}

/// Torch's function passes its arguments to `self._compiled_call_impl`, if there is one.
object NativeRun::divert_module(handle module) {
  if (innermost == nullptr || std::exchange(innermost->options_.entered, {}).is(module) ||
      active() == nullptr)
    return {};
  PyObject* (*const call)(PyObject*, PyObject*, PyObject*) = [](auto callee, auto arguments,
                                                                auto keywords) {
    return raising_in_python([&] {
      return call_submodule(callee, arguments, keywords != nullptr ? borrow(keywords) : py::dict());
    });
  };
  static PyMethodDef definition = {"call_submodule",
                                   reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)),
                                   METH_VARARGS | METH_KEYWORDS};
  static const handle name_space = import_name("types", "SimpleNamespace");
  return name_space(py::arg("_compiled_call_impl") =
                        steal(PyCFunction_New(&definition, module.ptr())));
}

object NativeRun::divert_code(handle code) {
  if (innermost == nullptr) return {};
  for (const auto& [original, split] : innermost->options_.splits) {
    if (original.is(code)) return active() != nullptr ? split : object();
  }
  return {};
}

void define_pieces(py::module_& module) {
  static PyMethodDef definition = {
      "run_piece",
      [](PyObject* /*self*/, PyObject* piece) {
        return raising_in_python([&] { return NativeRun::run_piece(piece); });
      },
      METH_O};
  module.attr("run_piece") = steal(PyCFunction_New(&definition, nullptr));
}

}  // namespace pliant::python
