// All that a capture knows of distributed programs, besides each tensor's Sharding.
// src/distributed implements it.
#pragma once

#include "capture/calls/library.h"

namespace pliant::capture {

class Distribution {
 public:
  /// Makes one for a capture. It is set when the library is loaded.
  static inline constinit std::unique_ptr<Distribution> (*make)() = nullptr;
  virtual ~Distribution() = default;

  /// Records a collective above autograd, since torch has its derivative in Python.
  virtual Stack call_collective(OpCall& call) = 0;

  // It is told of each step that the program itself takes, and of none inside an op.
  virtual void add_input(const at::Tensor& traced) = 0;
  virtual void add_constant(const at::Tensor& traced, std::shared_ptr<const ir::Bytes> bytes) = 0;
  virtual void add_op(const LibraryArguments& arguments, const Stack& results) = 0;
  virtual void add_conversion(const at::Tensor& operand, Sizes numbers,
                              const at::Tensor& result) = 0;

  /// Those steps, with the shardings that the program was given or asked for, but none that torch
  /// chose. Empty if it has no sharded tensor, or has one that came by another way.
  [[nodiscard]] virtual std::string text(const Tensors& inputs, const Tensors& results) = 0;
};

}  // namespace pliant::capture
