// Where the jagged layer, which is in Python, meets captures and fallbacks. The layer works on
// stand-ins that hold dense tensors, so nothing else here knows about nested ones.
#pragma once

#include "python/guards.h"

namespace pliant::python {

handle nested_tensor_class();
/// Whether this is one of the layer's stand-ins, which torch takes in a tensor's place.
bool is_layer_object(handle value);
/// The values of a nested tensor, with its history if it has any.
object values_with_history(handle nested);

/// While it lives, the layer handles the ops that this thread calls on real nested tensors.
class LayerInFallback {
 public:
  /// The names are those of the positional arguments, for the layer's messages.
  LayerInFallback(const Invocation& call, const std::vector<std::string>& names);
  LayerInFallback(const LayerInFallback&) = delete;
  LayerInFallback& operator=(const LayerInFallback&) = delete;
  ~LayerInFallback();

  /// The innermost fallback's arguments by name, or None outside any.
  static object arguments();

 private:
  const Invocation& call_;
  const std::vector<std::string>& names_;
  LayerInFallback* outer_;
};

}  // namespace pliant::python
