// The ops that a program with sharded tensors calls, as text. Its graph holds only local shards,
// and so depends on how torch has chosen to spread each result. This does not.
#pragma once

#include "capture/calls/distribution.h"

namespace pliant::distributed {

using capture::LibraryArguments;
using ir::Sizes;

class Transcript : public capture::Distribution {
 public:
  void add_input(const at::Tensor& traced) override;
  void add_constant(const at::Tensor& traced, std::shared_ptr<const ir::Bytes> bytes) override;
  void add_op(const LibraryArguments& arguments, const Stack& results) override;
  void add_conversion(const at::Tensor& operand, Sizes numbers, const at::Tensor& result) override;
  [[nodiscard]] std::string text(const Tensors& inputs, const Tensors& results) override;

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

}  // namespace pliant::distributed
