#pragma once

#include "capture/record/traced.h"

namespace pliant::capture {

struct DimensionSpec {
  bool is_static = false;
  std::optional<shape::Range> range;
};

/// The tensors and numbers that a capture's plan will be given, and what has been done to them.
class Inputs {
 public:
  struct Tensor {
    at::Tensor real;
    at::Tensor traced;
    Val first;                       // its contents on entry
    Val resident;                    // the latest version that has been written back
    std::shared_ptr<Memory> memory;  // which `traced` shows, unless it has been rebound
    bool is_touched = false;
    bool may_be_saved = false;  // by an autograd node that a backward may yet run
  };

  explicit Inputs(Recorder& recorder) : recorder_(recorder) {}

  /// Returns a traced tensor with no autograd history. `example` is an alias of `real`.
  at::Tensor add(const at::Tensor& real, const at::Tensor& example, const std::string& name,
                 std::span<const DimensionSpec> dims);
  /// Returns the symbol of a number that has this value in the call being captured.
  Expr add_number(Expr value, const std::string& name);

  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<Expr>& numbers() const { return numbers_; }
  /// Whether a traced tensor is itself an input, and no view of one.
  [[nodiscard]] bool contains(const at::Tensor& traced) const;

  void note_may_be_saved(const at::Tensor& traced);
  /// To be called when a backward inside the call has freed what its nodes had saved.
  void forget_saved();
  /// Refuses to let an input show another tensor's memory, unless nothing else depends on that.
  void prepare_to_rebind(const Traced& input, const Traced& source);

  /// Has the plan put an input's present contents in its memory, for an op that may look there.
  void write_back(Memory& memory);
  void write_back_all();

  /// Notes that an op has read or written this memory, and would do so again in another attempt.
  void touch(const Memory& memory);
  /// Whether what a custom operator writes to these must be undone for another attempt.
  [[nodiscard]] bool needs_undo(const Tensors& targets) const;

 private:
  Recorder& recorder_;
  std::vector<Tensor> tensors_;
  std::vector<Expr> numbers_;
};

}  // namespace pliant::capture
