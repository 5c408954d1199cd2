// Adds nodes to a graph in the notation of arithmetic, so that a rule reads like its formula.
#pragma once

#include "capture/record/unit_strides.h"

namespace pliant::capture {

using ir::DType;
using ir::PointOp;

class Builder;

/// A value of the graph being built.
struct Val {
  Builder* builder = nullptr;
  ir::ValueId id = ir::kNoValue;

  [[nodiscard]] DType dtype() const;
  [[nodiscard]] Sizes sizes() const;
  [[nodiscard]] size_t rank() const;
  [[nodiscard]] ir::Device device() const;
  [[nodiscard]] bool is_on_gpu() const { return device() == ir::Device::Gpu; }
  [[nodiscard]] Val to(DType dtype) const;
  /// A number with this value's dtype and no dimensions.
  [[nodiscard]] Val like(Expr number) const;
  [[nodiscard]] Val like(double number) const { return like(Expr::real(number)); }
};

class Builder {
 public:
  explicit Builder(const std::function<std::string()>& where)
      : facts_(graph_, where), where_(where) {}
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  ir::Graph& graph() { return graph_; }
  Facts& facts() { return facts_; }
  UnitStrides& unit_strides() { return unit_strides_; }
  [[nodiscard]] std::string where() const { return where_(); }
  /// The strides that a value has in eager, or would have.
  [[nodiscard]] const ir::Affine& layout(Val x) const { return layouts_[x.id]; }
  [[nodiscard]] ir::Order order(Val x) const {
    return ir::pointwise_order(x.sizes(), {layout(x).strides});
  }

  /// The result is on the GPU if any operand is, and the others are brought there.
  Val add(ir::Op op, std::vector<Val> operands, DType dtype, Sizes sizes, ir::Order order = {});
  /// A node whose results come from outside the plan.
  std::vector<Val> add_external(ir::Op op, const std::vector<Val>& operands,
                                std::vector<ir::Value> results);

  /// What is made from numbers alone starts on the CPU, and this makes it again on the GPU.
  /// Declines to move any other value.
  Val on(ir::Device device, Val x);

  Val fill(Expr value, DType dtype, Sizes sizes = {}, ir::Order order = {});
  /// The coordinate along one dimension.
  Val iota(const Sizes& sizes, size_t dim);
  /// The operands are broadcast against each other.
  Val map(PointOp op, std::vector<Val> operands);
  /// In memory of its own, with this dtype and order.
  Val copy(Val x, DType dtype, ir::Order order);
  Val view(Val x, ir::IndexMap map, Sizes sizes);
  Val reshape(Val x, Sizes sizes);
  /// The caller has checked that it broadcasts.
  Val expand(Val x, const Sizes& sizes);
  /// Keeps the dimensions. The result has an accumulator's dtype: on the CPU, sums and products are
  /// widest.
  Val reduce(PointOp op, Val x, const std::vector<int>& dims);
  /// Sums over whatever broadcasting `sizes` to those of `x` repeats, as decided at run time.
  Val sum_to(Val x, const Sizes& sizes);
  Val write(Val base, Val target, Val value);

  /// The one element of `x`, as a new symbol unless it is known.
  Expr read_number(Val x, int64_t hint, const std::string& name);

  /// How many of each there were at some point.
  struct Mark {
    size_t nodes, checks, symbols, failures;
  };
  [[nodiscard]] Mark mark() const;
  /// Whether any node from this position on draws random numbers.
  [[nodiscard]] bool draws_since(size_t position) const;
  /// Nothing that was computed since will be used. Library calls would run all the same, so they
  /// are removed, unless what was learnt from them bears on the rest.
  void abandon_since(const Mark& mark);

  /// Counts the nodes that bind symbols, which gives each its origin.
  int next_producer() { return producers_++; }

  /// Eager raises if any element is true. Until that is tested, later nodes must be safe anyway.
  void fail_if_any(Val condition);
  /// Adds the tests so far. They come as late as they can, where they keep no kernels apart. On a
  /// GPU they are an assertion, as in eager, so the host does not wait for them.
  void test_failures();

 private:
  Val remake_on_gpu(Val x, int& budget);
  void assert_none(std::span<const std::pair<Val, std::string>> failures);

  ir::Graph graph_;
  Facts facts_;
  UnitStrides unit_strides_;
  std::function<std::string()> where_;
  std::vector<ir::Affine> layouts_;  // by value
  int producers_ = 0;
  std::vector<std::pair<Val, std::string>> failures_;
};

inline Val apply(PointOp op, std::vector<Val> operands) {
  return operands[0].builder->map(op, std::move(operands));
}
inline Val where(Val condition, Val yes, Val no) {
  return apply(PointOp::Select, {condition, yes, no});
}
inline Val operator-(Val a) { return apply(PointOp::Neg, {a}); }
inline Val operator~(Val a) { return apply(PointOp::Not, {a}); }

#define PLIANT_BINARY(function, op, first, second)                                  \
  inline Val function(Val a, Val b) { return apply(PointOp::op, {first, second}); } \
  inline Val function(Val a, double b) { return function(a, a.like(b)); }           \
  inline Val function(double a, Val b) { return function(b.like(a), b); }
PLIANT_BINARY(operator+, Add, a, b)
PLIANT_BINARY(operator-, Sub, a, b)
PLIANT_BINARY(operator*, Mul, a, b)
PLIANT_BINARY(operator/, Div, a, b)
PLIANT_BINARY(operator%, Rem, a, b)
PLIANT_BINARY(operator&, And, a, b)
PLIANT_BINARY(operator|, Or, a, b)
PLIANT_BINARY(operator^, Xor, a, b)
PLIANT_BINARY(operator==, Eq, a, b)
PLIANT_BINARY(operator!=, Ne, a, b)
PLIANT_BINARY(operator<, Lt, a, b)
PLIANT_BINARY(operator<=, Le, a, b)
PLIANT_BINARY(operator>, Lt, b, a)
PLIANT_BINARY(operator>=, Le, b, a)
PLIANT_BINARY(minimum, Min, a, b)
PLIANT_BINARY(maximum, Max, a, b)
#undef PLIANT_BINARY

inline Val abs(Val x) { return apply(PointOp::Abs, {x}); }
inline Val exp(Val x) { return apply(PointOp::Exp, {x}); }
inline Val log(Val x) { return apply(PointOp::Log, {x}); }
inline Val sqrt(Val x) { return apply(PointOp::Sqrt, {x}); }
inline Val is_nan(Val x) { return apply(PointOp::Ne, {x, x}); }

}  // namespace pliant::capture
