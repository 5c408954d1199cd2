#pragma once

#include "aten/torch.h"

namespace pliant::capture {

/// What the language that runs the program must supply.
class Frontend {
 public:
  virtual ~Frontend() = default;
  /// The user's file and line.
  [[nodiscard]] virtual std::string where() const = 0;
  /// It may pass a symbolic number in a wrapper of its own, or as a tensor that only labels it.
  [[nodiscard]] virtual c10::SymNode unwrap(const c10::SymNode& node) const = 0;
  [[nodiscard]] virtual c10::SymNode number_behind(const at::Tensor& wrapped) const = 0;
  [[nodiscard]] virtual c10::SymNode wrap_float(const c10::SymNode& node) const = 0;

  /// One that cannot see the program come by a tensor makes it an input when an op meets it.
  [[nodiscard]] virtual at::Tensor stand_in_for(const at::Tensor& /*real*/) const { return {}; }
};

}  // namespace pliant::capture
