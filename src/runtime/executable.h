#pragma once

#include "runtime/backward.h"

namespace pliant::runtime {

struct Results {
  c10::SmallVector<at::Tensor, 4>
      tensors;  // one for each output spec; undefined where it is an input
  Dims numbers;
  std::vector<aten::NodePtr<UserBackward>>
      user_backwards;  // those that no result reaches are left out, or null
};

/// A compiled trace. A run is a transaction, which a miss rolls back.
class Executable {
 public:
  Executable(Trace trace, const CompileOptions& options);

  [[nodiscard]] std::optional<Miss> run(Inputs inputs, at::IntArrayRef numbers, Frame& frame,
                                        Results& results) const;

  [[nodiscard]] bool gives_history_to(size_t input) const {
    return std::ranges::any_of(trace_.stores, [&](const Trace::Store& store) {
      return store.input == input && store.history.kind != Link::Kind::None;
    });
  }

  [[nodiscard]] const InputKind& kind_of(size_t input) const { return trace_.inputs[input]; }
  /// Its graphs have been taken out of it.
  [[nodiscard]] const Trace& trace() const { return trace_; }
  /// The forward before any pass, which is what a saved model holds.
  [[nodiscard]] const ir::Graph& captured() const { return captured_; }
  [[nodiscard]] const CompiledGraph& forward() const { return *forward_; }
  [[nodiscard]] const Backward* backward() const { return backward_.get(); }
  /// In words: the padding that it leaves out, or what keeps it from that.
  [[nodiscard]] std::string padding() const;

 private:
  using Nodes = std::vector<NodePtr>;

  [[nodiscard]] std::optional<Miss> admit(Inputs inputs) const;
  [[nodiscard]] std::optional<Miss> prepare_stores(Inputs inputs) const;
  [[nodiscard]] Nodes connect(Inputs inputs, const Frame& frame, Results& results) const;
  void bump_versions(Inputs inputs) const;
  void store(Inputs inputs, const Frame& frame, const Nodes& nodes) const;
  void make_outputs(Inputs inputs, const Frame& frame, const Nodes& nodes, Results& results) const;

  Trace trace_;
  ir::Graph captured_;
  std::vector<size_t> written_;  // the inputs of its stores
  std::optional<CompiledGraph> forward_;
  std::shared_ptr<const Backward> backward_;
  passes::JointGraph::Span backward_reports_;
  std::string padding_;
  passes::JointGraph::Span token_reports_;
  mutable std::atomic<int64_t> computed_tokens_ = 0, given_tokens_ = 0;
};

}  // namespace pliant::runtime
