// One kernel on the GPU: its code, and how a run gives it arguments and threads.
#pragma once

#include "backend/cuda/driver.h"
#include "plan/plan.h"

namespace pliant::cuda {

/// Dense, and not initialised. It belongs to torch's current stream.
at::Tensor allocate(c10::Device device, at::IntArrayRef sizes, const ir::Order& order,
                    at::ScalarType type);

class GridLaunch {
 public:
  using Nests = std::span<const plan::Launch::LoopNest>;
  /// The address of a cursor's slot, or of its scratch where that is in global memory.
  using Addresses = c10::function_ref<int64_t(const plan::Launch::Cursor&)>;

  /// For all the nests of a step, which then keep their scratch in shared memory, or for one of
  /// them. Nothing if they need too many arguments. The step must outlive it.
  static std::unique_ptr<GridLaunch> make(Gpu& gpu, const plan::Launch& step, Nests nests,
                                          const kernel::SharedCosts& costs);
  ~GridLaunch();

  /// Returns false, and does nothing, if several nests would run better one by one at these sizes.
  bool run(const int64_t* registers, Addresses address_of) const;

 private:
  using Grid = kernel::Grid;
  using Arguments = c10::SmallVector<int64_t, 64>;

  /// Where an argument comes from: a register, or a cursor's start.
  struct Source {
    Grid::Argument argument;
    plan::Register reg;
    const plan::Launch::Cursor* cursor = nullptr;
    int64_t bytes = 0;  // of its elements
  };
  struct Combiner;

  GridLaunch(Gpu& gpu, const plan::Launch& step, Nests nests, kernel::SharedCosts costs);

  Grid::Argument argument_for(plan::Register reg);
  std::vector<Grid::Argument> arguments_for(std::span<const plan::Register> list);
  Grid::Cursor describe(const plan::Launch::Cursor& cursor, const kernel::Instruction& user);
  void describe(const plan::Launch::LoopNest& nest, size_t row_loops);

  [[nodiscard]] int choose_team(int64_t rows, int64_t items, int64_t row_bytes) const;
  void launch_split(Gpu::Shape shape, Arguments& arguments) const;

  Gpu& gpu_;
  const plan::Launch& step_;
  kernel::SharedCosts costs_;
  bool is_whole_;  // it has several nests
  bool may_split_ = true;
  Grid grid_;
  std::vector<Source> sources_;
  Gpu::Function function_ = nullptr;
  std::vector<std::unique_ptr<Combiner>> combiners_;  // one for each reduction of a single nest
};

}  // namespace pliant::cuda
