// Straight-line code that evaluates expressions at run time. Each term is computed once, and no
// cost depends on the values, so a new size is as cheap as a repeated one.
#pragma once

#include <unordered_map>

#include "shape/arithmetic.h"

namespace pliant::shape {

using Register = int32_t;

class Program {
 public:
  /// The register that the caller fills with this symbol's value.
  Register bind(Expr symbol);
  [[nodiscard]] bool is_bound(Expr symbol) const { return registers_.contains(symbol); }
  [[nodiscard]] bool can_evaluate(Expr e) const;

  /// Appends whatever computes `e`. Throws std::logic_error if one of its symbols is not bound.
  Register add(Expr e);
  std::vector<Register> add(std::span<const Expr> list);

  /// The number of instructions so far: a position to run up to.
  [[nodiscard]] size_t size() const { return code_.size(); }
  /// The registers before a run, with the constants in place.
  [[nodiscard]] const std::vector<int64_t>& initial() const { return initial_; }

  /// Runs the instructions in [begin, end). Returns false if an added expression does not fit 64
  /// bits. As Python's integers have no bound, a part of one may take 128: `n * n * n % 7`.
  [[nodiscard]] bool run(int64_t* r, size_t begin, size_t end) const {
    return begin == end || (r[kIsWide] == 0 && run_narrow(r, begin, end)) || run_wide(r, end);
  }

 private:
  struct Instruction {
    Kind kind;
    Register out, a, b, c;
  };

  /// Set in a run once some register has lost its upper bits.
  static constexpr Register kIsWide = 0;

  [[nodiscard]] bool run_narrow(int64_t* r, size_t begin, size_t end) const;
  [[nodiscard]] bool run_wide(int64_t* r, size_t end) const;
  Register fresh(int64_t value);
  Register register_of(Expr e);
  Register emit(Kind kind, Register a, Register b, Register c);
  Register emit_term(Expr e);
  Register emit_sum(Expr e);

  std::vector<Instruction> code_;
  std::vector<int64_t> initial_ = {0};
  std::vector<bool> is_read_ = {false};  // by the caller, for each register
  std::unordered_map<Expr, Register> registers_;
  std::vector<Expr> long_sums_;  // in the order that they were emitted
};

}  // namespace pliant::shape
