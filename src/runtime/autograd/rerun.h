// The derivative of a library call, taken by torch's own autograd node at run time.
#pragma once

#include "aten/operator_call.h"

namespace pliant::runtime {

/// An op as autograd sees it. Its tensors are the operands, and then the results.
struct Differentiated {
  struct Tensor {
    at::ScalarType dtype;
    size_t rank;
    bool is_saved = true;
  };
  std::shared_ptr<const OperatorCall> call;
  /// Arranges the results as the op returns them. Null if torch takes the op apart, so that it has
  /// to run again.
  std::shared_ptr<const OperatorCall> answer;
  std::vector<Tensor> tensors;
  size_t operands = 0;
  size_t numbers = 0;  // of the call

  /// Calls the op under autograd, in the default state, and returns its results.
  [[nodiscard]] Tensors play(const Tensors& all, at::IntArrayRef call_numbers) const;
  /// Finds what its node saves, given its tensors' sizes and which operands need gradients.
  void find_saved(const std::vector<std::vector<int64_t>>& sizes, const std::vector<bool>& needs,
                  at::IntArrayRef call_numbers);
};

/// Its operands are the saved tensors, and then the gradient of each result in `outputs`. Its
/// numbers are the call's, and then the sizes of each tensor that is not saved.
class Rerun final : public Routine {
 public:
  /// `autocast` is the dtype that the backward runs under, or Undefined.
  Rerun(std::shared_ptr<const Differentiated> op, std::vector<size_t> inputs,
        std::vector<size_t> outputs, at::ScalarType autocast);

  /// Of the operands in `inputs`. Leaves one undefined where autograd does, unless `fills`.
  [[nodiscard]] Tensors gradients(const Tensors& operands, at::IntArrayRef numbers,
                                  bool fills) const;
  /// A gradient as `run` gives it: dense, and in eager's order of dimensions.
  [[nodiscard]] static at::Tensor packed(const at::Tensor& gradient);
  [[nodiscard]] Tensors run(Tensors operands, at::IntArrayRef numbers) const override;
  [[nodiscard]] std::string print(std::span<const std::string> tensors,
                                  std::span<const std::string> numbers) const override;

 private:
  std::shared_ptr<const Differentiated> op_;
  std::vector<size_t> inputs_;
  std::vector<size_t> outputs_;
  at::ScalarType autocast_;
};

}  // namespace pliant::runtime
