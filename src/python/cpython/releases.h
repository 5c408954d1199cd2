// As aten/releases.h, for what needs Python's headers.
#pragma once

#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>

#include "aten/releases.h"
#include "python/cpython/python.h"

namespace pliant::python {

/// Whether torch's indexing fixes the integer in a tensor of no dimensions.
inline constexpr bool kIndexingFixesItems = aten::kBefore214;

/// Whether a tensor's attributes hold a mark from a `mark_dynamic` that sets no flag.
inline bool has_unflagged_marks(PyObject* attributes) {
  if (!aten::kBefore214) return false;
  static const std::array<handle, 5> names = {
      PyUnicode_InternFromString("_dynamo_dynamic_indices"),
      PyUnicode_InternFromString("_dynamo_weak_dynamic_indices"),
      PyUnicode_InternFromString("_dynamo_static_indices"),
      PyUnicode_InternFromString("_dynamo_unbacked_indices"),
      PyUnicode_InternFromString("_dynamo_strict_unbacked_indices")};
  return std::ranges::any_of(
      names, [&](handle name) { return PyDict_GetItem(attributes, name.ptr()) != nullptr; });
}

/// A node's Python object. A Function's node always has one, and another may give null.
template <class Node>
object python_object_of(const c10::intrusive_ptr<Node>& node) {
  return borrow(node->pyobj_slot()->load_pyobj());
}

template <class Node>
object python_object_of(const std::shared_ptr<Node>& node) {
  return steal(functionToPyObject(node));
}

/// In torch 2.11 a context does not keep its node alive.
aten::NodePtr<> node_of(const auto& context) {
  if constexpr (aten::kNodesAreIntrusive) {
    return context.cdata;
  } else {
    return context.cdata.lock();
  }
}

bool sets_gradient_dtypes(const auto& context) {
  if constexpr (requires { context.output_grad_dtypes; }) {
    return context.output_grad_dtypes != nullptr && context.output_grad_dtypes != Py_None;
  } else {
    return false;
  }
}

}  // namespace pliant::python
