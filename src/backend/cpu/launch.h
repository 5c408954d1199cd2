#pragma once

#include "backend/cpu/loops.h"
#include "backend/cpu/matmul.h"
#include "backend/frame.h"
#include "passes/schedule.h"
#include "shape/program.h"

namespace pliant::runtime {

/// A fused kernel, ready to run at any size.
class Launch {
 public:
  /// Compiles each loop nest for the layout that it was captured with. `slot_of` numbers the
  /// buffers.
  Launch(const passes::Kernel& kernel, const ir::Graph& graph, shape::Program& program,
         const std::function<int(ir::ValueId)>& slot_of, const CompileClock& clock);

  void run(Frame& frame) const;

  /// For one loop that goes element by element over a matrix product. `produce` makes the product,
  /// and returns whether it has passed every patch to the function that it is given.
  void run_after(Frame& frame, const std::function<bool(const Finish&)>& produce) const;

 private:
  using Register = shape::Register;
  using Registers = std::vector<Register>;

  struct Cursor {
    int slot = -1;
    int scratch = -1;
    Register offset = -1;
    Registers strides;
  };
  struct LoopNest {
    std::unique_ptr<BodyCode> code;
    Registers extents;
    Register elements;
    std::vector<Cursor> cursors;
    Registers scalars;
  };
  struct Buffer {
    ir::DType dtype;
    std::optional<ir::PointOp> accumulates;
  };
  struct Result : Buffer {
    int slot;
    int takes_over;
    Registers sizes;
    ir::Order order;
  };
  struct Scratch : Buffer {
    Register row_elements;
  };
  class Blocks;

  void allocate_results(Frame& frame) const;
  void compute(Frame& frame) const;
  static void locate(const LoopNest& nest, const Frame& frame, Pointers& cursors);
  static void fill_steps(const LoopNest& nest, size_t loop, const int64_t* r, Steps& steps);
  static void push_loops(const LoopNest& nest, size_t outermost, const int64_t* r, Loops& loops);

  size_t shared_;
  bool in_place_;
  std::vector<LoopNest> nests_;
  std::vector<Result> results_;
  std::vector<Scratch> scratch_;
};

}  // namespace pliant::runtime
