#pragma once

#include "capture/record/frontend.h"
#include "python/guards/guards.h"

namespace pliant::python {

/// Each value that a capture has read from outside the call: the route to it, the guard on it, and
/// what the program sees in its place. A source is a position in this table.
class SourceTable {
 public:
  /// How numbers and sizes are treated, by the path that leads to them.
  enum class Role : uint8_t { Argument, State, Parameters, Fixed };

  struct Place {
    object value;
    object stand_in;
    Role role;
    uint64_t path;  // identifies the source across captures
    int depth;
    int tuple_depth;  // how many tuples it lies directly within
    bool is_under_argument;
    object last_key;  // of a container that is read by position
  };

  explicit SourceTable(const capture::Frontend& frontend) : frontend_(frontend) {}

  /// `name` and `expected` are for messages. The value is its own stand-in at first.
  int add(Source source, Expectation expectation, handle value, std::string name,
          std::string expected);
  /// For a value that an earlier source leads to. It gets the same stand-in.
  int add_repeat(Source source, int earlier, handle value, std::string name, const char* noun);
  void expect_more(int source, Expectation expectation, std::string expected);

  /// The place that a source would have.
  [[nodiscard]] Place place_of(const Source& source, handle value) const;
  /// Adding a source invalidates the reference.
  Place& operator[](int source) { return places_[source]; }
  [[nodiscard]] std::span<const Place> places() const { return places_; }
  [[nodiscard]] const std::string& name_of(int source) const { return guards_.label(source).name; }
  [[nodiscard]] const Guards& guards() const { return guards_; }

  /// Has `source_behind` find this source's stand-in: a symbolic number, a tuple or a proxy.
  void index_stand_in(int source) { behind_.emplace(places_[source].stand_in.ptr(), source); }
  /// -1 if it is no such stand-in.
  [[nodiscard]] int source_behind(handle stand_in) const;

  /// Null for a class that cannot change.
  std::shared_ptr<ClassSnapshot> snapshot_of(PyTypeObject* type);

  py::dict queries;        // from a function and its arguments to the source of its answer
  std::set<int> distinct;  // those that `seal` is to guard against aliases
  /// The first source that was read after a custom operator with a Python kernel.
  std::optional<int> first_after_operator;

 private:
  const capture::Frontend& frontend_;
  Guards guards_;
  std::vector<Place> places_;
  std::unordered_map<PyObject*, int> behind_;
  std::unordered_map<PyTypeObject*, std::shared_ptr<ClassSnapshot>> snapshots_;
};

}  // namespace pliant::python
