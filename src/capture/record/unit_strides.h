// What decides the strides that eager gives to dimensions of size 1.
//
// Such a stride moves nothing, so a trace does not follow it, and serves size 1 like any other. But
// torch picks a memory format by it, and so the order of a result's other dimensions. Each tensor
// therefore notes where its strides came from. When an op does pick a format, guards make every
// call agree with this one on that history, so that the example's strides speak for all.
#pragma once

#include "capture/record/facts.h"

namespace pliant::capture {

class UnitStrides {
 public:
  struct Step {
    Sizes sizes;
    /// No stride is smaller than a later one. Such a tensor is never taken for channels-last, and
    /// most ops hand the property on, whichever sizes are 1.
    bool is_row_major = true;
    std::vector<int> sources;
    Sizes conditions;  // on which the strides depend, besides the sources and which sizes are 1
  };

  int add(Step step);
  [[nodiscard]] const Step& operator[](int step) const { return steps_[step]; }

  /// Afterwards the tensor is row-major in every call, or has its strides in the example's order.
  void guard(Facts& facts, int step);

 private:
  std::vector<Step> steps_;
  std::vector<bool> is_guarded_;
};

}  // namespace pliant::capture
