#include "python/observer/calls.h"

#include "python/observer/model.h"
#include "python/state/adopt.h"
#include "python/state/exposure.h"
#include "python/state/identity.h"
#include "python/state/reads.h"
#include "python/state/tensor_kind.h"
#include "python/state/texts.h"
#include "python/values/numbers.h"
#include "python/values/overrides.h"

namespace pliant::python {
namespace {

using capture::Refusal;

py::tuple prepend(handle first, const py::tuple& rest) { return py::make_tuple(first) + rest; }

void note_question(const NativeCall& call) {
  if (!call.owner.starts_with("torch")) return;
  // Torch returns a contiguous tensor as it is, with no op for a handler to see.
  if (call.name == "contiguous" && is_tensor(call[0])) {
    if (const capture::Traced* traced = capture::Traced::of(THPVariable_Unpack(call[0].ptr())))
      traced->window().memory->is_reshaped = true;
  }
  if (call.observer.is_inside_torch()) return;
  const auto is_one_of = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, call.name) > 0;
  };
  Questions& asked = call.state.asked;
  asked.of_strides |= is_one_of({"stride", "is_contiguous", "storage_offset"}) ||
                      (call.name == "to" && call.keywords.contains("memory_format"));
  asked.of_autograd |= is_one_of({"is_grad_enabled", "is_inference_mode_enabled", "is_inference"});
}

object run_model(NativeCall call) {
  note_question(call);
  const Models& models = substitutes.models();
  auto it = models.find(call.owner + "." + call.name);
  if (it == models.end()) it = models.find(call.owner + ".*");
  if (it == models.end()) refuse(call);
  try {
    return it->second(call);
  } catch (const py::error_already_set& error) {
    // Whether an op's warning is an exception depends on filters that no guard holds.
    if (error.matches(PyExc_Warning) && call.owner.starts_with("torch._C."))
      throw std::runtime_error(py::str(error.value()).cast<std::string>());
    throw;
  }
}

/// The class in which a bound method is defined.
PyTypeObject* definer_of(handle receiver, const char* name) {
  PyTypeObject* type = PyType_Check(receiver.ptr()) && lookup(as_type(receiver), name)
                           ? as_type(receiver)
                           : type_of(receiver);
  for (const object& base : keys_of(type->tp_mro)) {
    const handle found = get_item(own_attributes(as_type(base)), py::str(name));
    if (found && categorize(found) == Category::Routine && !PyFunction_Check(found.ptr()))
      return as_type(base);
  }
  return type;
}

object call_builtin(Observer& observer, handle callee, const py::tuple& arguments,
                    const py::dict& keywords) {
  const auto* function = reinterpret_cast<PyCFunctionObject*>(callee.ptr());
  NativeCall call{observer,  observer.state(), callee, "", function->m_ml->ml_name,
                  arguments, keywords};
  const handle self = function->m_self;
  if (self && PyModule_Check(self.ptr())) {
    call.owner = py::str(self.attr("__name__"));
  } else if (self && std::string_view(type_of(self)->tp_name).starts_with("pybind11")) {
    call.owner = py::str(callee.attr("__module__"));
  } else if (self) {
    call.owner = definer_of(self, function->m_ml->ml_name)->tp_name;
    call.is_bound = !PyType_Check(self.ptr()) || call.owner == "type";
    if (call.is_bound) call.operands = prepend(self, arguments);
  }
  return run_model(std::move(call));
}

object call_descriptor(Observer& observer, handle descriptor, const py::tuple& arguments,
                       const py::dict& keywords) {
  // As in `Tensor.sum(x)`, which would check the type of `x` first.
  if (!arguments.empty() && is_tensor_proxy(arguments[0]) &&
      PyDescr_TYPE(descriptor.ptr()) == as_type(THPVariableClass)->tp_base)
    return follow_call(observer, arguments[0].attr("__torch_function__"),
                       py::make_tuple(descriptor, py::none(), arguments, keywords), {});
  return run_model({observer, observer.state(), descriptor, PyDescr_TYPE(descriptor.ptr())->tp_name,
                    py::str(PyDescr_NAME(descriptor.ptr())), arguments, keywords});
}

object instantiate(Observer& observer, handle callee, const py::tuple& arguments,
                   const py::dict& keywords) {
  PyTypeObject* type = as_type(callee);
  PyTypeObject* base = native_base(type);
  NativeCall call{observer, observer.state(), callee, "class", base->tp_name, arguments, keywords};
  if (const ValueClass* value_class = find_value_class(type);
      value_class != nullptr && !value_class->is_made_with_effects) {
    static const handle ask = import_name("pliant._C", "ask");
    return follow_call(observer, ask, py::make_tuple(callee, arguments, keywords), {});
  }
  if (base != type) {
    pin(observer.state(), callee);
    if (PyFunction_Check(lookup(type, "__del__") ? lookup(type, "__del__").ptr() : Py_None)) {
      throw Refusal(std::string("it makes a ") + type->tp_name + ", which has a __del__");
    }
    // The observer will see whatever these pass on to the base class.
    const bool initializes_itself = PyFunction_Check(lookup(type, "__init__").ptr());
    const bool makes_itself = Py_IS_TYPE(lookup(type, "__new__").ptr(), &PyStaticMethod_Type);
    if (makes_itself && PyType_IsSubtype(type, as_type(THPVariableClass)) != 0) return call.run();
    if (base == &PyBaseObject_Type ||
        (initializes_itself && (PyType_IsSubtype(base, &PyDict_Type) != 0 || base == &PyList_Type)))
      return call.run();
    if (base == &PyTuple_Type && !PyCFunction_Check(lookup(type, "__new__").ptr()))
      return call.run();
  }
  if (PyExceptionClass_Check(callee.ptr())) return call.run();
  if (PyType_IsSubtype(base, &PyTuple_Type) != 0) call.name = "tuple";
  return run_model(std::move(call));
}

object call_partial(Observer& observer, handle partial, const py::tuple& arguments,
                    const py::dict& keywords) {
  const auto part = [&](const char* name) {
    const Swap swap = before_attribute_read(observer.state(), partial, py::str(name), true);
    return swap.apply(partial.attr(name));
  };
  const object stored = part("keywords");
  open_container(observer.state(), stored);
  py::dict merged = steal(PyDict_Copy(stored.ptr()));
  check(PyDict_Update(merged.ptr(), keywords.ptr()));
  return follow_call(observer, part("func"), part("args") + arguments, merged);
}

/// An operator's Python, on either side of the dispatcher, is part of the operator.
bool is_operator(handle callee) {
  static const std::array classes = {import_name("torch._ops", "OpOverload"),
                                     import_name("torch._ops", "OpOverloadPacket"),
                                     import_name("torch.library", "CustomOpDef")};
  return std::ranges::any_of(classes, [&](handle type) { return is_a(callee, as_type(type)); });
}

/// The trace holds for as long as the cache has this entry. Each run then looks it up again, which
/// decides what the cache drops next.
object call_cached(Observer& observer, handle function, const py::tuple& arguments,
                   const py::dict& keywords) {
  static const handle call_with = import_name("pliant._shims.output", "call_with");
  const LruCache cache(function);
  PythonState& state = observer.state();
  const auto refuse = [&] {
    return Refusal("it calls " + std::string(py::str(function.attr("__qualname__"))) +
                   ", whose results are cached");
  };
  if (!state.objects.knows(function) || !PyFunction_Check(cache.function().ptr()) ||
      cache.limit() == 0)
    throw refuse();
  const auto key = [&](handle argument) {
    fix_text(argument);
    object plain = is_text(argument) ? characters_of(argument) : specialize(argument);
    const Category category = categorize(plain);
    if (category != Category::Constant && category != Category::Class &&
        !(state.objects.knows(plain) && !is_container(category)) && !is_operator(plain))
      throw refuse();
    if (is_operator(plain)) pin(state, plain);
    expose(state, plain, Depth::All);
    return plain;
  };
  py::list plain_arguments;
  py::dict plain_keywords;
  for (const handle argument : arguments) plain_arguments.append(key(argument));
  for (const auto& [name, argument] : keywords) plain_keywords[name] = key(argument);
  const py::tuple positional(plain_arguments);
  observer.cached_function = cache.function();
  const auto done = c10::make_scope_exit([&] { observer.cached_function = {}; });
  call_plainly(function, positional, plain_keywords);
  // A checkpoint may have no effects, and torch's own tables have one entry each.
  const bool is_table = arguments.empty() && keywords.empty() && observer.is_inside_torch();
  if (!observer.recorder().checkpoints().is_open() && !is_table) {
    cache.uncount_hit();  // the run that follows will count one
    if (!keywords.empty()) pin(state, call_with);
    keywords.empty()
        ? state.writes.defer(function, positional)
        : state.writes.defer(call_with, py::make_tuple(function, positional, plain_keywords));
  }
  const Untraced untraced;  // an argument may hash itself in Python
  return read_cached_result(state, function, cache.key_for(positional, plain_keywords),
                            std::string(py::str(function.attr("__name__"))) + "()");
}

/// A plan calls an operator after all reads of Python state, and before any write is replayed.
void prepare_state_for(Observer& observer, handle op) {
  PythonState& state = observer.state();
  static const handle has_python_kernel =
      import_name("pliant._shims.kernel_reach", "has_python_kernel");
  static const handle may_read = import_name("pliant._shims.kernel_reach", "may_read");
  const Untraced untraced;
  if (!state.has_python_kernel.contains(op)) state.has_python_kernel[op] = has_python_kernel(op);
  if (!state.has_python_kernel[op].cast<bool>()) return;
  if (state.writes.has_written(true)) {
    py::list changed;
    for (const Change& effect : state.writes.changes()) changed.append(effect.target);
    if (may_read(op, changed).cast<bool>())
      throw Refusal("it changes Python state, and then calls a custom operator that may read it");
  }
  if (observer.recorder().checkpoints().is_open() && at::GradMode::is_enabled() &&
      may_read(op, py::list()).cast<bool>())
    throw Refusal("a checkpoint calls a custom operator with state, which eager would run again");
  if (!state.sources.first_after_operator)
    state.sources.first_after_operator = state.sources.guards().size();
}

PyObject* intercepted_call(PyObject* held, PyObject* arguments, PyObject* keywords) {
  const handle callee = PyTuple_GET_ITEM(held, 0);
  Observer* observer = Observer::current();
  if (observer == nullptr) return PyObject_Call(callee.ptr(), arguments, keywords);
  object result;
  const bool done = observer->shield([&] {
    result = follow_call(*observer, callee, borrow(arguments),
                         keywords != nullptr ? py::dict(borrow(keywords)) : py::dict());
    if (PyTuple_GET_ITEM(held, 1) == Py_True) {
      expose(observer->state(), result, Depth::Equal);
    } else {
      observer->note_call_returned();
    }
  });
  return done ? result.release().ptr() : nullptr;
}

}  // namespace

handle shim_for(const Observer& observer, handle callee) {
  static const handle cached = import_name("functools", "_lru_cache_wrapper");
  if (Py_IS_TYPE(callee.ptr(), as_type(cached))) return get_item(substitutes.shims, callee);
  const bool is_function = PyFunction_Check(callee.ptr());
  const bool is_class =
      PyType_Check(callee.ptr()) && type_of(callee)->tp_hash == PyType_Type.tp_hash;
  if (!is_function && !is_class) return {};
  // Torch's own code takes other paths for Dynamo, and some give other results than eager's.
  static const handle is_compiling = import_name("torch.compiler", "is_compiling");
  if (callee.is(is_compiling) && observer.must_act_as_eager()) return {};
  if (const handle shim = get_item(substitutes.shims, callee)) return shim;
  if (!is_function) return {};
  const auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(callee.ptr()));
  const handle shim = get_item(substitutes.wrapper_shims, code->co_qualname);
  const handle module =
      shim ? get_item(PyFunction_GET_GLOBALS(callee.ptr()), py::str("__name__")) : handle();
  return module && std::string(py::str(module)).starts_with("torch.") ? shim : handle();
}

object intercept(handle callee, bool exposes_result) {
  static PyMethodDef definition = {
      "intercepted_call", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(intercepted_call)),
      METH_VARARGS | METH_KEYWORDS, nullptr};
  return steal(PyCFunction_New(&definition, py::make_tuple(callee, exposes_result).ptr()));
}

object follow_call(Observer& observer, handle callee, const py::tuple& arguments,
                   const py::dict& keywords) {
  static const handle partial = import_name("functools", "partial");
  static const handle cached = import_name("functools", "_lru_cache_wrapper");
  PyObject* const raw = callee.ptr();
  PyTypeObject* type = type_of(callee);
  if (const handle shim = shim_for(observer, callee)) {
    const bool is_wrapper = !get_item(substitutes.shims, callee);
    if (!is_wrapper) pin(observer.state(), callee);
    if (!is_wrapper && PyFunction_Check(raw)) identify(observer.state(), callee);
    return follow_call(observer, shim, is_wrapper ? prepend(callee, arguments) : arguments,
                       keywords);
  }
  for (const TensorKind* kind : TensorKind::all) {
    if (const object other = kind->redirect_call(observer.state(), callee))
      return follow_call(observer, other, arguments, keywords);
  }
  if (type == &PyInstanceMethod_Type)
    return follow_call(observer, PyInstanceMethod_GET_FUNCTION(raw), arguments, keywords);
  if (PyFunction_Check(raw)) observer.called_directly = callee;
  if (PyFunction_Check(raw) || PyCallable_Check(raw) == 0)
    return call_plainly(callee, arguments, keywords);
  if (PyMethod_Check(raw))
    return follow_call(observer, PyMethod_GET_FUNCTION(raw),
                       prepend(PyMethod_GET_SELF(raw), arguments), keywords);
  if (PyCFunction_Check(raw)) return call_builtin(observer, callee, arguments, keywords);
  if (type == &PyMethodDescr_Type || type == &PyWrapperDescr_Type ||
      type == &PyClassMethodDescr_Type)
    return call_descriptor(observer, callee, arguments, keywords);
  if (const auto bound = unbind_method_wrapper(callee))
    return call_descriptor(observer, bound->first, prepend(bound->second, arguments), keywords);
  if (const object wrapped = substitutes.unwrap_compiled(observer.state(), callee))
    return follow_call(observer, wrapped, arguments, keywords);
  if (is_operator(callee)) {
    expose(observer.state(), callee, Depth::All);
    expose(observer.state(), arguments, Depth::Data);
    if (is_any_overridden(arguments, keywords)) {  // the handler would run unobserved
      static const handle shim = import_name("pliant._shims.subclasses", "call_overridden");
      return follow_call(observer, shim, prepend(callee, arguments), keywords);
    }
    prepare_state_for(observer, callee);
    const Interruptible interruptible;
    return run_model(
        {observer, observer.state(), callee, "torch.ops", "call", arguments, keywords});
  }
  const object method = read_class_attribute(observer.state(), type, py::str("__call__"));
  if (!Py_IS_TYPE(method.ptr(), &PyWrapperDescr_Type))
    return follow_call(
        observer, method,
        type_of(method)->tp_descr_get != nullptr ? prepend(callee, arguments) : arguments,
        keywords);
  if (PyType_Check(raw)) return instantiate(observer, callee, arguments, keywords);
  if (is_a(callee, as_type(partial))) return call_partial(observer, callee, arguments, keywords);
  if (is_a(callee, as_type(cached))) return call_cached(observer, callee, arguments, keywords);
  return call_descriptor(observer, method, prepend(callee, arguments), keywords);
}

}  // namespace pliant::python
