#include "python/attempt.h"

#include "capture/capture.h"
#include "capture/finish.h"
#include "python/hooks.h"
#include "python/models/settings.h"
#include "python/observer/attributes.h"
#include "python/observer/observer.h"
#include "python/state/adopt.h"
#include "python/state/identity.h"
#include "python/state/reads.h"
#include "python/state/tensor_kind.h"
#include "python/values/overrides.h"

namespace pliant::python {
namespace {

using capture::Assumptions;
using capture::Refusal;
using driver::Captured;
using Outcome = Captured::Outcome;
using Route = Source::Route;

/// Keeps out of the run whatever would otherwise outlast it.
class Isolation {
 public:
  Isolation()
      : context_(steal(PyContext_CopyCurrent())),
        handled_(py::reinterpret_steal<object>(PyErr_GetHandledException())) {
    check(PyContext_Enter(context_.ptr()));
  }
  Isolation(const Isolation&) = delete;
  Isolation& operator=(const Isolation&) = delete;
  ~Isolation() {
    PyContext_Exit(context_.ptr());
    // Giving up inside an `except` block skips the instruction that would do this.
    PyErr_SetHandledException(handled_ ? handled_.ptr() : Py_None);
  }

 private:
  object context_;
  object handled_;
};

class Attempt {
 public:
  Attempt(const Invocation& call, const CaptureSettings& settings, Assumptions assumptions)
      : call_(call),
        settings_(settings),
        observer_(settings.home),
        capture_(observer_, assumptions),
        state_{recorder_, settings.state} {
    for (const TensorKind* kind : TensorKind::all) {
      if (auto scope = kind->enter_capture(settings.state.history))
        scopes_.push_back(std::move(scope));
    }
  }
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;

  /// Throws Retry.
  Captured run(Findings& findings) {
    try {
      return trace(findings.values);
    } catch (const Refusal& refusal) {
      findings.failed_in = observer_.failed_in;
      if (observer_.raised) return raised(*observer_.raised);
      return stop(Outcome::Refused, refusal.what(), !refusal.passing);
    } catch (const WarmUp& cause) {
      return stop(Outcome::WarmUp, cause.what(), false);
    } catch (const capture::Retry&) {
      throw;
    } catch (const py::error_already_set& error) {
      if (!error.matches(PyExc_Exception) || error.matches(hooks.mark_error)) throw;
      return failed(error.what());
    } catch (const c10::Error& error) {
      return failed(error.what_without_backtrace());
    } catch (const std::exception& error) {
      return failed(error.what());
    }
  }

 private:
  Captured trace(std::vector<object>& values) {
    // Operators look these classes up without an instruction that says so.
    for (const handle type : {THPVariableClass, ParameterClass}) pin(state_, type);
    const object function =
        adopt(state_, {Route::Function}, call_.function, settings_.function_name);
    if (settings_.is_piece) vary_free_variables(function);
    const std::vector<object> modes = function_modes();
    for (size_t i = 0; i < modes.size(); ++i) {
      static const handle mode_at = import_name("torch._C", "_get_function_stack_at");
      before_attribute_read(state_, read_query(state_, mode_at, py::make_tuple(i)),
                            py::str("__torch_function__"));
    }
    py::tuple arguments(call_.positional);
    py::dict keywords;
    for (size_t i = 0; i < call_.count(); ++i) {
      const handle keyword =
          i < call_.positional ? nullptr : PyTuple_GET_ITEM(call_.keywords, i - call_.positional);
      const object value = adopt(state_, {Route::Argument, -1, static_cast<Py_ssize_t>(i)},
                                 call_.arguments[i], call_.name_of(i, settings_.argument_names));
      if (keyword) {
        keywords[keyword] = value;
      } else {
        arguments[i] = value;
      }
    }

    const aten::Mode mode = aten::Mode::current();
    const object result = observer_.run(recorder_, state_, function, arguments, keywords);
    if (!result) std::rethrow_exception(observer_.failure);
    changed_settings_.require_restored();
    if (aten::Mode::current() != mode || !identical(function_modes(), modes))
      throw Refusal("it leaves grad mode, autocast or a like mode changed");
    if (state_.lock && state_.sources.first_after_operator)  // which might take it too
      throw Refusal("it takes a lock, and calls a custom operator", true);
    const WithoutOverrides plainly;
    Effects effects(state_, result, observer_.user_backwards().states());
    seal(state_);

    Captured captured;
    std::vector<size_t> positions;
    {
      const Tensors tensors = effects.take_tensors();
      const py::gil_scoped_release for_autograd;
      captured.trace = capture::finish(recorder_, tensors, effects.take_numbers(), positions);
    }
    effects.locate_tensors(positions, captured.trace->output_specs, state_.inputs.sources());
    const std::shared_ptr<CacheEntry> entry = make_entry();
    entry->effects = std::move(effects);
    const passes::JointGraph& joint = captured.trace->joint;
    entry->keeps_gil = (entry->effects.removes_items() || state_.writes.has_drawn()) &&
                       std::ranges::none_of(std::span(joint.graph.nodes).first(joint.forward_nodes),
                                            ir::communicates);
    entry->lock = state_.lock;
    entry->asked = state_.asked;
    entry->first_after_operator = state_.sources.first_after_operator;
    if (entry->first_after_operator)
      std::ranges::transform(state_.sources.places(), std::back_inserter(values),
                             &SourceTable::Place::value);
    for (const auto& scope : scopes_) {
      if (TensorKind::Expiry expiry = scope->expiry()) entry->expiries.push_back(std::move(expiry));
    }
    captured.entry = entry;
    captured.has_started = true;
    return captured;
  }

  void vary_free_variables(handle function) {
    const object cells =
        read_field(state_, function, offsetof(PyFunctionObject, func_closure), "__closure__");
    for (const object& cell : cells ? keys_of(cells) : std::vector<object>())
      state_.sources[state_.objects.source_of(cell)].role = SourceTable::Role::Argument;
  }

  std::shared_ptr<CacheEntry> make_entry() {
    auto entry = std::make_shared<CacheEntry>(settings_.home, call_);
    entry->guards = state_.sources.guards();
    entry->inputs = state_.inputs.sources();
    return entry;
  }

  Captured stop(Outcome outcome, const std::string& cause, bool is_repeatable) {
    const std::string& where = observer_.failed_at.empty() ? settings_.home : observer_.failed_at;
    Captured captured{.outcome = outcome,
                      .reason = where + ": " + cause.substr(0, cause.find('\n')),
                      .has_started = observer_.has_started()};
    if (is_repeatable) {
      seal(state_);  // it may have failed because one tensor was taken for two
      captured.entry = make_entry();
      captured.trace = capture::entry_conditions(recorder_);
    }
    return captured;
  }

  Captured raised(const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception) && !observer_.raised_on_purpose)
      throw error;  // an interrupt
    if (!observer_.raised_on_purpose) return failed(error.what());
    return stop(Outcome::Failed, std::string("it raised ") + error.what(), true);
  }

  Captured failed(const std::string& cause) {
    if (recorder_.eager_fails)
      return stop(Outcome::EagerFails, "it catches an error from a tensor op: " + cause, false);
    if (!state_.inputs.sources().numbers.empty())
      throw capture::Retry(&Assumptions::symbolic_numbers);
    return stop(Outcome::Failed, cause, true);
  }

  const Invocation& call_;
  const CaptureSettings& settings_;
  Isolation isolation_;
  ChangedSettings changed_settings_;
  Observer observer_;
  capture::Capture capture_;
  capture::Recorder& recorder_ = capture_.recorder();
  PythonState state_;
  TensorKind::Scopes scopes_;
};

}  // namespace

Captured capture_call(const Invocation& call, const CaptureSettings& settings, Findings& findings) {
  load_tensor_kinds();
  Captured captured;
  run_apart_from_interruptions([&] {
    captured = driver::with_retries(settings.home, [&](Assumptions assumptions) {
      return Attempt(call, settings, assumptions).run(findings);
    });
  });
  return captured;
}

}  // namespace pliant::python
