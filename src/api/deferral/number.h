// What `sym_size` gives a function whose ops are deferred.
#pragma once

#include "api/deferral/script.h"

namespace pliant::api {

struct Cell;

/// A number that remembers how it follows from the sizes of tensors, so that a script can compute
/// it again. Asking for its value computes those tensors.
class Number final : public c10::SymNodeImpl {
 public:
  using Node = c10::SymNode;
  using Type = shape::Type;
  struct Size {
    std::shared_ptr<Cell> cell;
    int64_t dim;
  };
  struct Arithmetic {
    Expr (*function)(Expr, Expr);
    c10::intrusive_ptr<Number> left, right;
  };
  using Formula = std::variant<Expr, Size, Arithmetic>;

  Number(Type type, Formula formula, int depth = 0)
      : type_(type), formula_(std::move(formula)), depth_(depth) {}

  /// That behind a symbolic argument, or null if it is a plain one.
  static c10::intrusive_ptr<Number> of(const c10::IValue& argument);

  [[nodiscard]] const Formula& formula() const { return formula_; }
  /// A constant.
  Expr value();

  bool is_int() override { return type_ == Type::Int; }
  bool is_bool() override { return type_ == Type::Bool; }
  bool is_float() override { return type_ == Type::Float; }
  Node add(const Node& other) override { return with(shape::operator+, other); }
  Node sub(const Node& other) override { return with(shape::operator-, other); }
  Node mul(const Node& other) override { return with(shape::operator*, other); }
  Node truediv(const Node& other) override;
  Node floordiv(const Node& other) override;
  Node mod(const Node& other) override;
  Node sym_min(const Node& other) override { return with(shape::min, other); }
  Node sym_max(const Node& other) override { return with(shape::max, other); }
  Node eq(const Node& other) override { return with(shape::eq, other, Type::Bool); }
  Node ne(const Node& other) override { return with(shape::ne, other, Type::Bool); }
  Node gt(const Node& other) override { return with(shape::gt, other, Type::Bool); }
  Node lt(const Node& other) override { return with(shape::lt, other, Type::Bool); }
  Node le(const Node& other) override { return with(shape::le, other, Type::Bool); }
  Node ge(const Node& other) override { return with(shape::ge, other, Type::Bool); }
  Node sym_or(const Node& other) override { return with(shape::operator||, other); }
  Node sym_and(const Node& other) override { return with(shape::operator&&, other); }
  Node sym_not() override { return eq(wrap_bool(false)); }
  Node neg() override { return mul(wrap_int(-1)); }
  Node pow(const Node& other) override;
  Node sym_float() override { return with(shape::operator*, wrap_float(1), Type::Float); }
  Node clone() override { return Node::reclaim_copy(this); }
  Node wrap_int(int64_t value) override { return constant(value); }
  Node wrap_float(double value) override { return constant(Expr::real(value)); }
  Node wrap_bool(bool value) override { return constant(Expr::boolean(value)); }

  int64_t int_() override { return value().hint(); }
  bool bool_() override { return value().is_true(); }
  int64_t guard_int(const char* /*file*/, int64_t /*line*/) override { return int_(); }
  bool guard_bool(const char* /*file*/, int64_t /*line*/) override { return bool_(); }
  double guard_float(const char* /*file*/, int64_t /*line*/) override {
    return value().real_hint();
  }
  /// Torch asks this only to skip an op, which is not worth ending a script for.
  bool statically_known_true(const char* /*file*/, int64_t /*line*/) override { return false; }
  bool has_hint() override { return true; }
  std::string str() override { return to_string(value()); }

 private:
  static c10::intrusive_ptr<Number> constant(Expr value) {
    return c10::make_intrusive<Number>(value.type(), value);
  }
  static c10::intrusive_ptr<Number> of(const Node& node);
  Node with(Expr (*function)(Expr, Expr), const Node& other, std::optional<Type> type = {});

  Type type_;
  Formula formula_;
  int depth_;
  std::optional<Expr> value_;
};

}  // namespace pliant::api
