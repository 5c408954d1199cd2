#include "shape/program.h"

#include <unordered_set>

#include "shape/polynomial.h"
#include "shape/scope.h"
#include "shape/walk.h"

namespace pliant::shape {

using Role = Program::Role;

namespace {

struct Operation {
  const char* name;
  int arity;
};

// From Kind::Sum on.
constexpr auto kOperations = std::to_array<Operation>(
    {{"multiply_add", 3}, {"multiply", 2},     {"floordiv", 2},   {"mod", 2},
     {"min", 2},          {"max", 2},          {"broadcast", 2},  {"select", 3},
     {"is_zero", 1},      {"non_negative", 1}, {"not", 1},        {"and", 2},
     {"or", 2},           {"float_equal", 2},  {"float_less", 2}, {"float_less_equal", 2},
     {"float", 1},        {"float_add", 2},    {"float_sub", 2},  {"float_mul", 2},
     {"float_div", 2},    {"pow", 2},          {"neg", 1},        {"abs", 1},
     {"sqrt", 1},         {"log", 1},          {"exp", 1},        {"sin", 1},
     {"cos", 1},          {"floor", 1},        {"ceil", 1},       {"trunc", 1},
     {"round", 1}});
static_assert(kOperations.size() ==
              static_cast<size_t>(Kind::Round) + 1 - static_cast<size_t>(Kind::Sum));

}  // namespace

std::string Program::print(Register reg) const {
  if (roles[reg] == Role::Integer) return std::to_string(initial[reg]);
  return roles[reg] == Role::Real ? to_string(Expr::constant(Type::Float, initial[reg]))
                                  : "r" + std::to_string(reg);
}

std::string Program::print(const Instruction& instruction) const {
  const auto& [kind, out, a, b, c] = instruction;
  const auto [name, arity] =
      kOperations[static_cast<size_t>(kind) - static_cast<size_t>(Kind::Sum)];
  return print(out) + " = " + name + "(" + print(a) + (arity > 1 ? ", " + print(b) : "") +
         (arity > 2 ? ", " + print(c) : "") + ")";
}

Register ProgramBuilder::fresh(Role role, int64_t value) {
  program_.initial.push_back(value);
  program_.roles.push_back(role);
  program_.is_read.push_back(false);
  return static_cast<Register>(program_.initial.size() - 1);
}

Register ProgramBuilder::emit(Kind kind, Register a, Register b, Register c) {
  return program_.code.emplace_back(Program::Instruction{kind, fresh(Role::Result), a, b, c}).out;
}

Register ProgramBuilder::bind(Expr symbol) { return registers_[symbol] = fresh(Role::Symbol); }

bool ProgramBuilder::can_evaluate(Expr e) const {
  if (e.is_constant()) return true;
  // Symbols are mostly bound in order, so the newest tells soonest.
  bool bound = is_bound(e.term()->scope->symbols()[e.term()->newest_symbol].expr);
  std::unordered_set<Expr> seen;
  const auto is_done = [&](Expr x) {
    return !bound || x.is_constant() || registers_.contains(x) || seen.contains(x);
  };
  walk(e, is_done, [&](Expr term) {
    seen.insert(term);
    bound = bound && term.kind() != Kind::Symbol;
  });
  return bound;
}

/// Of a constant, or of a term that has been emitted.
Register ProgramBuilder::register_of(Expr e) {
  const auto [it, is_new] = registers_.try_emplace(e);
  if (is_new) it->second = fresh(e.type() == Type::Float ? Role::Real : Role::Integer, e.hint());
  return it->second;
}

Register ProgramBuilder::emit_sum(Expr e) {
  constexpr size_t kShortSum = 8;
  constexpr size_t kSumsTried = 8;
  const Polynomial whole = Polynomial::of(e);
  Polynomial rest = whole;
  Register out = register_of(whole.constant);
  // Running totals, such as the offsets in a concatenation, each differ little from an earlier one.
  if (whole.terms.size() > kShortSum) {
    for (const Expr earlier : std::span(long_sums_).last(std::min(long_sums_.size(), kSumsTried))) {
      try {
        Polynomial difference = whole.plus(Polynomial::of(earlier), -1);
        if (difference.constant != 0) difference.terms.emplace_back(1, difference.constant);
        if (difference.terms.size() >= rest.terms.size()) continue;
        rest = std::move(difference);
        out = register_of(earlier);
      } catch (const Unrepresentable&) {
        continue;
      }
    }
    long_sums_.push_back(e);
  }
  for (const auto& [monomial, coefficient] : rest.terms)
    out = emit(Kind::Sum, register_of(monomial), register_of(coefficient), out);
  return out;
}

Register ProgramBuilder::emit_term(Expr e) {
  if (e.kind() == Kind::Symbol)
    throw std::logic_error(to_string(e) + " is used before it is known");
  if (e.kind() == Kind::Sum) return emit_sum(e);
  std::vector<Register> in;
  for (const Expr operand : e.operands()) in.push_back(register_of(operand));
  if (!is_variadic(e.kind())) return emit(e.kind(), in[0], in[in.size() / 2], in.back());
  Register out = in[0];
  for (size_t i = 1; i < in.size(); ++i) out = emit(e.kind(), out, in[i], out);
  return out;
}

Register ProgramBuilder::add(Expr e) {
  const auto is_done = [&](Expr x) { return x.is_constant() || registers_.contains(x); };
  walk(e, is_done, [&](Expr term) { registers_.emplace(term, emit_term(term)); });
  const Register result = register_of(e);
  program_.is_read[result] = true;
  return result;
}

std::vector<Register> ProgramBuilder::add(std::span<const Expr> list) {
  std::vector<Register> result;
  result.reserve(list.size());
  for (const Expr e : list) result.push_back(add(e));
  return result;
}

bool Program::run_narrow(int64_t* r, size_t begin, size_t end) const {
  return std::ranges::all_of(std::span(code).subspan(begin, end - begin), [r](Instruction step) {
    return compute(step.kind, r[step.a], r[step.b], r[step.c], r[step.out]);
  });
}

// From the start, since the upper bits are not kept between calls.
bool Program::run_wide(int64_t* r, size_t end) const {
  r[kIsWide] = 1;
  std::vector<__int128> wide(r, r + initial.size());
  for (const auto& [kind, out, a, b, c] : std::span(code).first(end)) {
    if (!compute(kind, wide[a], wide[b], wide[c], wide[out])) return false;
    r[out] = static_cast<int64_t>(wide[out]);
    if (is_read[out] && r[out] != wide[out]) return false;
  }
  return true;
}

}  // namespace pliant::shape
