// Activation checkpoints. The backward computes their ops again, which eager does by running the
// program again. So they may write nothing older, and draw only if eager would draw the same.
#pragma once

#include "capture/record/traced.h"
#include "passes/partition.h"

namespace pliant::capture {

class Checkpoints {
 public:
  explicit Checkpoints(Recorder& recorder) : recorder_(recorder) {}

  /// These nest. At the end of the outermost, the examples that eager would free are released: all
  /// that it has made but its results.
  void begin();
  void end(const Tensors& results, bool repeats_draws, bool keeps_products);

  [[nodiscard]] bool is_open() const { return !open_.empty(); }
  /// Whether a memory was made inside the outermost one that is open, or inside the innermost.
  [[nodiscard]] bool is_in_outermost(const Memory& memory) const {
    return is_open() && open_.front().has_made(memory);
  }
  [[nodiscard]] bool is_in_innermost(const Memory& memory) const {
    return is_open() && open_.back().has_made(memory);
  }

  [[nodiscard]] const std::vector<passes::JointGraph::Checkpoint>& ended() const { return ended_; }

 private:
  struct Open {
    size_t first_node;
    ir::ValueId first_value;

    [[nodiscard]] bool has_made(const Memory& memory) const {
      return memory.input < 0 && memory.first >= first_value;
    }
  };

  Recorder& recorder_;
  std::vector<Open> open_;
  std::vector<passes::JointGraph::Checkpoint> ended_;
};

}  // namespace pliant::capture
