// While a function that cannot be captured runs natively, the modules that it calls are compiled on
// their own. A module is an argument of its class's Function, so identical layers share one trace.
#pragma once

#include "python/cpython/cpython.h"

namespace pliant::python {

class Function;

class SubmodulesInFallback {
 public:
  /// With no owner, modules run as they are. The first call of `entered` is the one that fell back.
  SubmodulesInFallback(Function* owner, handle entered);
  SubmodulesInFallback(const SubmodulesInFallback&) = delete;
  SubmodulesInFallback& operator=(const SubmodulesInFallback&) = delete;
  ~SubmodulesInFallback();

 private:
  static object divert(handle module);

  Function* owner_;
  handle entered_;
  SubmodulesInFallback* outer_;
  std::optional<Diversion> diversion_;
};

}  // namespace pliant::python
