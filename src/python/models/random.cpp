// Python's random generators. Each draw is a number that the plan is given.

#include "python/models/models.h"
#include "python/state/adopt.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

handle method(const char* name) {
  static const handle type = import_name("_random", "Random");
  return lookup(as_type(type), name);
}

/// As `Random._randbelow`, whose loop would be a branch for each draw that it discards.
int64_t draw_below(handle generator, int64_t bound) {
  const int bits = std::bit_width(static_cast<uint64_t>(bound));
  for (;;) {
    if (const auto number = method("getrandbits")(generator, bits).cast<int64_t>(); number < bound)
      return number;
  }
}

/// `function` takes a generator, and then the call's other operands.
Model drawing(handle function) {
  return [function](NativeCall& call) {
    PythonState& state = call.state;
    if (!state.objects.knows(call[0]) || !is_constant(call.from(1)) || !call.keywords.empty() ||
        state.recorder.checkpoints().is_open())
      refuse(call);
    const int copy = state.writes.copy_of_generator(call[0]);
    object number = adopt(state, {Source::Route::Query, copy, 0, borrow(function), call.from(1)},
                          function(state.sources[copy].value, *call.from(1)), "random()");
    if (!is_symbolic(number))
      throw capture::Refusal("it uses a random number where a constant is needed");
    return number;
  };
}

}  // namespace

void add_random_models(Models& models) {
  models["_random.Random.random"] = drawing(method("random"));
  models["_random.Random.getrandbits"] = drawing(method("getrandbits"));
  models["pliant._C.draw_below"] = drawing(py::cpp_function(draw_below).release());
}

}  // namespace pliant::python
