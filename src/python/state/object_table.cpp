#include "python/state/object_table.h"

#include "capture/record/facts.h"

namespace pliant::python {

// The copies may refer to each other, and would keep the real objects until the next collection.
ObjectTable::~ObjectTable() {  // NOLINT(bugprone-exception-escape): it only drops references
  for (const auto& [copy, original] : originals_) native_base(Py_TYPE(copy))->tp_clear(copy);
}

Known& ObjectTable::add(int source) {
  return known_.try_emplace(sources_[source].value.ptr(), source).first->second;
}

handle ObjectTable::original(handle value) const {
  const auto it = originals_.find(value.ptr());
  return it != originals_.end() ? it->second : value;
}

Known* ObjectTable::find(handle value) {
  const auto it = known_.find(original(value).ptr());
  return it != known_.end() ? &it->second : nullptr;
}

Known* ObjectTable::find_copy(handle container) {
  Known* known = find(container);
  if (known != nullptr && known->copy && !container.is(known->copy))
    throw capture::Refusal("it comes by " + sources_.name_of(known->source) +
                           " on a route that cannot be followed");
  return known;
}

handle ObjectTable::read_before(const Known& known, handle key) const {
  const handle source = get_item(known.items, key);
  return source ? handle(sources_[source.cast<int>()].stand_in) : handle();
}

void ObjectTable::copy_container(Known& known) {
  const handle container = real(known);
  if (PyDict_Check(container.ptr())) known.version = dict_version(container.ptr());
  known.copy = copy_of(container);
  if (!known.copy)
    throw capture::Refusal(sources_.name_of(known.source) + " is " + describe(container) +
                           ", a container with a __del__ or with state in C");
  sources_[known.source].stand_in = known.copy;
  originals_[known.copy.ptr()] = container.ptr();
}

object ObjectTable::cell_for(handle cell) {
  Known* known = find(cell);
  if (known == nullptr) return borrow(cell);
  const object& own = known->fields[offsetof(PyCellObject, ob_ref)].cell;
  originals_[own.ptr()] = real(*known).ptr();
  return own;
}

bool ObjectTable::catch_up() {
  for (auto& [raw, known] : known_) {
    const auto is_stale = [&](int source, handle now) {
      return sources_[source].value.ptr() != now.ptr();
    };
    for (auto& [offset, field] : known.fields) {
      if (field.source >= 0 && is_stale(field.source, field_at(raw, offset))) field.source = -1;
    }
    if (known.is_open && !identical(contents_of(raw), known.real_contents)) return false;
    if (!known.copy || known.is_open) continue;
    const uint64_t version = PyDict_Check(raw) ? dict_version(raw) : known.version + 1;
    if (std::exchange(known.version, version) == version) continue;
    refill(known.copy, raw);
    known.overwritten.clear();
    known.old_length = -1;
    for (const object& key : keys_of(known.items)) {
      if (is_stale(get_item(known.items, key).cast<int>(), get_item(raw, key)))
        set_item(known.items, key, nullptr);
    }
    std::erase_if(known.positions, [&, list = raw](const auto& position) {
      const auto [index, source] = position;
      return is_stale(source, index < Py_SIZE(list) ? PyList_GET_ITEM(list, index) : nullptr);
    });
  }
  return true;
}

}  // namespace pliant::python
