// A DTensor's placements as a capture::Sharding, which asks the distributed layer what to do.
#pragma once

#include "capture/record/sharded.h"
#include "python/state/tensor_kind.h"

namespace pliant::python {

/// Torch's classes, each null until the layer has been loaded.
struct DistributedClasses {
  PyTypeObject* dtensor = nullptr;
  PyTypeObject* awaited = nullptr;  // AsyncCollectiveTensor
  PyTypeObject* mesh = nullptr;
};
inline DistributedClasses distributed_classes;

/// The result of the collective that a tensor awaits, with that tensor's history.
at::Tensor arrived(handle awaited);

/// What a plan takes for the local shard of a DTensor. It has no history, and the DTensor's
/// version.
at::Tensor local_input(const at::Tensor& dtensor, handle local);

std::shared_ptr<const capture::Sharding> sharding_of(handle dtensor);

/// How gradients have turned out to be spread, where a capture of one function expected otherwise.
struct LearntShardings {
  py::dict by_guess;
  size_t count = 0;
};

/// The guesses that one capture makes about that, while it lives.
class GradientGuesses final : public TensorKind::Scope {
 public:
  explicit GradientGuesses(std::shared_ptr<LearntShardings> learnt);
  GradientGuesses(const GradientGuesses&) = delete;
  GradientGuesses& operator=(const GradientGuesses&) = delete;
  ~GradientGuesses() override;

  /// A trace that has guessed is captured again once more has been learnt.
  [[nodiscard]] TensorKind::Expiry expiry() const override;

  std::shared_ptr<LearntShardings> learnt;
  int count = 0;

 private:
  GradientGuesses* outer_;
};

// For the layer, during a capture.
object make_dtensor(handle local, handle layout, handle shape, handle stride);
/// `convert(x, forward, backward, replay, numbers)`
object convert_tensor(const py::tuple& arguments);

}  // namespace pliant::python
