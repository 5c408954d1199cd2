// The memory of a capture's examples, which are the real values that its ops are run on.
#pragma once

#include "transaction/undo.h"

namespace pliant::capture {

class Examples {
 public:
  Examples() = default;
  Examples(const Examples&) = delete;
  Examples& operator=(const Examples&) = delete;
  ~Examples();

  /// Counts the memory of a new example. The graph's small blocks come to lie between those that
  /// examples have left, which malloc then cannot use again. So its free pages are returned often.
  void count(const at::Tensor& example);

  /// Other threads may be using an input, so the capture writes to a copy of its storage. Returns
  /// false, and makes none, for a small part of a large one.
  bool copy_for_write(const transaction::Region& region);
  /// Rules that out, for an input that has been written where it is.
  void keep_in_place(const at::Tensor& example);
  [[nodiscard]] bool has_copies() const { return has_copies_; }
  /// To be called before an op is given an example, whose storage may have been copied.
  void move_to_copy(const at::Tensor& example) const;

  /// Notes an example that has been made inside a checkpoint.
  void add_releasable(const at::Tensor& example);
  /// Frees the values of those, other than `kept`, which autograd holds though eager would not.
  /// They read as zeros from then on: a backward is traced for its ops, and not for its values.
  void release(const std::vector<at::Tensor>& kept);

  /// Contiguous zeros on the CPU, which take no memory until they are written.
  static at::Tensor zeros(at::IntArrayRef sizes, at::ScalarType type);
  /// Notes that those stand for an example that was not worth computing.
  void add_spared(const at::Tensor& example);
  [[nodiscard]] bool has_spared() const { return has_spared_; }

  /// An example is made up if it was released or spared, or computed from one that was.
  [[nodiscard]] bool has_made_up() const { return !made_up_.empty(); }
  [[nodiscard]] bool is_made_up(const at::Tensor& example) const;
  void add_made_up(const at::Tensor& example);

 private:
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  /// For each storage that has been written: the copy that stands for it, or null.
  std::unordered_map<const c10::StorageImpl*, c10::Storage> copies_;
  bool has_copies_ = false;
  size_t untrimmed_bytes_ = 0;
  bool has_trimmed_ = false;
  bool has_spared_ = false;
  std::vector<WeakStorage> releasable_;
  /// Each holds its address, so that no other storage gets that.
  std::unordered_map<const c10::StorageImpl*, WeakStorage> made_up_;
};

}  // namespace pliant::capture
