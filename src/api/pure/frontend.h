#pragma once

#include "capture/record/recorder.h"

namespace pliant::api {

/// C++ has no lines to name, and passes symbolic numbers as they are.
class Frontend : public capture::Frontend {
 public:
  [[nodiscard]] std::string where() const override { return "C++"; }
  [[nodiscard]] c10::SymNode unwrap(const c10::SymNode& /*node*/) const override { return {}; }
  [[nodiscard]] c10::SymNode number_behind(const at::Tensor& /*wrapped*/) const override {
    return {};
  }
  [[nodiscard]] c10::SymNode wrap_float(const c10::SymNode& node) const override { return node; }
};

/// The first line of an exception's message.
inline std::string summary_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string text = from_torch != nullptr ? from_torch->msg() : error.what();
  return text.substr(0, text.find('\n'));
}

}  // namespace pliant::api
