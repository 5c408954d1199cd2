// Collects the traces and the weights of a model, and writes its file.
#pragma once

#include "aten/mode.h"
#include "format/file.h"
#include "runtime/executable.h"

namespace pliant::saved {

/// A trace does something that a file cannot carry.
struct Unsavable : std::runtime_error {
  using std::runtime_error::runtime_error;
  Unsavable(const std::string& where, const std::string& what)
      : std::runtime_error(where + ": " + what) {}
};

/// The part of a trace that its executable knows. The front end adds how to find the inputs and how
/// to make the result. Each output spec becomes the tensor at the same position.
format::Trace start_trace(const runtime::Executable& executable, const aten::Mode& mode,
                          const std::string& home);

class Draft {
 public:
  /// The position of a weight, which must be a plain tensor on the CPU.
  size_t add_weight(const at::Tensor& tensor, const std::string& name);
  /// Likewise for one that is the next input of a trace. If only its sizes are read, it may be of
  /// any kind, and its elements are left out.
  void add_weight_input(format::Trace& trace, const at::Tensor& tensor, const std::string& name,
                        const std::string& where);

  /// Once it is whole. If its strides need not be eager's, it serves more calls than it has so far.
  void add_trace(format::Trace trace);

  void write(const std::filesystem::path& path);

  format::Model model;

 private:
  [[nodiscard]] std::pair<intptr_t, intptr_t> span_of(size_t weight) const;
  /// Gives weights that overlap one storage, and returns where the contents of each storage are.
  std::vector<const std::byte*> lay_out();

  Tensors tensors_;  // by weight
  std::unordered_map<const c10::TensorImpl*, size_t> positions_;
  std::unordered_set<size_t> kept_whole_;  // with all of their storage
};

}  // namespace pliant::saved
