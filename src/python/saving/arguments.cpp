#include "python/saving/arguments.h"

#include <set>

#include "python/subclasses/nested.h"
#include "saved/draft.h"

namespace pliant::python {
namespace {

using Expects = format::Expectation;
using Kind = Expectation::Kind;
using Route = Source::Route;
using SavedRoute = format::Route;

constexpr std::array kExtremes = {std::pair("min_seqlen", SavedRoute::Shortest),
                                  std::pair("max_seqlen", SavedRoute::Longest)};
constexpr std::array kParts = {
    std::pair("_values", SavedRoute::Values), std::pair("_offsets", SavedRoute::Offsets),
    std::pair("_lengths", SavedRoute::Lengths), std::pair("_ragged_idx", SavedRoute::RaggedDim)};

bool is_item(const Source& source, const char* key) {
  return source.route == Route::Item && literal_of(source.key) == format::Literal(key);
}

}  // namespace

SavedArguments::SavedArguments(const Guards& guards, const Values& values, size_t bound,
                               size_t positional, handle keywords, format::Trace& trace)
    : guards_(guards),
      values_(values),
      trace_(trace),
      is_argument_(guards.under_arguments(bound)),
      bound_(bound) {
  const int count = static_cast<int>(guards.size());
  for (int i = 0; i < count; ++i) {  // a capture takes each argument, in order
    const Source& source = guards.source(i);
    if (source.route != Route::Argument || !has(i)) continue;
    const auto index = static_cast<size_t>(source.index);
    trace.sources.push_back({SavedRoute::Argument, 0,
                             index < positional
                                 ? format::Literal(static_cast<int64_t>(index - bound))
                                 : key_of(i, keys_of(keywords)[index - positional]),
                             guards.label(i).name});
  }
  for (int i = 0; i < count; ++i) translate(i);
}

void SavedArguments::refuse(int guard) const {
  const Label& label = guards_.label(guard);
  throw saved::Unsavable(label.where, "it depends on " + label.name + " being " + label.expected +
                                          ", which a saved model cannot test");
}

format::Literal SavedArguments::key_of(int guard, handle key) const {
  const std::optional<format::Literal> literal = literal_of(key);
  if (!literal) refuse(guard);
  return *literal;
}

std::optional<int> SavedArguments::jagged_behind(int guard) const {
  const Source& source = guards_.source(guard);
  if (source.route == Route::Itself) return jagged_behind(source.parent);
  const bool is_jagged = source.route == Route::Attributes &&
                         guards_.expectation(source.parent).value.is(nested_tensor_class());
  return is_jagged ? std::optional(source.parent) : std::nullopt;
}

std::optional<int> SavedArguments::owner_of_cache(int guard) const {
  const Source& source = guards_.source(guard);
  if (source.route == Route::Itself) return owner_of_cache(source.parent);
  return is_item(source, "_metadata_cache") ? jagged_behind(source.parent) : std::nullopt;
}

size_t SavedArguments::add_source(format::Source source) {
  const auto [it, is_new] = known_.try_emplace(
      {source.route, source.parent, format::to_string(source.key)}, trace_.sources.size());
  if (is_new) trace_.sources.push_back(std::move(source));
  return it->second;
}

std::optional<size_t> SavedArguments::extreme_in(int guard, SavedRoute which) {
  const std::optional<int> owner = has(guard) ? owner_of_cache(guard) : std::nullopt;
  if (!owner) return std::nullopt;
  const char* key = kExtremes[which == SavedRoute::Longest ? 1 : 0].first;
  return add_source({which,
                     source_for(*owner),
                     {},
                     c10::str("the cached ", key, " of ", guards_.label(*owner).name)});
}

size_t SavedArguments::source_for(int guard) {
  const Source& source = guards_.source(guard);
  const auto from = [&](int parent, SavedRoute route, format::Literal key = {}) {
    return add_source({route, source_for(parent), std::move(key), guards_.label(guard).name});
  };
  switch (source.route) {
    case Route::Argument: return source.index - bound_;
    case Route::Itself: return source_for(source.parent);
    case Route::Element: return from(source.parent, SavedRoute::Element, int64_t{source.index});
    case Route::Attributes: return from(source.parent, SavedRoute::Attributes);
    case Route::Field:
      throw saved::Unsavable(guards_.label(guard).where,
                             "it reads " + guards_.label(guard).name +
                                 " from a slot, a slice or a function, which is no plain data");
    case Route::Query:  // from one of NumPy's scalars to its number
      if (const handle type = guards_.expectation(source.parent).value;
          guards_.expectation(source.parent).kind == Kind::Exactly &&
          is_numpy_scalar(as_type(type)))
        return source_for(source.parent);
      break;
    case Route::Item:
      for (const auto [key, route] : kParts) {
        if (const auto jagged = jagged_behind(source.parent); jagged && is_item(source, key))
          return from(*jagged, route);
      }
      for (const auto [key, route] : kExtremes) {
        if (is_item(source, key) && owner_of_cache(source.parent))
          return extreme_in(source.parent, route).value();
      }
      if (!owner_of_cache(guard))
        return from(source.parent, SavedRoute::Item, key_of(guard, source.key));
      break;
    default: break;
  }
  refuse(guard);
}

void SavedArguments::expect(int guard, size_t source, Expects expects,
                            std::vector<format::Literal> values, size_t number) {
  trace_.guards.push_back({source, expects, std::move(values), number, guards_.label(guard).where});
}

void SavedArguments::expect_constant(int guard, size_t source, handle value) {
  if (!PyTuple_Check(value.ptr()))
    return expect(guard, source, Expects::Equal, {key_of(guard, value)});
  const std::vector<object> items = keys_of(value);
  expect(guard, source, Expects::Class, {type_of(value)->tp_name});
  expect(guard, source, Expects::Length, {}, items.size());
  for (int64_t i = 0; i < std::ssize(items); ++i) {
    const std::string name = c10::str(trace_.sources[source].name, "[", i, "]");
    expect_constant(guard, add_source({SavedRoute::Element, source, i, name}), items[i]);
  }
}

/// The loading process has none of the objects of this one's state.
void SavedArguments::translate_identity(int guard) {
  const auto other = static_cast<int>(guards_.expectation(guard).number);
  const bool is_same = guards_.expectation(guard).kind == Kind::Same;
  if (!has(guard) || !has(other)) {
    if (is_same || is_constant(values_[has(guard) ? other : guard])) refuse(guard);
    return;
  }
  expect(guard, source_for(guard), is_same ? Expects::Same : Expects::Other, {}, source_for(other));
}

/// The trace may rest on its not being a certain object of its class, such as a member of an enum.
/// Another process could pass its own copy of that.
void SavedArguments::refuse_if_comparable(int guard) const {
  const Label& label = guards_.label(guard);
  for (int i = 0; i < std::ssize(values_); ++i) {
    PyObject* const value = values_[i];
    if (value != nullptr && label.class_name == Py_TYPE(value)->tp_name &&
        categorize(value) == Category::Plain) {
      throw saved::Unsavable(guards_.label(i).where, "it may compare " + label.name + " with " +
                                                         guards_.label(i).name +
                                                         ", which is not in a saved model");
    }
  }
}

/// A saved trace knows the two entries, and not the dict in which torch keeps them.
void SavedArguments::translate_cache(int guard) {
  const Expectation& expectation = guards_.expectation(guard);
  if (expectation.kind == Kind::Instance || expectation.kind == Kind::Occurrences) return;
  for (const auto [key, route] : kExtremes) {
    const size_t source = extreme_in(guard, route).value();
    if (expectation.kind == Kind::Keys) {
      if (!expectation.value.contains(key)) expect(guard, source, Expects::Absent);
      continue;
    }
    const auto other = expectation.kind == Kind::Same
                           ? extreme_in(static_cast<int>(expectation.number), route)
                           : std::nullopt;
    if (!other) refuse(guard);
    expect(guard, source, Expects::Same, {}, *other);
  }
}

void SavedArguments::translate(int guard) {
  const auto& [kind, number, value, snapshot] = guards_.expectation(guard);
  const Source& source = guards_.source(guard);
  if (has(guard) && owner_of_cache(guard)) return translate_cache(guard);
  if ((kind == Kind::Same || kind == Kind::Other) && (has(guard) || has(static_cast<int>(number))))
    return translate_identity(guard);
  if (!has(guard) || (source.route == Route::Attributes && kind == Kind::Instance)) return;
  static const handle reserved = import_name("pliant._jagged.tensor", "OWN_NAMES");
  if (source.route == Route::Item && jagged_behind(source.parent) && reserved.contains(source.key))
    return;  // only a capture would mind those attributes

  const size_t saved = source_for(guard);
  const std::string& class_name = guards_.label(guard).class_name;
  switch (kind) {
    case Kind::Absent: return expect(guard, saved, Expects::Absent);
    case Kind::Constant: return expect_constant(guard, saved, value);
    case Kind::Tensor: return expect(guard, saved, Expects::Tensor);
    case Kind::Int: return expect(guard, saved, Expects::Int);
    case Kind::Float: return expect(guard, saved, Expects::Float);
    case Kind::Length: return expect(guard, saved, Expects::Length, {}, number);
    case Kind::Filled: return expect(guard, saved, Expects::Filled);
    case Kind::Exactly:
      if (value.is(nested_tensor_class())) return expect(guard, saved, Expects::Jagged);
      if (!is_numpy_scalar(as_type(value))) break;
      return expect(guard, saved, Expects::Class, {class_name});
    case Kind::Instance:
      refuse_if_comparable(guard);
      return expect(guard, saved, Expects::Class, {class_name});
    case Kind::Keys: {
      std::vector<format::Literal> keys;
      for (const object& key : keys_of(value)) keys.push_back(key_of(guard, key));
      return expect(guard, saved, Expects::Keys, std::move(keys));
    }
    case Kind::Occurrences: {
      std::set<size_t> same = {saved};
      for (const format::Guard& x : trace_.guards) {
        if (x.expects == Expects::Same && (same.contains(x.source) || same.contains(x.number)))
          same.insert({x.source, x.number});
      }
      return expect(guard, saved, Expects::Occurrences, {}, same.size());
    }
    default: break;
  }
  refuse(guard);
}

}  // namespace pliant::python
