// The questions that a capture asks about sizes, and the checks that their answers cost.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "ir/graph.h"

namespace pliant::capture {

using ir::Expr;
using ir::Sizes;

/// The program does something that cannot be captured.
struct Refusal : std::runtime_error {
  /// A passing refusal is due to this call's tensors, and says nothing about the next call's.
  explicit Refusal(const std::string& cause, bool passing = false)
      : runtime_error(cause), passing(passing) {}
  bool passing;
};

/// A rule does not cover this use of its op, which becomes a library call.
struct Decline : std::exception {};

/// Taking an op apart would fix a size, so the op becomes one library call.
struct KeepWhole : Refusal {
  KeepWhole() : Refusal("an op needs a fixed size") {}
};

class Facts {
 public:
  Facts(ir::Graph& graph, std::function<std::string()> where)
      : graph_(graph), where_(std::move(where)) {}

  [[nodiscard]] Expr simplify(Expr e) const { return graph_.scope->simplify(e); }
  [[nodiscard]] Sizes simplify(Sizes list) const;
  [[nodiscard]] bool proves(Expr condition) const { return simplify(condition).is_true(); }

  /// Whether the condition holds in this call. Later calls must agree to use this trace. Nothing is
  /// learnt, so that both sides of a branch that changes nothing give the same graph.
  bool guard(Expr condition) { return guard(condition, false); }
  /// Likewise, for a condition that decides only the strides of a result.
  bool guard_layout(Expr condition) { return guard(condition, true); }
  /// Likewise, up to the first pair that differs.
  bool guard_equal(const Sizes& a, const Sizes& b) {
    return std::ranges::equal(a, b, [&](Expr x, Expr y) { return guard(eq(x, y)); });
  }
  [[nodiscard]] bool is_guarded(Expr condition) const { return guarded_.contains(condition); }
  /// Eager raises unless the condition holds. Throws Decline if it does not hold in this call.
  void require(Expr condition, ir::Check::Kind kind = ir::Check::Kind::Error);
  /// Fixes a number at its value in this call, and returns that as a constant.
  Expr specialize(Expr e);

  /// The sizes that two operands broadcast to, whichever of them is 1 at run time.
  Sizes broadcast(const Sizes& a, const Sizes& b);
  void require_broadcasts_to(const Sizes& from, const Sizes& to);
  /// Fills in a size given as -1.
  Sizes infer_sizes(Sizes sizes, Expr elements);

  /// How many of the ops being taken apart could be kept whole. If any, `specialize` throws
  /// KeepWhole.
  int tentative = 0;

  /// From now on the backward is traced. It cannot branch on what only it computes.
  void begin_backward() { forward_symbols_ = graph_.scope->symbols().size(); }
  /// Whether torch's derivative formulas are running, in that backward or in one inside the call.
  [[nodiscard]] bool in_backward() const { return forward_symbols_ || in_inner_backward; }
  bool in_inner_backward = false;
  [[nodiscard]] bool traces_backward() const { return forward_symbols_.has_value(); }
  [[nodiscard]] bool can_guard(Expr condition) const {
    return !forward_symbols_ || std::cmp_less(condition.term()->newest_symbol, *forward_symbols_);
  }

  /// Whether the program communicates, or has sharded tensors. Its backward must then take eager's
  /// steps in eager's order, since they decide what is sent.
  bool is_distributed = false;

 private:
  bool guard(Expr condition, bool is_for_layout);
  ir::Check* find_check(Expr condition);

  ir::Graph& graph_;
  std::function<std::string()> where_;
  std::unordered_map<Expr, bool> guarded_;  // with whether it is only for layout
  bool branched_on_data_ = false;
  std::optional<size_t> forward_symbols_;
};

}  // namespace pliant::capture
