// Random draws in a transaction. All threads share a device's default generator, so it can be wound
// back only over draws that nobody else's have followed. The others are made again from a copy.
#pragma once

#include "transaction/log.h"

namespace pliant::transaction {

/// One call of an operator that takes a generator. A back end adds the generator's states.
struct Draw {
  Draw(c10::OperatorHandle op, int64_t elements) : op(std::move(op)), elements(elements) {}
  virtual ~Draw() = default;

  /// Winds the generator back to before this draw, unless another has followed it.
  [[nodiscard]] virtual bool take_back() const = 0;

  c10::OperatorHandle op;
  int64_t elements;
};
using Draws = Log<std::unique_ptr<const Draw>>;

}  // namespace pliant::transaction
