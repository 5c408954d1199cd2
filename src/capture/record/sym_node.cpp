#include "capture/record/sym_node.h"

#include "capture/record/recorder.h"

namespace pliant::capture {

Recorder* Owner::recorder() const {
  Recorder* current = Recorder::current();
  return current != nullptr && current->owner().get() == this ? current : nullptr;
}

Expr SizeNode::expr() const {
  return recorder() != nullptr ? owner_->scope->simplify(expr_)
                               : Expr::constant(expr_.type(), expr_.hint());
}

Expr SizeNode::of(const Node& other) const {
  if (Recorder* recorder = this->recorder()) return recorder->expr_of(other);
  if (other->is_float()) return Expr::real(other->guard_float(__FILE__, __LINE__));
  return other->is_bool() ? Expr::boolean(other->bool_())
                          : Expr(other->guard_int(__FILE__, __LINE__));
}

Expr SizeNode::divisor(const Node& other) const {
  const Expr e = of(other);
  const Expr zero = shape::eq(e, 0);
  TORCH_CHECK(!SizeNode(owner_, zero).bool_(), "a size is divided by zero");
  return e;
}

Expr SizeNode::specialize() const {
  const Expr e = expr();
  return e.is_constant() ? e : recorder()->facts().specialize(e);
}

bool SizeNode::bool_() {
  const Expr e = expr();
  return e.is_constant() ? e.is_true() : recorder()->facts().guard(e);
}

bool SizeNode::guard_or(bool otherwise) {
  const Expr e = expr();
  if (e.is_constant()) return e.is_true();
  // Torch offers a default that is right for any size, apart from the rank and the aliasing of the
  // result, and from broadcasting. None of those can change or be seen inside a backward.
  const Facts& facts = recorder()->facts();
  const bool is_free = facts.in_backward() && !(facts.is_distributed && facts.can_guard(e));
  return hopeful_ || is_free ? otherwise : bool_();
}

bool SizeNode::expect_true(const char* /*file*/, int64_t /*line*/) {
  const Expr e = expr();
  if (e.is_constant() || e.hint() == 0) return bool_();
  recorder()->facts().require(e);
  return true;
}

std::optional<int64_t> SizeNode::maybe_as_int() {
  const Expr e = expr();
  return e.is_constant() && is_int() ? std::optional(e.hint()) : std::nullopt;
}

}  // namespace pliant::capture
