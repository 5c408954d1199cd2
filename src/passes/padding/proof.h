// Finds the values whose padded rows nothing depends on, and the conditions for that.
//
// A row is dead if no Need names it. A value is *partial* if its dead rows may hold any numbers
// within its bounds. That starts at the products with a matrix, spreads through whatever works on
// each row alone, and must end where a dead row is not picked, or is multiplied by zero. Anywhere
// else, the products behind it stay whole.
#pragma once

#include <unordered_set>

#include "passes/padding/survey.h"
#include "passes/padding/tokens.h"

namespace pliant::passes::padding {

/// Rows that must be computed. What names them does not depend on a partial value.
struct Need {
  enum class Kind : uint8_t {
    Nonzero,  // those in which the value is not zero
    Zero,     // those in which it is
    Keys,     // those that the value, a mask of attention, shows to any query
    Picked,   // those that are read to make the value, by a View or a Gather
  };
  Kind kind;
  ValueId value;
  Tokens tokens;  // in the value, or in what is picked from
  /// For Keys, if the mask is a choice: the branch that takes the scores' place is this operand.
  int hiding = 0;
  /// For Keys: whether a query that sees no key would get NaN.
  bool needs_a_key = false;
};

/// What must hold of all rows, the dead ones too.
struct Premise {
  enum class Kind : uint8_t {
    Finite,
    Divisor,    // it is not zero
    Score,      // it is too small to lift a key out from under a mask
    Attention,  // the value is the result of one, whose scores are so, and whose backward is finite
  };
  Kind kind;
  ValueId value;
};

struct Partial {
  Tokens tokens;
  bool is_packed = false;  // only its live rows are made
  /// By position: whether the dead rows are zero, and something relies on that.
  std::array<bool, 2> is_zero = {};
};

struct Proof {
  Batch batch;
  size_t start = 0;                             // the position of the first partial node
  std::vector<std::optional<Partial>> partial;  // by value
  /// Whether a value can be made before that node.
  std::vector<bool> is_early;
  /// Results of sums over all tokens, which take the live ones alone.
  std::unordered_map<ValueId, Tokens> totals;
  /// Maxima of masked scores. They are finite.
  std::unordered_set<ValueId> peaks;

  std::vector<Need> needs;
  std::vector<Premise> premises;
  Expr condition = Expr::boolean(true);  // on sizes
  /// Gradients that are taken to be zero in dead rows, which the backward must check.
  std::vector<std::pair<ValueId, Tokens>> silent;
  bool zeroes_results = false;

  /// The last thing in the forward that reads every row, or else one in the backward.
  std::string obstacle;
  bool has_mask = false;  // whether some keys could have been left out, but for that

  [[nodiscard]] bool is_packed(ValueId id) const { return partial[id] && partial[id]->is_packed; }
};

/// With `zero_padding`, a result may be partial if attention's masks say which rows are dead.
Proof prove(const Survey& survey, const Batch& batch, bool zero_padding);

}  // namespace pliant::passes::padding
