#include "aten/tensors.h"

namespace pliant::aten {
namespace {

using ir::Spacing;

constexpr std::array kTorchTypes = {
    at::kBool,        at::kByte,         at::kChar,         at::kShort,         at::kInt,
    at::kLong,        at::kHalf,         at::kBFloat16,     at::kFloat,         at::kDouble,
    at::kUInt16,      at::kUInt32,       at::kUInt64,       at::kFloat8_e4m3fn, at::kFloat8_e5m2,
    at::kComplexHalf, at::kComplexFloat, at::kComplexDouble};

}  // namespace

std::optional<ir::DType> from_torch(at::ScalarType type) {
  const auto* it = std::ranges::find(kTorchTypes, type);
  if (it == kTorchTypes.end()) return std::nullopt;
  return static_cast<ir::DType>(it - kTorchTypes.begin());
}

at::ScalarType to_torch(ir::DType dtype) { return kTorchTypes[static_cast<size_t>(dtype)]; }

at::Scalar to_scalar(shape::Type type, int64_t bits) {
  if (type == shape::Type::Float) return std::bit_cast<double>(bits);
  return type == shape::Type::Bool ? at::Scalar(bits != 0) : at::Scalar(bits);
}

at::Tensor wrap_number(const at::Scalar& number) {
  at::Tensor wrapped = c10::scalar_to_tensor(number);
  wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
  return wrapped;
}

bool is_plain(const at::Tensor& tensor) {
  using c10::DispatchKey;
  static const c10::DispatchKeySet usual =
      c10::DispatchKeySet(
          {DispatchKey::Dense, DispatchKey::ADInplaceOrView, DispatchKey::AutogradFunctionality}) |
      c10::DispatchKeySet(c10::DispatchKeySet::RAW, c10::full_backend_mask) |
      c10::autocast_dispatch_keyset;
  return (tensor.key_set() | usual) == usual && tensor.has_storage();
}

Dims dense_strides(at::IntArrayRef sizes, const ir::Order& order) {
  Dims strides(sizes.size());
  int64_t stride = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    const int64_t size = sizes[order[i]];
    strides[order[i]] = stride;
    TORCH_CHECK(size >= 0 && !__builtin_mul_overflow(stride, std::max<int64_t>(size, 1), &stride),
                "Storage size calculation overflowed with sizes=", sizes);
  }
  return strides;
}

at::Tensor alias_of(const at::Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                    int64_t storage_offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(base.storage()), base.key_set(), base.dtype());
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(sizes, strides, storage_offset);
  if (!base.is_inference()) impl.set_version_counter(base.unsafeGetTensorImpl()->version_counter());
  return tensor;
}

at::Tensor alias_of(const at::Tensor& base) {
  return alias_of(base, base.sizes(), base.strides(), base.storage_offset());
}

std::pair<intptr_t, intptr_t> span_of(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  const auto begin = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
  return {begin, begin + (last + 1) * tensor.element_size()};
}

bool has_elements(const at::Tensor& tensor) { return tensor.numel() > 0 && !is_subclass(tensor); }

ir::Packing classify(const at::Tensor& tensor) {
  const auto rank = static_cast<size_t>(tensor.dim());
  ir::Packing packing{ir::contiguous_order(rank)};
  if (tensor.is_contiguous()) return packing;

  // Only a dimension that moves through memory has a place in it. The others keep their positions.
  ir::Order moving = packing.order;
  std::erase_if(moving, [&](int d) { return tensor.size(d) == 1 || tensor.stride(d) == 0; });
  ir::Order sorted = moving;
  std::ranges::sort(sorted, {}, [&](int d) { return std::pair(-tensor.stride(d), d); });
  for (size_t i = 0; i < moving.size(); ++i) packing.order[moving[i]] = sorted[i];

  packing.spacing.assign(rank, Spacing::Packed);
  packing.gaps.resize(rank);
  StrideWalk walk;
  std::vector<int> units;  // the dimensions of size 1 since the last that moves
  for (const int d : std::views::reverse(packing.order)) {
    if (tensor.size(d) == 1) {
      units.push_back(d);
      continue;
    }
    std::tie(packing.spacing[d], packing.gaps[d]) = walk.spacing_of(tensor.stride(d));
    walk.pass(tensor.stride(d), tensor.size(d));
    // A packed one would have a longer stride than the overlapping one outside it.
    if (packing.spacing[d] == Spacing::Overlapping) {
      for (const int unit : units) packing.spacing[unit] = Spacing::Repeated;
    }
    if (packing.spacing[d] != Spacing::Repeated) units.clear();
  }
  if (std::ranges::count(packing.spacing, Spacing::Packed) == tensor.dim()) return {packing.order};
  return packing;
}

bool is_row_major(const at::Tensor& tensor) {
  int64_t least = 0;
  for (int64_t d = tensor.numel() > 0 ? tensor.dim() : 0; d-- > 0;) {
    const int64_t stride = tensor.stride(d);
    if (stride == 0) continue;
    if (stride < least) return false;
    least = stride + (tensor.size(d) > 1 ? 1 : 0);
  }
  return true;
}

int64_t unit_stride_code(const at::Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes();
  if (std::ranges::find(sizes, 1) == sizes.end() || is_row_major(tensor)) return 0;
  const at::IntArrayRef strides = tensor.strides();
  uint64_t code = 0;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] != 1) continue;
    const auto compare = [&](int64_t other) {
      code = 3 * code + (strides[d] >= other ? 1 : 0) + (strides[d] > other ? 1 : 0);
    };
    compare(0);
    for (size_t other = 0; other < sizes.size(); ++other) {
      compare(strides[other]);
      compare(strides[other] * sizes[other]);
    }
  }
  constexpr uint64_t kPrime = (uint64_t{1} << 61) - 1;
  return static_cast<int64_t>(code % kPrime) + 1;
}

ir::Order stride_order(const at::Tensor& tensor) {
  ir::Order order = ir::contiguous_order(tensor.dim());
  if (is_row_major(tensor)) return order;
  // Of two with one stride, the dimension of size 1 is inside the other.
  std::ranges::stable_sort(
      order, {}, [&](int d) { return std::pair(-tensor.stride(d), tensor.size(d) == 1); });
  return order;
}

void order_unit_strides(at::Tensor& tensor, const ir::Order& order) {
  Dims strides(tensor.strides());
  StrideWalk walk;
  for (size_t i = order.size(); i-- > 0;) {
    const int d = order[i];
    if (tensor.size(d) == 1) strides[d] = walk.end;
    walk.pass(strides[d], tensor.size(d));
  }
  if (!tensor.strides().equals(strides))
    tensor = alias_of(tensor, tensor.sizes(), strides, tensor.storage_offset());
}

}  // namespace pliant::aten
