// Random draws in a transaction. All threads share the default generator, so it can be wound back
// only over draws that nobody else's have followed. The others are made again from a copy.
#pragma once

#include "transaction/log.h"

namespace pliant::runtime {

struct GeneratorState {
  at::mt19937 engine;
  std::optional<float> next_float_normal;
  std::optional<double> next_double_normal;
};

/// One call of an operator that takes a generator.
struct Draw {
  c10::OperatorHandle op;
  int64_t elements;
  GeneratorState before, after;
};
using Draws = Log<Draw>;

/// From now on, a thread's draws from the default CPU generator go to its journal, if it has one.
void journal_draws();

/// Makes `first` the next draw again.
void take_back(Draws& draws, size_t first);

}  // namespace pliant::runtime
