// Writes the tape, and remembers where on it each autograd node and edge was met.
#pragma once

#include "capture/call.h"

namespace pliant::capture {

using runtime::Edge;

class Taping {
 public:
  void add_input(const at::Tensor& traced, size_t index);
  void add_constant(const at::Tensor& traced, at::Tensor value);
  /// Runs an op, and puts it on the tape unless it is part of another.
  Stack record(const Call& call, const std::function<Stack()>& run);
  at::Tensor record(const at::Tensor& operand, runtime::Tape::Conversion step, bool in_backward,
                    const std::function<at::Tensor()>& run);

  [[nodiscard]] bool is_inside_op() const { return is_inside_op_; }

  /// Notes that something has been left off the tape which its later ops cannot do without.
  void spoil() { tape_.is_playable = false; }

  /// The program's ops and results, with the shardings that it was given or asked for, but none
  /// that torch chose. Empty if it has no global tensor, or if the tape lacks some of it.
  [[nodiscard]] std::string global_text(const Tensors& inputs, const Tensors& results);

  /// That of the global tensor whose history an edge is, or null.
  [[nodiscard]] std::shared_ptr<const Sharding> sharding_at(const Edge& edge) const;

  /// Notes the history that a tensor has now.
  void probe(const at::Tensor& traced);

  /// The position of the op that made an autograd node, if an op did.
  [[nodiscard]] std::optional<size_t> maker_of(const torch::autograd::Node& node) const;

  /// What an edge is to the stages; the tensor of each mark is yet to be filled in.
  using Marks = std::unordered_multimap<Edge, runtime::Tape::Mark>;
  [[nodiscard]] runtime::Tape finish(const Marks& marks,
                                     const std::function<bool(size_t)>& is_written);

 private:
  struct Probe {
    size_t before_step;
    int tensor;
    bool of_base;
    Edge edge;
  };

  int number_of(const at::Tensor& traced);
  int name(const at::Tensor& traced);

  runtime::Tape tape_;
  std::vector<Probe> probes_;
  std::unordered_map<Edge, std::shared_ptr<const Sharding>> shardings_;
  std::vector<std::pair<uint64_t, uint64_t>> made_;  // by op: the sequence numbers of its nodes
  std::string conversions_;                          // what each gives
  bool is_inside_op_ = false;
};

}  // namespace pliant::capture
