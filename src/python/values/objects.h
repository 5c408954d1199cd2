// The kinds of Python object that capture tells apart, and plain access to the containers among
// them. Nothing here runs a subclass's overrides.
#pragma once

#include "python/cpython/cpython.h"
#include "python/cpython/releases.h"

namespace pliant::python {

enum class Category : uint8_t {
  Constant,  // immutable at every depth, and compared by value
  Number,    // a symbolic one
  Tensor,
  Tuple,
  List,
  Deque,
  Dict,
  Set,
  Class,
  Routine,  // a function or a method, in Python or in C
  Plain,    // all its state is in attributes, and all its behaviour in Python
  Opaque,   // C code keeps state in it
};

/// A class whose objects never change in a way that a program can see, though C code keeps their
/// state, such as a device mesh. They are guarded as constants, and are asked anything without
/// further guards.
struct ValueClass {
  PyTypeObject* type;
  bool (*equal)(handle, handle) = nullptr;  // if `==` would run Python
  bool is_made_with_effects = false;
};
// Both grow as parts of torch are loaded, and are guarded by the GIL.
inline std::vector<ValueClass> value_classes;
/// Tensor subclasses that a plan takes in place of plain tensors, once they are unwrapped.
inline std::vector<PyTypeObject*> transparent_wrappers;

inline const ValueClass* find_value_class(PyTypeObject* type) {
  const auto it = std::ranges::find(value_classes, type, &ValueClass::type);
  return it != value_classes.end() ? &*it : nullptr;
}
inline bool is_transparent_wrapper(PyObject* value) {
  return std::ranges::count(transparent_wrappers, Py_TYPE(value)) > 0;
}
inline bool passes_for_tensor(PyObject* value) {
  return THPVariable_CheckExact(value) || is_transparent_wrapper(value);
}

Category categorize(handle value);
inline bool is_tensor(handle value) { return is_a(value, as_type(THPVariableClass)); }
inline PyTypeObject* deque_class() {
  static const handle type = import_name("collections", "deque");
  return as_type(type);
}
inline bool is_deque(handle value) { return is_a(value, deque_class()); }
/// Its `maxlen`, whatever a subclass makes of that name.
handle deque_limit_query();

/// Whether a class has been made by the call that is being captured.
bool is_born_class(PyTypeObject* type);
/// The key that marks the attributes of such a class.
constexpr const char* kBornMark = "_pliant_is_born";

bool is_constant(handle value);
bool is_numpy_scalar(PyTypeObject* type);
bool same_constant(PyObject* a, PyObject* b);
inline bool is_container(Category category) {
  return category >= Category::List && category <= Category::Set;
}

/// The nearest base that is not written in Python.
PyTypeObject* native_base(PyTypeObject* type);

inline Py_ssize_t length_of(PyObject* container) {
  if (PyDict_Check(container)) return PyDict_GET_SIZE(container);
  return PyAnySet_Check(container) ? PySet_GET_SIZE(container) : Py_SIZE(container);
}

/// In order: a list's, a tuple's or a set's items, or a dict's keys.
std::vector<object> keys_of(handle container);
/// As `keys_of`, but with each key of a dict followed by its value.
std::vector<object> contents_of(handle container);
/// Finds the contents of sets, and of dicts that are no OrderedDicts, by position. It walks each
/// container once, so none may change while it lives.
class Walks {
 public:
  /// The position must exist.
  PyObject* entry(PyObject* container, Py_ssize_t position);

 private:
  std::optional<std::unordered_map<PyObject*, std::vector<PyObject*>>> walked_;
};

/// An instance that is made without running the class's Python.
object blank_instance(PyTypeObject* type);
/// Another container of the same class, with the same contents and slots. Null if the class has
/// state in C or a finalizer.
object copy_of(handle container);
/// Gives such a copy the present contents of the container.
void refill(handle copy, handle container);
/// The offsets of the fields that hold an object and can be assigned to, such as slots.
std::vector<Py_ssize_t> slots_of(PyTypeObject* type);
/// Whether it or a base names any in `__slots__`.
bool declares_slots(PyTypeObject* type);

/// Adds such contents to a list, a deque, a dict or a set.
void extend(handle container, std::span<const object> contents);
/// Takes those of these keys that it has out of a dict or a set.
void remove(handle container, std::span<const object> keys);
/// Gives it these contents. A dict whose keys stay the same is not disturbed, nor are its
/// iterators.
void overwrite(handle container, std::span<const object> contents);
bool identical(std::span<const object> a, std::span<const object> b);
/// What an object holds, as the garbage collector sees it.
std::vector<object> referents_of(handle value);
/// Deletes the item if the value is null.
void set_item(handle dict, handle key, handle value);
handle get_item(handle dict, handle key);
/// A tuple, or an instance of a subclass of tuple.
object tuple_of(PyTypeObject* type, std::span<const object> items);

/// Whether `mark_dynamic` or one of its siblings may have been called on a tensor.
inline bool has_marks(PyObject* tensor) {
  static const handle flag = PyUnicode_InternFromString("_has_dynamo_dim_marking");
  PyObject* attributes = existing_dict(tensor);
  return attributes != nullptr &&
         (PyDict_GetItem(attributes, flag.ptr()) != nullptr || has_unflagged_marks(attributes));
}

/// For a function that CPython calls: a new reference to the result, or null with the error set.
template <class Action>
PyObject* raising_in_python(const Action& action) {
  try {
    return action().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

/// Its name, and for a named tuple its fields too: `Point(x, y)`. It runs none of the user's code.
std::string signature_of(PyTypeObject* type);

/// A few words for a message. It runs none of the user's code.
std::string describe(handle value);

}  // namespace pliant::python
