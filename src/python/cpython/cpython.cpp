#include "python/cpython/cpython.h"

#include "python/cpython/frames.h"

namespace pliant::python {

int64_t assign_tag(PyTypeObject* type) {
  static const handle name = PyUnicode_InternFromString("__class__");
  lookup(type, name);  // a lookup gives it one, for the sake of the method cache
  return current_tag(type) != 0 ? current_tag(type) : kNoTag;
}

handle lookup(PyTypeObject* type, const char* name) {
  return lookup(type, steal(PyUnicode_InternFromString(name)));
}

namespace {

struct LruCacheObject {  // the start of lru_cache_object, in Modules/_functoolsmodule.c
  PyObject base;
  void *previous, *next;
  Py_hash_t hash;
  PyObject *key, *result;  // up to here it is a link itself
  void* wrapper;
  int typed;
  PyObject* cache;
  Py_ssize_t hits;
  PyObject* function;
  Py_ssize_t maxsize, misses;
  PyObject* keyword_mark;
};

LruCacheObject& fields_of(handle wrapper) {
  return *reinterpret_cast<LruCacheObject*>(wrapper.ptr());
}

}  // namespace

PyTypeObject* method_wrapper_type() {
  static PyTypeObject* const type = type_of(object(py::int_(0).attr("__add__")));
  return type;
}

void copy_table(handle from, handle to) {
  const auto& source = *reinterpret_cast<PySetObject*>(from.ptr());
  auto& target = *reinterpret_cast<PySetObject*>(to.ptr());
  if (target.fill != 0) check(PySet_Clear(to.ptr()));
  if (source.table != source.smalltable) {
    auto* const table = PyMem_New(setentry, source.mask + 1);
    if (table == nullptr) throw std::bad_alloc();
    target.table = table;
  }
  for (Py_ssize_t i = 0; i <= source.mask; ++i) {
    target.table[i] = source.table[i];
    if (source.table[i].hash != -1) Py_XINCREF(source.table[i].key);  // -1 marks a deletion
  }
  target.mask = source.mask;
  target.fill = source.fill;
  target.used = source.used;
  target.finger = source.finger;
}

handle LruCache::function() const { return fields_of(wrapper_).function; }
Py_ssize_t LruCache::limit() const { return fields_of(wrapper_).maxsize; }
void LruCache::uncount_hit() const { --fields_of(wrapper_).hits; }
Py_ssize_t LruCache::entries_offset() { return offsetof(LruCacheObject, cache); }
Py_ssize_t LruCache::result_offset() { return offsetof(LruCacheObject, result); }

object LruCache::key_for(const py::tuple& arguments, const py::dict& keywords) const {
  const LruCacheObject& fields = fields_of(wrapper_);
  if (fields.typed == 0 && keywords.empty() && arguments.size() == 1) {
    PyObject* const only = PyTuple_GET_ITEM(arguments.ptr(), 0);
    if (PyUnicode_CheckExact(only) || PyLong_CheckExact(only)) return borrow(only);
  }
  py::list key(arguments);
  if (!keywords.empty()) key.append(handle(fields.keyword_mark));
  for (const auto& [name, value] : keywords) {
    key.append(name);
    key.append(value);
  }
  if (fields.typed != 0) {
    for (const handle value : arguments) key.append(as_object(type_of(value)));
    for (const auto& [name, value] : keywords) key.append(as_object(type_of(value)));
  }
  return py::tuple(key);
}

object current_context() {
  steal(PyContext_CopyCurrent());  // a thread has none until it is asked for
  return borrow(PyThreadState_Get()->context);
}

std::optional<std::pair<handle, handle>> unbind_method_wrapper(handle value) {
  struct Wrapper {  // wrapperobject, in Objects/descrobject.c
    PyObject base;
    PyObject *descriptor, *self;
  };
  if (type_of(value) != method_wrapper_type()) return std::nullopt;
  const auto* wrapper = reinterpret_cast<Wrapper*>(value.ptr());
  return std::pair(handle(wrapper->descriptor), handle(wrapper->self));
}

namespace {

// These are guarded by the GIL.
int diversions = 0;
PyObject* diverted_code = nullptr;
Diversion::Handler diverter = nullptr;
Diversion::Handler code_diverter = nullptr;

/// Runs other code on the arguments of a frame that has not started, and disposes of that frame.
PyObject* run_instead(PyThreadState* thread, _PyInterpreterFrame* frame, handle other) {
  PyObject* result = nullptr;
  if (PyObject* function = PyFunction_New(other.ptr(), frame->f_globals)) {
    if (PyObject* closure = PyFunction_GET_CLOSURE(function_of(frame).ptr()))
      PyFunction_SetClosure(function, closure);
    result =
        PyObject_Vectorcall(function, frame->localsplus,
                            reinterpret_cast<PyCodeObject*>(other.ptr())->co_argcount, nullptr);
    Py_DECREF(function);
  }
#if PY_VERSION_HEX >= 0x030C0000
  // It is now the evaluator's to pop, by a function that is not exported. An exception does that.
  const py::error_scope outcome;
  const Untraced untraced;
  PyErr_SetNone(PyExc_GeneratorExit);
  _PyEval_EvalFrameDefault(thread, frame, 1);
  PyErr_Clear();
#else
  std::ignore = thread;
#endif
  return result;
}

PyObject* evaluate(PyThreadState* thread, _PyInterpreterFrame* frame, int throws) {
  if (reinterpret_cast<PyObject*>(code_of(frame)) == diverted_code) {
    if (object other = diverter(frame->localsplus[0]))
      Py_DECREF(std::exchange(frame->localsplus[0], other.release().ptr()));
  }
  if (throws == 0) {
    if (const object other = code_diverter(reinterpret_cast<PyObject*>(code_of(frame))))
      return run_instead(thread, frame, other);
  }
  return _PyEval_EvalFrameDefault(thread, frame, throws);
}

void exchange_evaluator(_PyFrameEvalFunction from, _PyFrameEvalFunction to) {
  if (_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == from)
    _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), to);
}

}  // namespace

Diversion::Diversion(handle function, Handler of_first, Handler of_code)
    : first_frame_(current_frame()) {
  diverted_code = PyFunction_GET_CODE(function.ptr());
  diverter = of_first;
  code_diverter = of_code;
  ++diversions;
  exchange_evaluator(_PyEval_EvalFrameDefault, evaluate);
}

Diversion::~Diversion() {
  if (--diversions == 0) exchange_evaluator(evaluate, _PyEval_EvalFrameDefault);
}

bool Diversion::is_inside(const char* qualified_name) const {
  for (const _PyInterpreterFrame* frame = current_frame();
       frame != nullptr && frame != first_frame_; frame = frame->previous) {
    if (!is_from_c(frame) &&
        PyUnicode_CompareWithASCIIString(code_of(frame)->co_qualname, qualified_name) == 0)
      return true;
  }
  return false;
}

// During an instruction event the frame knows the top of its stack.
handle Frame::peek(int depth) const {
  return frame_->f_frame->localsplus[frame_->f_frame->stacktop - 1 - depth];
}

void Frame::replace(int depth, handle value) const {
  PyObject*& slot = frame_->f_frame->localsplus[frame_->f_frame->stacktop - 1 - depth];
  Py_XDECREF(std::exchange(slot, value.inc_ref().ptr()));
}

PyCodeObject* Frame::code() const { return code_of(frame_->f_frame); }
handle Frame::function() const { return function_of(frame_->f_frame); }
handle Frame::globals() const { return frame_->f_frame->f_globals; }
handle Frame::builtins() const { return frame_->f_frame->f_builtins; }
handle Frame::local(int index) const { return frame_->f_frame->localsplus[index]; }

void Frame::set_namespaces(handle globals, handle builtins) const {
  frame_->f_frame->f_globals = globals.ptr();
  frame_->f_frame->f_builtins = builtins.ptr();
}

void Frame::set_local(int index, handle value) const {
  Py_XDECREF(std::exchange(frame_->f_frame->localsplus[index], value.inc_ref().ptr()));
}

bool Frame::returns_to_c() const { return is_called_by_c(frame_->f_frame); }

handle Frame::generator() const {
  if (frame_->f_frame->owner != FRAME_OWNED_BY_GENERATOR) return {};
  return reinterpret_cast<PyObject*>(_PyFrame_GetGenerator(frame_->f_frame));
}

int Frame::offset() const { return _PyInterpreterFrame_LASTI(frame_->f_frame) * 2; }
int Frame::line() const { return PyCode_Addr2Line(code(), offset()); }

}  // namespace pliant::python
