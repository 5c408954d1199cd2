// The kernel by which capture enters the dispatcher below autograd.
//
// Up to torch 2.14 its key is free, and it is that key's fallback. Later releases have a fallback
// of their own there. It is then registered for each op that a capture meets, until no capture is
// left.
#pragma once

#include "aten/torch.h"

namespace pliant::capture {

void below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);

void add_capture();
void drop_capture();

/// To be called before a capture lets the op pass autograd.
void hook_op(const c10::OperatorHandle& op);

}  // namespace pliant::capture
