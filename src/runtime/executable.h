#pragma once

#include "runtime/backward.h"
#include "runtime/trace.h"

namespace pliant::runtime {

struct Results {
  c10::SmallVector<at::Tensor, 4> tensors;  // one for each handout; undefined where it is an input
  Dims numbers;
};

/// A compiled trace. A run is a transaction: inputs are written only after the last check, and a
/// miss puts the random generator back.
class Executable {
 public:
  Executable(Trace trace, const CompileOptions& options);

  using Inputs = std::span<const at::Tensor* const>;
  [[nodiscard]] std::optional<Miss> run(Inputs inputs, at::IntArrayRef numbers, Frame& frame,
                                        Results& results) const;

  [[nodiscard]] const std::vector<Handout>& handouts() const { return trace_.handouts; }
  [[nodiscard]] const Plan& forward() const { return *forward_; }
  [[nodiscard]] const Backward* backward() const { return backward_.get(); }

 private:
  [[nodiscard]] std::optional<Miss> admit(Inputs inputs) const;
  void store(Inputs inputs, const Frame& frame) const;
  void hand_out(Inputs inputs, const Frame& frame, Results& results) const;
  void attach(Inputs inputs, const Frame& frame, const Results& results, size_t first_report) const;

  Trace trace_;
  std::optional<Plan> forward_;
  std::shared_ptr<const Backward> backward_;
  size_t forward_symbols_;
};

/// Puts the default CPU generator back as it was, unless `keep` is called.
class GeneratorRollback {
 public:
  GeneratorRollback();
  GeneratorRollback(const GeneratorRollback&) = delete;
  GeneratorRollback& operator=(const GeneratorRollback&) = delete;
  ~GeneratorRollback();
  void keep() { state_.reset(); }
  /// Makes the present state the one to go back to.
  void mark();
  [[nodiscard]] bool has_drawn() const;

 private:
  at::Tensor state_;
};

}  // namespace pliant::runtime
