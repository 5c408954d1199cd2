// Every libtorch header that the runtime and capture use. It is precompiled.
#pragma once

// IWYU pragma: begin_exports
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/StorageUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/TypeProperties.h>
#include <c10/core/SymNodeImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/library.h>

#include <ranges>
#include <span>
// IWYU pragma: end_exports

namespace pliant {

using torch::jit::Stack;
using Tensors = std::vector<at::Tensor>;
using Dims = c10::SmallVector<int64_t, 8>;

}  // namespace pliant
