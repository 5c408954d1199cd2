// Ops that work element by element. Each is written in the type that eager computes it in, and
// rounds once, at the end. Where eager rounds half precision at each step, the rule declines it.
#include <numbers>

#include "capture/rules/rules.h"

namespace pliant::capture {
namespace {

/// The operands of a pointwise call, broadcast and promoted.
class Operands {
 public:
  Operands(OpCall& call, DType common) : call(call), common_(common) {
    if (call.is_in_place()) sizes_ = call.value(0).sizes();
    for (size_t i = 0; i < call.arguments().size(); ++i) {
      // Eager checks a parameter against the dtype, but wraps an operand in a tensor as it is.
      const std::string& name = call.op.schema().arguments()[i].name();
      if (call.is_symbolic(i) && name != "self" && name != "other")
        std::ignore = call.fitting(i, common);
      if (!call.has(i) || call.is_number(i)) continue;
      const Sizes& sizes = call.traced(i).window().sizes;
      if (call.is_in_place()) {
        call.facts.require_broadcasts_to(sizes, sizes_);
      } else {
        sizes_ = call.facts.broadcast(sizes_, sizes);
      }
    }
  }

  OpCall& call;

  [[nodiscard]] DType dtype() const { return common_; }
  [[nodiscard]] bool is_real() const { return is_float(common_); }
  /// In its own dtype.
  [[nodiscard]] Val raw(size_t i) const {
    const Val x = call.value(i);
    return x.rank() == 0 ? x : call.builder.expand(x, sizes_);
  }
  /// Rounded to the common dtype, and then widened to the type that eager computes in.
  Val operator[](size_t i) const { return raw(i).to(common_).to(math_type(common_)); }
  /// A number that is not rounded to half precision first.
  [[nodiscard]] Val factor(size_t i) const {
    const bool is_kept =
        is_on_gpu() ? is_from_host(i) : call.is_number(i) || call.value(i).rank() == 0;
    return is_kept ? raw(i).to(math_type(common_)) : (*this)[i];
  }
  /// An operand of a sum or a product. A CPU rounds a number first, and a GPU does not.
  [[nodiscard]] Val term(size_t i) const { return is_on_gpu() ? factor(i) : (*this)[i]; }
  [[nodiscard]] bool is_on_gpu() const { return call.device() == ir::Device::Gpu; }
  [[nodiscard]] bool is_from_host(size_t i) const {
    return call.is_number(i) || call.tensor(i).is_cpu();
  }
  [[nodiscard]] bool is(size_t i, double value) const {
    const Expr e = call.number(i);
    return e.is_constant() && to_float(e).real_hint() == value;
  }

  void yield(Val result, bool reversed = false) const {
    std::vector<const Window*> windows;
    for (size_t i = 0; i < call.arguments().size(); ++i) {
      if (call.has(i) && !call.is_number(i)) windows.push_back(&call.traced(i).window());
    }
    if (reversed) std::ranges::reverse(windows);
    std::vector<Sizes> strides;
    for (const Window* window : windows) strides.push_back(strides_of(*window));
    ir::Order order = ir::pointwise_order(sizes_, strides);
    if (!call.is_in_place() &&
        !std::ranges::all_of(strides, [&](const Sizes& own) { return follows(own, order); })) {
      for (size_t k = 0; k < windows.size(); ++k) guard_broadcasting(windows[k]->sizes, strides[k]);
      order = ir::pointwise_order(sizes_, strides);
    }
    call.yield(call.builder.expand(result, sizes_), order);
  }

 private:
  [[nodiscard]] Sizes strides_of(const Window& window) const {
    return compose(window.layout, ir::broadcast_map(call.facts.simplify(window.sizes),
                                                    call.facts.simplify(sizes_)))
        .strides;
  }

  /// Whether an operand would give this order whichever of the others broadcast.
  [[nodiscard]] bool follows(const Sizes& strides, const ir::Order& order) const {
    return order == ir::contiguous_order(order.size()) &&
           ir::pointwise_order(sizes_, {strides}) == order;
  }

  /// When operands differ in layout, the result's depends on which of them broadcast.
  void guard_broadcasting(const Sizes& own, Sizes& strides) const {
    for (size_t d = 0, i = sizes_.size() - own.size(); d < own.size(); ++d, ++i) {
      const Expr expanded = ne(sizes_[i], 1) && ir::is_broadcast(strides[i]);
      if (!call.facts.guard_layout(eq(own[d], sizes_[i])) || call.facts.guard_layout(expanded))
        strides[i] = 0;
    }
  }

  DType common_;
  Sizes sizes_;
};

using X = const Operands&;
using Formula = std::function<Val(X)>;

/// The dtype that the first two operands promote to.
DType promoted(const OpCall& call) {
  at::native::ResultTypeState state;
  for (size_t i = 0; i < 2 && i < call.arguments().size(); ++i) {
    if (!call.has(i)) continue;
    if (call.is_number(i)) {
      state =
          at::native::update_result_type_state(aten::to_scalar(call.number(i).type(), 0), state);
    } else {
      state = at::native::update_result_type_state(call.traced(i).example(), state);
    }
  }
  const auto dtype = aten::from_torch(at::native::result_type(state));
  if (!dtype) throw Decline();
  return *dtype;
}

/// The dtype of the arithmetic. That is the result's, unless the result is an operand too.
DType arithmetic_type(const OpCall& call) {
  DType dtype = call.dtype();
  if (!call.is_in_place()) return dtype;
  for (size_t i = 1; i < call.arguments().size(); ++i) {
    if (!call.has(i) || call.is_number(i) || call.value(i).dtype() == dtype ||
        call.name() == "masked_fill")
      continue;
    if (i > 1) throw Decline();
    dtype = promoted(call);
  }
  return dtype;
}

Val scaled_sum(X x, Val a, size_t b, bool negate) {
  if (x.is(2, 1)) return negate ? a - x.term(b) : a + x.term(b);
  const Val alpha = negate ? -x.term(2) : x.term(2);
  return x.is_real() ? apply(PointOp::Fma, {x.term(b), alpha, a}) : a + alpha * x[b];
}

/// Eager raises for an integer divisor of zero, but on a GPU it gives what the hardware does.
Val divisor(X x) {
  const Val b = x[1];
  if (x.is_real()) return b;
  if (x.dtype() == DType::Bool) throw Decline();
  if (x.call.is_number(1) && (x.dtype() == DType::I64 || x.call.number(1).is_constant())) {
    x.call.facts.require(ne(x.call.number(1), 0));
  } else if (x.is_on_gpu()) {
    throw Decline();
  } else {
    x.call.builder.fail_if_any(b == 0);
  }
  return b;
}

/// Whether a truncated remainder is on the wrong side of zero for floor division.
Val rounds_up(Val remainder, Val b) { return (remainder != 0) & ((remainder < 0) != (b < 0)); }

Val floor_divide(X x) {
  if (is_half(x.dtype())) throw Decline();
  const Val a = x[0];
  const Val b = divisor(x);
  const Val rest = a % b;
  if (!x.is_real()) return a / b - rounds_up(rest, b).to(a.dtype());
  // As Python does it: the quotient of what is left is whole, but for rounding.
  const Val nearly = (a - rest) / b - rounds_up(rest, b).to(a.dtype());
  const Val below = apply(PointOp::Floor, {nearly});
  const Val whole = where(nearly - below > 0.5, below + 1, below);
  return where(b == 0, a / b,
               where(nearly == 0, apply(PointOp::CopySign, {a.like(0), a / b}), whole));
}

Val divide(X x) {
  // A GPU multiplies by the reciprocal of a number, so that 41 / 41 is under 1.
  const bool inverts = x.is_on_gpu() && x.is_from_host(1);
  if (!x.call.has(2))
    return inverts ? x[0] * (1 / x.raw(1).to(DType::F64)).to(math_type(x.dtype()))
                   : x.term(0) / x.factor(1);
  if (x.call[2].toStringView() == "floor") return floor_divide(x);
  if (is_half(x.dtype())) throw Decline();
  if (!x.is_real()) return x[0] / divisor(x);
  return apply(PointOp::Trunc, {inverts ? x[0] * (1 / x[1]) : x[0] / x[1]});
}

Val power(X x) {
  if (x.dtype() == DType::Bool) throw Decline();
  if (x.call[1].isTensor()) {
    if (!x.is_real()) throw Decline();
    return apply(PointOp::Pow, {x[0], x[1]});
  }
  const Val a = x[0];
  if (x.is(1, 1)) return a;
  if (x.is(1, 2)) return a * a;
  if (x.is(1, 3)) return a * a * a;
  // Eager has a formula of its own for each of these exponents, which a variable one might be.
  if (!x.is_real() || !x.call.number(1).is_constant() || is_half(x.dtype())) throw Decline();
  if (x.is(1, 0.5)) return sqrt(a);
  if (x.is(1, -0.5)) return 1 / sqrt(a);
  if (x.is(1, -1)) return 1 / a;
  if (x.is(1, -2)) return 1 / (a * a);
  return apply(PointOp::Pow, {a, x[1]});
}

Val clamp(X x, int low, int high) {
  Val result = x[0];
  if (low >= 0 && x.call.has(low)) result = maximum(result, x[low]);
  if (high >= 0 && x.call.has(high)) result = minimum(result, x[high]);
  return result;
}

Val sigmoid(Val a) { return 1 / (1 + exp(-a)); }
Val tanh(Val a) { return apply(PointOp::Tanh, {a}); }
Val normal_cdf(Val a) { return 0.5 * (1 + apply(PointOp::Erf, {a * (1 / std::numbers::sqrt2)})); }
Val softplus(Val a) { return apply(PointOp::Log1p, {exp(a)}); }
Val relu6_of_shifted(Val a) { return minimum(maximum(a + 3, 0), 6); }

// The tanh form of GELU is x (1 + tanh(u)) / 2, which is x sigmoid(2 u).
constexpr double kGeluScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;
Val gelu_gate(Val a) { return sigmoid(kGeluScale * (a + kGeluCubic * (a * a * a))); }

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// It is in oneDNN's kernel on some processors, which gets the contiguous tensors of several
/// elements.
bool gelu_of_infinity_is_nan(X x) {
  bool is_nan = false;
  run_for_real(x.call.recorder, [&] {
    const at::Tensor probe = at::full({2}, kInfinity, x.call.example().options());
    is_nan = at::gelu(probe).isnan().any().item<bool>();
  });
  return is_nan;
}

Val gelu(X x) {
  const Val a = x[0];
  if (x.call[1].toStringView() == "tanh") return a * gelu_gate(a);
  if (!gelu_of_infinity_is_nan(x)) return a * normal_cdf(a);
  const Window& window = x.call.traced(0).window();
  const Expr by_onednn = gt(product(window.sizes), 1) &&
                         is_packed(window.layout, window.sizes, ir::contiguous_order(a.rank()));
  const Expr limit = select(by_onednn, Expr::real(std::nan("")), Expr::real(kInfinity));
  return where(a == a.like(kInfinity), a.like(limit), a * normal_cdf(a));
}

Val gelu_backward(X x) {
  const Val a = x[1];
  if (x.call[2].toStringView() != "tanh") {
    return x[0] * (normal_cdf(a) +
                   a * (exp(-0.5 * (a * a)) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2)));
  }
  const Val gate = gelu_gate(a);
  return x[0] * (gate + a * (gate * (1 - gate)) * (kGeluScale * (1 + 3 * kGeluCubic * (a * a))));
}

Val leaky_relu_backward(X x) {
  const bool has_only_result = x.call[3].toBool();  // whose sign must then be the input's
  if (has_only_result) x.call.facts.require(!lt(x.call.number(2), 0));
  return where(x[1] > 0, x[0], x[0] * x.factor(2));
}

Val lerp(X x) {
  const Val weight = x.call.is_number(2) ? x.factor(2) : x[2];
  const Val near_start = abs(weight) < 0.5;
  return apply(PointOp::Fma,
               {where(near_start, weight, weight - 1), x[1] - x[0], where(near_start, x[0], x[1])});
}

Val nan_to_num(X x) {
  if (!x.is_real()) return x[0];
  if (is_half(x.dtype())) throw Decline();
  const double largest = x.dtype() == DType::F32 ? std::numeric_limits<float>::max()
                                                 : std::numeric_limits<double>::max();
  const auto given = [&](size_t i, double otherwise) {
    return x.call.has(i) ? x.factor(i) : x[0].like(otherwise);
  };
  return where(is_nan(x[0]), given(1, 0),
               where(x[0] == INFINITY, given(2, largest),
                     where(x[0] == -INFINITY, given(3, -largest), x[0])));
}

Val sign(X x) {
  return x.dtype() == DType::Bool ? x[0]
                                  : (x[0] > 0).to(x[0].dtype()) - (x[0] < 0).to(x[0].dtype());
}

std::unordered_map<std::string, Formula> arithmetic() {
  // clang-format off
  std::unordered_map<std::string, Formula> formulas = {
      {"add", [](X x) { return scaled_sum(x, x.term(0), 1, false); }},
      {"sub", [](X x) { return scaled_sum(x, x.term(0), 1, true); }},
      {"rsub", [](X x) { return scaled_sum(x, x.term(1), 0, true); }},
      {"mul", [](X x) { return x.term(0) * x.factor(1); }},
      {"div", divide},
      {"floor_divide", floor_divide},
      {"fmod", [](X x) { return x[0] % divisor(x); }},
      {"remainder", [](X x) { const Val rest = x[0] % divisor(x); return where(rounds_up(rest, x[1]), rest + x[1], rest); }},
      {"pow", power},
      {"addcmul", [](X x) { return x[0] + x.factor(3) * x[1] * x[2]; }},
      {"addcdiv", [](X x) { return x[0] + x.factor(3) * x[1] / x[2]; }},
      {"lerp", lerp},
      {"sign", sign},
      {"sgn", sign},
      {"reciprocal", [](X x) { return 1 / x[0]; }},
      {"rsqrt", [](X x) { return 1 / sqrt(x[0]); }},
      {"frac", [](X x) { return x[0] - apply(PointOp::Trunc, {x[0]}); }},
      {"clamp", [](X x) { return clamp(x, 1, 2); }},
      {"clamp_min", [](X x) { return clamp(x, 1, -1); }},
      {"clamp_max", [](X x) { return clamp(x, -1, 1); }},
      {"hardtanh", [](X x) { return clamp(x, 1, 2); }},
      {"where.self", [](X x) { return where(x.raw(0).to(DType::Bool), x[1], x[2]); }},
      {"relu", [](X x) { return maximum(x[0], 0); }},
      {"threshold", [](X x) { return where(x[0] <= x.factor(1), x[2], x[0]); }},
      {"leaky_relu", [](X x) { return where(x[0] > 0, x[0], x[0] * x.factor(1)); }},
      {"elu", [](X x) { return where(x[0] < 0, apply(PointOp::Expm1, {x[0] * x.factor(3)}) * (x.factor(1) * x.factor(2)), x[0] * x.factor(2)); }},
      {"softplus", [](X x) { const Val z = x[0] * x.factor(1); return where(z > x.factor(2), x[0], softplus(z) / x.factor(1)); }},
      {"mish", [](X x) { return x[0] * tanh(softplus(x[0])); }},
      {"sigmoid", [](X x) { return sigmoid(x[0]); }},
      {"silu", [](X x) { return x[0] / (1 + exp(-x[0])); }},
      {"hardsigmoid", [](X x) { return relu6_of_shifted(x[0]) / 6; }},
      {"hardswish", [](X x) { return x[0] * relu6_of_shifted(x[0]) / 6; }},
      {"hardshrink", [](X x) { return where(abs(x[0]) <= x[1], x[0].like(0), x[0]); }},
      {"deg2rad", [](X x) { return x[0] * (std::numbers::pi / 180); }},
      {"rad2deg", [](X x) { return x[0] * (180 / std::numbers::pi); }},
      {"xlogy.Tensor", [](X x) { return where((x[0] == 0) & ~is_nan(x[1]), x[0].like(0), x[0] * log(x[1])); }},
      {"nan_to_num", nan_to_num},
      {"gelu", gelu},
      {"gelu_backward", gelu_backward},
      {"native_dropout_backward", [](X x) { return x[0] * x[1] * x.factor(2); }},
      {"threshold_backward", [](X x) { return where(x[1] <= x.factor(2), x[0].like(0), x[0]); }},
      {"leaky_relu_backward", leaky_relu_backward},
      {"hardshrink_backward", [](X x) { return where(abs(x[1]) <= x[2], x[0].like(0), x[0]); }},
      {"hardtanh_backward", [](X x) { return where((x[1] <= x.factor(2)) | (x[1] >= x.factor(3)), x[0].like(0), x[0]); }},
      {"softplus_backward", [](X x) { const Val z = x[1] * x.factor(2); return where(z > x.factor(3), x[0], x[0] * sigmoid(z)); }},
      {"sigmoid_backward", [](X x) { return x[0] * (1 - x[1]) * x[1]; }},
      {"tanh_backward", [](X x) { return x[0] * (1 - x[1] * x[1]); }},
      {"silu_backward", [](X x) { const Val s = sigmoid(x[1]); return x[0] * s * (1 + x[1] * (1 - s)); }},
  };
  // clang-format on
  const auto direct = [&](const std::string& name, PointOp op) {
    formulas[name] = [op](X x) {
      if (info(op).signature == ir::Signature::Rounding && !x.is_real()) return x[0];
      return info(op).arity == 1 ? apply(op, {x[0]}) : apply(op, {x[0], x[1]});
    };
  };
  using enum PointOp;
  for (const PointOp op : {Neg,  Abs,  Floor, Ceil,  Trunc, Sqrt,  CopySign, Exp,  Exp2,  Expm1,
                           Log,  Log2, Log10, Log1p, Sin,   Cos,   Tan,      Asin, Acos,  Atan,
                           Sinh, Cosh, Tanh,  Asinh, Acosh, Atanh, Erf,      Erfc, Atan2, Hypot}) {
    direct(std::string(info(op).name), op);
  }
  for (const PointOp op : {Not, And, Or, Xor}) direct("bitwise_" + std::string(info(op).name), op);
  for (const char* name : {"bitwise_left_shift", "__lshift__"}) direct(name, Shl);
  for (const char* name : {"bitwise_right_shift", "__rshift__"}) direct(name, Shr);
  direct("round.", Round);
  direct("minimum", Min);
  direct("maximum", Max);
  return formulas;
}

/// After promotion, which may round an operand with no dimensions to zero.
Val truth(X x, size_t i) { return x[i].to(DType::Bool); }

std::unordered_map<std::string, Formula> predicates() {
  return {
      {"eq", [](X x) { return x[0] == x[1]; }},
      {"ne", [](X x) { return x[0] != x[1]; }},
      {"lt", [](X x) { return x[0] < x[1]; }},
      {"le", [](X x) { return x[0] <= x[1]; }},
      {"gt", [](X x) { return x[0] > x[1]; }},
      {"ge", [](X x) { return x[0] >= x[1]; }},
      {"isnan", [](X x) { return is_nan(x[0]); }},
      {"isinf", [](X x) { return x.is_real() ? abs(x[0]) == INFINITY : is_nan(x[0]); }},
      {"isposinf", [](X x) { return x.is_real() ? x[0] == INFINITY : is_nan(x[0]); }},
      {"isneginf", [](X x) { return x.is_real() ? x[0] == -INFINITY : is_nan(x[0]); }},
      {"logical_not", [](X x) { return ~truth(x, 0); }},
      {"logical_and", [](X x) { return truth(x, 0) & truth(x, 1); }},
      {"logical_or", [](X x) { return truth(x, 0) | truth(x, 1); }},
      {"logical_xor", [](X x) { return truth(x, 0) ^ truth(x, 1); }},
  };
}

void masked_fill(OpCall& call) {
  const Operands x(call, call.dtype());
  if (!call.is_number(2) && call.value(2).dtype() != call.dtype())
    throw Decline();  // its value is checked
  const Val result = where(x.raw(1).to(DType::Bool), x[2], x[0]);
  call.yield(result);  // contiguous, unlike the others
}

}  // namespace

void add_pointwise_rules(Rules& rules) {
  for (auto& [name, formula] : arithmetic()) {
    rules[name] = [formula = formula,
                   reversed = name == "rsub" || name == "threshold_backward"](OpCall& call) {
      const Operands x(call, arithmetic_type(call));
      x.yield(formula(x), reversed);
    };
  }
  for (auto& [name, formula] : predicates()) {
    rules[name] = [formula = formula](OpCall& call) {
      const Operands x(call, promoted(call));
      x.yield(formula(x));
    };
  }
  rules["masked_fill"] = masked_fill;
}

}  // namespace pliant::capture
