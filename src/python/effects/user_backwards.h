// The user's Python that a backward runs: hooks, and the `backward` of an autograd.Function. It is
// never traced, since it may read state that changes between the forward and the backward.
#pragma once

#include "python/state/state.h"
#include "runtime/autograd/nodes.h"

namespace pliant::python {

class UserBackwards {
 public:
  UserBackwards(capture::Recorder& recorder, PythonState& state)
      : recorder_(recorder), state_(state) {}

  /// Notes the node of an autograd.Function, given what its `apply` returned.
  void add_function(handle result);
  /// Whether `tensor.grad_fn` is None or such a node, and so is what it would be in eager.
  [[nodiscard]] static bool shows_history(const at::Tensor& tensor, capture::Recorder& recorder);
  /// The hooks that run after such a node, in a dict that the caller may add to.
  object hooks_after(handle context);
  /// Likewise for those on the present history of a tensor.
  object hooks_on(handle tensor);

  /// Has a tensor that the call made retain its gradient.
  void retain_gradient(handle tensor);
  /// Whether the call has set up anything that a backward inside it would have to run.
  [[nodiscard]] bool has_hooks() const;

  /// What each user backward needs at run time, as objects for `Effects` to rebuild.
  struct State {
    size_t index;
    object description;     // the node's name, a callable, and the saved tensors
    std::string hooked_at;  // the line of its first hook, if it has any
  };
  [[nodiscard]] std::vector<State> states();

  /// Has a user backward of a run call the rebuilt objects.
  static void bind(runtime::UserBackward& user_backward, handle description);

 private:
  struct Node {
    object context;  // null for tensor hooks
    py::dict hooks;
    std::string hooked_at;
  };

  object hooks_of(Node& node) const;

  capture::Recorder& recorder_;
  PythonState& state_;
  std::map<size_t, Node> nodes_;
  std::vector<at::Tensor> hooked_inputs_;
  bool retains_gradients_ = false;
};

}  // namespace pliant::python
