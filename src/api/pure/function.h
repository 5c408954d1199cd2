// The traces of one pure function, and the decision between them, a capture and eager.
#pragma once

#include "api/pure/cache_entry.h"
#include "api/pure/ledger.h"

namespace pliant::api {

class Traces {
 public:
  explicit Traces(PureFunction function) : function_(std::move(function)) {}

  Flat call(const Flat& arguments, Ledger::Call& call);

 private:
  using List = std::vector<std::shared_ptr<const Trace>>;

  [[nodiscard]] std::shared_ptr<const List> list() const;
  void add(const std::shared_ptr<const Trace>& trace, Ledger::Call& call);
  void remove_spent(Ledger::Call& call);
  Trace::Outcome replay(const Flat& arguments, Flat& results) const;
  Flat capture_and_call(const Flat& arguments, Ledger::Call& call);
  Flat run_eagerly(const Flat& arguments, const Trace::Outcome& outcome, Ledger::Call& call) const;

  PureFunction function_;
  mutable std::mutex mutex_;  // for the pointer to the list
  std::shared_ptr<const List> list_ = std::make_shared<const List>();
  std::recursive_mutex capturing_;
};

}  // namespace pliant::api
