// The settings of torch that a program reads or changes through C functions. aten/mode.h has
// those that torch reads by itself.
#pragma once

#include "python/cpython/python.h"

namespace pliant::python {

struct NativeCall;

/// The settings that the capture on this thread has changed. It puts them back when it ends. A plan
/// changes none, so the program must put them back too.
class ChangedSettings {
 public:
  ChangedSettings();
  ChangedSettings(const ChangedSettings&) = delete;
  ChangedSettings& operator=(const ChangedSettings&) = delete;
  ~ChangedSettings();

  /// Throws Refusal unless each has the value that it had before the call.
  void require_restored() const;

  /// The model of a getter. Its guard calls it again, unless the program has set the value itself.
  static object read(NativeCall& call);
  /// The model of a setter, whose operands are those of this getter and then the new value.
  static object write(NativeCall& call, handle getter);

 private:
  struct Change {
    handle getter;
    object setter;
    py::tuple operands;
    object before;

    [[nodiscard]] bool is_undone() const { return getter(*operands).equal(before); }
  };

  [[nodiscard]] bool has_changed(handle getter, const py::tuple& operands) const;

  std::vector<Change> changes_;
  ChangedSettings* outer_;
};

}  // namespace pliant::python
