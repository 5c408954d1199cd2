#pragma once

#include "api/pure/account.h"
#include "api/pure/cache_entry.h"
#include "driver/driver.h"

namespace pliant::api {

/// A pure function with its driver. Any thread may call it.
class CompiledPure {
 public:
  CompiledPure(PureFunction function, Account& account)
      : function_(std::move(function)), driver_(account.options, account.ledger) {}

  Flat call(const Flat& arguments, Account::Visit& visit);

 private:
  class CppCall;

  PureFunction function_;
  driver::Driver driver_;  // guarded by the account's lock
  std::recursive_mutex capturing_;
};

}  // namespace pliant::api
