// The program's own ops, as it called them above autograd. A plan has no derivative of its
// backward, so `create_graph=True` plays these through ATen instead, and differentiates what that
// builds. So does a backward whose global gradients are not spread as was expected.
#pragma once

#include "runtime/nodes.h"

namespace pliant::runtime {

struct Tape {
  // Tensors are numbered, and each of these but a mark makes some.
  struct Input {
    size_t index;
    bool is_written;
    int result;
  };
  struct Constant {
    at::Tensor value;
    int result;
  };
  struct Detach {
    int source, result;
  };
  struct Op {
    std::shared_ptr<const OperatorCall> call;
    std::vector<int> operands;
    std::vector<ir::Expr> numbers;
    std::vector<int> results;
    bool grad_mode;
    at::ScalarType autocast_dtype;  // undefined if autocast is off
  };
  /// A function of the host that makes a global tensor, or takes one apart.
  struct Conversion {
    std::function<at::Tensor(const at::Tensor&, at::IntArrayRef)> function;
    int operand;
    std::vector<ir::Expr> numbers;
    int result;
    bool grad_mode;
  };
  /// Here the history of a tensor, or of its base, is an entrance of a stage, or one of its exits.
  struct Mark {
    int tensor;
    bool of_base;
    size_t stage;
    bool is_exit;
    size_t position;
  };
  using Step = std::variant<Input, Constant, Detach, Op, Conversion, Mark>;

  std::vector<Step> steps;
  int tensors = 0;
  bool is_playable = true;

  struct Call {
    const Tensors& inputs;
    const at::Tensor& generator_state;  // undefined if nothing is drawn
    const Tensors& received;            // the results of the forward's collectives
    std::function<int64_t(ir::Expr)> evaluate;
  };

  /// What a stage yields for these tangents. In grad mode its history leads to the exits.
  [[nodiscard]] Tensors differentiate(const Call& call, size_t stage, const Tensors& tangents,
                                      const std::vector<Edge>& exits) const;
};

}  // namespace pliant::runtime
