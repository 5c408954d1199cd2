// The entries of one function, and the search for the one that serves a call.
#pragma once

#include "driver/frontend_call.h"

namespace pliant::driver {

struct Search {
  enum class Verdict : uint8_t {
    Served,   // by `entry`
    Refused,  // by `entry`
    Raises,   // a plan expects eager to raise
    Costly,   // going on would take longer than eager does
    Missed,
  };
  Verdict verdict = Verdict::Missed;
  EntryPtr entry;
  std::string why;  // it was not served. Only a thorough search explains a miss.
};

class Cache {
 public:
  enum class Effort : uint8_t {
    Bounded,   // skips the traces that are ruled out, and gives up if it has wasted much time
    Pruned,    // only skips them
    Thorough,  // tries every trace, and notes those that can never serve again
  };
  using List = std::vector<EntryPtr>;

  /// Other threads may search, add and remove while a plan runs. `home` is for messages.
  Search search(FrontendCall& call, const aten::Mode& mode, Effort effort, const std::string& home);
  /// The entries that thorough searches have noted since the last call of this.
  List take_spent() { return std::exchange(spent_, {}); }

  void add(const EntryPtr& entry);
  /// Returns whether it was there.
  bool remove(const EntryPtr& entry);

  [[nodiscard]] size_t size() const { return list_->size(); }
  [[nodiscard]] bool has_spent() const {
    return std::ranges::any_of(*list_, &CacheEntry::is_spent);
  }
  [[nodiscard]] List in_order_of_capture() const;

 private:
  /// Traces come before refusals. The newest is first, or the last that a search was slow to find.
  /// A change makes a new list, so that a search keeps the one that it began with.
  std::shared_ptr<const List> list_ = std::make_shared<const List>();
  List spent_;
};

}  // namespace pliant::driver
