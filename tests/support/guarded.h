#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>

namespace pliant {

/// Zeroed memory between two pages that fault, which touches the second or else the first.
class Guarded {
 public:
  Guarded(size_t bytes, bool at_end)
      : length_((bytes / page_ + 3) * page_),
        start_(static_cast<char*>(
            mmap(nullptr, length_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))),
        data_(at_end ? start_ + length_ - page_ - bytes : start_ + page_) {
    mprotect(start_ + page_, length_ - 2 * page_, PROT_READ | PROT_WRITE);
  }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded() { munmap(start_, length_); }

  [[nodiscard]] char* data() const { return data_; }

 private:
  size_t page_ = getpagesize();
  size_t length_;
  char* start_;
  char* data_;
};

}  // namespace pliant
