#include "python/state/identity.h"

#include "python/state/reads.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using Route = Source::Route;
using Kind = Expectation::Kind;

}  // namespace

void identify(PythonState& state, handle value) {
  if (const handle real = state.inputs.real_tensor(value)) {
    read_attributes(state, value);  // makes the real tensor known
    value = real;
  }
  Known& known = *state.objects.find(value);
  value = state.objects.original(value);
  const Route route = state.sources.guards().source(known.source).route;
  if (std::exchange(known.identified, true) || route == Route::Pinned ||
      route == Route::WeaklyPinned)
    return;
  if (type_of(value)->tp_weaklistoffset == 0) {
    state.sources.expect_more(known.source, {Kind::Identical, 0, borrow(value)},
                              "the same object as when captured");
    return;
  }
  state.sources.add({Route::WeaklyPinned, -1, 0, steal(PyWeakref_NewRef(value.ptr(), nullptr))},
                    {Kind::Same, known.source}, value, state.sources.name_of(known.source),
                    "the same object as when captured");
}

// Pinning it is the cheaper guard, but would cost a capture for each object that a caller passes.
void tell_apart(PythonState& state, handle value) {
  const SourceTable::Place& place = state.sources[state.objects.source_of(value)];
  const bool varies = place.is_under_argument ||
                      state.settings.history.has_varied(c10::get_hash(place.path),
                                                        std::bit_cast<int64_t>(value.ptr()));
  varies ? guard_distinct(state, value) : identify(state, value);
}

void guard_class(PythonState& state, handle traced) {
  if (const handle real = state.inputs.real_tensor(traced))
    state.sources.expect_more(state.inputs.source_of(traced), instance_of(real), describe(real));
}

handle identify_behind(PythonState& state, handle stand_in) {
  const int source = state.sources.source_behind(stand_in);
  state.sources.expect_more(source, {Kind::Identical, 0, state.sources[source].value},
                            "the same object as when captured");
  return state.sources[source].value;
}

bool guard_is(PythonState& state, handle a, handle b) {
  const auto source = [&](handle value) {
    if (state.sources.source_behind(value) >= 0) return state.sources.source_behind(value);
    const object plain = specialize(value);
    return state.sources.add({Route::Pinned, -1, 0, plain}, {Kind::Identical, 0, plain}, plain,
                             describe(plain), "itself");
  };
  const int first = source(a);
  const int second = source(b);
  const bool same = state.sources[first].value.is(state.sources[second].value);
  state.sources.expect_more(
      first, {same ? Kind::Same : Kind::Other, second},
      (same ? "the same object as " : "another object than ") + state.sources.name_of(second));
  return same;
}

void guard_distinct(PythonState& state, handle value) {
  if (state.inputs.real_tensor(value)) state.sources.distinct.insert(state.inputs.source_of(value));
  if (const Known* known = state.objects.find(value);
      known != nullptr && !PyType_Check(value.ptr()))
    state.sources.distinct.insert(known->source);
}

void seal(PythonState& state) {
  std::unordered_map<PyObject*, int> as_inputs;
  std::unordered_map<PyObject*, int64_t> as_sources;
  for (const InputSources::Tensor& input : state.inputs.sources().tensors)
    ++as_inputs[state.sources[input.source].value.ptr()];
  for (const SourceTable::Place& place : state.sources.places()) ++as_sources[place.value.ptr()];
  for (const int source : std::exchange(state.sources.distinct, {})) {
    PyObject* const value = state.sources[source].value.ptr();
    if (as_inputs[value] > 1) throw capture::Retry(&capture::Assumptions::distinct_inputs);
    state.sources.expect_more(source, {Kind::Occurrences, as_sources[value]},
                              "distinct from every other object that is read");
  }
}

}  // namespace pliant::python
