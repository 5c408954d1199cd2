// While a function that cannot be captured runs natively, the modules that it calls are compiled on
// their own. A module is an argument of its class's part, so identical layers share one trace.
#pragma once

#include "python/cpython/cpython.h"

namespace pliant::python {

class Function;

class PartsInFallback {
 public:
  /// With no owner, modules run as they are. The first call of `entered` is the one that fell back.
  PartsInFallback(Function* owner, handle entered);
  PartsInFallback(const PartsInFallback&) = delete;
  PartsInFallback& operator=(const PartsInFallback&) = delete;
  ~PartsInFallback();

 private:
  static object divert(handle module);

  Function* owner_;
  handle entered_;
  PartsInFallback* outer_;
  std::optional<Diversion> diversion_;
};

}  // namespace pliant::python
