#pragma once

#include "python/state/source_table.h"

namespace pliant::python {

class TensorKind;

/// Where each call finds the tensors and the numbers that its plan takes.
struct InputSources {
  struct Tensor {
    int source;
    /// For a tensor inside a subclass: that subclass's kind and source.
    const TensorKind* kind = nullptr;
    int wrapper = -1;
    bool is_remade = false;  // each call has another object for it, which the kind makes
  };
  std::vector<Tensor> tensors;
  std::vector<int> numbers;

  [[nodiscard]] bool is_remade(int source) const {
    return std::ranges::any_of(
        tensors, [&](const Tensor& input) { return input.source == source && input.is_remade; });
  }
};

/// The sources that are inputs of the plan.
class InputTable {
 public:
  explicit InputTable(SourceTable& sources) : table_(sources) {}

  /// Has the program get this traced tensor in place of the source's value.
  void add_tensor(int source, const at::Tensor& traced);
  /// Likewise for a symbolic number. The plan takes it from `plain`, which is an int or a float.
  void add_number(int source, int plain, object symbolic);
  /// Says of an input that has been added that it lies inside a subclass.
  void set_wrapper(const InputSources::Tensor& input);

  [[nodiscard]] const InputSources& sources() const { return sources_; }
  /// That of a traced tensor which is an input.
  [[nodiscard]] int source_of(handle traced) const { return by_traced_.at(traced.ptr()); }
  /// The real tensor behind a traced one that is an input, or null.
  [[nodiscard]] handle real_tensor(handle traced) const;
  /// The first source by which a real tensor has become an input.
  [[nodiscard]] std::optional<int> find(handle real) const;

 private:
  SourceTable& table_;
  InputSources sources_;
  std::unordered_map<PyObject*, int> by_traced_;
};

}  // namespace pliant::python
