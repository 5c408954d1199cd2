// What a running plan needs from Python.
#include <sys/syscall.h>
#include <unistd.h>

#include "python/cpython/python.h"
#include "transaction/frontend_hooks.h"

namespace pliant::python {
namespace {

void run_signal_handlers() {
  // Only the main thread runs them. glibc 2.28 has no gettid.
  if (syscall(SYS_gettid) != getpid()) return;
  const py::gil_scoped_acquire gil;
  check(PyErr_CheckSignals());
}

// pybind11 hands each of its exceptions to Python only once.
void rethrow(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const py::error_already_set& error) {
    const py::gil_scoped_acquire gil;
    PyErr_SetObject(error.type().ptr(), error.value().ptr());
    throw py::error_already_set();
  }
}

[[maybe_unused]] const bool is_installed =
    (transaction::frontend = {run_signal_handlers, rethrow}, true);

}  // namespace
}  // namespace pliant::python
