// The Python objects that existed before the call: what the capture has read of them, what it has
// written, and how to undo that. An object that is not known here was born in the call, since every
// route by which one could arrive is either followed or refused.
#pragma once

#include "python/distributed.h"
#include "python/guards.h"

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
  Top,   // a container's items, but not into them
  Data,  // every level, as arguments to a tensor op
  All,   // every level, and the identity of each object, as hashing and comparing do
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

  /// Puts back everything that was written, and every real tensor that was swapped out.
  void restore();

  /// For code that must run for real in the middle of a capture: whether that can be, since the
  /// capture has written nothing yet. If so, the real tensors are back until `resume`.
  [[nodiscard]] bool suspend();
  /// Returns false if that code changed a container that the capture has read.
  [[nodiscard]] bool resume();

  /// Guards a value. Returns what the program should see in its place: a traced tensor, a symbolic
  /// number, a tuple of such, or the value itself.
  object adopt(Source source, handle value, std::string name);
  /// The source of an object, which becomes a root if it has none.
  int pin(handle value);
  [[nodiscard]] bool knows(handle value) const { return known_.contains(value.ptr()); }
  /// The real tensor behind a traced one that is an input, or null.
  [[nodiscard]] handle real_tensor(handle traced) const;

  // Each of these guards one read, and returns the stand-in. For an object born in the call, or a
  // place written in it, they return the value itself. Null means absent.
  object item(handle dict, handle key);
  object element(handle list, Py_ssize_t index);
  object field(handle owner, Py_ssize_t offset, const std::string& name, bool is_variable = false);
  object attributes(handle owner);
  object class_attribute(PyTypeObject* type, handle name);
  object context_value(handle variable, bool has_default);
  object query(handle function, const py::tuple& arguments, handle subject = {});

  /// Guards what a C function says of the real tensor behind an input.
  object ask(handle traced, handle function, const std::string& suffix);
  /// Gives an input the `.grad` of the real tensor, which gets whatever it has in the end.
  void follow_gradient(handle traced);

  /// Guards all of a container, and swaps stand-ins into it. From then on anything may be done to
  /// it.
  void open(handle container);
  /// Opens containers to this depth. Refuses an object whose state cannot be guarded.
  void expose(handle value, Depth depth);
  void guard_length(handle container, bool only_emptiness);
  /// Guards that the dict in this field keeps the entries that it has, whatever they hold.
  void guard_entries(handle owner, Py_ssize_t offset);
  /// Guards that an object is this very one, and not only one like it.
  void identify(handle value);
  /// The source behind a symbolic number or a tuple that stands in for another object, or -1.
  [[nodiscard]] int source_behind(handle stand_in) const;
  /// Whether the objects behind two values are one, under a guard.
  bool guard_is(handle a, handle b);
  /// Guards that no other source leads to the same object.
  void guard_distinct(handle value);
  /// Guards whether an input is a Tensor or a Parameter.
  void guard_class(handle traced);
  /// Guards what else decides how torch runs an op on DTensors.
  void guard_dtensor_settings();

  /// Guards the code, globals, closure and defaults of a function.
  void enter(handle function);

  // To be called before the write.
  void write_item(handle dict, handle key);
  void write_field(handle owner, Py_ssize_t offset);
  void append(handle list);
  void write_context(handle variable, bool resets);

  /// Has a function called after each run, when the other effects have been replayed.
  void defer(handle function, const py::tuple& arguments);

  /// A change to replay after each call.
  struct Effect {
    enum class Kind : uint8_t { Extend, Replace, Field, Context, Call };
    Kind kind;
    object target;
    std::vector<object> contents;  // for a field, none means that it is emptied
    Py_ssize_t offset = 0;
  };
  [[nodiscard]] std::vector<Effect> effects();

  /// Adds the guards on aliasing, which must come last.
  void seal();
  [[nodiscard]] int source_of(handle value) const { return known_.at(value.ptr()).source; }

  Guards guards;
  std::vector<int> tensor_sources;  // by input
  std::vector<int> number_sources;
  std::vector<std::pair<int, int>> nested_sources;  // of each nested tensor, and of its values
  std::vector<size_t> dtensor_inputs;               // the next input after each is its local part

 private:
  /// How numbers and sizes are treated, by the path that leads to them.
  enum class Region : uint8_t { Argument, State, Parameters, Fixed };

  struct Place {
    object value;
    object stand_in;
    Region region;
    uint64_t path;  // identifies the source across captures
    int depth;
  };

  struct Known {
    int source;
    py::dict items;                       // the source of each key or class attribute that was read
    std::map<Py_ssize_t, int> positions;  // likewise for elements and fields
    int attributes = -1;
    bool entered = false;
    bool identified = false;
    // Writes to a container that is not open.
    py::dict overwritten;  // from key to a tuple of the old value, or an empty one
    std::map<Py_ssize_t, object> old_fields;
    Py_ssize_t old_length = -1;
    int context_sets = 0;  // that have not been reset
    // Of an open container: its contents before stand-ins were swapped in, and after.
    bool is_open = false;
    std::vector<object> real_contents, swapped_contents;
  };

  Known* find(handle value);
  [[nodiscard]] const std::string& name_of(int source) const { return guards.label(source).name; }
  int record(Source source, Expectation expectation, handle value, std::string name,
             std::string expected);
  void expect_more(int source, Expectation expectation, std::string expected);
  [[nodiscard]] Place place_of(const Source& source, handle value) const;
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
  void follow_tuple(int source);
  void follow_method(int source);
  void open_keys(Known& known, handle container);
  std::vector<object> open_by_position(Known& known, handle container);
  object read_key(Known& known, Source::Route route, handle key, handle value,
                  const std::string& name);
  object read_position(Known& known, Source::Route route, Py_ssize_t index, handle value,
                       const std::string& name);
  [[nodiscard]] std::string item_name(int parent, handle key) const;

  capture::Recorder& recorder_;
  Settings settings_;
  std::vector<Place> places_;  // by source
  std::unordered_map<PyObject*, Known> known_;
  std::unordered_map<PyObject*, int> traced_sources_;
  std::unordered_map<PyObject*, int> stand_in_sources_;  // of numbers, tuples and nested tensors
  std::vector<PyObject*> changed_;                       // written or opened, in order
  py::dict queries_;  // from a function and its arguments to a source
  std::vector<std::pair<object, at::Tensor>> gradients_;  // inputs, and the `.grad` they came with
  std::unordered_set<PyObject*> has_gradient_;
  std::vector<Effect> deferred_;
  std::set<int> distinct_;
  int nesting_ = 0;
  mutable Walks walks_;  // of containers that are being opened, and so have not changed yet
};

}  // namespace pliant::python
