#include "python/cpython.h"

#include "python/frames.h"

namespace pliant::python {

unsigned assign_tag(PyTypeObject* type) {
  lookup(type, "__class__");  // a lookup gives it one, for the sake of the method cache
  if (current_tag(type) == 0)
    throw std::runtime_error(std::string("the class ") + type->tp_name + " has no version tag");
  return current_tag(type);
}

handle lookup(PyTypeObject* type, const char* name) {
  return lookup(type, steal(PyUnicode_InternFromString(name)));
}

namespace {

struct LruCache {  // the start of lru_cache_object, in Modules/_functoolsmodule.c
  PyObject base;
  void *previous, *next;
  Py_hash_t hash;
  PyObject *key, *result;
  void* wrapper;
  int typed;
  PyObject* cache;
  Py_ssize_t hits;
  PyObject* function;
};

}  // namespace

PyTypeObject* method_wrapper_type() {
  static PyTypeObject* const type = type_of(object(py::int_(0).attr("__add__")));
  return type;
}

Py_ssize_t lru_cache_offset() { return offsetof(LruCache, cache); }
handle lru_cache_function(handle cache) { return field_at(cache, offsetof(LruCache, function)); }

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

PyObject* evaluate(PyThreadState* thread, _PyInterpreterFrame* frame, int throws) {
  if (reinterpret_cast<PyObject*>(code_of(frame)) == diverted_code) {
    if (object other = diverter(frame->localsplus[0]))
      Py_DECREF(std::exchange(frame->localsplus[0], other.release().ptr()));
  }
  return _PyEval_EvalFrameDefault(thread, frame, throws);
}

void exchange_evaluator(_PyFrameEvalFunction from, _PyFrameEvalFunction to) {
  if (_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == from)
    _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), to);
}

}  // namespace

Diversion::Diversion(handle function, Handler handler) : first_frame_(current_frame()) {
  diverted_code = PyFunction_GET_CODE(function.ptr());
  diverter = handler;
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
bool Frame::returns_to_c() const { return is_called_by_c(frame_->f_frame); }

handle Frame::generator() const {
  if (frame_->f_frame->owner != FRAME_OWNED_BY_GENERATOR) return {};
  return reinterpret_cast<PyObject*>(_PyFrame_GetGenerator(frame_->f_frame));
}

int Frame::offset() const { return _PyInterpreterFrame_LASTI(frame_->f_frame) * 2; }
int Frame::line() const { return PyCode_Addr2Line(code(), offset()); }

}  // namespace pliant::python
