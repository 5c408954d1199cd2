#include "driver/backoff.h"

#include "aten/tensors.h"

namespace pliant::python {
namespace {

constexpr int64_t kFirstPause = 16;
constexpr int64_t kGrowth = 4;
constexpr size_t kMostValues = 32;

size_t kind_of(const at::Tensor& tensor, std::vector<const void*>& storages) {
  const void* storage = tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
  const bool is_shared = std::ranges::count(storages, storage) > 0;
  storages.push_back(storage);
  return c10::get_hash(tensor.key_set().raw_repr(), static_cast<int>(tensor.scalar_type()),
                       aten::is_plain(tensor) ? tensor.dim() : -1, tensor.requires_grad(),
                       aten::has_tangent(tensor), is_shared);
}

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

size_t kind_of(const Invocation& call) {
  std::vector<PyObject*> values(call.arguments, call.arguments + call.count());
  std::vector<const void*> storages;
  size_t digest = 0;
  for (size_t i = 0; i < std::min(values.size(), kMostValues); ++i) {
    PyObject* const value = values[i];
    digest = c10::get_hash(digest, Py_TYPE(value));
    if (is_tensor(value)) {
      digest = c10::hash_combine(digest, kind_of(THPVariable_Unpack(value), storages));
    } else if (PyList_Check(value) || PyTuple_Check(value)) {
      std::copy_n(PySequence_Fast_ITEMS(value), std::min<size_t>(Py_SIZE(value), kMostValues),
                  std::back_inserter(values));
    } else if (PyDict_Check(value)) {
      PyObject* item = nullptr;
      for (Py_ssize_t position = 0;
           values.size() < kMostValues && PyDict_Next(value, &position, nullptr, &item) != 0;)
        values.push_back(item);
    }
  }
  return digest;
}

}  // namespace pliant::python
