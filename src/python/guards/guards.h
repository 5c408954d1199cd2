// The Python state that a trace read: how to reach each piece, and what it must be.
#pragma once

#include "python/guards/classes.h"

namespace pliant::python {

/// The function and the arguments of a call, in vectorcall's layout.
struct Invocation {
  PyObject* function;
  PyObject* const* arguments;
  size_t positional;
  PyObject* keywords;  // a tuple of names, or null

  /// What to call an argument in a message, given the names of the positional ones.
  [[nodiscard]] std::string name_of(size_t i, const std::vector<std::string>& names) const;
  [[nodiscard]] size_t count() const {
    return positional + (keywords != nullptr ? PyTuple_GET_SIZE(keywords) : 0);
  }
};

/// One step from a root, or from an earlier source. The value at its end may be absent.
struct Source {
  enum class Route : uint8_t {
    Function,
    Argument,        // `index`
    Pinned,          // the object in `key`
    WeaklyPinned,    // the object that `key` refers to
    Itself,          // the parent again, to expect something more of it
    Item,            // `key` of a dict
    Element,         // `index` of a list or a tuple
    Entry,           // `index` of the contents of a set or a dict, whose keys and values alternate
    Attributes,      // an object's `__dict__`
    ClassAttribute,  // `key` of a class or its bases
    Field,           // the pointer at offset `index`: a slot, a cell's contents, a function's code
    Context,         // the value of a context variable
    Query,           // what the C function `key` returns for `arguments`, or for the parent
  };
  Route route;
  int parent = -1;
  Py_ssize_t index = 0;
  object key;
  object arguments;
};

struct Expectation {
  enum class Kind : uint8_t {
    Absent,
    Constant,   // equal to `value`
    Identical,  // to `value`
    Same,       // as source `number`
    Other,      // than that source
    Instance,   // of the class with version tag `number`, or which `snapshot` matches
    Exactly,    // of the class `value`, whatever is done to that
    Class,      // likewise
    Tensor,     // a Tensor, a Parameter or a transparent wrapper: an input
    Int,        // an input too
    Float,
    Length,       // `number`
    Filled,       // not empty
    Keys,         // of a dict or a set, in order: the tuple `value`
    Occurrences,  // reached by exactly `number` sources, so that no others alias it; these come
                  // last
  };
  Kind kind;
  int64_t number = 0;
  object value;
  std::shared_ptr<ClassSnapshot> snapshot;
};

inline Expectation instance_of(handle value) {
  return {Expectation::Kind::Instance, assign_tag(type_of(value))};
}

/// What a guard means to a person.
struct Label {
  std::string name;  // `self.layers[0].training`
  std::string where;
  std::string expected;
  std::string class_name;  // of an argument, or a part of one, whose class is expected
};

using Values = c10::SmallVector<PyObject*, 32>;  // by source, borrowed

class Guards {
 public:
  int add(Source source, Expectation expectation, Label label);

  /// Fetches each source's value, and returns the first guard that fails, or -1. It runs no Python
  /// code, so the values stay alive until the caller does.
  [[nodiscard]] int check(const Invocation& call, Values& values) const;

  /// As `check`, for a call whose arguments are yet to come, but for those that it has. It passes
  /// over whatever is reached from the others, and leaves that null.
  [[nodiscard]] int check_state(const Invocation& call, Values& values) const;
  /// For each guard, whether its source is reached from an argument past the first so many.
  [[nodiscard]] std::vector<bool> under_arguments(size_t skipped) const;

  /// What a guard that has failed found, to follow "and is".
  [[nodiscard]] std::string describe_failure(int failed, const Values& values) const;

  /// Whether a guard that has failed will fail for every later call too.
  [[nodiscard]] bool is_spent(int failed, const Values& values) const;

  [[nodiscard]] size_t size() const { return guards_.size(); }
  [[nodiscard]] const Source& source(int i) const { return guards_[i].source; }
  [[nodiscard]] const Expectation& expectation(int i) const { return guards_[i].expectation; }
  [[nodiscard]] const Label& label(int i) const { return labels_[i]; }

 private:
  struct Guard {
    Source source;
    mutable Expectation expectation;  // a class's tag follows the changes that do not matter
    // While a dict has this version, its item or its keys are as they were last time.
    mutable uint64_t version = 0;
    mutable PyObject* item = nullptr;
    mutable object answer;  // a query's result, if nothing else keeps it alive
  };

  static PyObject* fetch(const Guard& guard, const Invocation& call, const Values& values,
                         Walks& walk);
  static bool holds(const Guard& guard, PyObject* value, const Values& values);
  static bool is_of_class(const Guard& guard, PyTypeObject* type);
  [[nodiscard]] int check_occurrences(Values& values) const;

  std::vector<Guard> guards_;
  size_t first_occurrences_ = 0;  // the position of the first guard of that kind
  std::vector<Label> labels_;
};

}  // namespace pliant::python
