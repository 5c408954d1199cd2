// The tensors that a program holds while it is captured.
#pragma once

#include "aten/keys.h"
#include "capture/record/builder.h"
#include "capture/record/sym_node.h"

namespace pliant::capture {

/// `reshape` and `contiguous` copy unless they provably need not, though eager would return an
/// alias at some sizes. That is a guess, and costs a guard only if the program could tell.
struct PendingCopy {
  std::vector<Expr> reasons;  // why eager copies, or does not, in this call
  bool eager_aliases;
};

/// One storage.
struct Memory {
  Val contents;  // its latest version, as a root of the graph
  ir::ValueId first = contents.id;
  int input = -1;
  bool written = false;
  c10::Storage storage;  // has no data; it lets torch tell which tensors alias
  /// Shared by the memories that may be one in eager.
  std::shared_ptr<std::vector<PendingCopy>> pending = std::make_shared<std::vector<PendingCopy>>();
  /// A view that a library call made counts as a memory of its own. No write may reach either.
  bool aliases = false;
  bool has_opaque_alias = false;
  bool is_reshaped = false;  // so that strides decide which tensors share it
  /// If it is a copy where eager has a view that no plan can make: what that is, for messages.
  const char* imitates = nullptr;
};

struct ViewStep {
  std::optional<ir::IndexMap> map;  // none for a reshape
  Sizes sizes;
  bool overlaps = false;  // it may show one element twice
};

/// What a traced tensor shows of its memory.
struct Window {
  std::shared_ptr<Memory> memory;
  std::vector<ViewStep> steps;
  Sizes sizes;
  ir::Affine layout;
  int unit_strides = -1;  // its step in the builder's UnitStrides, once a tensor has it

  [[nodiscard]] Window through(ir::IndexMap map, Sizes new_sizes) const;
  /// `from` is its own sizes, simplified.
  [[nodiscard]] Window broadcast(const Sizes& from, const Sizes& to) const;
};

/// How a subclass that wraps other tensors handles its ops, below autograd.
class Wrapping {
 public:
  virtual ~Wrapping() = default;
  /// Runs an op that has such an operand.
  [[nodiscard]] virtual Stack dispatch(const c10::OperatorHandle& op, Stack arguments) const = 0;
};

class Sharding;

/// What this rank has of a sharded tensor.
struct Shard {
  at::Tensor local;
  std::shared_ptr<const Sharding> sharding;
};

class Traced final : public c10::TensorImpl {
 public:
  /// `example` is the real tensor that eager has here, in the call being captured.
  Traced(std::shared_ptr<const Owner> owner, Window window, at::Tensor example);

  static Traced* of(const at::Tensor& tensor) {
    return dynamic_cast<Traced*>(tensor.unsafeGetTensorImpl());
  }

  [[nodiscard]] Recorder* recorder() const { return owner_->recorder(); }
  [[nodiscard]] const Window& window() const { return window_; }
  [[nodiscard]] const at::Tensor& example() const {
    require_local();
    return example_;
  }

  /// A wrapper has sizes, but no value and no example. Null for any other tensor.
  [[nodiscard]] const Wrapping* wrapping() const { return wrapping_.get(); }
  void set_wrapping(std::shared_ptr<const Wrapping> wrapping) { wrapping_ = std::move(wrapping); }
  /// A sharded tensor is a wrapper that may also have a history.
  [[nodiscard]] bool is_sharded() const { return shard_.local.defined(); }
  [[nodiscard]] const Shard& shard() const { return shard_; }
  /// Makes a new tensor a sharded one. It shares the version counter of its local shard.
  static void make_sharded(const at::Tensor& traced, Shard shard);

  /// Its position among the inputs, if it is one itself, and no view of one.
  int input = -1;
  /// Whether it is an input that has since been given other memory.
  [[nodiscard]] bool is_rebound() const { return input >= 0 && window_.memory->input != input; }

  void set_window(Window window);
  /// Notes where its strides came from. The step need not say what the example shows.
  void derive_strides(UnitStrides::Step step);
  /// For a copy that stands where eager has an alias, with these strides.
  void set_example_strides(at::IntArrayRef strides);

  /// Its number on the tape, and that of the tensor that it is a detached copy of. Either may be
  /// -1.
  int taped_as = -1;
  int copy_of = -1;

  /// Its value now: the views replayed on the memory's latest version.
  Val read();

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_change) const override;
  /// An assignment to `.data`. For an input, the front end must do the same after each run.
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& impl) override;

 private:
  // Code that asks for plain numbers gets them, under guards.
  c10::IntArrayRef sizes_custom() const override;
  c10::IntArrayRef strides_custom() const override;
  int64_t size_custom(int64_t dim) const override;
  int64_t numel_custom() const override;
  int64_t storage_offset_custom() const override;
  int64_t dim_custom() const override { return static_cast<int64_t>(window_.sizes.size()); }
  c10::SymIntArrayRef sym_sizes_custom() const override { return sym_sizes_; }
  c10::SymIntArrayRef sym_strides_custom() const override { return sym_strides_; }
  c10::SymInt sym_numel_custom() const override { return wrap(product(window_.sizes)); }
  c10::SymInt sym_storage_offset_custom() const override { return wrap(window_.layout.offset); }
  c10::SymBool sym_is_contiguous_custom(at::MemoryFormat format) const override;
  c10::SymBool sym_is_non_overlapping_and_dense_custom() const override;
  bool is_strides_like_custom(at::MemoryFormat format) const override;
  const char* tensorimpl_type_name() const override { return "pliant::Traced"; }

  void require_local() const;
  [[nodiscard]] Sizes declare_unit_strides() const;
  [[nodiscard]] c10::SymInt wrap(Expr e) const;
  [[nodiscard]] c10::SymBool is_packed_in(const ir::Order& order) const;
  void specialize(std::span<const Expr> list) const;

  std::shared_ptr<const Owner> owner_;
  Window window_;
  at::Tensor example_;
  std::shared_ptr<const Wrapping> wrapping_;
  Shard shard_;
  std::vector<c10::SymInt> sym_sizes_;
  std::vector<c10::SymInt> sym_strides_;
  Val value_;
  ir::ValueId value_is_of_ = ir::kNoValue;  // the version of the memory that `value_` shows
};

/// The order of a memory format, or nothing if it has none at this rank.
std::optional<ir::Order> order_of(at::MemoryFormat format, size_t rank);
inline std::optional<ir::Order> channels_last_order(size_t rank) {
  return order_of(rank == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d,
                  rank);
}

inline bool is_unsharded_wrapper(const at::Tensor& tensor) {
  const Traced* traced = Traced::of(tensor);
  return traced != nullptr && traced->wrapping() != nullptr && !traced->is_sharded();
}

}  // namespace pliant::capture
