// The Python objects that existed before the call: what the capture has read of them, and what it
// has written. An object that is not known here was born in the call, since every route by which
// one could arrive is either followed or refused.
//
// A capture never changes those objects, which other threads and signal handlers share. The program
// gets a private copy in place of each list, dict and set, an object's `__dict__` and a function's
// globals included, and a private cell in place of each cell and slot. Stand-ins and writes go
// there, so there is nothing to undo.
#pragma once

#include "python/guards/guards.h"
#include "python/subclasses/dtensor.h"

namespace pliant::python {

/// What a function remembers between captures: the numbers and sizes that each source has had.
class History {
 public:
  /// Notes a value, and returns whether the place has ever had another.
  bool has_varied(uint64_t place, int64_t value);

  std::shared_ptr<LearntShardings> shardings = std::make_shared<LearntShardings>();

 private:
  std::unordered_map<uint64_t, std::pair<int64_t, bool>> seen_;
};

/// How much of a value some C code is about to look at.
enum class Depth : uint8_t {
  Top,    // a container's items, but not into them
  Data,   // every level, as arguments to a tensor op
  Equal,  // every level, and which of the objects are one, as comparing and looking up do
  All,    // every level, and the address of each object, as `repr` and `hash` do
};

class Outside {
 public:
  struct Settings {
    bool dynamic;  // whether sizes and numbers may be symbolic without a mark
    handle read_marks;
    History& history;
  };
  Outside(capture::Recorder& recorder, Settings settings)
      : recorder_(recorder), settings_(settings) {}
  Outside(const Outside&) = delete;
  Outside& operator=(const Outside&) = delete;
  ~Outside();

  /// To be called after code has run for real in the middle of a capture that had written nothing.
  /// Returns false if that code changed a container that the capture has opened.
  [[nodiscard]] bool catch_up();

  /// Guards a value. Returns what the program should see in its place: a traced tensor, a symbolic
  /// number, the copy of a container, a tuple of such, or the value itself.
  object adopt(Source source, handle value, std::string name);
  /// The source of an object, which becomes a root if it has none.
  int pin(handle value);
  /// Pins an object, and returns what the program should see in its place.
  object stand_in_of(handle value) { return places_[pin(value)].stand_in; }
  /// Whether it is an object from outside, or the private copy of one.
  [[nodiscard]] bool knows(handle value) const { return known_.contains(original(value).ptr()); }
  /// The object behind a private copy. Anything else is returned as it is.
  [[nodiscard]] handle original(handle value) const;
  /// The real tensor behind a traced one that is an input, or null.
  [[nodiscard]] handle real_tensor(handle traced) const;

  // Each of these guards one read, and returns the stand-in. For an object born in the call, or a
  // place written in it, they return the value itself. Null means absent. A private copy holds the
  // stand-in from then on.
  object item(handle dict, handle key);
  object element(handle list, Py_ssize_t index);
  object field(handle owner, Py_ssize_t offset, const std::string& name, bool is_variable = false);
  object attributes(handle owner);
  object class_attribute(PyTypeObject* type, handle name);
  object context_value(handle variable, bool has_default);
  object query(handle function, const py::tuple& arguments, handle subject = {});
  /// Guards that a class has the attribute that it has now, or none, without reading it.
  void rely_on(PyTypeObject* type, handle name);
  /// The cell that a frame should use: the private one, if this is from outside.
  object cell_for(handle cell);
  /// Guards that a `functools.lru_cache` has an entry for this key, and gives its result.
  object cached_result(handle function, handle key, const std::string& name);

  /// Guards what a C function says of the real tensor behind an input.
  object ask(handle traced, handle function, const std::string& suffix);
  /// Gives an input the `.grad` of the real tensor, which gets whatever it has in the end.
  void follow_gradient(handle traced);

  /// Guards all of a container, and puts stand-ins into its copy. From then on anything may be done
  /// to it.
  void open(handle container);
  /// Opens containers to this depth. Refuses an object whose state cannot be guarded.
  void expose(handle value, Depth depth);
  void guard_length(handle container, bool only_emptiness);
  /// Guards that an object is this very one, and not only one like it.
  void identify(handle value);
  /// The source behind a symbolic number or a tuple that stands in for another object, or -1.
  [[nodiscard]] int source_behind(handle stand_in) const;
  /// Guards that the object behind such a stand-in is this very one, and returns it.
  handle identify_behind(handle stand_in);
  /// Whether the objects behind two values are one, under a guard.
  bool guard_is(handle a, handle b);
  /// Guards that no other source leads to the same object.
  void guard_distinct(handle value);
  /// Guards whether an input is a Tensor or a Parameter.
  void guard_class(handle traced);
  /// Guards what else decides how torch runs an op on DTensors.
  void guard_dtensor_settings();

  /// Guards the code, globals, closure and defaults of a function. Returns those of its default
  /// arguments that have a stand-in, each followed by that.
  const std::vector<object>& enter(handle function);

  // To be called before the write. In writes.cpp.
  void write_item(handle dict, handle key);
  void append(handle list);
  void write_context(handle variable, bool resets);
  /// Returns the private cell, which is to get the value.
  handle write_field(handle owner, Py_ssize_t offset);

  /// Has a function called after each run, when the other effects have been replayed.
  void defer(handle function, const py::tuple& arguments);
  /// Likewise, after the runs in which the condition holds.
  void defer_if(capture::Expr condition, handle function, const py::tuple& arguments);

  /// A change to replay after each call. It touches only what the call changed, so that it does not
  /// undo what another thread does to the rest while the plan runs.
  struct Effect {
    enum class Kind : uint8_t {
      Extend,
      Remove,
      Splice,     // the contents replace `count` elements from `offset` on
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
  };
  [[nodiscard]] std::vector<Effect> effects();
  /// Whether code that runs for real now would find other state than it finds in eager.
  [[nodiscard]] bool has_written(bool counts_context);

  /// What each source was when it was read.
  [[nodiscard]] std::vector<object> values() const;

  /// Adds the guards on aliasing, which must come last.
  void seal();
  [[nodiscard]] int source_of(handle value) const {
    return known_.at(original(value).ptr()).source;
  }

  Guards guards;
  std::vector<int> tensor_sources;  // by input
  std::vector<int> number_sources;
  std::vector<std::pair<int, int>> nested_sources;  // of each nested tensor, and of its values
  std::vector<size_t> dtensor_inputs;               // the next input after each is its local shard
  std::optional<int> first_after_operator;  // the first source that follows an operator in Python

 private:
  /// How numbers and sizes are treated, by the path that leads to them.
  enum class Region : uint8_t { Argument, State, Parameters, Fixed };

  struct Place {
    object value;
    object stand_in;
    Region region;
    uint64_t path;  // identifies the source across captures
    int depth;
    bool is_under_argument;
  };

  struct Field {
    object cell = steal(PyCell_New(nullptr));
    int source = -1;
    bool is_written = false;
  };

  struct Known {
    int source;
    object copy;                          // of a container that can change
    py::dict items;                       // the source of each key or class attribute that was read
    std::map<Py_ssize_t, int> positions;  // likewise for elements
    std::map<Py_ssize_t, Field> fields;
    int attributes = -1;
    std::optional<std::vector<object>> defaults;  // of a function that was entered
    bool identified = false;
    bool is_written = false;
    // Writes to a container that is not open.
    py::dict overwritten;  // from a key to whether it was there before
    Py_ssize_t old_length = -1;
    int context_sets = 0;  // that have not been reset
    // Of an open container: what the real one had then, and what the copy had before any write. A
    // value is null if it was overwritten unread.
    bool is_open = false;
    std::vector<object> real_contents, unwritten_contents;
    uint64_t version = 0;  // of a real dict when it was copied, or of an open one's copy
  };

  Known* find(handle value);
  /// As `find`, for a container that the program is about to use freely.
  Known* find_copy(handle container);
  [[nodiscard]] handle real(const Known& known) const { return places_[known.source].value; }
  std::shared_ptr<ClassSnapshot> snapshot_of(PyTypeObject* type);
  [[nodiscard]] const std::string& name_of(int source) const { return guards.label(source).name; }
  int record(Source source, Expectation expectation, handle value, std::string name,
             std::string expected);
  void expect_more(int source, Expectation expectation, std::string expected);
  [[nodiscard]] Place place_of(const Source& source, handle value);
  int follow(Source source, handle value, std::string name);
  int follow_number(Source source, handle value, std::string name, const Place& place);
  int follow_tensor(Source source, handle value, const std::string& name, const Place& place);
  std::vector<capture::DimensionSpec> dimensions_of(handle tensor, const std::string& name,
                                                    const Place& place);
  std::optional<int> follow_again(const Source& source, handle tensor, const std::string& name);
  void add_input(int source, const at::Tensor& traced);
  int follow_dtensor(Source source, handle value, const std::string& name, const Place& place);
  int follow_nested(Source source, handle value, const std::string& name);
  int follow_object(Source source, handle value, std::string name, Category category);
  int follow_numpy_number(Source source, handle value, const std::string& name);
  void follow_tuple(int source);
  void follow_method(int source);
  void follow_container(Known& known);
  void open_list(Known& known);
  void open_keys(Known& known, handle container);
  void open_by_position(Known& known);
  void tell_apart(handle value);
  void check_operators(handle value);
  void note_write(Known& known);
  [[nodiscard]] handle read_before(const Known& known, handle key) const;
  void add_changes(const Known& known, std::vector<Effect>& list) const;
  object read_key(Known& known, Source::Route route, handle key, handle value,
                  const std::string& name);
  object read_position(Known& known, Source::Route route, Py_ssize_t index, handle value,
                       const std::string& name);
  [[nodiscard]] std::string item_name(int parent, handle key) const;

  capture::Recorder& recorder_;
  Settings settings_;
  std::vector<Place> places_;  // by source
  std::unordered_map<PyObject*, Known> known_;
  std::unordered_map<PyObject*, PyObject*> originals_;  // of private copies and cells
  std::unordered_map<PyTypeObject*, std::shared_ptr<ClassSnapshot>> snapshots_;
  std::unordered_set<int64_t> checked_classes_;  // by their tags
  std::unordered_map<PyObject*, int> traced_sources_;
  std::unordered_map<PyObject*, int> stand_in_sources_;  // of numbers, tuples and nested tensors
  std::vector<Known*> changed_;                          // written or opened, in order
  py::dict queries_;  // from a function and its arguments to a source
  std::vector<std::pair<object, at::Tensor>> gradients_;  // inputs, and the `.grad` they came with
  std::unordered_set<PyObject*> has_gradient_;
  std::vector<Effect> deferred_;
  std::set<int> distinct_;
  int nesting_ = 0;
};

}  // namespace pliant::python
