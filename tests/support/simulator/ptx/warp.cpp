#include "support/simulator/ptx/warp.h"

#include <algorithm>
#include <numeric>

#include "support/simulator/ptx/fault.h"

namespace pliant::simulator::ptx {

void Warp::start(const Extent& block_index, const Extent& block, const Extent& grid,
                 uint64_t chance) {
  for (int axis = 0; axis < 3; ++axis) {
    out(kNtid + axis).fill(block[axis]);
    out(kCtaid + axis).fill(block_index[axis]);
    out(kNctaid + axis).fill(grid[axis]);
  }
  std::iota(out(kLaneId).begin(), out(kLaneId).end(), 0);
  Extent at = {first_thread_ % block[0], first_thread_ / block[0] % block[1],
               first_thread_ / block[0] / block[1]};
  Lanes junk;
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int axis = 0; axis < 3; ++axis) out(kTid + axis)[lane] = at[axis];
    for (int axis = 0; axis < 3 && ++at[axis] == block[axis]; ++axis) at[axis] = 0;
    junk[lane] = (chance + lane) * 0x9E37'79B9'7F4A'7C15;
  }
  for (const Operand operand : kernel_.unset) out(operand) = junk;

  first_lane_ = static_cast<int>(chance % kLanes);
  live_ = static_cast<Mask>(low_bits(block[0] * block[1] * block[2] - first_thread_));
  paths_ = {{0, live_, false}};
}

void Warp::add(Path path) {
  if (path.lanes == 0) return;
  const auto place = std::ranges::lower_bound(paths_, path.pc, {}, &Path::pc);
  if (place != paths_.end() && place->pc == path.pc) {
    *place = {path.pc, place->lanes | path.lanes, false};
  } else {
    paths_.insert(place, path);
  }
}

Mask Warp::passing_guard(const Instruction& i) const {
  const Lanes& guard = in(i.guard);
  Mask mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= static_cast<Mask>(guard[lane] & 1) << lane;
  return i.is_guard_negated ? ~mask : mask;
}

bool Warp::can_shuffle(const Instruction& i, Mask lanes) const {
  Mask members = 0;
  for (Mask rest = lanes; rest != 0; rest &= rest - 1)
    members |= static_cast<Mask>(in(i.in[3])[std::countr_zero(rest)]);
  return (members & live_ & ~lanes) == 0;
}

// Until the path branches, waits, ends or meets the next one.
void Warp::follow(Path path, int64_t& steps) {
  const auto ahead = std::ranges::upper_bound(paths_, path.pc, {}, &Path::pc);
  const uint32_t meeting = ahead == paths_.end() ? UINT32_MAX : ahead->pc;
  lane_ = std::countr_zero(path.lanes);
  for (pc_ = path.pc; pc_ != meeting; ++pc_) {
    if (--steps < 0) throw Fault(Fault::Kind::Runaway, "the block has run for too long");
    const Instruction& i = instruction();
    const Mask lanes = i.is_guarded ? path.lanes & passing_guard(i) : path.lanes;
    if (lanes == 0) continue;
    if (i.flow == Flow::Next || (i.flow == Flow::Shuffle && can_shuffle(i, lanes))) {
      i.run(i, *this, lanes);
      continue;
    }
    if (i.flow == Flow::Branch) {
      add({i.target, lanes, false});
    } else if (i.flow == Flow::Exit) {
      live_ &= ~lanes;
      for (Path& other : paths_) other.waits = false;
    } else {
      add({pc_, lanes, true});
    }
    add({pc_ + 1, path.lanes & ~lanes, false});
    return;
  }
  add({pc_, path.lanes, false});
}

void Warp::run(int64_t& steps) {
  while (true) {
    const auto next = std::ranges::find(paths_, false, &Path::waits);
    if (next == paths_.end()) break;
    const Path path = *next;
    paths_.erase(next);
    follow(path, steps);
  }
  if (paths_.empty()) return;
  pc_ = paths_[0].pc;
  lane_ = std::countr_zero(paths_[0].lanes);
  if (paths_.size() == 1) return;
  throw Fault(Fault::Kind::Undefined,
              std::string("divergent ") +
                  (instruction().flow == Flow::Barrier ? "barrier" : "shuffle") + ": thread " +
                  std::to_string(first_thread_ + std::countr_zero(paths_[1].lanes)) +
                  " waits at line " + std::to_string(kernel_.code[paths_[1].pc].line));
}

void Warp::pass_barrier() { paths_ = {{pc_ + 1, live_, false}}; }

}  // namespace pliant::simulator::ptx
