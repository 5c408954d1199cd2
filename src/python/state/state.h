// What one capture has read of the Python objects that existed before the call, and written.
//
// A capture never changes those objects, which other threads and signal handlers share. The program
// gets a private copy in place of each list, dict and set, an object's `__dict__` and a function's
// globals included, and a private cell in place of each cell and slot. Stand-ins and writes go
// there, so there is nothing to undo.
//
// This holds the tables. The functions that fill them are in adopt.h, reads.h, exposure.h and
// identity.h.
#pragma once

#include "capture/record/recorder.h"
#include "python/state/input_table.h"
#include "python/state/write_log.h"

namespace pliant::python {

/// What a function remembers between captures.
class History {
 public:
  /// Notes a number or a size, and returns whether its place has ever had another.
  bool has_varied(uint64_t place, int64_t value) {
    auto& [first, varied] = seen_.try_emplace(place, value, false).first->second;
    return varied = varied || first != value;
  }

  std::unordered_map<const TensorKind*, std::shared_ptr<void>> learnt;  // whatever each keeps

 private:
  std::unordered_map<uint64_t, std::pair<int64_t, bool>> seen_;
};

/// What the program itself has asked about. A saved model guards these only if it has.
struct Questions {
  bool of_strides = false;
  bool of_autograd = false;  // grad mode, inference mode, and what they make of a tensor
};

struct PythonState {
  struct Settings {
    bool dynamic;  // whether sizes and numbers may be symbolic without a mark
    handle read_marks;
    History& history;
  };

  capture::Recorder& recorder;
  Settings settings;
  SourceTable sources{recorder.frontend()};
  InputTable inputs{sources};
  WriteLog writes{*this};
  ObjectTable objects{sources};
  py::dict has_python_kernel;  // by operator, since it takes a search through all kernels
  Questions asked;
  object lock;  // that each run must hold, or null
};

}  // namespace pliant::python
