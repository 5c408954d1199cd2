// Models of the functions that are written in C. A function with no model ends the capture.
#pragma once

#include "python/observer/observer.h"

namespace pliant::python {

struct NativeCall {
  Observer& observer;
  Outside& outside;
  handle callee;
  std::string owner;  // the module, or the class that defines the method
  std::string name;
  /// A method's receiver comes first here, whether or not the callee is bound to it.
  py::tuple operands;
  py::dict keywords;
  bool is_bound = false;

  [[nodiscard]] size_t size() const { return operands.size(); }
  handle operator[](size_t i) const {
    return i < size() ? PyTuple_GET_ITEM(operands.ptr(), i) : Py_None;
  }
  [[nodiscard]] py::tuple from(size_t first) const {
    return steal(
        PyTuple_GetSlice(operands.ptr(), static_cast<Py_ssize_t>(first), std::ssize(*this)));
  }
  /// Exposes the operands from `first` on, and the keywords.
  void expose(Depth depth, size_t first = 0) const;
  [[nodiscard]] object run() const;
};

using Model = std::function<object(NativeCall&)>;
/// By `owner.name`, or by `owner.*` for the rest of an owner's functions.
using Models = std::unordered_map<std::string, Model>;

void add_builtin_models(Models& models);
void add_output_models(Models& models);
void add_torch_models(Models& models);
void add_tensor_data_models(Models& models);  // these three build on torch's
void add_parameter_models(Models& models);
void add_warning_models(Models& models);
void add_autograd_models(Models& models);
void add_distributed_models(Models& models);

/// Runs the function after exposing its operands to this depth.
Model exposing(Depth depth);
/// For a function that only stores or passes on its operands.
inline object just_run(NativeCall& call) { return call.run(); }
[[noreturn]] void refuse(const NativeCall& call);

}  // namespace pliant::python
