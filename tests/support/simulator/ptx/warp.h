// Up to 32 threads that run an instruction together. Where they part, those that are furthest
// behind go first, and they join again where they meet.
#pragma once

#include <utility>

#include "support/simulator/ptx/program.h"

namespace pliant::simulator::ptx {

class Memory;

class Warp {
 public:
  Warp(const Kernel& kernel, Memory& memory, Lanes* registers, uint32_t first_thread)
      : kernel_(kernel), memory_(memory), registers_(registers), first_thread_(first_thread) {}

  /// Where its block is, and how large that and the grid are. `chance` makes the junk.
  void start(const Extent& block_index, const Extent& block, const Extent& grid, uint64_t chance);
  /// Until every thread has exited or is at one barrier. Each instruction costs one of `steps`.
  void run(int64_t& steps);
  void pass_barrier();

  [[nodiscard]] bool has_exited() const { return live_ == 0; }
  [[nodiscard]] Mask live() const { return live_; }
  /// The instruction and the thread that it is at, or that a fault is about.
  [[nodiscard]] const Instruction& instruction() const { return kernel_.code[pc_]; }
  [[nodiscard]] uint32_t thread() const { return first_thread_ + lane_; }

  [[nodiscard]] Memory& memory() const { return memory_; }
  [[nodiscard]] Lanes& out(Operand operand) const { return registers_[operand]; }
  [[nodiscard]] const Lanes& in(Operand operand) const {
    return operand >= 0 ? registers_[operand] : kernel_.constants[~operand];
  }

  /// Calls `f(lane)`, beginning with a lane that chance has picked.
  template <typename F>
  void for_each(Mask mask, F f) {
    const int first = first_lane_;
    for (Mask rest = std::rotr(mask, first); rest != 0; rest &= rest - 1) {
      const int lane = (std::countr_zero(rest) + first) & (kLanes - 1);
      lane_ = lane;
      f(lane);
    }
  }

  /// Sets the output to `f` of the first N inputs.
  template <size_t N, typename F>
  void map(const Instruction& i, Mask mask, F f) const {
    map_indexed(i, mask, f, std::make_index_sequence<N>());
  }

 private:
  struct Path {
    uint32_t pc;
    Mask lanes;
    bool waits;
  };

  template <typename F, size_t... Index>
  void map_indexed(const Instruction& i, Mask mask, F f,
                   std::index_sequence<Index...> /*unused*/) const {
    uint64_t* result = out(i.out[0]).data();
    const std::array<const uint64_t*, sizeof...(Index)> inputs = {in(i.in[Index]).data()...};
    if (mask == ~Mask{0}) {
      for (int lane = 0; lane < kLanes; ++lane) result[lane] = f(inputs[Index][lane]...);
      return;
    }
    for (; mask != 0; mask &= mask - 1) {
      const int lane = std::countr_zero(mask);
      result[lane] = f(inputs[Index][lane]...);
    }
  }

  void add(Path path);
  void follow(Path path, int64_t& steps);
  [[nodiscard]] Mask passing_guard(const Instruction& i) const;
  [[nodiscard]] bool can_shuffle(const Instruction& i, Mask lanes) const;

  const Kernel& kernel_;
  Memory& memory_;
  Lanes* registers_;
  uint32_t first_thread_;
  std::vector<Path> paths_;  // in the order of `pc`
  Mask live_ = 0;
  uint32_t pc_ = 0;
  int lane_ = 0;
  int first_lane_ = 0;
};

}  // namespace pliant::simulator::ptx
