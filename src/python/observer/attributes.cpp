#include "python/observer/attributes.h"

#include "python/effects/user_backwards.h"
#include "python/observer/observer.h"
#include "python/state/adopt.h"
#include "python/state/exposure.h"
#include "python/state/gradients.h"
#include "python/state/identity.h"
#include "python/state/reads.h"
#include "python/state/tensor_kind.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using Names = std::unordered_set<std::string_view>;

bool is_data_descriptor(handle value) {
  return value && type_of(value)->tp_descr_set != nullptr &&
         type_of(value)->tp_descr_get != nullptr;
}

/// Whether an object's class does this in the usual way. If it does it in Python, the observer will
/// see how. A dict may borrow one of its own C methods, as in `__getattr__ = dict.get`.
bool is_usual(PythonState& state, handle owner, const char* method) {
  const handle found = lookup(type_of(owner), method);
  if (!found || PyFunction_Check(found.ptr())) return false;
  const bool is_slot = Py_IS_TYPE(found.ptr(), &PyWrapperDescr_Type);
  if (is_slot && PyUnicode_CompareWithASCIIString(PyDescr_NAME(found.ptr()), method) == 0)
    return true;
  if ((!is_slot && !Py_IS_TYPE(found.ptr(), &PyMethodDescr_Type)) || !PyDict_Check(owner.ptr())) {
    throw Refusal(std::string("the ") + method + " of " + describe(owner) + " cannot be followed");
  }
  open_container(state, owner);
  return false;
}

std::string text(handle name) { return py::str(name); }

[[noreturn]] void refuse(const char* verb, handle owner, handle name) {
  throw Refusal(std::string("it ") + verb + " `." + text(name) + "` of " + describe(owner));
}

const PyMemberDef* member_of(handle descriptor) {
  return descriptor && Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type)
             ? reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member
             : nullptr;
}

bool holds_object(const PyMemberDef& member) {
  return member.type == T_OBJECT || member.type == T_OBJECT_EX;
}

Swap swap_field(PythonState& state, handle owner, Py_ssize_t offset, const std::string& name) {
  object stand_in = read_field(state, owner, offset, name);
  return {borrow(field_at(owner, offset)), std::move(stand_in)};
}

/// Reads an attribute as if the owner had none of its own by that name.
object read_past_instance(handle owner, handle name, bool is_slot, bool directly) {
  PyObject* found = nullptr;
  if (is_slot) {
    PyErr_Format(PyExc_AttributeError, "'%s' object has no attribute '%U'", type_of(owner)->tp_name,
                 name.ptr());
  } else {
    found = _PyObject_GenericGetAttrWithDict(owner.ptr(), name.ptr(), py::dict().ptr(), 0);
  }
  if (found != nullptr) return steal(found);
  py::error_already_set error;
  const handle hook = directly ? handle() : lookup(type_of(owner), "__getattr__");
  if (!hook || !error.matches(PyExc_AttributeError)) throw std::move(error);
  const descrgetfunc bind = type_of(hook)->tp_descr_get;
  return bind != nullptr
             ? steal(bind(hook.ptr(), owner.ptr(), as_object(type_of(owner)).ptr()))(name)
             : hook(name);
}

/// Completes the read of an object's own attribute. `inherited` is the read from its class.
Swap reconcile(Swap own, Swap inherited, handle owner, handle name, bool is_slot, bool directly) {
  if (own.stand_in && !own.real) own.detour = [value = own.stand_in] { return value; };
  if (own.stand_in) return own;
  if (own.real) {
    inherited.detour = [=, owner = borrow(owner), name = borrow(name)] {
      return inherited.apply(read_past_instance(owner, name, is_slot, directly));
    };
  }
  return inherited;
}

struct Detour {
  PyObject base;
  PyObject* owner;
  std::function<object()>* read;
};

PyTypeObject* detour_type() {
  static const getattrofunc read = [](PyObject* self, PyObject* /*name*/) {
    return raising_in_python(*reinterpret_cast<Detour*>(self)->read);
  };
  static const destructor deallocate = [](PyObject* self) {
    Py_DECREF(reinterpret_cast<Detour*>(self)->owner);
    delete reinterpret_cast<Detour*>(self)->read;
    PyObject_Free(self);
    Py_DECREF(detour_type());
  };
  static std::array slots = {PyType_Slot{Py_tp_getattro, reinterpret_cast<void*>(read)},
                             PyType_Slot{Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                             PyType_Slot{}};
  static PyType_Spec spec = {"pliant._C.Detour", sizeof(Detour), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  static PyTypeObject* const type = as_type(steal(PyType_FromSpec(&spec)).release());
  return type;
}

/// The function inside a property, a classmethod or a staticmethod.
object read_member(PythonState& state, handle owner, const char* name) {
  return read_field(state, owner, member_of(lookup(native_base(type_of(owner)), name))->offset,
                    name);
}

void read_tensor_property(PythonState& state, handle tensor, handle name) {
  static const Names safe = {"T",        "H",     "mT",     "mH",     "data", "requires_grad",
                             "shape",    "dtype", "layout", "device", "ndim", "nbytes",
                             "itemsize", "real",  "imag"};
  const std::string property = text(name);
  if ((property == "requires_grad" || property == "grad_fn" || property == "is_leaf") &&
      !Observer::current()->is_inside_torch()) {
    state.asked.of_autograd |= !state.inputs.real_tensor(tensor) ||
                               state.sources[state.inputs.source_of(tensor)].is_under_argument;
  }
  if (property == "grad_fn" && state.inputs.real_tensor(tensor) &&
      history_of(state, tensor).is_leaf && !THPVariable_Unpack(tensor.ptr()).grad_fn())
    return;
  if (property == "grad_fn" &&
      UserBackwards::shows_history(THPVariable_Unpack(tensor.ptr()), *capture::Recorder::current()))
    return;
  if (property == "grad") {
    before_gradient_use(state, tensor);
    return;
  }
  if (property == "is_leaf" && state.inputs.real_tensor(tensor))
    std::ignore = history_of(state, tensor);
  if (!safe.contains(property) && !property.starts_with("is_")) refuse("reads", tensor, name);
}

Swap read_getter(PythonState& state, handle owner, handle name) {
  static const std::unordered_map<std::string_view, size_t> function_fields = {
      {"__code__", offsetof(PyFunctionObject, func_code)},
      {"__name__", offsetof(PyFunctionObject, func_name)},
      {"__qualname__", offsetof(PyFunctionObject, func_qualname)},
#if PY_MINOR_VERSION >= 12
      {"__type_params__", offsetof(PyFunctionObject, func_typeparams)},
#endif
      {"__defaults__", offsetof(PyFunctionObject, func_defaults)},
      {"__kwdefaults__", offsetof(PyFunctionObject, func_kwdefaults)}};
  static const Names names = {"__name__", "__qualname__", "__module__", "__doc__"};
  const std::string property = text(name);
  PyObject* const raw = owner.ptr();
  if (property == "__class__") {
    guard_class(state, owner);
    const handle real = state.inputs.real_tensor(owner);
    return real ? Swap{borrow(as_object(type_of(owner))), borrow(as_object(type_of(real)))}
                : Swap();
  }
  if (PyType_Check(raw)) {
    pin(state, owner);
    if (!names.contains(property) && property != "__bases__") refuse("reads", owner, name);
    return {};
  }
  if (property == "__dict__")
    return {steal(PyObject_GenericGetDict(raw, nullptr)), read_attributes(state, owner)};
  if (is_tensor(owner)) {
    read_tensor_property(state, owner, name);
    return {};
  }
  // These lead from an object born in the call to ones that were not.
  if (PyFrame_Check(raw) || PyTraceBack_Check(raw) || PyGen_Check(raw) ||
      PyContextToken_CheckExact(raw))
    refuse("reads", owner, name);
  if (!state.objects.knows(owner) || (is_deque(owner) && property == "maxlen")) return {};
  if (PyFunction_Check(raw) && function_fields.contains(property))
    return swap_field(state, owner, static_cast<Py_ssize_t>(function_fields.at(property)),
                      property);
  if (PyFunction_Check(raw) && property == "__annotations__")
    return {owner.attr(name),
            read_field(state, owner, offsetof(PyFunctionObject, func_annotations), property)};
  if (PyCell_Check(raw)) return swap_field(state, owner, offsetof(PyCellObject, ob_ref), property);
  if (categorize(owner) != Category::Routine || !names.contains(property))
    refuse("reads", owner, name);
  return {};
}

/// What follows from finding `found` in the class of `owner`, or in `owner` itself if that is a
/// class.
Swap read_descriptor(PythonState& state, handle owner, handle name, handle found, object stand_in,
                     bool on_instance) {
  if (!found) return {};
  if (type_of(found)->tp_descr_get != nullptr && categorize(found) == Category::Plain)
    expose(state, found, Depth::Top);
  if (is_a(found, &PyClassMethod_Type) || is_a(found, &PyStaticMethod_Type))
    read_member(state, found, "__func__");
  if (on_instance && is_a(found, &PyProperty_Type)) {
    const object getter = read_member(state, found, "fget");
    if (getter && !PyFunction_Check(getter.ptr())) refuse("reads", owner, name);
  }
  if (on_instance && Py_IS_TYPE(found.ptr(), &PyGetSetDescr_Type))
    return read_getter(state, owner, name);
  if (const PyMemberDef* member = on_instance ? member_of(found) : nullptr;
      member != nullptr && !PyType_Check(owner.ptr())) {
    if (PyFrame_Check(owner.ptr()) || PyTraceBack_Check(owner.ptr()) ||
        (state.objects.knows(owner) && !holds_object(*member)))
      refuse("reads", owner, name);
    if (state.objects.knows(owner) && !PyTuple_Check(owner.ptr()))
      return swap_field(state, owner, member->offset, text(name));
  }
  return {borrow(found), std::move(stand_in)};
}

Swap read_from_class(PythonState& state, PyTypeObject* type, handle owner, handle name,
                     bool on_instance) {
  object stand_in = read_class_attribute(state, type, name);
  return read_descriptor(state, owner, name, lookup(type, name), std::move(stand_in), on_instance);
}

Swap read_through_super(PythonState& state, handle proxy, handle name) {
  const object self = proxy.attr("__self__");
  const object start = proxy.attr("__self_class__");
  if (self.is_none()) return {};
  pin(state, start);
  const std::vector<object> order = keys_of(as_type(start)->tp_mro);
  for (auto it = std::ranges::find(order, object(proxy.attr("__thisclass__")).ptr(), address) + 1;
       it < order.end(); ++it) {
    if (get_item(own_attributes(as_type(*it)), name))
      return read_from_class(state, as_type(*it), self, name, !self.is(start));
    rely_on(state, as_type(*it), name);
  }
  return {};
}

bool is_thread_local(handle owner) {
  static const handle local = import_name("_thread", "_local");
  return is_a(owner, as_type(local));
}

/// The dict of an object from outside, or null if it has none.
object attributes_of(PythonState& state, handle owner) {
  static const handle get =
      object(import_name("_thread", "_local").attr("__getattribute__")).release();
  if (!state.objects.knows(owner) && !state.inputs.real_tensor(owner)) return {};
  if (is_thread_local(owner)) return read_query(state, get, py::make_tuple("__dict__"), owner);
  return type_of(owner)->tp_dictoffset != 0 ? read_attributes(state, owner) : object();
}

/// What the interpreter finds in the owner's own dict, whose private copy this is.
handle own_attribute(PythonState& state, handle owner, handle copy, handle name) {
  const handle dict =
      is_thread_local(owner) ? state.objects.original(copy) : existing_dict(owner.ptr());
  return dict ? get_item(dict, name) : handle();
}

Swap read_generic(PythonState& state, handle owner, handle name, bool directly) {
  PyTypeObject* type = type_of(owner);
  const handle found = lookup(type, name);
  if (const handle real = state.inputs.real_tensor(owner); real && !is_data_descriptor(found)) {
    // The traced tensor does not have the real one's attributes.
    const handle dict = existing_dict(real.ptr());
    if (dict && get_item(dict, name)) {
      const object value = read_item(state, read_attributes(state, owner), name);
      set_item(steal(PyObject_GenericGetDict(owner.ptr(), nullptr)), name, value);
      return {};
    }
    if (found) return read_from_class(state, type, owner, name, true);
  }
  if (const PyMemberDef* slot = member_of(found);
      slot != nullptr && slot->type == T_OBJECT_EX && state.objects.knows(owner))
    return reconcile(read_from_class(state, type, owner, name, true), {}, owner, name, true,
                     directly);
  const object dict = is_data_descriptor(found) ? object() : attributes_of(state, owner);
  if (!dict) return read_from_class(state, type, owner, name, true);
  object stand_in = read_item(state, dict, name);
  if (!stand_in && !found && PyModule_Check(owner.ptr()))
    read_item(state, dict, py::str("__getattr__"));
  Swap inherited = stand_in ? Swap() : read_from_class(state, type, owner, name, true);
  // Last, since another thread may run during the steps above.
  return reconcile({borrow(own_attribute(state, owner, dict, name)), std::move(stand_in)},
                   std::move(inherited), owner, name, false, directly);
}

/// Does `owner.data = value`.
void assign_data(PythonState& state, handle owner, handle value) {
  static const handle setter = import_name("pliant._shims.autograd", "set_data");
  const at::Tensor& target = THPVariable_Unpack(owner.ptr());
  const at::Tensor& source = THPVariable_Unpack(value.ptr());
  const capture::Traced* a = capture::Traced::of(target);
  const capture::Traced* b = capture::Traced::of(source);
  if (a == nullptr || b == nullptr || is_watched(owner)) refuse("sets", owner, py::str("data"));
  // As at the end of `x.data -= step`.
  if (a->window().memory == b->window().memory && a->window().steps.empty() &&
      b->window().steps.empty())
    return;
  if (target.is_view() || target.grad_fn() || state.recorder.checkpoints().is_open())
    refuse("sets", owner, py::str("data"));
  target.unsafeGetTensorImpl()->shallow_copy_from(source.getIntrusivePtr());
  if (!state.inputs.real_tensor(owner)) return;
  guard_distinct(state, owner);
  pin(state, setter);
  state.writes.defer(setter,
                     py::make_tuple(owner, steal(THPVariable_Wrap(target.variable_data()))));
}

/// C code hashes a key, or turns it into an index.
void expose_key(PythonState& state, handle container, handle key, const char* method) {
  const handle found = lookup(type_of(container), method);
  if (PyDict_Check(container.ptr()) || (found && !PyFunction_Check(found.ptr())))
    expose(state, key, Depth::Equal);
}

}  // namespace

object with_detour(handle owner, std::function<object()> detour) {
  auto read = std::make_unique<std::function<object()>>(std::move(detour));
  object result = steal(PyType_GenericAlloc(detour_type(), 0));
  reinterpret_cast<Detour*>(result.ptr())->owner = owner.inc_ref().ptr();
  reinterpret_cast<Detour*>(result.ptr())->read = read.release();
  return result;
}

object without_detour(handle value) {
  return borrow(type_of(value) == detour_type() ? reinterpret_cast<Detour*>(value.ptr())->owner
                                                : value);
}

Swap before_attribute_read(PythonState& state, handle owner, handle name, bool directly) {
  PyTypeObject* type = type_of(owner);
  if (is_tensor(owner) && !capture::Traced::of(THPVariable_Unpack(owner.ptr())) &&
      !aten::is_transformed(THPVariable_Unpack(owner.ptr())))
    throw Refusal("it uses a tensor that came by a route that cannot be followed");
  if (find_value_class(type) != nullptr) return {};
  if (!directly) std::ignore = is_usual(state, owner, "__getattr__");
  if (!directly && !is_usual(state, owner, "__getattribute__")) return {};
  if (type == &PySuper_Type) return read_through_super(state, owner, name);
  if (PyMethod_Check(owner.ptr()) && !lookup(type, name))
    return before_attribute_read(state, PyMethod_GET_FUNCTION(owner.ptr()), name);
  if (PyWeakref_CheckProxy(owner.ptr())) refuse("reads", owner, name);
  if (!PyType_Check(owner.ptr())) return read_generic(state, owner, name, directly);
  pin(state, owner);
  const bool from_metaclass =
      is_data_descriptor(lookup(type, name)) || !lookup(as_type(owner), name);
  if (from_metaclass) rely_on(state, as_type(owner), name);
  return read_from_class(state, from_metaclass ? type : as_type(owner), owner, name,
                         from_metaclass);
}

bool write_attribute(PythonState& state, handle owner, handle name, handle value, bool directly) {
  PyTypeObject* type = type_of(owner);
  if (!directly && !is_usual(state, owner, value ? "__setattr__" : "__delattr__")) return false;
  const bool is_outside = state.objects.knows(owner) || state.inputs.real_tensor(owner);
  read_class_attribute(state, type, name);
  const handle found = lookup(type, name);
  const bool has_setter = found && type_of(found)->tp_descr_set != nullptr;
  if (found && is_a(found, &PyProperty_Type)) {
    const object setter = read_member(state, found, value ? "fset" : "fdel");
    if (!setter || PyFunction_Check(setter.ptr())) return false;
  } else if (has_setter && native_base(type_of(found)) == &PyBaseObject_Type) {
    expose(state, found, Depth::Top);
    return false;  // a descriptor written in Python
  }
  if (is_tensor(owner) && text(name) == "grad") {
    before_gradient_use(state, owner);
    return false;
  }
  if (is_tensor(owner) && value && is_tensor(value) && text(name) == "data") {
    assign_data(state, owner, value);
    return true;
  }
  if ((PyType_Check(owner.ptr()) && !is_born_class(as_type(owner))) ||
      (is_tensor(owner) && (is_outside || (has_setter && text(name) != "requires_grad"))))
    refuse("sets", owner, name);
  if (!is_outside) return false;
  if (const PyMemberDef* member = member_of(found); member != nullptr && holds_object(*member)) {
    if ((member->flags & READONLY) != 0) return false;  // Python raises
    if (!value && !read_field(state, owner, member->offset, text(name))) {
      if (field_at(owner, member->offset) != nullptr) refuse("deletes twice", owner, name);
      return false;
    }
    check(PyCell_Set(state.writes.write_field(owner, member->offset).ptr(), value.ptr()));
    return state.objects.original(owner).is(
        owner);  // a container's copy gets it too, for C to read
  }
  if (has_setter || PyWeakref_CheckProxy(owner.ptr())) refuse("sets", owner, name);
  const object dict = attributes_of(state, owner);
  if (!dict) return false;
  value ? state.writes.write_item(dict, name) : open_container(state, dict);
  if (!value && !get_item(dict, name)) {
    if (own_attribute(state, owner, dict, name)) refuse("deletes twice", owner, name);
    return false;
  }
  set_item(dict, name, value);
  return true;
}

std::vector<Swap> before_class_pattern(PythonState& state, handle subject, handle type,
                                       size_t positional, handle keywords) {
  if (!PyType_Check(type.ptr())) return {};  // Python raises
  // A stand-in is not of the class that the real value has.
  const bool is_kind_of_tensor = PyType_IsSubtype(as_type(type), as_type(THPVariableClass)) != 0 &&
                                 !type.is(handle(THPVariableClass));
  if (is_tensor_proxy(subject) || (is_tensor(subject) && is_kind_of_tensor))
    throw Refusal("it matches " + describe(subject) + " against " + describe(type));
  pin(state, type);
  if (PyType_CheckExact(type.ptr()) && !is_a(subject, as_type(type))) return {};
  const auto read = [&](handle name) {
    Swap swap = PyUnicode_Check(name.ptr()) ? before_attribute_read(state, subject, name) : Swap();
    if (swap.detour) refuse("adds or deletes, and then matches", subject, name);
    return swap;
  };
  std::vector<Swap> swaps(positional);
  const object names = read_class_attribute(state, as_type(type), py::str("__match_args__"));
  for (size_t i = 0;
       names && PyTuple_Check(names.ptr()) && i < std::min(positional, py::len(names)); ++i)
    swaps[i] = read(PyTuple_GET_ITEM(names.ptr(), i));
  for (const handle name : keywords) swaps.push_back(read(name));
  return swaps;
}

Swap before_item_read(PythonState& state, handle container, handle key) {
  if (is_tensor(container)) {
    expose(state, key, Depth::Data);
    return {};
  }
  if (is_simple_lookup(container, key)) {
    object stand_in = read_item(state, container, key);
    return {borrow(get_item(container, key)), std::move(stand_in)};
  }
  if (PyList_CheckExact(container.ptr()) && PyLong_CheckExact(key.ptr())) {
    read_element(state, container, PyNumber_AsSsize_t(key.ptr(), nullptr));
    return {};
  }
  expose(state, container, Depth::Top);
  expose_key(state, container, key, "__getitem__");
  if (!PyDict_Check(container.ptr())) return {};
  if (const PyMemberDef* member = member_of(lookup(type_of(container), "default_factory"))) {
    const object factory = read_field(state, container, member->offset, "default_factory");
    if (factory && !PyFunction_Check(factory.ptr()) && !PyType_Check(factory.ptr()))
      throw Refusal("a defaultdict's factory is " + describe(factory));
  }
  return {};
}

void before_item_write(PythonState& state, handle container, handle key, bool deletes) {
  if (is_simple_lookup(container, key) && !deletes) {
    state.writes.write_item(container, key);
    return;
  }
  expose(state, container, Depth::Top);
  if (is_tensor(container)) {
    expose(state, key, Depth::Data);
  } else {
    expose_key(state, container, key, deletes ? "__delitem__" : "__setitem__");
  }
}

}  // namespace pliant::python
