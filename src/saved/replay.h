// One trace of a loaded model, compiled for this processor.
#pragma once

#include "runtime/branches.h"
#include "runtime/executable.h"
#include "saved/call.h"

namespace pliant::saved {

/// A tensor on this storage that is neither of inference mode nor of autograd, whatever the mode.
at::Tensor ordinary_tensor(c10::Storage storage, at::ScalarType type, at::IntArrayRef sizes,
                           at::IntArrayRef strides, int64_t offset);

class Replay {
 public:
  /// The trace and the weights must outlive it. Throws format::Invalid for an operator that this
  /// process lacks.
  Replay(const format::Trace& trace, const Tensors& weights,
         const runtime::CompileOptions& options);

  /// One run of the plan, on what the guards have found.
  struct Attempt {
    bool converts = false;  // the offsets of jagged tensors, to the type that it takes
    c10::SmallVector<at::Tensor, 4> arguments;
    c10::SmallVector<const at::Tensor*, 8> inputs;
    runtime::Frame frame;
  };
  [[nodiscard]] std::optional<runtime::Miss> run(const Sources& found, Call& call, Attempt& attempt,
                                                 runtime::Results& results) const;
  /// With the line, for an attempt that has missed.
  [[nodiscard]] std::string describe(const runtime::Miss& miss, const Attempt& attempt,
                                     const format::Model& model) const;

  const format::Trace& trace;
  const runtime::Executable executable;
  const runtime::Branches branches;

 private:
  [[nodiscard]] at::Tensor with_type_of(size_t input, const at::Tensor& given) const;

  bool may_narrow_;
  std::vector<const at::Tensor*> weights_;  // by input; null for an argument
  std::vector<size_t> arguments_;           // the other inputs
};

}  // namespace pliant::saved
