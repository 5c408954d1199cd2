#include "python/observer/interruptions.h"

#include <csignal>

#include "capture/record/recorder.h"
#include "python/cpython/lock.h"
#include "python/values/objects.h"

namespace pliant::python {
namespace {

/// What is kept for one capture, while it lives.
struct Watch {
  static inline thread_local Watch* innermost = nullptr;

  Watch() : outer(std::exchange(innermost, this)) {}
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { innermost = outer; }

  Watch* outer;
  object context = current_context();  // the caller's
  object raised;
  int interruptible = 0;
  bool is_ending = false;
};

/// While it lives, this thread runs Python as if there were no capture.
class Aside {
  Untraced untraced_;
  capture::Recorder::Pause pause_;
  transaction::OutsideCall state_;
  CaptureLock::Away away_;
  InContext context_{Watch::innermost->context};
};

void set_error(handle exception) {
  PyErr_Restore(as_object(type_of(exception)).inc_ref().ptr(), exception.inc_ref().ptr(),
                PyException_GetTraceback(exception.ptr()));
}

object exception_of(const py::error_already_set& error) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  return error.value();
}

// Signals. CPython has no hook for them, so each handler is wrapped for the time of the capture.

PyObject* run_handler(PyObject* handler, PyObject* arguments);

object handler_of(int signal) {
  static const handle get = import_name("_signal", "getsignal");
  return get(signal);
}

bool is_wrapper(handle handler) {
  return PyCFunction_Check(handler.ptr()) && PyCFunction_GET_FUNCTION(handler.ptr()) == run_handler;
}

/// Leaves the process's own action as it is, with its flags and whatever C code has chained to it.
void set_handler(int signal, handle handler) {
  static const handle set = import_name("_signal", "signal");
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  const auto keep = c10::make_scope_exit([&] { sigaction(signal, &action, nullptr); });
  set(signal, handler);
}

void wrap_handlers() {
  static PyMethodDef definition = {"run_handler", run_handler, METH_VARARGS, nullptr};
  for (int signal = 1; signal < NSIG; ++signal) {
    const object handler = handler_of(signal);
    if (PyCallable_Check(handler.ptr()) != 0 && !is_wrapper(handler))
      set_handler(signal, steal(PyCFunction_New(&definition, handler.ptr())));
  }
}

void unwrap_handlers() {
  for (int signal = 1; signal < NSIG;) {
    try {
      const object handler = handler_of(signal);
      if (is_wrapper(handler)) set_handler(signal, PyCFunction_GET_SELF(handler.ptr()));
      ++signal;
    } catch (const py::error_already_set& error) {  // setting one runs those that are pending
      interrupt_with(exception_of(error));
    }
  }
}

PyObject* run_handler(PyObject* handler, PyObject* arguments) {
  if (Watch::innermost == nullptr) return PyObject_Call(handler, arguments, nullptr);
  try {
    const Aside aside;
    steal(PyObject_Call(handler, arguments, nullptr));
    if (!Watch::innermost->is_ending) wrap_handlers();  // it may have installed another
  } catch (const py::error_already_set& error) {
    interrupt_with(exception_of(error));
    if (Watch::innermost->interruptible > 0) {
      set_error(error.value());
      return nullptr;
    }
  }
  Py_RETURN_NONE;
}

bool is_main_thread() {
  static const handle main_thread = import_name("threading", "main_thread");
  return main_thread().attr("ident").cast<uint64_t>() == PyThread_get_thread_ident();
}

// The collector. It stays on, since its switch is shared with other threads and with forks.

thread_local std::optional<Aside> collecting;

bool is_phase(PyObject* arguments, const char* name) {
  return PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(arguments, 0), name) == 0;
}

PyObject* before_collection(PyObject* /*self*/, PyObject* arguments) {
  if (Watch::innermost != nullptr && !collecting && is_phase(arguments, "start"))
    collecting.emplace();
  Py_RETURN_NONE;
}

PyObject* after_collection(PyObject* /*self*/, PyObject* arguments) {
  if (is_phase(arguments, "stop")) collecting.reset();
  Py_RETURN_NONE;
}

/// While it lives, those two enclose the collector's other callbacks.
class CollectorCallbacks {
 public:
  CollectorCallbacks() {
    check(PyList_Insert(list().ptr(), 0, first_.ptr()));
    check(PyList_Append(list().ptr(), last_.ptr()));
  }
  CollectorCallbacks(const CollectorCallbacks&) = delete;
  CollectorCallbacks& operator=(const CollectorCallbacks&) = delete;
  ~CollectorCallbacks() {  // NOLINT(bugprone-exception-escape): the list has been imported
    for (Py_ssize_t i = PyList_GET_SIZE(list().ptr()); i-- > 0;) {
      const handle callback = PyList_GET_ITEM(list().ptr(), i);
      if (callback.is(first_) || callback.is(last_))
        PyList_SetSlice(list().ptr(), i, i + 1, nullptr);
    }
  }

 private:
  static handle list() {
    static const handle callbacks = import_name("gc", "callbacks");
    return callbacks;
  }
  static inline PyMethodDef before = {"before_collection", before_collection, METH_VARARGS};
  static inline PyMethodDef after = {"after_collection", after_collection, METH_VARARGS};

  object first_ = steal(PyCFunction_New(&before, nullptr));
  object last_ = steal(PyCFunction_New(&after, nullptr));
};

}  // namespace

void run_apart_from_interruptions(const std::function<void()>& capture) {
  const bool wraps = Watch::innermost == nullptr && is_main_thread();
  Watch watch;
  const CollectorCallbacks callbacks;
  std::exception_ptr failure;
  try {
    if (wraps) wrap_handlers();
    capture();
  } catch (...) {
    failure = std::current_exception();
  }
  watch.is_ending = true;
  if (wraps) unwrap_handlers();
  if (watch.raised) {
    set_error(watch.raised);
    throw py::error_already_set();
  }
  if (failure) std::rethrow_exception(failure);
}

bool is_interrupted() { return Watch::innermost != nullptr && Watch::innermost->raised; }

void interrupt_with(handle exception) {
  for (Watch* watch = Watch::innermost; watch != nullptr; watch = watch->outer) {
    if (!watch->raised) watch->raised = borrow(exception);
  }
}

Interruptible::Interruptible() { ++Watch::innermost->interruptible; }
Interruptible::~Interruptible() { --Watch::innermost->interruptible; }

}  // namespace pliant::python
