// Where the jagged layer, which is in Python, meets captures and fallbacks. The layer works on
// stand-ins that hold dense tensors, so nothing else here knows about nested ones.
#pragma once

#include "python/guards/guards.h"
#include "python/subclasses/gathered_views.h"
#include "python/subclasses/nested.h"

namespace pliant::python {

struct NativeCall;

/// The functions that the layer calls, and what a capture does in their place.
void define_jagged(py::module_& module);
void add_jagged_models(std::unordered_map<std::string, std::function<object(NativeCall&)>>& models);

/// Whether this is one of the layer's stand-ins, which torch takes in a tensor's place.
bool is_layer_object(handle value);
/// The values of a nested tensor, as a view of it.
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
  /// A dict that lasts as long as the outermost fallback, or None outside any.
  static object state();

 private:
  const Invocation& call_;
  const std::vector<std::string>& names_;
  LayerInFallback* outer_;
  object state_;
  std::optional<GatheredViews> views_;  // the outermost has them
};

}  // namespace pliant::python
