// The traces of one function, and the search for the one that serves a call.
#pragma once

#include "python/cache_entry.h"

namespace pliant::python {

using EntryPtr = std::shared_ptr<const CacheEntry>;

struct Search {
  enum class Verdict : uint8_t {
    Served,   // by `entry`, which gave `result`
    Refused,  // by `entry`
    Raises,   // a plan expects eager to raise
    Costly,   // going on would take longer than eager does
    Missed,
  };
  Verdict verdict = Verdict::Missed;
  EntryPtr entry;
  object result;
  std::string why;  // it was not served. Only a thorough search explains a miss.
};

class Entries {
 public:
  enum class Effort : uint8_t {
    Bounded,   // skips the traces that are ruled out, and gives up if it has wasted much time
    Pruned,    // only skips them
    Thorough,  // tries every trace, and notes those that can never serve again
  };
  using List = std::vector<EntryPtr>;

  /// Other threads may search, add and remove meanwhile.
  Search search(const Invocation& call, const aten::Mode& mode, handle read_marks, Effort effort);
  /// Removes and returns the entries that a thorough search has noted.
  List take_spent();

  void add(const EntryPtr& entry);
  void remove(const EntryPtr& entry);

  [[nodiscard]] size_t size() const { return list_->size(); }
  [[nodiscard]] List in_order_of_capture() const;

 private:
  /// Traces come before refusals. The newest is first, or the last that a search was slow to find.
  /// A change makes a new list, so that a search keeps the one that it began with.
  std::shared_ptr<const List> list_ = std::make_shared<const List>();
  List spent_;
};

}  // namespace pliant::python
