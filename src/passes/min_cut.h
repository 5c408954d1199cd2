// The cheapest set of values to keep, from which some others can be computed again.
#pragma once

#include <vector>

namespace pliant::passes {

struct CutVertex {
  double cost = 0;            // of keeping it
  bool is_needed = false;     // it must be kept, or computed from what is
  std::vector<int> operands;  // what computing it again takes; none if that cannot be done
};

/// Which vertices to keep. Of equally cheap choices, it is the one that leaves least to compute.
[[nodiscard]] std::vector<bool> min_cut(const std::vector<CutVertex>& vertices);

}  // namespace pliant::passes
