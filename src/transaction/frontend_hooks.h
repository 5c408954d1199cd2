// What the runtime needs from the language that calls it.
#pragma once

#include <exception>

namespace pliant::transaction {

struct FrontendHooks {
  /// Called now and then between the steps of a long plan. It throws to end the call.
  void (*check_interrupt)() = nullptr;
  /// Throws an exception that may have been thrown to the front end before.
  void (*rethrow)(const std::exception_ptr&) = [](const std::exception_ptr& error) {
    std::rethrow_exception(error);
  };
};

inline constinit FrontendHooks frontend;

}  // namespace pliant::transaction
