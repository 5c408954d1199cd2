// Turns the premises of a proof into a program of intervals. It bounds the dead rows without
// computing them, from the least and greatest elements of the weights and of what enters.
#pragma once

#include "ir/intervals.h"
#include "passes/padding/proof.h"

namespace pliant::passes::padding {

/// A backward checks that the gradients which the bounds start from are smaller than this.
constexpr double kGradientLimit = 0x1p40;
/// Scores stay under this, so a key whose mask is `kHidingGap` below another's has no weight.
constexpr double kScoreLimit = 0x1p100;
constexpr double kHidingGap = 0x1p110;

struct Bounds {
  std::vector<ir::IntervalStep> program;
  std::vector<Expr> numbers;
  std::vector<ValueId> measured;     // all are early
  std::vector<ValueId> gradients;    // taken to be within the limit
  ValueId unbounded = ir::kNoValue;  // a value for which there is no rule, which spoils the rest

  int add(ir::IntervalStep step);
  int number(Expr value);
  int measure(ValueId id);
  void require_within(int step, double limit);
};

Bounds bound(const Survey& survey, const Proof& proof);

}  // namespace pliant::passes::padding
