// Where the distributed layer, which is in Python and is loaded when a program needs it, meets
// captures and calls.
#pragma once

#include "capture/record/sharded.h"
#include "python/cpython/python.h"

namespace pliant::python {

/// Torch's classes, each null until the layer has been loaded.
struct DistributedClasses {
  PyTypeObject* dtensor = nullptr;
  PyTypeObject* awaited = nullptr;  // AsyncCollectiveTensor
  PyTypeObject* mesh = nullptr;
  std::vector<PyTypeObject*> values;  // meshes, groups, placements and reductions
};
inline DistributedClasses distributed;

void define_distributed(py::module_& module);

/// Loads as much of the layer as torch's modules in this process call for.
void load_distributed_layer();

/// Whether objects of this class never change in a way that a program can see, though C code keeps
/// their state. They are guarded as constants, and are asked anything without further guards.
inline bool is_distributed_value(PyTypeObject* type) {
  return std::ranges::count(distributed.values, type) > 0;
}

/// `a == b` for meshes, without running Python.
bool same_mesh(handle a, handle b);

/// The result of the collective that a tensor awaits, with that tensor's history.
at::Tensor arrived(handle awaited);

/// What a plan takes for the local shard of a DTensor. It has no history, and the DTensor's
/// version.
at::Tensor local_input(const at::Tensor& dtensor, handle local);

/// How gradients have turned out to be spread, where a capture of one function expected otherwise.
struct LearntShardings {
  py::dict by_guess;
  size_t count = 0;
};

/// The DTensors of one capture, while it lives.
class DTensors {
 public:
  explicit DTensors(std::shared_ptr<LearntShardings> learnt);
  DTensors(const DTensors&) = delete;
  DTensors& operator=(const DTensors&) = delete;
  ~DTensors();

  static std::shared_ptr<const capture::Sharding> sharding_of(handle dtensor);

  std::shared_ptr<LearntShardings> learnt;
  int guesses = 0;

 private:
  DTensors* outer_;
};

/// `convert(x, forward, backward, replay, numbers)`, for the layer's shims.
object convert_tensor(const py::tuple& arguments);

}  // namespace pliant::python
