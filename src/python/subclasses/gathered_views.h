// Views that no strides can describe, such as the first token of each row of a jagged batch. Each
// is a copy, and a dispatcher fallback passes every write to it or to its source on to the other.
#pragma once

#include "aten/releases.h"

namespace pliant::python {

/// The views that this thread makes while it lives. Afterwards they are mere copies.
class GatheredViews {
 public:
  GatheredViews();
  GatheredViews(const GatheredViews&) = delete;
  GatheredViews& operator=(const GatheredViews&) = delete;
  ~GatheredViews();

  /// `source.index_select(dim, places)` as a view. No place may occur twice.
  static at::Tensor make(const at::Tensor& source, int64_t dim, const at::Tensor& places);

  /// Passes on the writes that did not go through the dispatcher, as a plan's do not.
  static void synchronize();

  static void watch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);

 private:
  struct Side {
    at::Tensor tensor;
    int64_t version = 0;
    bool is_written = false;  // an inference tensor has no version to tell by

    [[nodiscard]] bool has_changed() const;
    void mark_unchanged();
  };
  struct View {
    Side source, copy;
    int64_t dim;
    at::Tensor places;
    bool has_gradient;        // whether it was made in grad mode
    aten::NodePtr<> history;  // of the copy, when it was last in step
  };

  void note_write(const at::Tensor& target);
  void pass_on(View& view);
  void pass_on_all();

  std::vector<View> views_;
  GatheredViews* outer_;
  bool was_watching_;
};

}  // namespace pliant::python
