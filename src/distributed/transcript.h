// The ops that a program with sharded tensors calls, as text. Its graph holds only local shards,
// and so depends on how torch has chosen to spread each result. This does not.
#pragma once

#include "capture/calls/library.h"

namespace pliant::capture {

class Transcript {
 public:
  void add_input(const at::Tensor& traced);
  void add_constant(const at::Tensor& traced, std::shared_ptr<const ir::Bytes> bytes);
  void add_op(const LibraryArguments& arguments, const Stack& results);
  void add_conversion(const at::Tensor& operand, Sizes numbers, const at::Tensor& result);

  /// Empty if the program has no sharded tensor, or has one that came by another way.
  [[nodiscard]] std::string text(const Tensors& inputs, const Tensors& results);

 private:
  struct Line {
    std::optional<ir::Operator> call;
    std::vector<int> operands;
    Sizes numbers;
    std::string note;
    std::shared_ptr<const ir::Bytes> constant;
  };

  int number_of(const at::Tensor& traced);
  void name(const at::Tensor& traced);

  std::vector<Line> lines_;
  int tensors_ = 0;
  bool converts_ = false;
};

}  // namespace pliant::capture
