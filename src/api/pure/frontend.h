#pragma once

#include "capture/record/frontend.h"

namespace pliant::api {

/// C++ has no lines to name, and passes symbolic numbers as they are.
class Frontend : public capture::Frontend {
 public:
  [[nodiscard]] std::string where() const override { return {}; }
  [[nodiscard]] c10::SymNode unwrap(const c10::SymNode& /*node*/) const override { return {}; }
  [[nodiscard]] c10::SymNode number_behind(const at::Tensor& /*wrapped*/) const override {
    return {};
  }
  [[nodiscard]] c10::SymNode wrap_float(const c10::SymNode& node) const override { return node; }
};

}  // namespace pliant::api
