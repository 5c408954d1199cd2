#include <gmock/gmock.h>

#include <random>
#include <set>

#include "shape/program.h"
#include "shape/scope.h"

namespace pliant::shape {
namespace {

class Shape : public testing::Test {
 protected:
  Expr size(const std::string& name, int64_t hint) {
    return scope.declare(InputField{0, Field::Size, static_cast<int>(scope.symbols().size())}, name,
                         Type::Int, hint, {.low = 0});
  }

  Scope scope;
  Expr a = size("a", 6);
  Expr b = size("b", 6);
  Expr c = size("c", 4);
};

TEST_F(Shape, EqualPolynomialsAreOneTerm) {
  EXPECT_EQ((a + b) * (a - b), a * a - b * b);
  EXPECT_EQ(a * 2 + 3 - a - a, 3);
  EXPECT_NE(a, b);  // though they are equal in this call
}

TEST_F(Shape, DivisionIsExactOnlyOnceTheDivisorIsKnownNotToBeZero) {
  EXPECT_EQ(floordiv(a * b * 384, a * b * 32).kind(), Kind::FloorDiv);
  scope.assume(ne(a * b, 0));
  EXPECT_EQ(floordiv(a * b * 384, a * b * 32), 12);
  EXPECT_EQ(floordiv((a + b) * c, a + b), c);
  EXPECT_EQ(mod(a * 4 + 1, 2), 1);
}

TEST_F(Shape, AnswersYesNoOrUnknown) {
  EXPECT_EQ(scope.simplify(le(min(a, 512), a)), Expr::boolean(true));
  EXPECT_EQ(scope.simplify(le(floordiv(a + 1, 2), a)), Expr::boolean(true));
  EXPECT_EQ(scope.simplify(eq(a * 2, 7)), Expr::boolean(false));
  EXPECT_FALSE(scope.simplify(eq(a, 1)).is_constant());
  scope.assume(ge(a, 2));
  EXPECT_EQ(scope.simplify(eq(a, 1)), Expr::boolean(false));
}

TEST_F(Shape, BroadcastIgnoresOrderRepeatsAndOnes) {
  EXPECT_EQ(broadcast(broadcast(a, b), broadcast(1, a)), broadcast(b, a));
}

TEST_F(Shape, AnEqualityReplacesTheComputedSymbolAndNotTheInput) {
  const Expr found = scope.declare(Computed{0, Field::Size, 0}, "found", Type::Int, 4);
  const Expr late = size("late", 4);
  scope.assume(eq(late, found));
  EXPECT_TRUE(is_known_on_entry(scope.simplify(late)));
  scope.assume(eq(found, c));
  EXPECT_EQ(scope.simplify(found + 1), c + 1);
}

TEST_F(Shape, SymbolsOfTwoScopesDoNotMix) {
  Scope other;
  const Expr foreign = other.declare(InputNumber{0}, "n", Type::Int, 1);
  EXPECT_THROW(a + foreign, std::logic_error);
  EXPECT_THROW(scope.simplify(foreign), std::logic_error);
}

TEST_F(Shape, FloatsAreNotReassociated) {
  const Expr x = scope.declare(InputNumber{0}, "x", Type::Float, Expr::real(1).hint());
  const Expr sum = (x + Expr::real(1e17)) - Expr::real(1e17);
  EXPECT_EQ(sum.real_hint(), 0);
  EXPECT_FALSE(scope.simplify(eq(x, x)).is_constant());  // it may be NaN
}

TEST_F(Shape, OverflowIsReportedWhenBuiltAndWhenRun) {
  EXPECT_THROW(a * (int64_t{1} << 62), Unrepresentable);
  Program program;
  ProgramBuilder builder(program);
  const Register input = builder.bind(a);
  builder.add(a * a);
  std::vector<int64_t> registers = program.initial;
  registers[input] = int64_t{1} << 32;
  EXPECT_FALSE(program.run(registers.data(), 0, program.code.size()));
}

TEST_F(Shape, ASymbolCannotBeUsedBeforeItIsBound) {
  Program program;
  EXPECT_THROW(ProgramBuilder(program).add(a + 1), std::logic_error);
}

TEST_F(Shape, PrintsAsPython) {
  EXPECT_EQ(to_string(floordiv(a + 1, 2) * 3 - b), "3 * ((a + 1) // 2) - b");
  EXPECT_EQ(to_string(lt(a, 5)), "a <= 4");
  EXPECT_EQ(to_string(ne(c, 1)), "c != 1");
}

/// The value of `e` when the symbols have these values, or nothing if it does not fit.
std::optional<int64_t> value_at(Expr e, const std::vector<std::pair<Expr, int64_t>>& point) {
  Program program;
  ProgramBuilder builder(program);
  for (const auto& [symbol, value] : point) builder.bind(symbol);
  const Register result = builder.add(e);
  std::vector<int64_t> registers = program.initial;
  for (const auto& [symbol, value] : point) registers[builder.add(symbol)] = value;
  // In steps, as a plan runs it.
  for (size_t i = 0; i < program.code.size(); ++i) {
    if (!program.run(registers.data(), i, i + 1)) return std::nullopt;
  }
  return registers[result];
}

TEST_F(Shape, APartMayOutgrowSixtyFourBits) {
  EXPECT_EQ(value_at(mod(a * a * a, 7), {{a, 3'000'001}}), 1);
  EXPECT_EQ(value_at(floordiv(a * a * a, a * a + 1), {{a, int64_t{1} << 40}}), (1L << 40) - 1);
  EXPECT_EQ(value_at(mod(a * a * a, 7), {{a, int64_t{1} << 50}}), std::nullopt);
}

TEST_F(Shape, AChainOfAnyDepthIsSimplifiedBoundedAndRun) {
  Expr chain = a;
  Expr real = to_float(a);
  Expr condition = eq(a, 3);
  int64_t wanted = 9;
  for (int i = 0; i < 50'000; ++i) {
    chain = mod(chain * 3 + b, 1009);
    wanted = (wanted * 3 + 2) % 1009;
    real = real + Expr::real(0.5);
    condition = (condition && ne(b, i + 7)) || eq(c, i + 7);
  }
  scope.assume(eq(b, c + 2));
  EXPECT_EQ(value_at(scope.simplify(chain), {{a, 9}, {b, 2}}), wanted);
  EXPECT_EQ(scope.range(chain).high, 1008);
  EXPECT_EQ(value_at(float_op(Kind::Floor, {real}), {{a, 1}}), 25'001);
  EXPECT_EQ(value_at(!condition, {{a, 3}, {b, 2}, {c, 0}}), 0);
}

TEST_F(Shape, ATermThatIsUsedTwiceAtEachStepStaysShortInPrint) {
  Expr n = a;
  int64_t wanted = int64_t{1} << 60;
  std::set<std::string> texts;
  for (int i = 0; i < 100; ++i) {
    n = n - floordiv(n, 3);
    wanted -= wanted / 3;
    texts.insert(to_string(n));
    EXPECT_LT(to_string(n).size(), 5000);
  }
  EXPECT_EQ(texts.size(), 100);
  EXPECT_EQ(value_at(n, {{a, int64_t{1} << 60}}), wanted);
}

TEST_F(Shape, TermsThatCancelDoNotOverflow) {
  Expr n = a;
  for (int i = 0; i < 300; ++i) n = n * 2 - max(n - 1, 0);
  EXPECT_EQ(value_at(n, {{a, 1'000'000}}), 1'000'300);
  EXPECT_EQ(value_at(n, {{a, 0}}), 0);
}

TEST_F(Shape, RunningTotalsCostAStepEach) {
  constexpr int kLengths = 3000;
  Program program;
  ProgramBuilder builder(program);
  builder.bind(a);
  Expr total = 0;
  Register last = 0;
  for (int i = 0; i < kLengths; ++i) {
    const Expr length = size("length", 1);
    builder.bind(length);
    EXPECT_EQ((total + length) - total, length);
    total = total + length;
    last = builder.add(total * 2);
  }
  EXPECT_LT(program.code.size(), 2 * kLengths);
  std::vector<int64_t> registers = program.initial;
  for (const Symbol& symbol : std::span(scope.symbols()).last(kLengths))
    registers[builder.add(symbol.expr)] = 5;
  ASSERT_TRUE(program.run(registers.data(), 0, program.code.size()));
  EXPECT_EQ(registers[last], 10 * kLengths);
}

TEST_F(Shape, AProductOfManySumsIsNotMultipliedOut) {
  Expr volume = 1;
  std::vector<std::pair<Expr, int64_t>> point;
  for (int i = 0; i < 40; ++i) volume = volume * (point.emplace_back(size("side", 1), 1).first + 1);
  EXPECT_EQ(value_at(volume, point), int64_t{1} << 40);
}

TEST_F(Shape, WhatIsLearntReachesWhatWasSimplifiedBefore) {
  const Expr e = floordiv(b * c, c) + min(a, 2);
  scope.assume(eq(b, a));
  EXPECT_EQ(scope.simplify(e), floordiv(a * c, c) + min(a, 2));
  scope.assume(ne(a * c, 0));
  EXPECT_EQ(scope.simplify(e), a + min(a, 2));
  scope.assume(ge(a, 2));
  EXPECT_EQ(scope.simplify(e), a + 2);
}

/// An expression, and its meaning by the definitions alone. It shares no code with the engine.
struct Sample {
  Expr expr;
  std::function<__int128(const std::vector<int64_t>&)> meaning;
};

class Generator {
 public:
  explicit Generator(unsigned seed) : random_(seed) {
    for (int i = 0; i < 4; ++i) {
      const Range range = i < 3 ? Range{.low = 0} : Range{};
      symbols.push_back(
          scope.declare(InputNumber{i}, "s" + std::to_string(i), Type::Int, value(i), range));
    }
  }

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }
  int64_t value(size_t symbol) { return between(symbol < 3 ? 0 : -6, between(0, 1) == 0 ? 2 : 12); }

  Sample integer(int depth) {
    if (depth == 0) {
      const int64_t n = between(-3, 6);
      const int64_t i = between(0, 5);
      if (i < 4) return {symbols[i], [i](const auto& values) { return values[i]; }};
      return {n, [n](const auto&) { return n; }};
    }
    const Sample x = integer(static_cast<int>(between(0, depth - 1)));
    const Sample y = integer(static_cast<int>(between(0, depth - 1)));
    switch (between(0, 9)) {
      case 0: return both(x.expr + y.expr, x, y, std::plus<>());
      case 1: return both(x.expr - y.expr, x, y, std::minus<>());
      case 2:
      case 3: return both(x.expr * y.expr, x, y, std::multiplies<>());
      case 4: return both(floordiv(x.expr, y.expr), x, y, quotient);
      case 5:
        return both(mod(x.expr, y.expr), x, y,
                    [](Wide p, Wide q) { return p - q * quotient(p, q); });
      case 6: return both(min(x.expr, y.expr), x, y, [](Wide p, Wide q) { return p < q ? p : q; });
      case 7: return both(max(x.expr, y.expr), x, y, [](Wide p, Wide q) { return p < q ? q : p; });
      case 8:
        return both(broadcast(x.expr, y.expr), x, y,
                    [](Wide p, Wide q) { return p == 1 || (q != 1 && q > p) ? q : p; });
      default: {
        const Sample test = condition(depth - 1);
        return {select(test.expr, x.expr, y.expr),
                [=](const auto& v) { return test.meaning(v) != 0 ? x.meaning(v) : y.meaning(v); }};
      }
    }
  }

  Sample condition(int depth) {
    const bool joins = depth > 0 && between(0, 3) == 0;
    const Sample x = joins ? condition(depth - 1) : integer(depth);
    const Sample y = joins ? condition(depth - 1) : integer(depth / 2);
    switch (between(0, 1) + (joins ? 4 : 2 * between(0, 1))) {
      case 0: return both(eq(x.expr, y.expr), x, y, std::equal_to<>());
      case 1: return both(ne(x.expr, y.expr), x, y, std::not_equal_to<>());
      case 2: return both(lt(x.expr, y.expr), x, y, std::less<>());
      case 3: return both(ge(x.expr, y.expr), x, y, std::greater_equal<>());
      case 4: return both(x.expr && !y.expr, x, y, [](Wide p, Wide q) { return p != 0 && q == 0; });
      default: return both(x.expr || y.expr, x, y, std::logical_or<>());
    }
  }

  /// Runs `e` at random points where `applies`, and compares it with the sample's meaning.
  void expect_meaning(Expr e, const Sample& sample,
                      const std::function<bool(const std::vector<int64_t>&)>& applies) {
    Program program;
    ProgramBuilder builder(program);
    std::vector<Register> inputs;
    for (const Expr symbol : symbols) inputs.push_back(builder.bind(symbol));
    const Register output = builder.add(e);
    const Range range = scope.range(e);
    for (int point = 0; point < 40; ++point) {
      std::vector<int64_t> registers = program.initial;
      std::vector<int64_t> values;
      for (const Register input : inputs) values.push_back(registers[input] = value(values.size()));
      if (!applies(values)) continue;
      ASSERT_TRUE(program.run(registers.data(), 0, program.code.size()));
      const auto wanted = static_cast<int64_t>(sample.meaning(values));
      ASSERT_EQ(registers[output], wanted)
          << to_string(e) << " at " << testing::PrintToString(values);
      ASSERT_TRUE(range.low <= wanted && wanted <= range.high) << to_string(e);
    }
  }

  Scope scope;
  std::vector<Expr> symbols;

 private:
  using Wide = __int128;

  static Wide quotient(Wide p, Wide q) {
    if (q == 0) return 0;
    const Wide toward_zero = p / q;
    return toward_zero * q != p && (p < 0) != (q < 0) ? toward_zero - 1 : toward_zero;
  }

  template <class Combine>
  static Sample both(Expr e, const Sample& x, const Sample& y, Combine combine) {
    return {e, [=](const auto& values) -> Wide {
              return combine(x.meaning(values), y.meaning(values));
            }};
  }

  std::mt19937 random_;
};

TEST(ShapeProperty, NormalFormsKeepTheMeaning) {
  for (unsigned seed = 0; seed < 5000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Generator generator(seed);
    const Sample sample = seed % 2 == 0 ? generator.integer(4) : generator.condition(3);
    generator.expect_meaning(sample.expr, sample, [](const auto&) { return true; });
  }
}

TEST(ShapeProperty, WhatIsAssumedChangesNothingWhereItHolds) {
  for (unsigned seed = 0; seed < 5000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Generator generator(seed);
    const Sample sample = generator.integer(3);
    std::vector<std::pair<Sample, bool>> facts;
    for (int i = 0; i < 2; ++i) {
      const Sample fact = generator.condition(1);
      const bool holds = facts.emplace_back(fact, fact.expr.hint() != 0).second;
      generator.scope.simplify(sample.expr);  // which leaves memos for the fact to make stale
      generator.scope.assume(holds ? fact.expr : !fact.expr);
    }
    generator.expect_meaning(generator.scope.simplify(sample.expr), sample,
                             [&](const auto& values) {
                               return std::ranges::all_of(facts, [&](const auto& fact) {
                                 return (fact.first.meaning(values) != 0) == fact.second;
                               });
                             });
  }
}

}  // namespace
}  // namespace pliant::shape
