// Takes back writes to the caller's tensors. Only the elements that were written are kept and put
// back, so a write costs what it writes, and other threads may write the rest meanwhile.
#pragma once

#include "aten/torch.h"

namespace pliant::transaction {

/// Some elements of a tensor, as `at::index` selects them. With no indices, all of them.
struct Region {
  at::Tensor tensor;
  std::vector<std::optional<at::Tensor>> indices;
};

/// The coordinate along one dimension, as an index that broadcasts to `sizes`.
at::Tensor coordinate(at::IntArrayRef sizes, size_t dim, c10::Device device);

/// What an operator with these arguments may change of `target`, which is one of them.
Region region_written(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                      const at::Tensor& target);

/// The bits that a region held at one time.
class Snapshot {
 public:
  explicit Snapshot(Region region);

  void restore() const { write_to(region_.tensor); }
  /// Puts them in the same elements of a tensor that has the same sizes.
  void write_to(const at::Tensor& tensor) const;

  [[nodiscard]] bool is_all_of(const at::Tensor& tensor) const;
  /// Forgets the elements that have not changed, and returns the new bits of the others.
  Snapshot keep_changes();

 private:
  Region region_;
  at::Tensor bits_;
};

/// Whether two tensors show the same elements in the same order.
bool is_same_view(const at::Tensor& a, const at::Tensor& b);

}  // namespace pliant::transaction
