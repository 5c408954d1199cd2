#include "backend/cuda/launch.h"

namespace pliant::cuda {
namespace {

/// An input that a kernel writes has been made unique, if it was copy-on-write.
int64_t address_of(const at::Tensor& tensor) {
  return reinterpret_cast<intptr_t>(tensor.unsafeGetTensorImpl()->data());
}

}  // namespace

KernelLauncher::KernelLauncher(Gpu& gpu, const plan::Launch& step, kernel::SharedCosts costs)
    : gpu_(gpu), step_(step), costs_(std::move(costs)) {
  if (step.nests.size() > 1) whole_ = GridLaunch::make(gpu, step, step.nests, costs_);
  if (!whole_) std::ignore = parts();
}

const std::vector<std::unique_ptr<GridLaunch>>& KernelLauncher::parts() const {
  const std::lock_guard lock(mutex_);
  while (parts_.size() < step_.nests.size()) {
    auto part = GridLaunch::make(gpu_, step_, {&step_.nests[parts_.size()], 1}, costs_);
    TORCH_CHECK(part != nullptr, "a loop has more strides than a GPU's kernel can be given");
    parts_.push_back(std::move(part));
  }
  return parts_;
}

void KernelLauncher::run(backend::Frame& frame) const {
  for (const plan::Launch::Result& result : step_.results) {
    if (result.takes_over != plan::kNone) {
      frame.slots[result.slot] = frame.slots[result.takes_over];
    } else {
      frame.slots[result.slot].own(allocate(gpu_.device(), frame.values_of(result.sizes),
                                            result.order, aten::to_torch(result.dtype)));
    }
  }
  // Torch gives a freed block only to later work on its stream, so these may go before they are
  // read.
  Tensors scratch;
  const auto locate = [&](const plan::Launch::Cursor& cursor) {
    return address_of(cursor.slot != plan::kNone ? frame.slots[cursor.slot].tensor()
                                                 : scratch[cursor.scratch]);
  };
  const int64_t* r = frame.registers.data();
  if (whole_ && whole_->run(r, locate)) return;

  int64_t rows = 1;
  for (size_t loop = 0; loop < step_.shared; ++loop) rows *= r[step_.nests[0].extents[loop]];
  for (const plan::Launch::Scratch& buffer : step_.scratch) {
    scratch.push_back(allocate(gpu_.device(), {rows * r[buffer.row_elements]}, {0},
                               aten::to_torch(buffer.dtype)));
  }
  for (const std::unique_ptr<GridLaunch>& part : parts()) part->run(r, locate);
}

}  // namespace pliant::cuda
