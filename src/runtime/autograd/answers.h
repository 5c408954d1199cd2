// Has autograd make an op's node again, without running the op.
#pragma once

#include <ATen/ThreadLocalState.h>

#include <deque>

#include "aten/keys.h"

namespace pliant::runtime {

/// While it lives, torch's state on this thread is that of a new thread: grad mode, and no
/// autocast, inference mode, transform, dispatch mode or saved-tensor hook. But a backward stays on
/// this thread, whatever its device.
class DefaultState {
 public:
  DefaultState();

 private:
  at::ThreadLocalStateGuard guard_;
};

/// While it lives, the ops of this thread pass through autograd as usual. Beneath autograd, an op
/// that has an answer returns that, and its kernel does not run.
class Answers {
 public:
  struct Answer {
    std::string name;
    Stack results;
  };
  /// Each answer serves the first call of its op that is left. With `skips_products`, a matrix
  /// product gives uninitialised memory.
  explicit Answers(std::deque<Answer> answers, bool skips_products = false);
  Answers(const Answers&) = delete;
  Answers& operator=(const Answers&) = delete;
  ~Answers();

  /// If there are answers, capture's kernels pass each op on to them: to `enter` above autograd,
  /// and to `serve` below it.
  static Answers* current();
  void serve(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack);

  /// Keeps an op that has an answer from tensor subclasses. They still see autograd's own ops.
  void enter(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) const;

  /// The name under which an op arrives beneath autograd.
  static std::string name_of(const c10::OperatorHandle& op);

 private:
  std::deque<Answer> answers_;
  bool skips_products_;
  Answers* outer_;
  c10::impl::IncludeDispatchKeyGuard keys_{
      c10::DispatchKeySet({aten::kBelowAutograd, aten::kAboveAutograd})};
};

/// A flat tensor of this many elements, with no memory. To read it is an error.
at::Tensor without_data(int64_t elements, at::ScalarType type, c10::Device device);

}  // namespace pliant::runtime
