#include "shape/program.h"

namespace pliant::shape {

Register Program::fresh(int64_t value) {
  initial_.push_back(value);
  return static_cast<Register>(initial_.size() - 1);
}

Register Program::emit(Kind kind, Register a, Register b, Register c) {
  return code_.emplace_back(Instruction{kind, fresh(0), a, b, c}).out;
}

Register Program::bind(Expr symbol) { return registers_[symbol] = fresh(0); }

bool Program::can_evaluate(Expr e) const {
  bool bound = true;
  for_each_symbol(e, [&](Expr symbol) { bound = bound && is_bound(symbol); });
  return bound;
}

Register Program::add(Expr e) {
  if (const auto it = registers_.find(e); it != registers_.end()) return it->second;
  if (e.is_constant()) return registers_[e] = fresh(e.hint());
  if (e.kind() == Kind::Symbol)
    throw std::logic_error(to_string(e) + " is used before it is known");
  const std::vector<Register> in = add(e.operands());
  Register out = in[0];
  if (e.kind() == Kind::Sum) {
    const std::vector<int64_t>& coefficients = e.term()->coefficients;
    out = add(coefficients.back());
    for (size_t i = 0; i < in.size(); ++i) out = emit(Kind::Sum, in[i], add(coefficients[i]), out);
  } else if (is_variadic(e.kind())) {
    for (size_t i = 1; i < in.size(); ++i) out = emit(e.kind(), out, in[i], out);
  } else {
    out = emit(e.kind(), in[0], in[in.size() / 2], in.back());
  }
  return registers_[e] = out;
}

std::vector<Register> Program::add(std::span<const Expr> list) {
  std::vector<Register> result;
  result.reserve(list.size());
  for (const Expr e : list) result.push_back(add(e));
  return result;
}

}  // namespace pliant::shape
