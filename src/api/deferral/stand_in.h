// The tensors that a function holds while its ops are deferred.
#pragma once

#include "api/deferral/script.h"

namespace pliant::api {

class Deferral;
class StandIn;

/// What a stand-in shares with the numbers that are made from its sizes, which may outlive it.
struct Cell {
  Deferral* deferral = nullptr;  // until the call ends
  StandIn* stand_in = nullptr;   // while it lives
  ValueId id = -1;               // while its op waits
  at::Tensor real;               // from then until the call ends, or its shape is changed in place
  std::optional<Dims> sizes;

  void fill(at::Tensor value);
  /// Runs the ops that wait, if its own is among them.
  void compute() const;
  [[nodiscard]] int64_t size(int64_t dim) const;
};

/// Knows its dtype and rank ahead, and answers any other question by having its value computed.
/// From then on it is an alias of the real tensor, and ops are given that in its place.
class StandIn final : public c10::TensorImpl {
 public:
  StandIn(std::shared_ptr<Cell> cell, const Forecast& forecast);
  StandIn(const StandIn&) = delete;
  StandIn& operator=(const StandIn&) = delete;
  ~StandIn() override { leave_cell(); }

  static StandIn* of(const at::Tensor& tensor) {
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    return typeid(*impl) == typeid(StandIn) ? static_cast<StandIn*>(impl) : nullptr;
  }

  [[nodiscard]] const std::shared_ptr<Cell>& cell() const { return cell_; }
  [[nodiscard]] const at::Tensor& real() const;

  /// Takes on the memory and shape of the real tensor.
  void bind(const at::Tensor& real);
  /// After an op has changed the real tensor's shape.
  void rebind(std::shared_ptr<Cell> cell);
  /// Makes it a tensor like any other, for a function that keeps it after the call.
  void retire();

  /// Autograd reads and writes a tensor's history directly. Until it first does, a stand-in hides
  /// its own. From then on the two are brought in step whenever either may have changed.
  [[nodiscard]] bool shows_history() const;
  [[nodiscard]] bool has_changed_history() const;
  void show_history();

  /// False if the rank of the forecast may not be this call's.
  bool knows_rank = true;
  /// Whether the function can see a write to its memory without asking a stand-in.
  bool is_shared = false;

  bool has_storage() const override;
  const c10::Storage& storage() const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_change) const override;
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& source) override;
  void release_resources() override;

 private:
  class History;

  c10::IntArrayRef sizes_custom() const override { return real().sizes(); }
  c10::IntArrayRef strides_custom() const override { return real().strides(); }
  int64_t numel_custom() const override { return real().numel(); }
  int64_t storage_offset_custom() const override { return real().storage_offset(); }
  int64_t dim_custom() const override { return knows_rank ? rank_ : real().dim(); }
  c10::SymIntArrayRef sym_sizes_custom() const override;
  c10::SymIntArrayRef sym_strides_custom() const override { return real().sym_strides(); }
  c10::SymInt sym_numel_custom() const override;
  c10::SymInt sym_storage_offset_custom() const override { return real().storage_offset(); }
  c10::SymBool sym_is_contiguous_custom(at::MemoryFormat format) const override;
  c10::SymBool sym_is_non_overlapping_and_dense_custom() const override {
    return real().is_non_overlapping_and_dense();
  }
  bool is_strides_like_custom(at::MemoryFormat format) const override {
    return real().unsafeGetTensorImpl()->is_strides_like(format);
  }
  const char* tensorimpl_type_name() const override { return "pliant::StandIn"; }

  void leave_cell();
  void expose_memory() const;

  std::shared_ptr<Cell> cell_;
  at::Tensor real_;
  int64_t rank_;
  mutable std::vector<c10::SymInt> sym_sizes_;
  History* history_ = nullptr;  // an inference tensor has none
};

}  // namespace pliant::api
