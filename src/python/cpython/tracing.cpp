// Events for each call, return, exception and instruction of one thread.

#include "python/cpython/cpython.h"
#include "python/cpython/frames.h"

namespace pliant::python {

#if PY_VERSION_HEX < 0x030C0000

TraceFunction::TraceFunction(Py_tracefunc function)
    : previous_(PyThreadState_Get()->c_tracefunc),
      previous_argument_(borrow(PyThreadState_Get()->c_traceobj)),
      suspensions_(std::exchange(PyThreadState_Get()->tracing, 0)) {
  PyEval_SetTrace(function, nullptr);
}

TraceFunction::~TraceFunction() {
  PyThreadState_Get()->tracing = suspensions_;
  PyEval_SetTrace(previous_, previous_argument_.ptr());
}

void Frame::trace_instructions(bool on) const {
  frame_->f_trace_opcodes = on ? 1 : 0;
  frame_->f_trace_lines = 0;
}

#else

// The old interface now switches a function's instruction events off whenever any frame that does
// not want them runs it, on any thread. So the same events are made from `sys.monitoring`.
namespace {

thread_local std::vector<Py_tracefunc> trace_functions;  // the last is in force

/// Guarded by the GIL.
class Monitor {
 public:
  static Monitor& instance() {
    static auto* const monitor = new Monitor;  // never destroyed: it holds Python objects
    return *monitor;
  }

  void enter(Py_tracefunc function) {
    if (users_ == 0) start();
    trace_functions.push_back(function);
    ++users_;
  }

  void leave() {
    trace_functions.pop_back();
    if (--users_ > 0) return;
    const py::error_scope keep_error;
    monitoring_.attr("set_events")(tool_, 0);
    for (const auto& [code, watched] : std::exchange(watched_, {}))
      monitoring_.attr("set_local_events")(tool_, watched.code, 0);
    monitoring_.attr("free_tool_id")(tool_);
  }

  void watch(PyCodeObject* code) {
    if (watched_.contains(code)) return;
    const handle owner = reinterpret_cast<PyObject*>(code);
    watched_[code] = {borrow(owner), stack_depths(code)};
    monitoring_.attr("set_local_events")(tool_, owner, event("INSTRUCTION"));
  }

 private:
  struct Watched {
    object code;
    std::vector<int> depths;
  };

  [[nodiscard]] int event(const char* name) const {
    return monitoring_.attr("events").attr(name).cast<int>();
  }

  /// Its arguments are the code, the offset and, for some events, a value.
  template <int kEvent, bool kHasValue = false>
  static PyObject* callback(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t /*count*/) {
    if (trace_functions.empty()) Py_RETURN_NONE;
    PyFrameObject* const frame = PyEval_GetFrame();
    if (frame == nullptr || (kEvent == PyTrace_OPCODE && frame->f_trace_opcodes == 0))
      Py_RETURN_NONE;

    // The interpreter keeps the top of the stack to itself.
    int& top = frame->f_frame->stacktop;
    const int saved = top;
    if (kEvent == PyTrace_OPCODE) {
      auto* const code = reinterpret_cast<PyCodeObject*>(arguments[0]);
      top =
          code->co_nlocalsplus + instance().watched_[code].depths[PyLong_AsLong(arguments[1]) / 2];
    }
    object value = kHasValue ? borrow(arguments[2]) : object();
    if (kEvent == PyTrace_EXCEPTION) value = py::make_tuple(py::none(), value);
    const int status = trace_functions.back()(nullptr, frame, kEvent, value.ptr());
    top = saved;
    return status == 0 ? Py_NewRef(Py_None) : nullptr;
  }

  void start() {
    const auto method = [](const char* name, auto* function) {
      return PyMethodDef{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)),
                         METH_FASTCALL};
    };
    static std::array methods = {method("PY_START", callback<PyTrace_CALL>),
                                 method("PY_RESUME", callback<PyTrace_CALL>),
                                 method("PY_THROW", callback<PyTrace_CALL>),
                                 method("PY_RETURN", callback<PyTrace_RETURN, true>),
                                 method("PY_YIELD", callback<PyTrace_RETURN, true>),
                                 method("PY_UNWIND", callback<PyTrace_RETURN>),
                                 method("RAISE", callback<PyTrace_EXCEPTION, true>),
                                 method("INSTRUCTION", callback<PyTrace_OPCODE>)};
    // The others are meant for debuggers, coverage, profilers and optimizers.
    static constexpr std::array kTools = {4, 3, 5};
    const auto* free = std::ranges::find_if(
        kTools, [&](int tool) { return monitoring_.attr("get_tool")(tool).is_none(); });
    if (free == kTools.end())
      throw std::runtime_error("sys.monitoring has no room for another tool");
    monitoring_.attr("use_tool_id")(tool_ = *free, "pliant");

    int events = 0;
    for (PyMethodDef& definition : methods) {
      events |= event(definition.ml_name);
      monitoring_.attr("register_callback")(tool_, event(definition.ml_name),
                                            steal(PyCFunction_New(&definition, nullptr)));
    }
    monitoring_.attr("set_events")(tool_, events & ~event("INSTRUCTION"));
  }

  handle monitoring_ = import_name("sys", "monitoring");
  int users_ = 0;
  int tool_ = 0;
  std::unordered_map<PyCodeObject*, Watched> watched_;
};

}  // namespace

// A debugger's trace function is put aside meanwhile, as it is on 3.11.
TraceFunction::TraceFunction(Py_tracefunc function)
    : previous_(PyThreadState_Get()->c_tracefunc),
      previous_argument_(borrow(PyThreadState_Get()->c_traceobj)) {
  Monitor::instance().enter(function);
  if (previous_ != nullptr) PyEval_SetTrace(nullptr, nullptr);
  suspensions_ = std::exchange(PyThreadState_Get()->tracing, 0);
}

TraceFunction::~TraceFunction() {  // NOLINT(bugprone-exception-escape): it undoes what it did
  PyThreadState_Get()->tracing = suspensions_;
  Monitor::instance().leave();
  if (previous_ != nullptr) PyEval_SetTrace(previous_, previous_argument_.ptr());
}

void Frame::trace_instructions(bool on) const {
  frame_->f_trace_opcodes = on ? 1 : 0;
  if (on) Monitor::instance().watch(code());
}

#endif

}  // namespace pliant::python
