#include "saved/call.h"

#include "ir/printer.h"

namespace pliant::saved {
namespace {

using format::Expectation;
using format::Route;

/// Fetches the arguments, which are the first sources.
bool bind_arguments(const format::Model& model, const format::Trace& trace, Call& call,
                    Sources& found) {
  size_t last_unnamed = 0;  // `**kwargs` shows its order to the program
  for (const format::Source& source : trace.sources) {
    if (source.route != Route::Argument) break;
    size_t index = found.size();
    if (const auto* keyword = std::get_if<std::string>(&source.key)) {
      index =
          call.positional + (std::ranges::find(call.keywords, *keyword) - call.keywords.begin());
      if (index == call.positional + call.keywords.size()) return false;
      if (std::ranges::count(model.named, source.key) == 0 &&
          index < std::exchange(last_unnamed, index))
        return false;
    } else if (index >= call.positional) {
      return false;
    }
    found.push_back(call.look_at(call.argument(index)));
  }
  return found.size() == call.positional + call.keywords.size();
}

/// The shortest or the longest length, in the form in which torch keeps it.
Found measure(const Found& jagged, Route route, Call& call) {
  const at::Tensor offsets = call.look_at(call.follow(jagged, {Route::Offsets})).tensor;
  if (!offsets.defined() || offsets.dim() != 1 || offsets.size(0) == 0) return {};
  const at::Tensor lengths = offsets.size(0) > 1 ? offsets.diff() : at::zeros({1}, at::kLong);
  const auto length = (route == Route::Longest ? lengths.max() : lengths.min()).item<int64_t>();
  const at::Tensor kept = at::empty({std::max<int64_t>(length, 0), 0});
  return {.identity = kept.unsafeGetTensorImpl(), .tensor = kept};
}

bool holds(const format::Guard& guard, const Sources& all, Call& call) {
  const Found& found = all[guard.source];
  const auto& literal = found.literal;
  switch (guard.expects) {
    case Expectation::Absent: return found.handle == nullptr;
    case Expectation::Equal: return literal && format::is_same(*literal, guard.values[0]);
    case Expectation::Tensor: return found.tensor.defined();
    case Expectation::Int: return literal && std::holds_alternative<int64_t>(*literal);
    case Expectation::Float: return literal && std::holds_alternative<double>(*literal);
    case Expectation::Jagged: return found.is_jagged;
    case Expectation::Class: return found.class_name == std::get<std::string>(guard.values[0]);
    case Expectation::Length: return found.length == guard.number;
    case Expectation::Filled: return found.length > 0U;
    case Expectation::Keys: {
      const auto keys = found.handle != nullptr ? call.keys_of(found.handle) : std::nullopt;
      return keys && std::ranges::equal(*keys, guard.values, format::is_same);
    }
    case Expectation::Same: return found.identity == all[guard.number].identity;
    case Expectation::Other: return found.identity != all[guard.number].identity;
    case Expectation::Occurrences: break;
  }
  return std::cmp_equal(std::ranges::count(all, found.identity, &Found::identity), guard.number);
}

std::string signature(size_t positional, const std::vector<std::string>& keywords) {
  return c10::str(positional, " positional", keywords.empty() ? "" : " and ", ir::join(keywords));
}

std::string describe(const format::Guard& guard, const Found& found, Call& call) {
  if (guard.expects >= Expectation::Same) return "not";
  if (found.handle == nullptr) return "absent";
  if (guard.expects == Expectation::Keys) {
    if (const auto keys = call.keys_of(found.handle))
      return format::expected_by({.expects = Expectation::Keys, .values = *keys}, {});
  }
  if (found.length && guard.expects >= Expectation::Length)
    return c10::str("of length ", *found.length);
  if (found.is_jagged) return "a jagged tensor";
  return found.literal ? format::to_string(*found.literal) : c10::str("a ", found.class_name);
}

}  // namespace

std::optional<int> match(const format::Model& model, const format::Trace& trace, Call& call,
                         Sources& found) {
  found.clear();
  if (!bind_arguments(model, trace, call, found)) return -1;
  for (const format::Source& source : std::span(trace.sources).subspan(found.size())) {
    const Found& parent = found[source.parent];
    const Handle handle = parent.handle != nullptr ? call.follow(parent, source) : nullptr;
    found.push_back(handle != nullptr ? call.look_at(handle) : Found());
  }
  for (size_t i = 0; i < trace.guards.size(); ++i) {
    const format::Guard& guard = trace.guards[i];
    const format::Source& source = trace.sources[guard.source];
    if (call.measures_rows && guard.expects == Expectation::Tensor &&
        source.route >= Route::Shortest && found[source.parent].is_jagged)
      found[guard.source] = measure(found[source.parent], source.route, call);
    if (!holds(guard, found, call)) return static_cast<int>(i);
  }
  return std::nullopt;
}

std::string describe_mismatch(const format::Model& model, const format::Trace& trace, Call& call,
                              const Sources& found, int failed) {
  if (failed >= 0) {
    const format::Guard& guard = trace.guards[failed];
    return guard.where + ": " + trace.sources[guard.source].name + " should be " +
           expected_by(guard, trace) + ", and is " + describe(guard, found[guard.source], call);
  }
  size_t positional = 0;
  std::vector<std::string> keywords;
  for (const format::Source& source : trace.sources) {
    if (source.route != Route::Argument) break;
    const auto* keyword = std::get_if<std::string>(&source.key);
    if (keyword != nullptr) keywords.push_back(*keyword);
    positional += keyword == nullptr ? 1 : 0;
  }
  return model.home + ": the arguments should be " + signature(positional, keywords) +
         ", and are " + signature(call.positional, call.keywords);
}

}  // namespace pliant::saved
