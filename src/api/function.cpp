// A compiled C++ function. A pure one is traced itself, and of any other the ops that it defers.

#include "api/deferral/deferral.h"
#include "capture/record/recorder.h"

namespace pliant::detail {

struct Function::State {
  State(const Body& body, const Options& options) : body(body), ledger(options), traces({body}) {}

  Body body;
  api::Ledger ledger;
  api::Traces traces;
  api::Scripts scripts;
};

Function::Function(const Body& body, const Options& options)
    : state_(std::make_shared<State>(body, options)) {}

Flat Function::operator()(const Flat& arguments) const {
  if (capture::Recorder::current() != nullptr || api::Deferral::active() != nullptr)
    return state_->body(arguments);  // as part of its caller
  const api::Deferral::Pause pause;
  api::Ledger::Call call(state_->ledger);
  if (state_->ledger.options().pure) return state_->traces.call(arguments, call);
  return api::Deferral(state_->scripts, call).run(state_->body, arguments);
}

Stats Function::stats() const { return state_->ledger.stats(); }

}  // namespace pliant::detail
