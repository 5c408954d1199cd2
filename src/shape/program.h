// Straight-line code that evaluates expressions at run time. Each term is computed once, and no
// cost depends on the values, so a new size is as cheap as a repeated one.
#pragma once

#include <unordered_map>

#include "shape/arithmetic.h"

namespace pliant::shape {

using Register = int32_t;

/// Plain data: it refers to no expression and no scope.
struct Program {
  struct Instruction {
    Kind kind;
    Register out, a, b, c;
  };
  /// Where a register's value comes from: a constant of either type, the caller, or an instruction.
  enum class Role : uint8_t { Integer, Real, Symbol, Result };

  /// Set in a run once some register has lost its upper bits.
  static constexpr Register kIsWide = 0;

  std::vector<Instruction> code;
  // By register.
  std::vector<int64_t> initial = {0};
  std::vector<Role> roles = {Role::Integer};
  std::vector<bool> is_read = {false};  // by the caller

  /// Runs the instructions in [begin, end). Returns false if an added expression does not fit 64
  /// bits. As Python's integers have no bound, a part of one may take 128: `n * n * n % 7`.
  [[nodiscard]] bool run(int64_t* r, size_t begin, size_t end) const {
    return begin == end || (r[kIsWide] == 0 && run_narrow(r, begin, end)) || run_wide(r, end);
  }

  /// A constant's value, or else a name such as `r7`.
  [[nodiscard]] std::string print(Register reg) const;
  [[nodiscard]] std::string print(const Instruction& instruction) const;

 private:
  [[nodiscard]] bool run_narrow(int64_t* r, size_t begin, size_t end) const;
  [[nodiscard]] bool run_wide(int64_t* r, size_t end) const;
};

/// Appends to a program whatever computes the expressions that it is given.
class ProgramBuilder {
 public:
  explicit ProgramBuilder(Program& program) : program_(program) {}

  /// The register that the caller fills with this symbol's value.
  Register bind(Expr symbol);
  [[nodiscard]] bool is_bound(Expr symbol) const { return registers_.contains(symbol); }
  [[nodiscard]] bool can_evaluate(Expr e) const;

  /// Throws std::logic_error if one of the expression's symbols is not bound.
  Register add(Expr e);
  std::vector<Register> add(std::span<const Expr> list);

 private:
  Register fresh(Program::Role role, int64_t value = 0);
  Register register_of(Expr e);
  Register emit(Kind kind, Register a, Register b, Register c);
  Register emit_term(Expr e);
  Register emit_sum(Expr e);

  Program& program_;
  std::unordered_map<Expr, Register> registers_;
  std::vector<Expr> long_sums_;  // in the order that they were emitted
};

}  // namespace pliant::shape
