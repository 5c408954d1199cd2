#include "transaction/undo.h"

#include <numeric>
#include <ranges>

#include "aten/keys.h"
#include "aten/tensors.h"

namespace pliant::transaction {
namespace {

using Indices = std::vector<std::optional<at::Tensor>>;

/// The same memory as integers. Those compare by their bits, and every indexing kernel takes them.
at::Tensor bits_of(const at::Tensor& tensor) {
  for (const at::ScalarType type : {at::kByte, at::kShort, at::kInt, at::kLong}) {
    if (c10::elementSize(type) == tensor.itemsize()) return aten::alias_of(tensor).view(type);
  }
  return aten::alias_of(tensor);
}

/// Leaves out what `expand` repeats, since torch refuses to copy to that.
at::Tensor without_repeats(const at::Tensor& tensor) {
  Dims sizes(tensor.sizes());
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (tensor.strides()[d] == 0) sizes[d] = std::min<int64_t>(sizes[d], 1);
  }
  return aten::alias_of(tensor, sizes, tensor.strides(), tensor.storage_offset());
}

c10::List<std::optional<at::Tensor>> list_of(const Indices& indices) {
  return c10::List<std::optional<at::Tensor>>(indices);
}

/// For an in-place operator that writes its first argument where the others say.
Indices indices_written(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  const auto is_one_of = [&](std::initializer_list<const char*> names) {
    return std::ranges::count(names, name) > 0;
  };
  const at::Tensor& self = arguments[0].toTensor();
  const auto dim = [&] { return c10::maybe_wrap_dim(arguments[1].toInt(), self.dim()); };
  Indices indices;
  if (is_one_of({"index_put_", "_index_put_impl_"})) {
    indices = arguments[1].toOptionalTensorVector();
  } else if (is_one_of({"masked_fill_", "masked_scatter_"})) {
    indices = {arguments[1].toTensor().expand(self.sizes())};
  } else if (is_one_of({"index_add_", "index_copy_", "index_fill_", "index_reduce_"})) {
    indices.resize(dim());
    indices.emplace_back(arguments[2].toTensor());
  } else if (is_one_of({"scatter_", "scatter_add_", "scatter_reduce_"})) {
    const at::Tensor& index = arguments[2].toTensor();
    for (int64_t d = 0; d < index.dim(); ++d)
      indices.emplace_back(d == dim() ? index : coordinate(index.sizes(), d, index.device()));
  } else if (name == "embedding_renorm_") {
    indices = {arguments[1].toTensor()};
  } else if (name == "put_" && self.numel() > 0) {
    at::Tensor position = arguments[1].toTensor();
    for (const int64_t size : std::views::reverse(self.sizes())) {
      indices.emplace(indices.begin(), position.remainder(size));
      position = at::div(position, size, "floor");
    }
  }
  return indices;
}

}  // namespace

at::Tensor coordinate(at::IntArrayRef sizes, size_t dim, c10::Device device) {
  const aten::BelowAutograd below;
  Dims shape(sizes.size(), 1);
  shape[dim] = sizes[dim];
  return at::arange(sizes[dim], at::dtype(at::kLong).device(device)).view(shape);
}

Region region_written(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                      const at::Tensor& target) {
  constexpr std::string_view kAten = "aten::";
  const std::string& name = op.schema().name();
  if (!name.starts_with(kAten) || !arguments[0].isTensor() || target.dim() == 0) return {target};
  try {
    const aten::BelowAutograd below;
    return {target, indices_written(name.substr(kAten.size()), arguments)};
  } catch (const c10::Error&) {
    return {target};  // the operator is about to give a better error
  }
}

Snapshot::Snapshot(Region region) : region_(std::move(region)) {
  const aten::BelowAutograd below;
  region_.tensor = bits_of(region_.tensor);
  for (std::optional<at::Tensor>& index : region_.indices) {
    if (index && index->defined()) index = index->clone();  // the program may go on to change it
  }
  try {
    if (!region_.indices.empty()) bits_ = region_.tensor.index(list_of(region_.indices));
  } catch (const c10::Error&) {
    region_.indices.clear();  // the write will fail too, perhaps after it has begun
  }
  if (!bits_.defined()) bits_ = without_repeats(region_.tensor).clone();
}

void Snapshot::write_to(const at::Tensor& tensor) const {
  const aten::BelowAutograd below;
  if (region_.indices.empty()) {
    without_repeats(bits_of(tensor)).copy_(bits_);
  } else {
    bits_of(tensor).index_put_(list_of(region_.indices), bits_);
  }
}

bool Snapshot::is_all_of(const at::Tensor& tensor) const {
  return region_.indices.empty() && is_same_view(region_.tensor, tensor);
}

Snapshot Snapshot::keep_changes() {
  const aten::BelowAutograd below;
  if (region_.tensor.dim() > 0 && bits_.sizes() == region_.tensor.sizes()) {
    const at::Tensor changed = region_.tensor != bits_;
    // Past this share, the indices would take more room than the elements that they leave out.
    constexpr int64_t kSparse = 8;
    if (changed.count_nonzero().item<int64_t>() * kSparse <= changed.numel()) {
      std::ranges::copy(changed.nonzero().unbind(1), std::back_inserter(region_.indices));
    } else {
      region_.indices = {changed};
    }
    bits_ = bits_.index(list_of(region_.indices));
  }
  return Snapshot(region_);
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.is_alias_of(b) && a.storage_offset() == b.storage_offset() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

}  // namespace pliant::transaction
