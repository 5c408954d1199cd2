#pragma once

#include "python/cpython/python.h"

namespace pliant::python {

/// While it lives, the caller's hook for packing a saved tensor runs in the caller's state. A run
/// calls it while it makes eager's autograd nodes, in a state in which ops only pretend to compute.
class ShieldedHooks {
 public:
  ShieldedHooks();
  ShieldedHooks(const ShieldedHooks&) = delete;
  ShieldedHooks& operator=(const ShieldedHooks&) = delete;
  ~ShieldedHooks() { at::SavedTensorDefaultHooks::pop_hooks(); }
};

}  // namespace pliant::python
