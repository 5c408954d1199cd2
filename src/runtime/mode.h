#pragma once

#include "runtime/torch.h"

namespace pliant::runtime {

/// The state of torch on this thread that can change what a program does.
struct Mode {
  c10::DispatchKeySet included;
  c10::DispatchKeySet excluded;
  bool grad;
  bool inference;
  bool intercepted;  // by a torch-function mode, or by hooks on saved tensors
  at::ScalarType default_dtype;
  at::ScalarType autocast_dtype;  // if autocast is on

  static Mode current();
  /// Why nothing can be captured in this mode, or null.
  [[nodiscard]] const char* obstacle() const;
  [[nodiscard]] std::string to_string() const;
  friend bool operator==(const Mode&, const Mode&) = default;
};

}  // namespace pliant::runtime
