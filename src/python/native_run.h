// While a compiled function's Python runs natively, its parts are compiled on their own: the
// modules that it calls, and the pieces of its code that lie around the lines which cannot be
// captured.
#pragma once

#include "python/cpython/cpython.h"

namespace pliant::python {

class Function;

/// Each function's code, and the code to run in its place. pliant/_pieces.py makes that.
using Splits = std::vector<std::pair<object, object>>;

class NativeRun {
 public:
  struct Options {
    Function* owner = nullptr;  // with none, everything runs as it is
    handle entered;             // the first call of this module is the one that fell back
    Splits splits;
    /// Whether it is a method of a compiled module. The call of each part is then a call of the
    /// owner, where in a fallback they all belong to one.
    bool is_method = false;
  };

  explicit NativeRun(Options options);
  NativeRun(const NativeRun&) = delete;
  NativeRun& operator=(const NativeRun&) = delete;
  ~NativeRun();

  /// Calls a piece, which is a function of no arguments.
  static object run_piece(handle piece);

 private:
  /// The innermost of this thread, if it is to compile what is called now.
  static NativeRun* active();
  static object divert_module(handle module);
  static object divert_code(handle code);
  static object call_submodule(handle module, handle arguments, handle keywords);

  Options options_;
  NativeRun* outer_;
  std::optional<Diversion> diversion_;
};

void define_pieces(py::module_& module);

}  // namespace pliant::python
