// Ops that make a tensor from numbers.

#include "capture/rules/rules.h"

namespace pliant::capture {
namespace {

Sizes sizes_at(const OpCall& call, size_t i) {
  const Sizes sizes = call.numbers(i);
  for (const Expr size : sizes) call.facts.require(ge(size, 0));
  return sizes;
}

void yield_filled(OpCall& call, Expr value, const Sizes& sizes, const ir::Order& order) {
  call.yield(call.builder.fill(value, call.dtype(), sizes, order), order);
}

/// What an empty tensor holds. Nobody may read it, unless torch is asked to be deterministic.
Expr uninitialized(const OpCall& call) {
  const at::Context& settings = at::globalContext();
  if (!settings.deterministicAlgorithms() || !settings.deterministicFillUninitializedMemory())
    return 0;
  const DType dtype = call.dtype();
  if (is_float(dtype)) return Expr::real(NAN);
  const int bits = 8 * bytes(dtype) - (is_signed_integer(dtype) ? 1 : 0);
  return static_cast<int64_t>((uint64_t{1} << bits) - 1);
}

void empty_strided(OpCall& call, size_t first) {
  const Sizes sizes = sizes_at(call, first);
  const ir::Affine layout{0, call.numbers(first + 1)};
  const ir::Order order = ir::pointwise_order(sizes, {layout.strides});
  call.facts.require(is_packed(layout, sizes, order), ir::Check::Kind::Branch);
  yield_filled(call, uninitialized(call), sizes, order);
}

void arange(OpCall& call) {
  const std::string& overload = call.op.schema().overload_name();
  const Expr start = overload.empty() ? 0 : call.number(0);
  const Expr end = call.number(overload.empty() ? 0 : 1);
  const Expr step = overload == "start_step" ? call.number(2) : 1;
  const auto all_are = [&](auto test) { return test(start) && test(end) && test(step); };
  const bool whole = all_are([](Expr e) { return e.type() == shape::Type::Int; });
  if (!all_are([](Expr e) { return e.type() != shape::Type::Bool; }) ||
      (!whole && !is_float(call.dtype())) || is_half(call.dtype())) {
    throw Decline();
  }
  const bool rises = call.facts.guard(gt(step, 0));
  call.facts.require(rises ? ge(end, start) : lt(step, 0) && le(end, start));
  Builder& builder = call.builder;
  if (whole) {
    const Expr length = rises ? ceildiv(end - start, step) : ceildiv(start - end, -step);
    call.yield(builder.add(ir::Iota{{start, {step}}}, {}, DType::I64, {length}));
    return;
  }
  const Expr length =
      float_op(shape::Kind::Ceil, {float_op(shape::Kind::FloatDiv, {to_float(end) - start, step})});
  call.facts.require(ge(length, 0));
  const Val position = builder.iota({length}, 0).to(DType::F64);
  call.yield(position.like(start) + position.like(step) * position);
}

}  // namespace

void add_factory_rules(Rules& rules) {
  // The value of `full` follows the arguments that give the sizes.
  const auto add = [&](const std::string& name, Expr (*value)(const OpCall&, size_t)) {
    rules[name] = [=](OpCall& call) {
      const Sizes sizes = sizes_at(call, 0);
      const c10::IValue format = call.named("memory_format");
      yield_filled(call, value(call, 1), sizes,
                   format.isNone()
                       ? ir::Order()
                       : order_of(format.toMemoryFormat(), sizes.size()).value_or(ir::Order()));
    };
    rules["new_" + name] = [=](OpCall& call) {
      yield_filled(call, value(call, 2), sizes_at(call, 1), {});
    };
    rules[name + "_like"] = [=](OpCall& call) {
      yield_filled(call, value(call, 1), call.value(0).sizes(), call.format_order());
    };
  };
  add("empty", [](const OpCall& call, size_t) { return uninitialized(call); });
  add("zeros", [](const OpCall&, size_t) { return Expr(0); });
  add("ones", [](const OpCall&, size_t) { return Expr(1); });
  add("full", [](const OpCall& call, size_t i) { return call.fitting(i, call.dtype()); });
  rules["empty_strided"] = [](OpCall& call) { empty_strided(call, 0); };
  rules["new_empty_strided"] = [](OpCall& call) { empty_strided(call, 1); };
  rules["scalar_tensor"] = [](OpCall& call) {
    yield_filled(call, call.fitting(0, call.dtype()), {}, {});
  };
  rules["arange"] = arange;
  rules["zero"] = [](OpCall& call) { call.yield(call.builder.fill(0, call.dtype())); };
  rules["fill"] = [](OpCall& call) {
    if (!call.is_in_place() || (!call.is_number(1) && call.value(1).dtype() != call.dtype()))
      throw Decline();  // its value is checked
    call.yield(call.is_number(1) ? call.builder.fill(call.fitting(1, call.dtype()), call.dtype())
                                 : call.value(1));
  };
}

}  // namespace pliant::capture
