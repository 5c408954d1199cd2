// A compiled C++ function. A pure one is traced itself, and of any other the ops that it defers.

#include "api/deferral/deferral.h"
#include "capture/record/recorder.h"

namespace pliant::detail {

struct Function::State {
  State(const Body& body, const Options& options)
      : body(body), account(options), is_pure(options.pure), compiled({body}, account) {}

  Body body;
  api::Account account;
  bool is_pure;
  api::CompiledPure compiled;
  api::Scripts scripts;
};

Function::Function(const Body& body, const Options& options)
    : state_(std::make_shared<State>(body, options)) {}

Flat Function::operator()(const Flat& arguments) const {
  if (capture::Recorder::current() != nullptr || api::Deferral::active() != nullptr)
    return state_->body(arguments);  // as part of its caller
  const api::Deferral::Pause pause;
  api::Account::Visit visit(state_->account);
  if (state_->is_pure) return state_->compiled.call(arguments, visit);
  return api::Deferral(state_->scripts, visit).run(state_->body, arguments);
}

Stats Function::stats() const { return state_->account.stats(); }

}  // namespace pliant::detail
