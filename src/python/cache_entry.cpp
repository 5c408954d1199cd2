#include "python/cache_entry.h"

#include <forward_list>

#include "explain/misses.h"
#include "python/cpython/lock.h"
#include "python/hooks.h"
#include "python/shielded_hooks.h"
#include "python/state/tensor_kind.h"
#include "python/values/overrides.h"

namespace pliant::python {
namespace {

using driver::Mismatch;
using runtime::Miss;
using Phase = Mismatch::Phase;

bool same_names(PyObject* a, PyObject* b) {
  return a == b || (a != nullptr && b != nullptr && same_constant(a, b));
}

std::string signature(size_t positional, handle keywords) {
  return c10::str(positional, " positional", keywords ? " and " + describe(keywords) : "");
}

/// Holds references, and may give up the GIL until it ends.
class Running {
 public:
  Running() = default;
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running() { reacquire(); }

  void keep(PyObject* value) { kept_.push_back(borrow(value)); }
  void release() { thread_ = PyEval_SaveThread(); }
  void reacquire() {
    if (thread_ != nullptr) PyEval_RestoreThread(std::exchange(thread_, nullptr));
  }

 private:
  c10::SmallVector<object, 8> kept_;
  PyThreadState* thread_ = nullptr;
};

class HeldLock {
 public:
  explicit HeldLock(handle lock) : release_(lock.attr("release")) {
    std::optional<CaptureLock::Away> away;
    if (CaptureLock::is_held_here()) away.emplace();
    lock.attr("acquire")();
  }
  HeldLock(const HeldLock&) = delete;
  HeldLock& operator=(const HeldLock&) = delete;
  ~HeldLock() {
    const py::error_scope pending;
    Py_XDECREF(PyObject_CallNoArgs(release_.ptr()));
  }

 private:
  object release_;
};

}  // namespace

std::string CacheEntry::describe_miss(const Miss& miss, runtime::Inputs tensors,
                                      const runtime::Frame& frame) const {
  const Label label =
      miss.input >= 0 ? guards.label(inputs.tensors[miss.input].source) : Label{.where = home};
  const auto [where, text] = explain::describe_miss(*executable, miss, tensors, frame, label.name);
  return (where.empty() ? label.where : where) + ": " + text;
}

/// Tests all but the tensors.
std::optional<Mismatch> CacheEntry::match(const Invocation& call, bool explains,
                                          Values& values) const {
  const auto because = [&](Mismatch mismatch, const auto& why) {
    if (explains) mismatch.why = why();
    return mismatch;
  };
  if (call.positional != positional || !same_names(call.keywords, keywords.ptr())) {
    return because({Phase::Signature}, [&] {
      return home + ": the arguments should be " + signature(positional, keywords) + ", and are " +
             signature(call.positional, call.keywords);
    });
  }
  for (const TensorKind::Expiry& expiry : expiries) {
    if (const char* why = expiry())
      return because({.phase = Phase::Signature, .is_spent = true},
                     [&] { return home + ": " + why; });
  }
  const int failed = guards.check(call, values);
  if (failed < 0) return std::nullopt;
  return because(
      {.phase = Phase::Guard, .guard = failed, .is_spent = guards.is_spent(failed, values)}, [&] {
        const Label& label = guards.label(failed);
        return label.where + ": " + label.name + " should be " + label.expected + ", and is " +
               guards.describe_failure(failed, values);
      });
}

/// Whether the sources from `first_after_operator` on are as they were.
bool CacheEntry::is_state_intact(const Invocation& call, const Values& before) const {
  const py::gil_scoped_acquire gil;
  const int first = first_after_operator.value_or(0);
  Values now;
  if (const int failed = guards.check(call, now); failed >= 0) return failed < first;
  const auto is_same = [&](int source) {
    return source < first || same_constant(before[source], now[source]);
  };
  const auto is_same_object = [&](int source) {
    return source < first || before[source] == now[source] ||
           guards.source(source).route == Source::Route::Query || inputs.is_remade(source);
  };
  return std::ranges::all_of(inputs.numbers, is_same) &&
         std::ranges::all_of(inputs.tensors, is_same_object, &InputSources::Tensor::source) &&
         std::ranges::all_of(effects.sources(), is_same_object);
}

std::optional<Mismatch> CacheEntry::run(const Invocation& call, driver::Lookup& lookup,
                                        object& result) const {
  Values values;
  const WithoutOverrides plainly;  // each handler has had its turn in the capture
  if (auto mismatch = match(call, lookup.explains, values)) return mismatch;
  std::optional<HeldLock> held;
  if (lock) {
    held.emplace(lock);
    values.clear();  // another thread may have done the work meanwhile
    if (auto mismatch = match(call, lookup.explains, values)) return mismatch;
  }
  return executable ? run_on(values, call, lookup, result) : std::nullopt;
}

std::optional<Mismatch> CacheEntry::run_on(Values& values, const Invocation& call,
                                           driver::Lookup& lookup, object& result) const {
  Running running;
  for (const InputSources::Tensor& input : inputs.tensors) {
    running.keep(values[input.source]);
    if (input.kind != nullptr) running.keep(values[input.wrapper]);
  }
  for (const int source : effects.sources()) running.keep(values[source]);
  Dims numbers;
  for (const int source : inputs.numbers) {
    PyObject* number = values[source];
    if (first_after_operator) running.keep(number);
    numbers.push_back(PyFloat_CheckExact(number) ? std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(number))
                                                 : PyLong_AsLongLong(number));
  }
  // From here on Python may run, and only what is kept is safe to read.
  c10::SmallVector<const at::Tensor*, 8> tensors;
  std::forward_list<at::Tensor> unwrapped;
  bool marked = false;
  for (const InputSources::Tensor& input : inputs.tensors) {
    PyObject*& value = values[input.source];
    at::Tensor inner;
    if (input.kind != nullptr) {
      TensorKind::Unwrapped found = input.kind->unwrap(values[input.wrapper], value);
      if (found.remade) running.keep(value = found.remade.ptr());
      inner = std::move(found.tensor);
    }
    if (!inner.defined() && is_transparent_wrapper(value)) {
      if (executable->gives_history_to(tensors.size())) {  // which only eager can do to a wrapper
        return Mismatch{.phase = Phase::Plan,
                        .miss = Miss{Miss::Cause::Raised},
                        .why = home + ": it gives a history to " + describe(value)};
      }
      inner = TensorKind::of(Py_TYPE(value))->unwrap(value, value).tensor;
    }
    tensors.push_back(inner.defined() ? &unwrapped.emplace_front(std::move(inner))
                                      : &THPVariable_Unpack(value));
    marked = marked || has_marks(value);
  }
  for (size_t i = 0; marked && i < tensors.size(); ++i) {
    const int source = inputs.tensors[i].source;
    hooks.read_marks(handle(values[source]), guards.label(source).name);
  }

  runtime::Results results;
  runtime::Frame frame;
  if (!keeps_gil) frame.before_long_work = [&running] { running.release(); };
  if (first_after_operator) frame.is_state_intact = [&] { return is_state_intact(call, values); };
  std::optional<Miss> miss;
  {
    std::optional<CaptureLock::Loan> loan;
    if (CaptureLock::is_held_here()) loan.emplace();
    std::optional<ShieldedHooks> shielded;
    if (mode.has_saved_tensor_hooks && executable->backward() != nullptr) shielded.emplace();
    const auto done = c10::make_scope_exit([&] { running.reacquire(); });
    miss = executable->run(tensors, numbers, frame, results);
  }
  if (miss) {
    Mismatch mismatch = lookup.missed(*this, *miss, frame);
    if (lookup.explains || miss->is_error()) mismatch.why = describe_miss(*miss, tensors, frame);
    // A tensor that brings marks of its own is not bound by those of an earlier one.
    if (marked && miss->fails(ir::Check::Kind::Range)) mismatch.miss.reset();
    return mismatch;
  }
  frame.slots.clear();  // so that each result has one owner when Python takes it
  if (is_trace()) result = effects.replay(values, results);
  return std::nullopt;
}

}  // namespace pliant::python
