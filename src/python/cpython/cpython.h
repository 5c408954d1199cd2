// Everything that depends on the insides of CPython 3.11 to 3.13: frames, bytecode and version
// tags. It is defined in cpython.cpp, bytecode.cpp and tracing.cpp.
#pragma once

#include "python/cpython/python.h"

namespace pliant::python {

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

/// Changes whenever the dict does, and is never shared by two dicts.
inline uint64_t dict_version(PyObject* dict) {
  const auto* raw = reinterpret_cast<PyDictObject*>(dict);
#if PY_VERSION_HEX >= 0x030D0000
  // An object's attributes are stored past its dict's version, so such a dict is always new.
  static uint64_t unused = uint64_t{1} << 63;
  if (raw->ma_values != nullptr) return ++unused;
#endif
  return raw->ma_version_tag;
}

/// Borrowed, and None if it has died.
inline PyObject* referent_of(handle reference) { return PyWeakref_GET_OBJECT(reference.ptr()); }

#pragma GCC diagnostic pop

/// The attributes that a class itself defines.
inline handle own_attributes(PyTypeObject* type) {
#if PY_VERSION_HEX >= 0x030C0000
  return steal(PyType_GetDict(type)).ptr();  // the class keeps it
#else
  return type->tp_dict;
#endif
}

PyTypeObject* method_wrapper_type();

/// Changes whenever a class or one of its bases does. Zero if it has none at present.
inline unsigned current_tag(PyTypeObject* type) { return type->tp_version_tag; }
/// Gives it one, or returns kNoTag if the interpreter has no more for it.
int64_t assign_tag(PyTypeObject* type);
constexpr int64_t kNoTag = -1;
inline bool is_mutable(PyTypeObject* type) {
  return !PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE);
}

/// The attribute of a class or its bases, without running descriptors. May be null.
inline handle lookup(PyTypeObject* type, handle name) { return _PyType_Lookup(type, name.ptr()); }
handle lookup(PyTypeObject* type, const char* name);

/// An object's `__dict__` if it has made one, else null.
inline PyObject* existing_dict(PyObject* value) {
  PyObject** dict = _PyObject_GetDictPtr(value);
  return dict != nullptr ? *dict : nullptr;
}

/// Gives a set the hash table of another, and so the same order now and after the same changes.
void copy_table(handle from, handle to);

/// The insides of a function that `functools.lru_cache` has wrapped.
class LruCache {
 public:
  explicit LruCache(handle wrapper) : wrapper_(wrapper) {}

  /// What it calls on a miss.
  [[nodiscard]] handle function() const;
  /// Negative if there is no limit.
  [[nodiscard]] Py_ssize_t limit() const;
  [[nodiscard]] object key_for(const py::tuple& arguments, const py::dict& keywords) const;
  void uncount_hit() const;

  /// The offset of its dict. If it has a limit, that holds links, with a result at the other
  /// offset.
  static Py_ssize_t entries_offset();
  static Py_ssize_t result_offset();

 private:
  handle wrapper_;
};

/// The slot wrapper and the object behind a bound one, such as `x.__setattr__`.
std::optional<std::pair<handle, handle>> unbind_method_wrapper(handle value);

/// What the next instruction of a frame is about to do, to the values on top of its stack.
struct Instruction {
  enum class Action : uint8_t {
    Harmless,
    Unsupported,  // `count` is its opcode
    LoadGlobal,   // `name`
    StoreGlobal,  // `name`; also a deletion, as for the other stores
    LoadCell,     // `name`, which is local `first`
    StoreCell,
    LoadAttribute,  // `name` of the top
    StoreAttribute,
    LoadInherited,  // `name`, through `super` of the class and the object on top
    Slice,          // loads or stores a slice of the container under the two bounds on top
    LoadItem,       // the container, then the key on top
    StoreItem,
    Import,         // `name`, at the level under the top
    Poll,           // only lets signals and other threads in
    Operate,        // on the top `count`, which it may look into
    Add,            // the top two, which may be strings
    Modulo,         // likewise
    Format,         // the top, or the one under a specification if `count` is 2; `first` converts
    Join,           // the top `count` strings
    Compare,        // the top two, at any depth
    Identity,       // of the top two
    Contains,       // the item, then the container on top
    Test,           // the truth of the top
    Iterate,        // over the top
    Advance,        // the iterator `count` below the top
    Inspect,        // hashes `count` values: from `first` below the top, every `stride`
    Call,           // `count` below the top
    CallUnpacking,  // on the arguments in the top `count` containers; `first` more lie between
    MatchClass,     // the subject, the class, and the keywords on top; `count` are positional
    Enter,          // the context manager on top
    MakeFunction,
    Raise,
    Return,
  };
  Action action = Action::Harmless;
  bool deletes = false;
  int count = 0;
  int first = 0;
  int stride = 1;
  handle name;
};

/// A frame that is stopped in the trace function.
class Frame {
 public:
  explicit Frame(PyFrameObject* frame) : frame_(frame) {}

  /// Asks for an event before each instruction, or for none.
  void trace_instructions(bool on) const;
  /// `bytecode` is what `PyCode_GetCode` gives for its code.
  [[nodiscard]] Instruction decode(const char* bytecode) const;
  [[nodiscard]] handle peek(int depth) const;
  /// The depth of what the last instruction has loaded, which may lie under an empty slot.
  [[nodiscard]] int loaded() const { return peek(0) ? 0 : 1; }
  void replace(int depth, handle value) const;

  [[nodiscard]] PyCodeObject* code() const;
  [[nodiscard]] handle function() const;
  [[nodiscard]] handle globals() const;
  [[nodiscard]] handle builtins() const;
  /// The caller must keep both alive for as long as the frame has them.
  void set_namespaces(handle globals, handle builtins) const;
  [[nodiscard]] handle local(int index) const;
  void set_local(int index, handle value) const;
  /// The generator that it belongs to, or null.
  [[nodiscard]] handle generator() const;
  /// Whether C code called it, and so will receive what it returns.
  [[nodiscard]] bool returns_to_c() const;
  [[nodiscard]] int line() const;
  /// Whether it is in a call whose result it will throw away.
  [[nodiscard]] bool drops_result() const;

 private:
  [[nodiscard]] int offset() const;  // of the instruction, in bytes

  PyFrameObject* frame_;
};

/// For each code unit, the depth of the stack before its instruction runs.
std::vector<int> stack_depths(PyCodeObject* code);

/// Installs a trace function on this thread, and puts the previous one back.
class TraceFunction {
 public:
  explicit TraceFunction(Py_tracefunc function);
  TraceFunction(const TraceFunction&) = delete;
  TraceFunction& operator=(const TraceFunction&) = delete;
  ~TraceFunction();

  /// False inside another trace function, such as at a debugger's prompt.
  static bool can_trace() { return PyThreadState_Get()->tracing == 0; }

 private:
  Py_tracefunc previous_;
  object previous_argument_;
  int suspensions_;  // by an outer capture, whose operator has started this one
};

/// While one lives, handlers may change the calls of Python functions, on any thread. It does
/// nothing if another tool has replaced the interpreter's evaluator.
class Diversion {
 public:
  /// Returns what is to take the place of its argument. Null leaves it.
  using Handler = object (*)(handle);

  /// `of_first` gets the first argument of each call of `function`, and `of_code` the code of each
  /// call of any. Other code must have the same free variables, and take all the parameters by
  /// position, with the tuple and the dict of `*` and `**` last. It may not be a generator's.
  Diversion(handle function, Handler of_first, Handler of_code);
  Diversion(const Diversion&) = delete;
  Diversion& operator=(const Diversion&) = delete;
  ~Diversion();

  /// Whether a function with this qualified name has been entered since, and has not returned.
  [[nodiscard]] bool is_inside(const char* qualified_name) const;

 private:
  const void* first_frame_;
};

/// While it lives, Python code on this thread raises no events.
class Untraced {
 public:
  Untraced() { PyThreadState_EnterTracing(PyThreadState_Get()); }
  Untraced(const Untraced&) = delete;
  Untraced& operator=(const Untraced&) = delete;
  ~Untraced() { PyThreadState_LeaveTracing(PyThreadState_Get()); }
};

/// While it lives, Python code on this thread raises events, whatever `Untraced` lives around it.
class Retraced {
 public:
  Retraced() {
    for (; PyThreadState_Get()->tracing > 0; ++suspensions_)
      PyThreadState_LeaveTracing(PyThreadState_Get());
  }
  Retraced(const Retraced&) = delete;
  Retraced& operator=(const Retraced&) = delete;
  ~Retraced() {
    while (suspensions_-- > 0) PyThreadState_EnterTracing(PyThreadState_Get());
  }

 private:
  int suspensions_ = 0;
};

/// Null if the variable is unset and has no default.
inline object value_in_context(handle variable) {
  PyObject* value = nullptr;
  check(PyContextVar_Get(variable.ptr(), nullptr, &value));
  return py::reinterpret_steal<object>(value);
}

/// What holds this thread's context variables.
object current_context();

/// While it lives, this thread is back in a context that it has entered before.
class InContext {
 public:
  explicit InContext(handle context) : inner_(exchange(context.ptr())) {}
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() { exchange(inner_); }

 private:
  static PyObject* exchange(PyObject* context) {
    ++PyThreadState_Get()->context_ver;
    return std::exchange(PyThreadState_Get()->context, context);
  }

  PyObject* inner_;
};

}  // namespace pliant::python
