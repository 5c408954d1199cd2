// Between the graph's types and real tensors, without going through the dispatcher.
#pragma once

#include "aten/torch.h"
#include "ir/graph.h"
#include "shape/program.h"

namespace pliant::runtime {

using Dims = c10::SmallVector<int64_t, 8>;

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

/// Whether a tensor is a strided one on the CPU, with no subclass, transform or pending flag on it.
bool is_plain(const at::Tensor& tensor);

/// Whether a tensor carries a forward-mode gradient.
inline bool has_tangent(const at::Tensor& tensor) {
  const auto* meta =
      static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  return meta != nullptr && meta->fw_grad_ != nullptr && !meta->fw_grad_->empty();
}

Dims dense_strides(at::IntArrayRef sizes, const ir::Order& order);

/// A dense tensor from the pool.
at::Tensor allocate(at::IntArrayRef sizes, const ir::Order& order, at::ScalarType type);

/// A tensor on the memory and version counter of `base`, with no tie to it in autograd.
at::Tensor alias_of(const at::Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                    int64_t storage_offset);
at::Tensor alias_of(const at::Tensor& base);

/// Whether a tensor has elements in memory, which a wrapper has not.
bool has_elements(const at::Tensor& tensor);

/// The range of addresses from the first element of a tensor that has some to the end of its last.
std::pair<intptr_t, intptr_t> span_of(const at::Tensor& tensor);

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

/// Library calls in a plan were recorded below autograd and autocast, and run there.
class BelowAutograd {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset};
};

/// Receives a tensor from outside a plan: binds the symbols that it declares, and verifies the
/// rest.
class Arrival {
 public:
  enum class Fit : uint8_t { Yes, WrongType, WrongSize, WrongLayout };

  Arrival(const ir::Value& value, shape::Program& program);
  [[nodiscard]] Fit receive(const at::Tensor& tensor, int64_t* registers) const;
  /// A copy that has the layout expected.
  [[nodiscard]] at::Tensor conform(const at::Tensor& tensor) const;

 private:
  struct Number {
    shape::Register reg = -1;
    bool binds = false;

    bool accept(int64_t value, int64_t* registers) const {
      if (binds) registers[reg] = value;
      return registers[reg] == value;
    }
  };

  bool has_layout(const at::Tensor& tensor, int64_t* registers) const;

  at::ScalarType type_;
  ir::Packing packing_;
  bool contiguous_;
  std::vector<Number> sizes_;
  std::vector<Number> gaps_;
  shape::Register unit_strides_ = -1;  // if it binds that symbol
};

}  // namespace pliant::runtime
