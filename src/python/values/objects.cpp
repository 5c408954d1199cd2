#include "python/values/objects.h"

#include "python/values/numbers.h"

namespace pliant::python {
namespace {

constexpr int kMaxConstantDepth = 8;

bool is_one_of(PyTypeObject* type, std::span<const handle> types) {
  return std::ranges::any_of(types, [&](handle known) { return as_type(known) == type; });
}

bool is_constant(handle value, int depth) {
  static const std::array singletons = {
      as_object(&PyBool_Type),        as_object(&PyEllipsis_Type),
      as_object(Py_TYPE(Py_None)),    as_object(Py_TYPE(Py_NotImplemented)),
      as_object(&PyCode_Type),        import_name("torch", "dtype"),
      import_name("torch", "layout"), import_name("torch", "memory_format"),
      import_name("re", "Pattern")};
  static const std::array values = {
      as_object(&PyLong_Type),        as_object(&PyFloat_Type),      as_object(&PyUnicode_Type),
      as_object(&PyBytes_Type),       as_object(&PyRange_Type),      as_object(&PyComplex_Type),
      import_name("torch", "device"), import_name("torch", "finfo"), import_name("torch", "iinfo")};
  static const handle size = import_name("torch", "Size");
  PyTypeObject* type = type_of(value);
  if (is_one_of(type, singletons) || is_one_of(type, values) || find_value_class(type) != nullptr ||
      is_numpy_scalar(type))
    return true;
  if (type != &PyTuple_Type && type != as_type(size) && type != &PySlice_Type) return false;
  return depth < kMaxConstantDepth &&
         std::ranges::all_of(
             keys_of(value), [&](handle item) { return is_constant(item, depth + 1); });
}

bool same_bits(double a, double b) {
  return std::bit_cast<int64_t>(a) == std::bit_cast<int64_t>(b);
}

bool same_bytes(handle a, handle b) {
  const auto bytes = [](handle x) { return steal(PyBytes_FromObject(x.ptr())); };
  return bytes(a).equal(bytes(b));
}

}  // namespace

bool is_constant(handle value) { return is_constant(value, 0); }

bool is_numpy_scalar(PyTypeObject* type) {
  static const std::unordered_set<std::string_view> names = {
      "bool",     "bool_",   "int8",    "int16",     "int32",     "int64",
      "longlong", "uint8",   "uint16",  "uint32",    "uint64",    "ulonglong",
      "float16",  "float32", "float64", "complex64", "complex128"};
  constexpr std::string_view kPrefix = "numpy.";
  if (type->tp_name[0] != kPrefix[0] || PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE)) return false;
  const std::string_view name = type->tp_name;
  return name.starts_with(kPrefix) && names.contains(name.substr(kPrefix.size()));
}

bool same_constant(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b) || PyCode_Check(a)) return false;
  // For these, `==` passes values that a program can tell apart, or fails for the same value.
  if (PyFloat_Check(a) && is_constant(a))
    return same_bits(PyFloat_AS_DOUBLE(a), PyFloat_AS_DOUBLE(b));
  if (PyComplex_CheckExact(a))
    return same_bits(PyComplex_RealAsDouble(a), PyComplex_RealAsDouble(b)) &&
           same_bits(PyComplex_ImagAsDouble(a), PyComplex_ImagAsDouble(b));
  if (is_numpy_scalar(Py_TYPE(a))) return same_bytes(a, b);
  if (PyRange_Check(a))
    return std::ranges::all_of(std::array{"start", "stop", "step"}, [&](const char* name) {
      return handle(a).attr(name).equal(handle(b).attr(name));
    });
  if (PyTuple_Check(a) || PySlice_Check(a))
    return std::ranges::equal(keys_of(a), keys_of(b), same_constant, address, address);
  if (const ValueClass* known = find_value_class(Py_TYPE(a));
      known != nullptr && known->equal != nullptr)
    return known->equal(a, b);
  return is_constant(b) && PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

PyTypeObject* native_base(PyTypeObject* type) {
  static const destructor in_python = as_type(import_name("abc", "ABC"))->tp_dealloc;
  while (type->tp_dealloc == in_python && PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) &&
         !PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE)) {
    type = type->tp_base;
  }
  // From 3.12 on this one is written in C, though it adds nothing to an instance.
  static const handle generic = import_name("typing", "Generic");
  return type == as_type(generic) ? &PyBaseObject_Type : type;
}

handle deque_limit_query() {
  static const handle query = object(lookup(deque_class(), "maxlen").attr("__get__")).release();
  return query;
}

bool is_born_class(PyTypeObject* type) {
  static const handle mark = PyUnicode_InternFromString(kBornMark);
  return is_mutable(type) && get_item(own_attributes(type), mark);
}

Category categorize(handle value) {
  static const std::array routines = {
      as_object(&PyFunction_Type),     as_object(&PyMethod_Type),
      as_object(&PyCFunction_Type),    as_object(&PyCMethod_Type),
      as_object(&PyMethodDescr_Type),  as_object(&PyClassMethodDescr_Type),
      as_object(&PyWrapperDescr_Type), as_object(method_wrapper_type())};
  static const std::array plain = {as_object(&PyBaseObject_Type),
                                   as_object(&PyModule_Type),
                                   as_object(&PyLong_Type),
                                   as_object(&PyUnicode_Type),
                                   as_object(&PyFloat_Type),
                                   as_object(&PyContextVar_Type),
                                   import_name("types", "GenericAlias"),
                                   import_name("types", "UnionType"),
                                   import_name("functools", "partial"),
                                   import_name("functools", "_lru_cache_wrapper")};
  PyObject* const raw = value.ptr();
  if (is_constant(value)) return Category::Constant;
  if (is_symbolic(value)) return Category::Number;
  if (is_tensor(value)) return Category::Tensor;
  if (PyTuple_Check(raw) || PySlice_Check(raw)) return Category::Tuple;
  if (PyList_Check(raw)) return Category::List;
  if (is_deque(value)) return Category::Deque;
  if (PyDict_Check(raw)) return Category::Dict;
  if (PyAnySet_Check(raw)) return Category::Set;
  if (PyType_Check(raw)) return Category::Class;
  if (is_one_of(Py_TYPE(raw), routines)) return Category::Routine;
  return is_one_of(native_base(Py_TYPE(raw)), plain) ? Category::Plain : Category::Opaque;
}

std::vector<object> keys_of(handle container) {
  PyObject* const raw = container.ptr();
  if (PySlice_Check(raw)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(raw);
    return {borrow(slice->start), borrow(slice->stop), borrow(slice->step)};
  }
  std::vector<object> keys;
  if (PyTuple_Check(raw) || PyList_Check(raw)) {
    for (PyObject* item : std::span(PySequence_Fast_ITEMS(raw), Py_SIZE(raw)))
      keys.push_back(borrow(item));
    return keys;
  }
  const object iterator = steal(native_base(Py_TYPE(raw))->tp_iter(raw));
  while (PyObject* key = PyIter_Next(iterator.ptr())) keys.push_back(steal(key));
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  return keys;
}

std::vector<object> contents_of(handle container) {
  if (!PyDict_Check(container.ptr())) return keys_of(container);
  std::vector<object> contents;
  if (!PyODict_Check(container.ptr())) {  // with no call of a key's `__hash__`
    for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(container))
      contents.insert(contents.end(), {borrow(key), borrow(value)});
    return contents;
  }
  for (const object& key : keys_of(container))
    contents.insert(contents.end(), {key, borrow(get_item(container, key))});
  return contents;
}

PyObject* Walks::entry(PyObject* container, Py_ssize_t position) {
  if (!walked_) walked_.emplace();
  std::vector<PyObject*>& contents = (*walked_)[container];
  if (contents.empty())
    std::ranges::transform(contents_of(container), std::back_inserter(contents), address);
  return contents[position];
}

object blank_instance(PyTypeObject* type) {
  return steal(native_base(type)->tp_new(type, py::tuple().ptr(), nullptr));
}

object copy_of(handle container) {
  static const std::array bases = {as_object(&PyList_Type),
                                   as_object(&PyDict_Type),
                                   as_object(&PyODict_Type),
                                   as_object(&PySet_Type),
                                   import_name("collections", "defaultdict"),
                                   as_object(deque_class())};
  PyTypeObject* type = type_of(container);
  if (!is_one_of(native_base(type), bases) || type->tp_finalize != nullptr) return {};
  object copy = blank_instance(type);
  if (is_deque(copy))
    as_object(deque_class()).attr("__init__")(copy, py::tuple(), deque_limit_query()(container));
  refill(copy, container);
  for (const Py_ssize_t offset : slots_of(type))
    Py_XDECREF(std::exchange(field_at(copy, offset), Py_XNewRef(field_at(container, offset))));
  return copy;
}

void refill(handle copy, handle container) {
  const Untraced untraced;  // a key may hash itself in Python
  if (PyAnySet_Check(copy.ptr())) {
    copy_table(container, copy);
  } else if (PyDict_CheckExact(copy.ptr())) {
    PyDict_Clear(copy.ptr());
    check(PyDict_Update(copy.ptr(), container.ptr()));
  } else {
    overwrite(copy, contents_of(container));
  }
}

std::vector<Py_ssize_t> slots_of(PyTypeObject* type) {
  std::vector<Py_ssize_t> offsets;
  for (; type != nullptr; type = type->tp_base) {
    for (const PyMemberDef* member = type->tp_members; member != nullptr && member->name != nullptr;
         ++member) {
      if ((member->type == T_OBJECT || member->type == T_OBJECT_EX) &&
          (member->flags & READONLY) == 0)
        offsets.push_back(member->offset);
    }
  }
  return offsets;
}

bool declares_slots(PyTypeObject* type) {
  return std::ranges::any_of(keys_of(type->tp_mro),
                             [](const object& base) { return Py_SIZE(base.ptr()) > 0; });
}

void extend(handle container, std::span<const object> contents) {
  PyObject* const raw = container.ptr();
  if (PyDict_Check(raw)) {
    for (size_t i = 0; i < contents.size(); i += 2)
      set_item(container, contents[i], contents[i + 1]);
    return;
  }
  if (is_deque(container)) {
    as_object(deque_class()).attr("extend")(container, tuple_of(&PyTuple_Type, contents));
    return;
  }
  for (const object& item : contents)
    check(PyList_Check(raw) ? PyList_Append(raw, item.ptr()) : PySet_Add(raw, item.ptr()));
}

void remove(handle container, std::span<const object> keys) {
  for (const object& key : keys) {
    if (!PyDict_Check(container.ptr())) {
      check(PySet_Discard(container.ptr(), key.ptr()));
    } else if (get_item(container, key)) {
      set_item(container, key, nullptr);
    }
  }
}

bool identical(std::span<const object> a, std::span<const object> b) {
  return std::ranges::equal(a, b, {}, address, address);
}

void overwrite(handle container, std::span<const object> contents) {
  const std::vector<object> now = contents_of(container);  // keeps them alive until the end
  if (identical(now, contents)) return;
  bool same_keys = PyDict_Check(container.ptr()) && now.size() == contents.size();
  for (size_t i = 0; same_keys && i < now.size(); i += 2)
    same_keys = same_constant(now[i].ptr(), contents[i].ptr());
  if (!same_keys) as_object(native_base(type_of(container))).attr("clear")(container);
  extend(container, contents);
}

std::vector<object> referents_of(handle value) {
  static const handle get_referents = import_name("gc", "get_referents");
  return keys_of(get_referents(value));
}

void set_item(handle dict, handle key, handle value) {
  check(native_base(type_of(dict))
            ->tp_as_mapping->mp_ass_subscript(dict.ptr(), key.ptr(), value.ptr()));
}

handle get_item(handle dict, handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

object tuple_of(PyTypeObject* type, std::span<const object> items) {
  if (type == &PySlice_Type)
    return steal(PySlice_New(items[0].ptr(), items[1].ptr(), items[2].ptr()));
  const auto size = std::ssize(items);
  const bool is_struct =
      type != &PyTuple_Type && type->tp_base == &PyTuple_Type && lookup(type, "n_sequence_fields");
  object tuple = steal(type == &PyTuple_Type
                           ? PyTuple_New(size)
                           : (is_struct ? PyStructSequence_New(type) : type->tp_alloc(type, size)));
  for (Py_ssize_t i = 0; i < size; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, items[i].inc_ref().ptr());
  return tuple;
}

std::string signature_of(PyTypeObject* type) {
  const bool is_tuple = PyType_HasFeature(type, Py_TPFLAGS_TUPLE_SUBCLASS);
  const handle fields = is_tuple ? lookup(type, "_fields") : handle();
  if (!fields || !PyTuple_CheckExact(fields.ptr())) return type->tp_name;
  std::string text;
  for (const object& field : keys_of(fields)) {
    if (PyUnicode_CheckExact(field.ptr()))
      text += (text.empty() ? "" : ", ") + field.cast<std::string>();
  }
  return c10::str(type->tp_name, "(", text, ")");
}

std::string describe(handle value) {
  constexpr size_t kLongest = 60;
  if (!value) return "absent";
  if (PyType_Check(value.ptr())) return std::string("the class ") + as_type(value)->tp_name;
  if (!is_constant(value) && !PyCFunction_Check(value.ptr()))
    return std::string("a ") + type_of(value)->tp_name;
  const Untraced untraced;  // meshes and placements show themselves in Python
  const capture::Recorder::Pause pause;
  const std::string text = PyCode_Check(value.ptr())
                               ? "the code of " + std::string(py::str(value.attr("co_qualname")))
                               : std::string(py::repr(value));
  return text.size() > kLongest
             ? std::string(py::str(py::str(text)[py::slice(0, kLongest, 1)])) + "..."
             : text;
}

}  // namespace pliant::python
