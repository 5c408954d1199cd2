// Who has touched each byte, and when. A race is found whichever of its two accesses runs first.
#pragma once

#include <unordered_map>

#include "support/simulator/ptx/program.h"

namespace pliant::simulator::ptx {

/// Time moves on at each barrier and at the start of each block. Blocks run one after another.
struct Clock {
  uint32_t now = 0;
  uint32_t block_start = 0;
};

class Shadow {
 public:
  Shadow(const Clock& clock, bool is_shared) : clock_(clock), is_shared_(is_shared) {}

  /// Throws a `Fault` at a race. The size is a power of two, and divides the address.
  void touch(uint64_t address, size_t bytes, Access access, uint32_t thread);
  void clear();

 private:
  static constexpr size_t kPageBytes = 512;
  static constexpr uint16_t kNobody = UINT16_MAX;

  struct Mark {
    uint32_t time = 0;  // zero for never
    uint16_t thread = kNobody;
    uint16_t other = kNobody;  // a second thread at the same time
  };
  struct Cell {
    Mark read;
    Mark write;
    Mark atomic;
  };
  /// A cell stands for as many bytes as the page's smallest access so far.
  struct Page {
    int shift = 0;
    std::vector<Cell> cells;
  };

  Page& find_page(uint64_t number, int shift);
  void check(const Mark& mark, uint32_t thread, const char* now, const char* before) const;
  [[noreturn]] void report(const Mark& mark, uint32_t thread, const char* now,
                           const char* before) const;
  void leave(Mark& mark, uint32_t thread) const;

  const Clock& clock_;
  bool is_shared_;
  std::unordered_map<uint64_t, Page> pages_;
  uint64_t last_number_ = 0;
  Page* last_ = nullptr;
};

}  // namespace pliant::simulator::ptx
