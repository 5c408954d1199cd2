#include "python/state/write_log.h"

#include "python/state/adopt.h"
#include "python/state/gradients.h"
#include "python/state/identity.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using Kind = Change::Kind;
using Contents = std::vector<object>;

/// Whether a number is the one that was read, plus something that does not depend on that.
bool is_increment(handle read, handle written) {
  if (!read || !written || !is_symbolic(read) || type_of(read) != type_of(written)) return false;
  const Expr before = expression_of(read).value();
  const Expr after = expression_of(written).value();
  std::optional<Expr> step;
  if (after.type() == shape::Type::Int) {
    step = after - before;
  } else if (after.kind() == shape::Kind::FloatAdd || after.kind() == shape::Kind::FloatSub) {
    if (after.operands()[0] == before) step = after.operands()[1];
    if (after.operands()[1] == before && after.kind() == shape::Kind::FloatAdd)
      step = after.operands()[0];
  }
  bool is_independent = step.has_value();
  if (step) for_each_symbol(*step, [&](Expr symbol) { is_independent &= symbol != before; });
  return is_independent;
}

PyTypeObject* generator_class() {
  static const handle type = import_name("_random", "Random");
  return as_type(type);
}

/// Gives one generator the state of another, which is plain data, and returns it.
object copy_generator(const object& to, handle from) {
  std::memcpy(to.ptr() + 1, from.ptr() + 1, generator_class()->tp_basicsize - sizeof(PyObject));
  return to;
}

/// Lists the changes that turn the contents of one container into others.
class Differences {
 public:
  Differences(handle target, std::vector<Change>& list) : target_(borrow(target)), list_(list) {}

  void of_item(const object& key, handle before, const object& after) {
    if (after.is(before)) return;
    if (is_increment(before, after)) {
      add(Kind::Increment, {borrow(before), after, key});
    } else {
      add(Kind::Extend, {key, after});
    }
  }

  void of_list(const Contents& before, const Contents& after) {
    if (before.size() == after.size()) {
      for (Py_ssize_t i = 0; i < std::ssize(after); ++i) {
        if (after[i].is(before[i])) continue;
        if (is_increment(before[i], after[i])) {
          add(Kind::Increment, {before[i], after[i], py::int_(i)});
        } else {
          list_.push_back({Kind::Splice, target_, {after[i]}, i, 1});
        }
      }
      return;
    }
    auto [old_begin, new_begin] = std::ranges::mismatch(before, after, {}, address, address);
    if (old_begin == before.end()) {
      add(Kind::Extend, {new_begin, after.end()});
      return;
    }
    auto old_end = before.end();
    auto new_end = after.end();
    for (; old_end != old_begin && new_end != new_begin && old_end[-1].is(new_end[-1]); --new_end)
      --old_end;
    list_.push_back({Kind::Splice,
                     target_,
                     {new_begin, new_end},
                     old_begin - before.begin(),
                     old_end - old_begin});
  }

  /// The keys that keep their order at the front stay. The rest are taken out and put in again.
  void of_dict(const Contents& before, const Contents& after) {
    Contents removed;
    size_t next = 0;
    for (size_t i = 0; i < before.size(); i += 2) {
      if (next < after.size() && after[next].is(before[i])) {
        of_item(after[next], before[i + 1], after[next + 1]);
        next += 2;
      } else {
        removed.push_back(before[i]);
      }
    }
    add(Kind::Remove, std::move(removed));
    add(Kind::Extend, {after.begin() + static_cast<ptrdiff_t>(next), after.end()});
  }

  void of_set(const Contents& before, const Contents& after) {
    add(Kind::Remove, without(before, after));
    add(Kind::Extend, without(after, before));
  }

  void add(Kind kind, Contents contents) {
    if (!contents.empty()) list_.push_back({kind, target_, std::move(contents)});
  }

 private:
  static Contents without(Contents all, const Contents& some) {
    std::unordered_set<PyObject*> excluded;
    for (const object& item : some) excluded.insert(item.ptr());
    std::erase_if(all, [&](const object& item) { return excluded.contains(item.ptr()); });
    return all;
  }

  object target_;
  std::vector<Change>& list_;
};

}  // namespace

std::string WriteLog::where() const { return state_.recorder.frontend().where(); }

void WriteLog::note_write(Known& known) {
  if (std::exchange(known.is_written, true)) return;
  known.written_at = where();
  if (!known.is_open) changed_.push_back(&known);
}

void WriteLog::write_item(handle dict, handle key) {
  Known* known = state_.objects.find_copy(dict);
  if (known == nullptr) return;
  note_write(*known);
  if (!known->is_open && !get_item(known->overwritten, key))
    known->overwritten[key] = py::bool_(static_cast<bool>(get_item(dict, key)));
}

handle WriteLog::write_field(handle owner, Py_ssize_t offset) {
  Known& known = *state_.objects.find(owner);
  note_write(known);
  known.fields[offset].is_written = true;
  return known.fields[offset].cell;
}

void WriteLog::append(handle list) {
  Known* known = state_.objects.find_copy(list);
  if (known == nullptr) return;
  note_write(*known);
  if (!known->is_open && known->old_length < 0) known->old_length = PyList_GET_SIZE(list.ptr());
}

bool WriteLog::append_to_deque(handle deque, handle item) {
  Known* known = state_.objects.find_copy(deque);
  if (known == nullptr || known->is_open) return false;
  note_write(*known);
  known->appended.push_back(borrow(item));
  return true;
}

int WriteLog::copy_of_generator(handle generator) {
  const int source = state_.objects.source_of(generator);
  if (const auto it = generators_.find(source); it != generators_.end()) return it->second;
  static const handle query =
      py::cpp_function([](handle from) {
        return copy_generator(steal(PyType_GenericAlloc(generator_class(), 0)), from);
      }).release();
  guard_distinct(state_, generator);
  const int copy = add_source(state_, {Source::Route::Query, source, 0, borrow(query), py::tuple()},
                              query(generator), state_.sources.name_of(source));
  state_.sources[copy].role = SourceTable::Role::Argument;  // so each draw is a variable
  return generators_[source] = copy;
}

void WriteLog::write_context(handle variable, bool resets) {
  Known* known = state_.objects.find(variable);
  if (known == nullptr) throw capture::Refusal("it makes a context variable");
  known->context_sets += resets ? -1 : 1;
  note_write(*known);
}

void WriteLog::watch(Known& known) {
  if (known.is_written) return;
  known.written_at = where();
  changed_.push_back(&known);
}

void WriteLog::watch_gradient(handle traced) {
  has_gradient_.insert(traced.ptr());
  gradients_.push_back({borrow(traced), THPVariable_Unpack(traced.ptr()).grad(), where()});
}

void WriteLog::defer(handle function, const py::tuple& arguments) {
  deferred_.push_back({Kind::Call, borrow(function), keys_of(arguments), 0, 0, where()});
}

void WriteLog::defer_if(Expr condition, handle function, const py::tuple& arguments) {
  const Expr flag = select(state_.recorder.facts().simplify(condition), 1, 0);
  if (flag != 0)
    deferred_.push_back({Kind::CallIf, borrow(function),
                         keys_of(py::make_tuple(to_python(flag)) + arguments), 0, 0, where()});
}

void WriteLog::add_changes(const Known& known, std::vector<Change>& list) const {
  const object target = borrow(state_.objects.real(known));
  if (known.context_sets > 0) list.push_back({Kind::Context, target, {value_in_context(target)}});
  for (const auto& [offset, field] : known.fields) {
    const object before = field.source >= 0 ? state_.sources[field.source].stand_in : object();
    const object after = borrow(PyCell_GET(field.cell.ptr()));
    if (!field.is_written || (field.source >= 0 && after.is(before))) continue;
    if (is_increment(before, after)) {
      list.push_back({Kind::Increment, target, {before, after}, offset});
    } else {
      list.push_back({Kind::Field, target, after ? Contents{after} : Contents(), offset});
    }
  }
  if (!known.copy) return;
  Differences differences(target, list);
  if (!known.is_open) {
    for (const object& key : keys_of(known.overwritten)) {
      if (const handle value = get_item(known.copy, key))
        differences.of_item(key, state_.objects.read_before(known, key), borrow(value));
    }
    differences.add(Kind::Extend, known.appended);
    if (known.old_length >= 0)
      differences.add(
          Kind::Extend,
          keys_of(steal(PyList_GetSlice(known.copy.ptr(), known.old_length, PY_SSIZE_T_MAX))));
  } else if (PyList_Check(target.ptr())) {
    differences.of_list(known.unwritten_contents, contents_of(known.copy));
  } else if (is_deque(target)) {
    if (Contents now = contents_of(known.copy); !identical(now, known.unwritten_contents))
      list.push_back({Kind::Splice, target, std::move(now), 0, PY_SSIZE_T_MAX});
  } else if (PyDict_Check(target.ptr())) {
    differences.of_dict(known.unwritten_contents, contents_of(known.copy));
  } else {
    differences.of_set(known.unwritten_contents, contents_of(known.copy));
  }
}

bool WriteLog::has_written(bool counts_context) {
  const Untraced untraced;  // a key may hash itself in Python
  std::vector<Change> list;
  for (const Known* known : changed_) add_changes(*known, list);
  return has_drawn() || std::ranges::any_of(list, [&](const Change& change) {
           return counts_context || change.kind != Kind::Context;
         });
}

bool WriteLog::sets_flag_read_before(int source_count) const {
  const auto is_clear = [](handle x) { return !x || x.is_none() || x.ptr() == Py_False; };
  const Untraced untraced;
  for (const Known* known : changed_) {
    if (!known->copy || !PyDict_Check(known->copy.ptr())) continue;
    for (const auto& [key, number] : known->items) {
      const int source = number.cast<int>();
      if (source < source_count && is_clear(state_.sources[source].value) &&
          !is_clear(get_item(known->copy, key)))
        return true;
    }
  }
  return false;
}

std::vector<Change> WriteLog::changes() {
  const Untraced untraced;
  std::vector<Change> list;
  for (const Known* known : changed_) {
    const size_t before = list.size();
    add_changes(*known, list);
    for (Change& change : std::span(list).subspan(before)) change.where = known->written_at;
    // Another name for it would have shown even a write that was undone.
    const bool has_new_version = known->is_open &&
                                 PyDict_Check(state_.objects.real(*known).ptr()) &&
                                 dict_version(known->copy.ptr()) != known->version;
    if (known->is_written || has_new_version || list.size() > before)
      guard_distinct(state_, state_.objects.real(*known));
  }
  for (const auto& [traced, before, line] : gradients_) {
    const at::Tensor& after = THPVariable_Unpack(traced.ptr()).grad();
    if (after.is_same(before)) continue;
    pin(state_, gradient_setter());
    list.push_back({Kind::Call,
                    borrow(gradient_setter()),
                    {traced, steal(THPVariable_Wrap(after))},
                    0,
                    0,
                    line});
  }
  for (const auto [generator, copy] : generators_) {
    static const handle commit = py::cpp_function(copy_generator).release();
    pin(state_, commit);
    list.push_back({Kind::Call,
                    borrow(commit),
                    {state_.sources[generator].value, state_.sources[copy].value},
                    0,
                    0,
                    state_.sources.guards().label(copy).where});
  }
  std::ranges::copy(deferred_, std::back_inserter(list));
  return list;
}

}  // namespace pliant::python
