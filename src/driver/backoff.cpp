#include "driver/backoff.h"

#include "aten/tensors.h"

namespace pliant::driver {
namespace {

constexpr int64_t kFirstPause = 16;
constexpr int64_t kGrowth = 4;

}  // namespace

void Backoff::fail(size_t grace) {
  if (++failures_ < grace || calls_to_skip_ > 0) return;
  calls_to_skip_ = pause_ = std::max(kFirstPause, pause_ * kGrowth);
}

bool Backoff::skips() {
  if (calls_to_skip_ == 0) return false;
  --calls_to_skip_;
  return true;
}

void KindDigest::add(const at::Tensor& tensor) {
  const void* storage = tensor.has_storage() ? aten::storage_of(tensor) : nullptr;
  const bool is_shared = std::ranges::count(storages_, storage) > 0;
  storages_.push_back(storage);
  value_ =
      c10::get_hash(value_, tensor.key_set().raw_repr(), static_cast<int>(tensor.scalar_type()),
                    aten::is_plain(tensor) ? tensor.dim() : -1, tensor.requires_grad(),
                    aten::has_tangent(tensor), is_shared);
}

}  // namespace pliant::driver
