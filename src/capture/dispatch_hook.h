#pragma once

#include "aten/torch.h"

namespace pliant::capture {

/// While one lives, ops can come to capture's kernel below autograd.
///
/// Up to torch 2.14 its key is free, and it is that key's fallback. Later releases have a fallback
/// of their own there. It is then registered for each op that a capture meets, until no capture is
/// left.
class DispatchHook {
 public:
  DispatchHook();
  DispatchHook(const DispatchHook&) = delete;
  DispatchHook& operator=(const DispatchHook&) = delete;
  ~DispatchHook();

  /// To be called before a capture lets the op pass autograd.
  static void cover(const c10::OperatorHandle& op);
};

}  // namespace pliant::capture
