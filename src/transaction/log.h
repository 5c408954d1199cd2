#pragma once

#include "aten/torch.h"

namespace pliant::transaction {

/// The outcomes of one kind of effect, in the order of the program.
template <class Entry>
struct Log {
  std::vector<Entry> entries;
  size_t next = 0;  // the entry that the attempt under way comes to next

  [[nodiscard]] bool has_next() const { return next < entries.size(); }

  /// The outcome that an earlier attempt had here, or null. If it did something else, the attempts
  /// have parted, and none of its later outcomes applies.
  const Entry* repeat(const auto& matches) {
    if (has_next() && matches(entries[next])) return &entries[next++];
    entries.erase(entries.begin() + next, entries.end());
    return nullptr;
  }

  const Entry& add(Entry entry) {
    ++next;
    return entries.emplace_back(std::move(entry));
  }

  /// Drops the entries from `first` up to the next.
  void forget_since(size_t first) {
    entries.erase(entries.begin() + first, entries.begin() + next);
    next = first;
  }
};

}  // namespace pliant::transaction
