#include "api/deferral/number.h"

#include "api/deferral/stand_in.h"
#include "capture/record/recorder.h"

namespace pliant::api {
namespace {

using shape::Kind;

Expr as_divisor(Expr e) {
  const Expr is_zero = shape::eq(e, 0);
  TORCH_CHECK(!(is_zero.is_constant() ? is_zero.is_true()
                                      : capture::Recorder::current()->facts().guard(is_zero)),
              "a size is divided by zero");
  return e;
}

}  // namespace

c10::intrusive_ptr<Number> Number::of(const Node& node) {
  if (auto* ours = dynamic_cast<Number*>(node.get()))
    return c10::intrusive_ptr<Number>::reclaim_copy(ours);
  if (node->is_float()) return constant(Expr::real(node->guard_float(__FILE__, __LINE__)));
  return constant(node->is_bool() ? Expr::boolean(node->bool_()) : Expr(node->int_()));
}

c10::intrusive_ptr<Number> Number::of(const c10::IValue& argument) {
  if (argument.isSymInt()) return of(argument.toSymInt().toSymNode());
  if (argument.isSymFloat()) return of(argument.toSymFloat().toSymNodeImpl());
  if (argument.isSymBool()) return constant(of(argument.toSymBool().toSymNodeImpl())->value());
  return {};
}

Expr Number::value() {
  if (!value_) {
    value_ =
        std::visit(ir::Overloaded{[](Expr constant) { return constant; },
                                  [](const Size& size) { return Expr(size.cell->size(size.dim)); },
                                  [](const Arithmetic& step) {
                                    return step.function(step.left->value(), step.right->value());
                                  }},
                   formula_);
  }
  return *value_;
}

c10::SymNode Number::with(Expr (*function)(Expr, Expr), const Node& other,
                          std::optional<Type> type) {
  constexpr int kMaxDepth = 1000;  // formulas are followed by recursion
  c10::intrusive_ptr<Number> right = of(other);
  const int depth = std::max(depth_, right->depth_) + 1;
  const auto result = c10::make_intrusive<Number>(
      type.value_or(type_),
      Arithmetic{function, c10::intrusive_ptr<Number>::reclaim_copy(this), std::move(right)},
      depth);
  return depth < kMaxDepth ? result : constant(result->value());
}

c10::SymNode Number::truediv(const Node& other) {
  return with([](Expr a, Expr b) { return float_op(Kind::FloatDiv, {a, b}); }, other, Type::Float);
}

c10::SymNode Number::pow(const Node& other) {
  return with([](Expr a, Expr b) { return float_op(Kind::FloatPow, {a, b}); }, other, Type::Float);
}

c10::SymNode Number::floordiv(const Node& other) {
  return with([](Expr a, Expr b) { return shape::floordiv(a, as_divisor(b)); }, other);
}

c10::SymNode Number::mod(const Node& other) {
  return with([](Expr a, Expr b) { return shape::mod(a, as_divisor(b)); }, other);
}

}  // namespace pliant::api
