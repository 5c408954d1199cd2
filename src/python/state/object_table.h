#pragma once

#include "python/state/source_table.h"

namespace pliant::python {

/// What a capture has done with one object from outside.
struct Known {
  struct Field {
    object cell = steal(PyCell_New(nullptr));  // private
    int source = -1;
    bool is_written = false;
  };

  int source;
  object copy;                          // private, of a container that can change
  py::dict items;                       // the source of each key or class attribute that was read
  std::map<Py_ssize_t, int> positions;  // likewise for elements
  std::map<Py_ssize_t, Field> fields;
  int attributes = -1;
  std::optional<std::vector<object>> defaults;  // of a function that was entered
  bool identified = false;
  bool is_written = false;
  std::string written_at;  // the line of the first write, or of the first use that could be one
  // Writes to a container that is not open.
  py::dict overwritten;  // from a key to whether it was there before
  Py_ssize_t old_length = -1;
  std::vector<object> appended;  // to a deque
  int context_sets = 0;          // that have not been reset
  // Of an open container: what the real one had then, and what the copy had before any write. A
  // value is null if it was overwritten unread.
  bool is_open = false;
  std::vector<object> real_contents, unwritten_contents;
  uint64_t version = 0;  // of a real dict when it was copied, or of an open one's copy
};

/// The objects that existed before the call, and their private copies. An object that is not here
/// was born in the call, since every route by which one could arrive is followed or refused.
class ObjectTable {
 public:
  explicit ObjectTable(SourceTable& sources) : sources_(sources) {}
  ObjectTable(const ObjectTable&) = delete;
  ObjectTable& operator=(const ObjectTable&) = delete;
  ~ObjectTable();

  /// Notes the object that a source leads to.
  Known& add(int source);
  /// Has the program get a private copy in place of a container.
  void copy_container(Known& known);
  /// The cell that a frame should use: the private one, if this is from outside.
  object cell_for(handle cell);

  /// Whether it is an object from outside, or the private copy of one.
  [[nodiscard]] bool knows(handle value) const { return known_.contains(original(value).ptr()); }
  /// The object behind a private copy. Anything else is returned as it is.
  [[nodiscard]] handle original(handle value) const;
  [[nodiscard]] int source_of(handle value) const {
    return known_.at(original(value).ptr()).source;
  }
  Known* find(handle value);
  /// As `find`, for a container that the program is about to use freely.
  Known* find_copy(handle container);
  [[nodiscard]] handle real(const Known& known) const { return sources_[known.source].value; }
  /// The stand-in that this key had when it was first read, or null.
  [[nodiscard]] handle read_before(const Known& known, handle key) const;

  /// To be called after code has run for real in the middle of a capture that had written nothing.
  /// Returns false if that code changed a container that the capture has opened.
  [[nodiscard]] bool catch_up();

  /// By their version tags, the classes whose special methods are known to be safe.
  std::unordered_set<int64_t> checked_classes;

 private:
  SourceTable& sources_;
  std::unordered_map<PyObject*, Known> known_;
  std::unordered_map<PyObject*, PyObject*> originals_;  // of private copies and cells
};

}  // namespace pliant::python
