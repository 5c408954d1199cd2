#pragma once

#include "python/cpython/python.h"

namespace pliant::python {

/// What the Python package supplies. pliant/_hooks.py describes each.
struct Hooks {
  handle capture_error;
  handle mark_error;
  handle read_marks;
  handle warn;
  handle logger;
  handle identify;
  handle split;
  handle as_if_whole;
};
inline Hooks hooks;

}  // namespace pliant::python
