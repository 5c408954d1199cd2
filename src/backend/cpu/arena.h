// Large blocks, cut from a few wide stretches of address space.
#pragma once

#include <cstddef>
#include <map>
#include <set>

namespace pliant::cpu {

/// Freed blocks merge with their neighbours and keep their pages, so one of any size can be cut
/// from them without page faults. A block comes from the tightest gap that fits, so untouched pages
/// go last. It is not thread-safe, and never gives address space back.
class Arena {
 public:
  /// Null if it is too large, or the system refuses. A block is as aligned as all sizes so far, up
  /// to a page.
  char* take(size_t bytes);
  void give(char* block, size_t bytes);

  /// Gives pages back to the system, the highest first, until at most this many bytes are kept.
  void trim(size_t limit);

  /// No less than the free memory that is resident, but for parts of pages.
  [[nodiscard]] size_t kept() const { return kept_; }

 private:
  struct Gap {
    size_t bytes;
    size_t warm;  // only this many at its start may be resident
  };

  using Gaps = std::map<char*, Gap>;

  void insert(char* start, Gap gap);
  Gap remove(Gaps::iterator gap);

  Gaps gaps_;
  std::set<std::pair<size_t, char*>> by_size_;
  size_t kept_ = 0;
};

}  // namespace pliant::cpu
