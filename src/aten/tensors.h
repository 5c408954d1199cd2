// Between the graph's types and real tensors, without going through the dispatcher.
#pragma once

#include "aten/torch.h"
#include "ir/graph.h"
#include "shape/program.h"

namespace pliant::aten {

inline Dims values_of(const std::vector<shape::Register>& list, const int64_t* registers) {
  Dims values;
  for (const shape::Register reg : list) values.push_back(registers[reg]);
  return values;
}

std::optional<ir::DType> from_torch(at::ScalarType type);
at::ScalarType to_torch(ir::DType dtype);
at::Scalar to_scalar(shape::Type type, int64_t bits);
/// A number in a tensor's place, which counts for less in type promotion.
at::Tensor wrap_number(const at::Scalar& number);

/// Whether a tensor is a strided one, with no subclass, transform or pending flag on it.
bool is_plain(const at::Tensor& tensor);

/// Whether a Python subclass handles its ops. It may be only a wrapper, as a DTensor is.
inline bool is_subclass(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

/// Whether it is a wrapper that one of torch.func's transforms has put around a tensor.
inline bool is_transformed(const at::Tensor& tensor) {
  return tensor.key_set().has_any(c10::DispatchKeySet(
      {c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper}));
}

/// Whether this thread is inside such a transform.
inline bool is_transforming() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

/// Tells storages apart without reading their data pointers, which traced tensors have not.
inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

/// Whether a tensor carries a forward-mode gradient.
inline bool has_tangent(const at::Tensor& tensor) {
  const auto* meta =
      static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  return meta != nullptr && meta->fw_grad_ != nullptr && !meta->fw_grad_->empty();
}

Dims dense_strides(at::IntArrayRef sizes, const ir::Order& order);

/// A tensor on the memory and version counter of `base`, with no tie to it in autograd.
at::Tensor alias_of(const at::Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                    int64_t storage_offset);
at::Tensor alias_of(const at::Tensor& base);

/// Whether a tensor has elements in memory, which a subclass may not.
bool has_elements(const at::Tensor& tensor);

/// The range of addresses from the first element of a tensor that has some to the end of its last.
std::pair<intptr_t, intptr_t> span_of(const at::Tensor& tensor);

/// Follows the strides from the innermost dimension outwards.
struct StrideWalk {
  int64_t inner = 1;
  int64_t end = 1;

  [[nodiscard]] std::pair<ir::Spacing, int64_t> spacing_of(int64_t stride) const {
    if (stride == end) return {ir::Spacing::Packed, 0};
    if (stride == 0) return {ir::Spacing::Repeated, 0};
    return stride > end ? std::pair(ir::Spacing::Gapped, stride - end)
                        : std::pair(ir::Spacing::Overlapping, stride - inner);
  }

  void pass(int64_t stride, int64_t size) {
    if (stride != 0) *this = {stride, stride * size};
  }
};

/// The family of strides that a tensor belongs to. Its gaps are constants, for the caller to
/// replace.
ir::Packing classify(const at::Tensor& tensor);

/// Whether no stride is smaller than a later one, zeros apart. Unlike `is_contiguous`, this also
/// looks at the dimensions of size 1.
bool is_row_major(const at::Tensor& tensor);
/// Tells tensors apart by how the strides of their size-1 dimensions compare with the others. It is
/// 0 if there are none, or if the tensor is row-major.
int64_t unit_stride_code(const at::Tensor& tensor);
/// All the dimensions, by falling stride.
ir::Order stride_order(const at::Tensor& tensor);
/// Replaces a tensor, if need be, by an alias whose size-1 dimensions have their place in `order`.
void order_unit_strides(at::Tensor& tensor, const ir::Order& order);

}  // namespace pliant::aten
