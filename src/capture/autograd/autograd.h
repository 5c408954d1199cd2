#pragma once

#include "capture/autograd/stages.h"

namespace pliant::capture {

/// What one capture keeps in order to trace its backward.
struct Autograd {
  Taping taping;
  Stages stages;
};

}  // namespace pliant::capture
