// The fields of the interpreter's own frames that differ between versions.
#pragma once

#include "python/cpython/python.h"

static_assert(PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030E0000,
              "pliant needs CPython 3.11, 3.12 or 3.13");

#define Py_BUILD_CORE  // NOLINT(readability-identifier-naming)
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE

namespace pliant::python {

#if PY_VERSION_HEX >= 0x030D0000
inline _PyInterpreterFrame* current_frame() { return PyThreadState_Get()->current_frame; }
inline PyCodeObject* code_of(const _PyInterpreterFrame* frame) {
  return reinterpret_cast<PyCodeObject*>(frame->f_executable);
}
#else
inline _PyInterpreterFrame* current_frame() { return PyThreadState_Get()->cframe->current_frame; }
inline PyCodeObject* code_of(const _PyInterpreterFrame* frame) { return frame->f_code; }
#endif

#if PY_VERSION_HEX >= 0x030C0000
inline handle function_of(const _PyInterpreterFrame* frame) { return frame->f_funcobj; }
/// Whether it only marks where C code has entered the interpreter.
inline bool is_from_c(const _PyInterpreterFrame* frame) {
  return frame->owner == FRAME_OWNED_BY_CSTACK;
}
inline bool is_called_by_c(const _PyInterpreterFrame* frame) { return is_from_c(frame->previous); }
#else
inline handle function_of(const _PyInterpreterFrame* frame) {
  return reinterpret_cast<PyObject*>(frame->f_func);
}
inline bool is_from_c(const _PyInterpreterFrame* /*frame*/) { return false; }
inline bool is_called_by_c(const _PyInterpreterFrame* frame) { return frame->is_entry; }
#endif

}  // namespace pliant::python
