#pragma once

#include "backend/backend.h"

namespace pliant::backend {

/// From now on, each of ATen's operators that passes the test goes through `Backend::draw` of its
/// tensors' device. A factory such as `rand` does not: it makes a tensor, and fills it by one that
/// does.
void intercept_draws(bool (*draws)(const c10::OperatorHandle& op));

}  // namespace pliant::backend
