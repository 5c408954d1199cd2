// Expressions over sizes and Python numbers.
//
// Every constructor returns a normal form, so `==` on expressions is a pointer comparison that
// proves two values equal. Integers are polynomials over atoms; an atom is a symbol or one of the
// non-polynomial kinds below. Floats are never reassociated: they round exactly as Python's do.
//
// Terms are shared, and a loop in the program nests them to any depth. So code that looks through
// an expression must not recurse: see walk.h.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace pliant::shape {

class Scope;
struct Term;

enum class Type : uint8_t { Int, Float, Bool };

enum class Kind : uint8_t {
  Constant,
  Symbol,
  // Integers. Division is total: a // 0 is 0 and a % 0 is a. Callers check their own divisors.
  Sum,
  Product,
  FloorDiv,
  Mod,
  Min,
  Max,
  Broadcast,  // the largest operand other than 1, or 1 if there is none
  Select,
  // Booleans.
  IsZero,
  NonNegative,
  Not,
  And,
  Or,
  FloatEqual,
  FloatLess,
  FloatLessEqual,
  // Floats.
  ToFloat,
  FloatAdd,
  FloatSub,
  FloatMul,
  FloatDiv,
  FloatPow,
  FloatNeg,
  FloatAbs,
  FloatSqrt,
  FloatLog,
  FloatExp,
  FloatSin,
  FloatCos,
  // From floats to integers.
  Floor,
  Ceil,
  Trunc,
  Round,
};

/// A value or a coefficient does not fit 64 bits.
struct Unrepresentable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A constant, or a term that lives in the Scope that owns its symbols.
class Expr {
 public:
  Expr() = default;
  Expr(int64_t value) : bits_(value) {}  // NOLINT(google-explicit-constructor): reads as algebra
  explicit Expr(const Term& term);
  static Expr constant(Type type, int64_t bits);
  static Expr real(double value) { return constant(Type::Float, std::bit_cast<int64_t>(value)); }
  static Expr boolean(bool value) { return constant(Type::Bool, value ? 1 : 0); }

  [[nodiscard]] Type type() const { return type_; }
  [[nodiscard]] Kind kind() const;
  [[nodiscard]] const Term* term() const { return term_; }
  [[nodiscard]] std::span<const Expr> operands() const;
  [[nodiscard]] bool is_constant() const { return term_ == nullptr; }
  [[nodiscard]] bool is_true() const { return *this == boolean(true); }

  /// The value of a constant, or the value that a term has in the call being captured.
  [[nodiscard]] int64_t hint() const;
  [[nodiscard]] double real_hint() const { return std::bit_cast<double>(hint()); }

  /// Depends on structure alone, so it is the same in every scope.
  [[nodiscard]] uint64_t hash() const;

  friend bool operator==(const Expr&, const Expr&) = default;

 private:
  const Term* term_ = nullptr;
  int64_t bits_ = 0;
  Type type_ = Type::Int;
};

struct Term {
  Kind kind = Kind::Symbol;
  Type type = Type::Int;
  bool is_computed = false;  // one of its symbols is known only once a node has run
  std::vector<Expr> operands;
  std::vector<int64_t> coefficients;  // Sum: one for each operand, then the constant
  int newest_symbol = -1;             // the last declared of its symbols; a Symbol's own number
  int depth = 0;
  int64_t hint = 0;
  uint64_t hash = 0;
  Scope* scope = nullptr;
};

/// The order of operands in a normal form.
bool precedes(Expr a, Expr b);

// Arithmetic. An integer that meets a float is converted, as in Python.
Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
Expr operator-(Expr a);
Expr floordiv(Expr a, Expr b);
Expr mod(Expr a, Expr b);
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);
Expr abs(Expr a);
Expr broadcast(Expr a, Expr b);
Expr select(Expr condition, Expr yes, Expr no);
Expr product(std::span<const Expr> factors);
inline Expr ceildiv(Expr a, Expr b) { return floordiv(a + b - 1, b); }

Expr to_float(Expr a);
/// A float operation, or a rounding to an integer. These only fold constants.
Expr float_op(Kind kind, std::vector<Expr> operands);

Expr eq(Expr a, Expr b);
Expr lt(Expr a, Expr b);
Expr le(Expr a, Expr b);
Expr operator!(Expr a);
Expr operator&&(Expr a, Expr b);
Expr operator||(Expr a, Expr b);
inline Expr ne(Expr a, Expr b) { return !eq(a, b); }
inline Expr gt(Expr a, Expr b) { return lt(b, a); }
inline Expr ge(Expr a, Expr b) { return le(b, a); }

/// `like` with other operands, in normal form.
Expr rebuild(Expr like, std::span<const Expr> operands);

/// Calls `visit` once for each symbol in `e`.
void for_each_symbol(Expr e, const std::function<void(Expr)>& visit);

/// As Python would write it. Past a bounded length, a term is shown as its hash: `<9e3779b9>`.
std::string to_string(Expr e);
std::string to_string(std::span<const Expr> list);

}  // namespace pliant::shape

template <>
struct std::hash<pliant::shape::Expr> {
  size_t operator()(pliant::shape::Expr e) const { return e.hash(); }
};
