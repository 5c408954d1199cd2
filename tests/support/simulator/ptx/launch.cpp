#include "support/simulator/ptx/launch.h"

#include <algorithm>
#include <cfenv>
#include <numeric>
#include <random>
#include <sstream>

#include "support/simulator/ptx/fault.h"
#include "support/simulator/ptx/memory.h"
#include "support/simulator/ptx/warp.h"

namespace pliant::simulator::ptx {
namespace {

constexpr int64_t kMostSteps = int64_t{1} << 26;  // of all the warps of a block

/// The host's thread may have been told to flush subnormals.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

uint64_t volume(const Extent& extent) { return uint64_t{extent[0]} * extent[1] * extent[2]; }

std::string source_line(const Kernel& kernel, uint32_t number) {
  std::istringstream text(*kernel.text);
  std::string line;
  while (number-- > 0) std::getline(text, line);
  std::ranges::replace(line, '\t', ' ');
  return line.erase(0, line.find_first_not_of(' '));
}

class Grid {
 public:
  Grid(const Kernel& kernel, const Launch& launch)
      : kernel_(kernel),
        launch_(launch),
        chance_(launch.seed * 0x9E37'79B9'7F4A'7C15 >> 33),
        memory_(kernel, launch.device, launch.parameters, launch.dynamic_bytes,
                volume(launch.block)) {
    // With no barrier, each warp ends before the next starts, so all use the same registers.
    thread_local std::vector<Lanes> registers;
    const size_t count = (volume(launch.block) + kLanes - 1) / kLanes;
    const size_t stride = kernel.has_barrier ? kernel.registers : 0;
    registers.resize(std::max(registers.size(), (count - 1) * stride + kernel.registers));
    warps_.reserve(count);
    for (size_t i = 0; i < count; ++i)
      warps_.emplace_back(kernel, memory_, &registers[i * stride], i * kLanes);
  }

  void run() {
    const Extent& grid = launch_.grid;
    const uint64_t blocks = volume(grid);
    uint64_t stride = chance_() % blocks;
    while (std::gcd(stride, blocks) != 1) ++stride;
    for (uint64_t done = 0, at = chance_() % blocks; done < blocks; ++done) {
      at = (at + stride) % blocks;
      block_ = {static_cast<uint32_t>(at % grid[0]), static_cast<uint32_t>(at / grid[0] % grid[1]),
                static_cast<uint32_t>(at / grid[0] / grid[1])};
      try {
        run_block();
      } catch (const Fault& fault) {
        throw Fault(fault.kind, fault.what() + whereabouts());
      }
    }
  }

 private:
  void run_block() {
    int64_t steps = kMostSteps;
    memory_.start_block();
    for (Warp& warp : warps_) running_.push_back(&warp);
    for (bool is_first = true; !running_.empty(); is_first = false) {
      std::ranges::shuffle(running_, chance_);
      for (Warp* warp : running_) {
        current_ = warp;
        if (is_first) warp->start(block_, launch_.block, launch_.grid, chance_());
        if (!is_first) warp->pass_barrier();
        warp->run(steps);
      }
      std::erase_if(running_, [](const Warp* warp) { return warp->has_exited(); });
      require_one_barrier();
      memory_.pass_barrier();
    }
  }

  void require_one_barrier() {
    for (const Warp* warp : running_) {
      current_ = running_[0];
      if (&warp->instruction() == &current_->instruction()) continue;
      throw Fault(Fault::Kind::Undefined, "divergent barrier: thread " +
                                              std::to_string(warp->thread()) + " waits at line " +
                                              std::to_string(warp->instruction().line));
    }
  }

  [[nodiscard]] std::string whereabouts() const {
    const uint32_t line = current_->instruction().line;
    std::ostringstream text;
    text << ", in thread " << current_->thread() << " of block (" << block_[0] << ", " << block_[1]
         << ", " << block_[2] << ") of " << kernel_.name << ", at line " << line << ": "
         << source_line(kernel_, line);
    return text.str();
  }

  const Kernel& kernel_;
  const Launch& launch_;
  std::minstd_rand chance_;
  Memory memory_;
  std::vector<Warp> warps_;
  std::vector<Warp*> running_;
  const Warp* current_ = nullptr;
  Extent block_{};
};

}  // namespace

void run(const Kernel& kernel, const Launch& launch) {
  const DefaultArithmetic arithmetic;
  Grid(kernel, launch).run();
}

}  // namespace pliant::simulator::ptx
