#pragma once

#include "python/state/object_table.h"
#include "shape/expr.h"

namespace pliant::python {

struct PythonState;

/// A change to replay after each call. It touches only what the call changed, so that it does not
/// undo what another thread does to the rest while the plan runs.
struct Change {
  enum class Kind : uint8_t {
    Extend,
    Remove,
    Splice,     // the contents replace `count` elements from `offset` on, or all of a deque
    Field,      // at `offset`; no contents mean that it is emptied
    Increment,  // the number that was read, the new one, and the key unless it is such a field
    Context,
    Call,
    CallIf,  // the first of the contents is not zero; the rest are the arguments
  };
  Kind kind;
  object target;
  std::vector<object> contents;
  Py_ssize_t offset = 0;
  Py_ssize_t count = 0;
  std::string where;  // the line that made it
};

/// What the program has written to the private copies of objects from outside.
class WriteLog {
 public:
  explicit WriteLog(PythonState& state) : state_(state) {}

  // To be called before the write.
  void write_item(handle dict, handle key);
  void append(handle list);
  /// Returns true if it has taken the item, which the deque's copy gets once it is opened.
  [[nodiscard]] bool append_to_deque(handle deque, handle item);
  void write_context(handle variable, bool resets);
  /// Returns the private cell, which is to get the value.
  handle write_field(handle owner, Py_ssize_t offset);
  /// For a container that has been opened, and so may be written unseen.
  void watch(Known& known);

  /// Has the real tensor behind an input get whatever `.grad` the traced one has in the end.
  void watch_gradient(handle traced);
  [[nodiscard]] bool watches_gradient(handle traced) const {
    return has_gradient_.contains(traced.ptr());
  }

  /// The source of a copy of one of Python's random generators. The guards of each call make that
  /// copy and draw from it, and the generator takes its state after the run.
  int copy_of_generator(handle generator);
  [[nodiscard]] bool has_drawn() const { return !generators_.empty(); }

  /// Has a function called after each run, when the other changes have been replayed.
  void defer(handle function, const py::tuple& arguments);
  /// Likewise for a warning of torch's own, after the runs in which the condition holds.
  void defer_if(shape::Expr condition, handle function, const py::tuple& arguments);

  [[nodiscard]] std::vector<Change> changes();
  /// Whether code that runs for real now would find other state than it finds in eager.
  [[nodiscard]] bool has_written(bool counts_context);
  /// Whether it has set an item that one of the first sources found absent, None or False.
  [[nodiscard]] bool sets_flag_read_before(int source_count) const;

 private:
  /// An input, and the `.grad` that it came with.
  struct Gradient {
    object traced;
    at::Tensor before;
    std::string where;
  };

  [[nodiscard]] std::string where() const;
  void note_write(Known& known);
  void add_changes(const Known& known, std::vector<Change>& list) const;

  PythonState& state_;
  std::vector<Known*> changed_;  // written or opened, in order
  std::vector<Gradient> gradients_;
  std::unordered_set<PyObject*> has_gradient_;
  std::map<int, int> generators_;  // from the source of each to that of its copy
  std::vector<Change> deferred_;
};

}  // namespace pliant::python
