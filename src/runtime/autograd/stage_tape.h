// The ops whose autograd nodes make up one stage.
//
// To play an op is to call it through autograd, and to answer for its kernel with the results that
// the forward had. So nothing is computed, drawn or sent again, and only the values that eager's
// nodes save are needed. Each op gets tensors of its own, whose histories are given by number.
#pragma once

#include "ir/graph.h"
#include "runtime/autograd/sharding.h"
#include "runtime/autograd/tape.h"
#include "shape/program.h"

namespace pliant::runtime {

struct TapedOp {
  /// The number of an autograd edge of the capture.
  using History = int;
  static constexpr History kNoHistory = -1;

  /// Where the sizes, the strides and then the offset of a tensor begin among `numbers`.
  struct Geometry {
    size_t first = 0, rank = 0;
  };

  struct Tensor {
    ir::ValueId value;  // all of its memory; after the op, if the op writes there
    at::ScalarType dtype;
    c10::Device device;
    Geometry memory, own;
    std::optional<Geometry> base;  // of a view that is written. Both histories are the base's.
    History history = kNoHistory;
    History history_after = kNoHistory;  // if it is written
    bool is_written = false;
    bool is_input = false;  // the caller's very tensor
    ShardingPtr sharding;   // if the rest describes the local shard of a sharded tensor
    Geometry global;
  };

  /// The results of a kernel. Its holes are for `tensors`.
  struct Answer {
    c10::OperatorHandle op;
    std::vector<ir::Argument> results;
  };

  enum class Kind : uint8_t {
    Answered,   // its own answer is the last
    Product,    // torch takes it apart into views, copies and a product, which is left out
    Run,        // torch takes it apart in another way, so it runs
    Reshaping,  // it changes a tensor's shape in place, and reads no data
  };

  Kind kind = Kind::Answered;
  std::optional<ir::Operator> call;  // nothing for a conversion
  Tape::Conversion conversion;
  std::vector<Tensor> tensors;  // the operands, and then those of the answers
  std::vector<ir::Expr> numbers;
  std::vector<Answer> answers;
  std::vector<History> results;
};

struct StageTape {
  std::vector<std::shared_ptr<const TapedOp>> ops;  // in the order of the forward
  std::vector<TapedOp::History> grad_inputs, exits;
  bool is_complete = true;  // whether the ops make every node of the stage
};

class TapePlayer {
 public:
  /// `symbols` are the forward's.
  TapePlayer(std::shared_ptr<const StageTape> tape, std::span<const ir::Expr> symbols);

  /// One run of the forward.
  struct Forward {
    at::IntArrayRef symbols;
    /// Those that eager saves. One is undefined if the backward is sure not to depend on it.
    std::unordered_map<ir::ValueId, at::Tensor> values;
    /// Inputs that have been given other `.data` since.
    std::unordered_map<ir::ValueId, at::Tensor> swapped;
    /// Inputs that still have the history which they came with, and can stand for themselves.
    std::unordered_map<ir::ValueId, at::Tensor> originals;
  };

  /// Makes the nodes, leading to these exits. Returns the gradient inputs. Needs the default state.
  [[nodiscard]] std::vector<Edge> play(const Forward& forward, std::span<const Edge> exits) const;

 private:
  std::shared_ptr<const StageTape> tape_;
  shape::Program sizes_;
  std::vector<shape::Register> symbols_;
  std::vector<std::vector<shape::Register>> numbers_;  // by op
};

}  // namespace pliant::runtime
