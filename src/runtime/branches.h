// The branches on data that a trace took. A plan meets them only midway, so a call that tried each
// trace in turn would compute what comes before them again and again. But the traces of a function
// agree until they part, and name their symbols alike. So what one plan has computed tells which
// others would fail too.
#pragma once

#include "runtime/executor/compile.h"

namespace pliant::runtime {

/// The values that symbols have in one call, by the hash of their names.
using Findings = ska::flat_hash_map<size_t, int64_t>;

class Branches {
 public:
  Branches() = default;
  /// The graph must outlive this.
  explicit Branches(const CompiledGraph& compiled);

  [[nodiscard]] size_t size() const { return branches_.size(); }
  /// Whether the plan had done work when it missed. If so, adds what it had computed.
  bool learn(const Miss& miss, const Frame& frame, Findings& findings) const;
  [[nodiscard]] bool are_ruled_out_by(const Findings& findings) const;

 private:
  struct Operand {
    size_t name;
    shape::Register in_plan, in_branch;
  };
  struct Branch {
    const plan::Check* check;
    int last_producer = -1;  // of its symbols, in program order
    std::vector<Operand> operands;
    shape::Program program;
    shape::Register condition = 0;
  };

  std::vector<Branch> branches_;
};

}  // namespace pliant::runtime
