// Our expressions behind torch's SymInt, SymFloat and SymBool.
#pragma once

#include "aten/torch.h"
#include "capture/record/facts.h"

namespace pliant::capture {

class Recorder;

/// What outlives a capture in the tensors and numbers that it made. Anywhere but inside their own
/// capture, those behave as the plain values that they had in the call captured.
struct Owner {
  std::shared_ptr<shape::Scope> scope;

  /// The recorder of this capture, if it is the one running on this thread.
  [[nodiscard]] Recorder* recorder() const;
};

class SizeNode final : public c10::SymNodeImpl {
 public:
  /// A hopeful condition is one that torch asks only to skip work: unless it is proved,
  /// `guard_or_false` denies it at no cost.
  SizeNode(std::shared_ptr<const Owner> owner, Expr expr, bool hopeful = false)
      : owner_(std::move(owner)), expr_(expr), hopeful_(hopeful) {}

  [[nodiscard]] Expr expr() const;
  [[nodiscard]] Recorder* recorder() const { return owner_->recorder(); }
  [[nodiscard]] c10::SymNode with(Expr e) const { return c10::make_intrusive<SizeNode>(owner_, e); }
  /// The constant that it is in this call, under a guard.
  [[nodiscard]] Expr specialize() const;

  using Node = c10::SymNode;
  bool is_int() override { return expr_.type() == shape::Type::Int; }
  bool is_bool() override { return expr_.type() == shape::Type::Bool; }
  bool is_float() override { return expr_.type() == shape::Type::Float; }
  Node add(const Node& other) override { return with(expr() + of(other)); }
  Node sub(const Node& other) override { return with(expr() - of(other)); }
  Node mul(const Node& other) override { return with(expr() * of(other)); }
  Node truediv(const Node& other) override {
    return with(float_op(shape::Kind::FloatDiv, {expr(), of(other)}));
  }
  Node pow(const Node& other) override {
    return with(float_op(shape::Kind::FloatPow, {expr(), of(other)}));
  }
  Node floordiv(const Node& other) override {
    return with(shape::floordiv(expr(), divisor(other)));
  }
  Node mod(const Node& other) override { return with(shape::mod(expr(), divisor(other))); }
  Node eq(const Node& other) override { return with(shape::eq(expr(), of(other))); }
  Node ne(const Node& other) override { return with(shape::ne(expr(), of(other))); }
  Node gt(const Node& other) override { return with(shape::gt(expr(), of(other))); }
  Node lt(const Node& other) override { return with(shape::lt(expr(), of(other))); }
  Node le(const Node& other) override { return with(shape::le(expr(), of(other))); }
  Node ge(const Node& other) override { return with(shape::ge(expr(), of(other))); }
  Node ceil() override { return with(float_op(shape::Kind::Ceil, {expr()})); }
  Node floor() override { return with(float_op(shape::Kind::Floor, {expr()})); }
  Node neg() override { return with(-expr()); }
  Node sym_min(const Node& other) override { return with(shape::min(expr(), of(other))); }
  Node sym_max(const Node& other) override { return with(shape::max(expr(), of(other))); }
  Node sym_or(const Node& other) override { return with(expr() || of(other)); }
  Node sym_and(const Node& other) override { return with(expr() && of(other)); }
  Node sym_not() override { return with(!expr()); }
  Node sym_ite(const Node& yes, const Node& no) override {
    return with(select(expr(), of(yes), of(no)));
  }
  Node clone() override { return with(expr()); }
  Node sym_float() override { return with(to_float(expr())); }
  Node wrap_int(int64_t value) override { return with(value); }
  Node wrap_float(double value) override { return with(Expr::real(value)); }
  Node wrap_bool(bool value) override { return with(Expr::boolean(value)); }

  int64_t int_() override { return specialize().hint(); }
  bool bool_() override;
  int64_t guard_int(const char* /*file*/, int64_t /*line*/) override { return int_(); }
  bool guard_bool(const char* /*file*/, int64_t /*line*/) override { return bool_(); }
  double guard_float(const char* /*file*/, int64_t /*line*/) override {
    return specialize().real_hint();
  }
  bool guard_or_false(const char* /*file*/, int64_t /*line*/) override { return guard_or(false); }
  bool guard_or_true(const char* /*file*/, int64_t /*line*/) override { return guard_or(true); }
  bool statically_known_true(const char* /*file*/, int64_t /*line*/) override {
    return expr().is_true();
  }
  bool expect_true(const char* file, int64_t line) override;
  bool has_hint() override { return true; }
  std::optional<int64_t> maybe_as_int() override;
  std::string str() override { return to_string(expr()); }

 private:
  [[nodiscard]] Expr of(const Node& other) const;
  [[nodiscard]] Expr divisor(const Node& other) const;
  bool guard_or(bool otherwise);

  std::shared_ptr<const Owner> owner_;
  Expr expr_;
  bool hopeful_;
};

}  // namespace pliant::capture
