// The owner of a capture's symbols, and of everything known about them.
#pragma once

#include <deque>
#include <limits>
#include <optional>
#include <unordered_map>
#include <variant>

#include "shape/expr.h"

namespace pliant::shape {

/// An interval. The extreme values of int64 stand for "unbounded".
struct Range {
  static constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  static constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();
  int64_t low = kLowest;
  int64_t high = kHighest;
};

enum class Truth : uint8_t { No, Yes, Unknown };

/// Which number of a tensor a symbol stands for. A gap is the room between the rows of a dimension.
enum class Field : uint8_t { Size, Gap, Value };

struct InputField {  // read from a tensor before the call
  int tensor;
  Field field;
  int dim;
};
struct InputNumber {  // a Python number, read before the call
  int number;
};
struct Computed {  // known once its producer has run
  int producer;    // counts the results and reads that bind symbols, in program order
  Field field;
  int dim;
};
using Origin = std::variant<InputField, InputNumber, Computed>;

struct Symbol {
  Expr expr;
  Origin origin;
  std::string name;  // as the user would write it: `x.size(0)`
  Range range;       // as it was declared, before anything was assumed
};

/// Expressions from two scopes never mix: combining them throws std::logic_error.
class Scope {
 public:
  Scope() = default;
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  Expr declare(const Origin& origin, std::string name, Type type, int64_t hint, Range range = {});
  [[nodiscard]] const std::vector<Symbol>& symbols() const { return symbols_; }
  [[nodiscard]] const Symbol& symbol(Expr e) const { return symbols_[e.term()->newest_symbol]; }

  [[nodiscard]] size_t term_count() const { return terms_.size(); }

  /// Takes a condition as true from now on. The caller must see that it is checked before anything
  /// relies on it. An equality replaces its newest symbol, never an input's by a computed one.
  void assume(Expr condition);

  /// `e` with everything assumed so far applied.
  Expr simplify(Expr e);
  Range range(Expr e);
  /// Whether `e >= 0` follows from the ranges, trying both cases of each min, max and select.
  /// The effort is bounded.
  bool proves_non_negative(Expr e);
  /// What was assumed about exactly this condition.
  [[nodiscard]] Truth recall(Expr condition) const;

  /// The one term with this structure. Only the constructors in expr.h, which normalise, call it.
  static Expr intern(Kind kind, Type type, std::vector<Expr> operands,
                     std::vector<int64_t> coefficients = {});

 private:
  Range derive_range(Expr e);
  [[nodiscard]] std::optional<Expr> recall_simplified(Expr e) const;
  Expr simplify_step(Expr e);
  void note_use(Expr used, Expr user);
  void forget_uses(Expr subject);
  void narrow(Expr atom, Range range);
  void assume_zero(Expr e);
  void assume_non_negative(Expr e);
  void replace(Expr from, Expr to);

  std::deque<Term> terms_;
  std::unordered_multimap<uint64_t, const Term*> by_hash_;
  std::vector<Symbol> symbols_;
  std::unordered_map<Expr, Range> narrowed_;
  std::unordered_map<Expr, Expr> replaced_;  // also conditions, by true or false
  // Memos, each dropped when something is learnt about a term that it was derived from.
  std::unordered_map<Expr, Range> ranges_;
  std::unordered_map<Expr, Expr> simplified_;
  std::unordered_map<const Term*, std::vector<const Term*>> users_;
};

/// Whether every symbol of `e` can be read before the call.
bool is_known_on_entry(Expr e);

}  // namespace pliant::shape
