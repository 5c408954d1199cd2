#include "python/observer/locks.h"

#include "python/state/adopt.h"

namespace pliant::python {

object stand_in_for_lock(PythonState& state, handle value) {
  static const handle lock = import_name("_thread", "LockType");
  static const handle reentrant = import_name("_thread", "RLock");
  static const handle stand_in = import_name("pliant._shims.special", "Unlocked");
  if (!is_a(value, as_type(lock)) && !is_a(value, as_type(reentrant))) return {};
  if (!state.objects.knows(value)) return {};
  if (state.lock && !state.lock.is(value)) throw capture::Refusal("it takes a second lock");
  pin(state, value);
  pin(state, stand_in);
  state.lock = borrow(value);
  const Untraced untraced;
  return stand_in(state.sources.places().size());
}

void leave_lock(PythonState& state, int sources_before) {
  if (!state.writes.sets_flag_read_before(sources_before))
    throw capture::Refusal("it takes a lock");
}

}  // namespace pliant::python
