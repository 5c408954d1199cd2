#include "python/cpython/lock.h"

#include <pthread.h>

#include <condition_variable>
#include <thread>

#include "python/cpython/cpython.h"

namespace pliant::python {
namespace {

using Clock = std::chrono::steady_clock;

// An operator that takes this long may be waiting for the very thread that wants the lock.
constexpr std::chrono::milliseconds kPatience(500);
constexpr std::chrono::seconds kLongestAbsence(2);

struct Holder {
  std::thread::id thread;
  std::optional<Clock::time_point> lent_since;
  std::optional<Clock::time_point> away_since;
};

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<Holder> holders;
};

// Never destroyed: other threads may outlive exit.
State* state = new State;  // NOLINT(bugprone-throwing-static-initialization): only out of memory

/// This thread's topmost hold, or null. The mutex must be held.
Holder* own() {
  const auto it = std::find_if(
      state->holders.rbegin(), state->holders.rend(),
      [](const Holder& holder) { return holder.thread == std::this_thread::get_id(); });
  return it != state->holders.rend() ? &*it : nullptr;
}

}  // namespace

CaptureLock::CaptureLock() {
  static const int registered = pthread_atfork(nullptr, nullptr, [] { state = new State; });
  std::ignore = registered;
  {
    const py::gil_scoped_release release;
    std::unique_lock lock(state->mutex);
    const auto is_free = [] {
      if (state->holders.empty()) return true;
      const Holder& top = state->holders.back();
      return top.lent_since && (&top == own() || Clock::now() - *top.lent_since >= kPatience);
    };
    while (!is_free()) {
      const auto since = state->holders.back().away_since;
      if (since && Clock::now() - *since >= kLongestAbsence) return;
      state->changed.wait_for(lock, kPatience);
    }
    is_held_ = true;
    state->holders.push_back({std::this_thread::get_id()});
  }
  outer_observers_ = std::exchange(observers, 0);
  ++holds;
}

CaptureLock::~CaptureLock() {
  if (!is_held_) return;
  observers = outer_observers_;
  --holds;
  const std::lock_guard lock(state->mutex);
  if (!state->holders.empty()) state->holders.pop_back();  // a child of fork starts with none
  state->changed.notify_all();
}

bool CaptureLock::can_take() {
  const std::lock_guard lock(state->mutex);
  const Holder* holder = own();
  return holder != nullptr ? holder->lent_since.has_value() : TraceFunction::can_trace();
}

CaptureLock::Loan::Loan() {
  const std::lock_guard lock(state->mutex);
  if (Holder* holder = own()) holder->lent_since = Clock::now();
}

CaptureLock::Loan::~Loan() {  // NOLINT(bugprone-exception-escape): the mutex is not held here
  const py::gil_scoped_release release;
  std::unique_lock lock(state->mutex);
  state->changed.wait(lock, [] { return own() == nullptr || own() == &state->holders.back(); });
  if (Holder* holder = own()) holder->lent_since.reset();
}

CaptureLock::Away::Away() {
  const std::lock_guard lock(state->mutex);
  Holder* holder = own();
  is_outermost_ = holder != nullptr && !holder->away_since;
  if (is_outermost_) holder->away_since = Clock::now();
}

CaptureLock::Away::~Away() {
  const std::lock_guard lock(state->mutex);
  if (Holder* holder = own(); holder != nullptr && is_outermost_) holder->away_since.reset();
}

}  // namespace pliant::python
