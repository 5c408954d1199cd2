#include "capture/record/examples.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>

#include "backend/backend.h"

namespace pliant::capture {
namespace {

using aten::storage_of;

constexpr size_t kAlwaysCopied = size_t{16} << 20;
constexpr size_t kTrimPeriod = size_t{16} << 20;
constexpr size_t kSmallestReleased = size_t{16} << 10;

}  // namespace

Examples::~Examples() {
  copies_.clear();
  if (has_trimmed_) malloc_trim(0);
}

void Examples::count(const at::Tensor& example) {
  // Only malloc's memory can be trimmed.
  if (example.storage().data_ptr().get_deleter() != c10::GetCPUAllocator()->raw_deleter()) return;
  untrimmed_bytes_ += example.nbytes();
  if (untrimmed_bytes_ < kTrimPeriod) return;
  malloc_trim(0);
  untrimmed_bytes_ = 0;
  has_trimmed_ = true;
}

void Examples::move_to_copy(const at::Tensor& example) const {
  const auto it = copies_.find(storage_of(example));
  if (it != copies_.end() && it->second && !it->second.is_alias_of(example.storage()))
    example.unsafeGetTensorImpl()->set_storage_keep_dtype(it->second);
}

bool Examples::copy_for_write(const transaction::Region& region) {
  const c10::Storage storage = region.tensor.storage();
  const auto [it, is_new] = copies_.try_emplace(storage.unsafeGetStorageImpl());
  const bool is_most = region.indices.empty() && 2 * region.tensor.nbytes() >= storage.nbytes();
  if (!is_new || (storage.nbytes() > kAlwaysCopied && !is_most))
    return static_cast<bool>(it->second);
  const c10::DeviceGuard beside(storage.device());
  c10::Storage copy(c10::Storage::use_byte_size_t(), storage.nbytes(),
                    c10::GetAllocator(storage.device_type()), true);
  at::storage_copy(copy, storage);
  it->second = copy;
  copies_.emplace(copy.unsafeGetStorageImpl(), copy);
  return has_copies_ = true;
}

void Examples::keep_in_place(const at::Tensor& example) {
  copies_.try_emplace(storage_of(example));
}

// Integers and masks are left alone, since they say where things go and how many there are.
void Examples::add_releasable(const at::Tensor& example) {
  if (example.is_floating_point() && example.storage().nbytes() >= kSmallestReleased)
    releasable_.push_back(example.storage().getWeakStorageImpl());
}

void Examples::release(const std::vector<at::Tensor>& kept) {
  for (const WeakStorage& weak : std::exchange(releasable_, {})) {
    const c10::intrusive_ptr<c10::StorageImpl> storage = weak.lock();
    if (!storage || std::ranges::count(kept, storage.get(), storage_of) > 0) continue;
    if (c10::DataPtr zeros =
            backend::Backend::of(storage->device()).lazy_zeros(storage->nbytes())) {
      storage->set_data_ptr_noswap(std::move(zeros));
      made_up_.emplace(storage.get(), weak);
    }
  }
}

at::Tensor Examples::zeros(at::IntArrayRef sizes, at::ScalarType type) {
  const size_t bytes = c10::multiply_integers(sizes) * c10::elementSize(type);
  c10::DataPtr pages = backend::Backend::of(c10::kCPU).lazy_zeros(bytes);
  if (!pages) return at::zeros(sizes, type);
  at::Tensor example = at::empty({0}, type);
  example.storage().set_data_ptr_noswap(std::move(pages));
  example.storage().set_nbytes(bytes);
  example.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return example;
}

void Examples::add_spared(const at::Tensor& example) {
  has_spared_ = true;
  add_made_up(example);
}

bool Examples::is_made_up(const at::Tensor& example) const {
  return made_up_.contains(storage_of(example));
}

void Examples::add_made_up(const at::Tensor& example) {
  made_up_.emplace(storage_of(example), example.storage().getWeakStorageImpl());
}

}  // namespace pliant::capture
