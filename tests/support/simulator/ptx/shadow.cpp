#include "support/simulator/ptx/shadow.h"

#include "support/simulator/ptx/fault.h"

namespace pliant::simulator::ptx {

void Shadow::clear() {
  pages_.clear();
  last_ = nullptr;
}

Shadow::Page& Shadow::find_page(uint64_t number, int shift) {
  Page& page = pages_[number];
  if (page.cells.empty()) {
    page = {shift, std::vector<Cell>(kPageBytes >> shift)};
  } else if (shift < page.shift) {
    std::vector<Cell> finer(kPageBytes >> shift);
    for (size_t i = 0; i < finer.size(); ++i) finer[i] = page.cells[i >> (page.shift - shift)];
    page = {shift, std::move(finer)};
  }
  last_number_ = number;
  return page;
}

void Shadow::report(const Mark& mark, uint32_t thread, const char* now, const char* before) const {
  const std::string rival =
      mark.time < clock_.block_start
          ? "another block"
          : "thread " + std::to_string(mark.thread != thread ? mark.thread : mark.other);
  throw Fault(Fault::Kind::Undefined, std::string("race in ") + (is_shared_ ? "shared" : "global") +
                                          " memory: " + now + " of bytes that " + rival + " " +
                                          before);
}

inline void Shadow::check(const Mark& mark, uint32_t thread, const char* now,
                          const char* before) const {
  if (mark.time == 0) return;
  if (mark.time < clock_.block_start ||
      (mark.time == clock_.now && (mark.thread != thread || mark.other != kNobody)))
    report(mark, thread, now, before);
}

// The mark of an earlier block stays, as no barrier will ever order it.
inline void Shadow::leave(Mark& mark, uint32_t thread) const {
  if (mark.time == clock_.now) {
    if (mark.thread != thread) mark.other = thread;
  } else if (mark.time == 0 || mark.time >= clock_.block_start) {
    mark = {clock_.now, static_cast<uint16_t>(thread), kNobody};
  }
}

void Shadow::touch(uint64_t address, size_t bytes, Access access, uint32_t thread) {
  const int shift = std::countr_zero(bytes);
  const uint64_t number = address / kPageBytes;
  if (last_ == nullptr || number != last_number_ || shift < last_->shift)
    last_ = &find_page(number, shift);

  Cell* cell = &last_->cells[address % kPageBytes >> last_->shift];
  for (const Cell* end = cell + (bytes >> last_->shift); cell != end; ++cell) {
    if (access == Access::Write) {
      check(cell->read, thread, "a write", "read");
      check(cell->atomic, thread, "a write", "changed atomically");
      if (is_shared_) check(cell->write, thread, "a write", "wrote");
      leave(cell->write, thread);
      continue;
    }
    if (is_shared_ && cell->write.time == 0)
      throw Fault(Fault::Kind::Undefined, "a read of shared memory that has not been written");
    if (access == Access::Read || access == Access::Cached) {
      check(cell->write, thread, "a read", "wrote");
      check(cell->atomic, thread, "a read", "changed atomically");
      if (access == Access::Cached && (cell->write.time != 0 || cell->atomic.time != 0))
        throw Fault(Fault::Kind::Undefined, "a non-coherent read of bytes that the launch wrote");
      leave(cell->read, thread);
    } else if (access != Access::Guess) {
      check(cell->read, thread, "an atomic change", "read");
      check(cell->write, thread, "an atomic change", "wrote");
      leave(cell->atomic, thread);
    }
  }
}

}  // namespace pliant::simulator::ptx
