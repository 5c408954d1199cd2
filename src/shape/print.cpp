// Expressions as Python would write them.
#include <algorithm>
#include <array>
#include <charconv>

#include "shape/polynomial.h"
#include "shape/scope.h"

namespace pliant::shape {
namespace {

// Terms are shared, so an expression can be exponentially long. Each function here takes the room
// that is left, in operands.
constexpr size_t kRoom = 256;

std::string print(Expr e, size_t& room);

std::string constant(Expr e) {
  if (e.type() == Type::Bool) return e.is_true() ? "True" : "False";
  if (e.type() == Type::Int) return std::to_string(e.hint());
  std::array<char, 32> buffer{};
  const std::string text(buffer.data(),
                         std::to_chars(buffer.begin(), buffer.end(), e.real_hint()).ptr);
  return text.find_first_of(".ein") == std::string::npos ? text + ".0" : text;
}

/// Distinct terms get distinct texts, so graphs can be told apart by theirs.
std::string abbreviation(Expr e) {
  std::array<char, 16> digits{};
  char* const end = std::to_chars(digits.begin(), digits.end(), e.hash() >> 32, 16).ptr;
  return "<" + std::string(digits.data(), end) + ">";
}

/// As the operand of an infix operator.
std::string nested(Expr e, size_t& room) {
  static constexpr std::array kInfix = {
      Kind::Sum,      Kind::Product,  Kind::FloorDiv, Kind::Mod,      Kind::And,     Kind::Or,
      Kind::FloatAdd, Kind::FloatSub, Kind::FloatMul, Kind::FloatDiv, Kind::FloatPow};
  const std::string text = print(e, room);
  return std::ranges::find(kInfix, e.kind()) != kInfix.end() ? "(" + text + ")" : text;
}

std::string sum(Polynomial polynomial, size_t& room) {
  std::ranges::sort(polynomial.terms, {}, [](const auto& term) {
    return std::pair(term.second < 0, term.first.term()->newest_symbol);
  });
  std::string text;
  const auto append = [&](int64_t coefficient, const std::string& monomial) {
    std::string digits = std::to_string(coefficient).substr(coefficient < 0 ? 1 : 0);
    if (!monomial.empty()) digits = digits == "1" ? "" : digits + " * ";
    if (!text.empty()) text += coefficient < 0 ? " - " : " + ";
    text += (text.empty() && coefficient < 0 ? "-" : "") + digits + monomial;
  };
  for (const auto& [monomial, coefficient] : polynomial.terms) {
    const bool bare = coefficient == 1 || monomial.kind() == Kind::Product;
    append(coefficient, bare ? print(monomial, room) : nested(monomial, room));
  }
  if (polynomial.constant != 0 || text.empty()) append(polynomial.constant, "");
  return text;
}

/// `e ? 0`, with the negative terms and the constant moved to the right.
std::string comparison(Expr e, const std::string& relation, size_t& room) {
  const Polynomial whole = Polynomial::of(e);
  if (whole.terms.size() > room) return abbreviation(e) + relation + "0";
  room -= whole.terms.size();
  Polynomial left;
  Polynomial right;
  for (const auto& [monomial, coefficient] : whole.terms) {
    (coefficient > 0 ? left : right).terms.emplace_back(monomial, std::abs(coefficient));
  }
  if (left.terms.empty() || whole.constant == Range::kLowest) {
    left.constant = whole.constant;
    return sum(right, room) + (relation == " >= " ? " <= " : relation) + sum(left, room);
  }
  right.constant = -whole.constant;
  return sum(left, room) + relation + sum(right, room);
}

std::string print(Expr e, size_t& room) {
  if (e.is_constant()) return constant(e);
  if (e.kind() == Kind::Symbol) return e.term()->scope->symbol(e).name;
  const auto operands = e.operands();
  if (operands.size() > room) return abbreviation(e);
  room -= operands.size();
  const auto infix = [&](const char* separator) {
    std::string text;
    for (const Expr x : operands) text += (text.empty() ? "" : separator) + nested(x, room);
    return text;
  };
  const auto call = [&](const std::string& name) {
    std::string text;
    for (const Expr x : operands) text += (text.empty() ? "" : ", ") + print(x, room);
    return name + "(" + text + ")";
  };
  switch (e.kind()) {
    case Kind::Sum: return sum(Polynomial::of(e), room);
    case Kind::Product:
    case Kind::FloatMul: return infix(" * ");
    case Kind::FloorDiv: return infix(" // ");
    case Kind::Mod: return infix(" % ");
    case Kind::Min: return call("min");
    case Kind::Max: return call("max");
    case Kind::Broadcast: return call("broadcast");
    case Kind::Select: return call("select");
    case Kind::IsZero: return comparison(operands[0], " == ", room);
    case Kind::NonNegative: return comparison(operands[0], " >= ", room);
    case Kind::Not:
      if (operands[0].kind() != Kind::IsZero) return call("not ");
      return comparison(operands[0].operands()[0], " != ", room);
    case Kind::And: return infix(" and ");
    case Kind::Or: return infix(" or ");
    case Kind::FloatEqual: return infix(" == ");
    case Kind::FloatLess: return infix(" < ");
    case Kind::FloatLessEqual: return infix(" <= ");
    case Kind::ToFloat: return call("float");
    case Kind::FloatAdd: return infix(" + ");
    case Kind::FloatSub: return infix(" - ");
    case Kind::FloatDiv: return infix(" / ");
    case Kind::FloatPow: return infix(" ** ");
    case Kind::FloatNeg: return call("-");
    case Kind::FloatAbs: return call("abs");
    case Kind::FloatSqrt: return call("sqrt");
    case Kind::FloatLog: return call("log");
    case Kind::FloatExp: return call("exp");
    case Kind::FloatSin: return call("sin");
    case Kind::FloatCos: return call("cos");
    case Kind::Floor: return call("floor");
    case Kind::Ceil: return call("ceil");
    case Kind::Trunc: return call("int");
    default: return call("round");
  }
}

}  // namespace

std::string to_string(Expr e) {
  size_t room = kRoom;
  return print(e, room);
}

std::string to_string(std::span<const Expr> list) {
  std::string text;
  for (const Expr e : list) text += (text.empty() ? "" : ", ") + to_string(e);
  return "[" + text + "]";
}

}  // namespace pliant::shape
