// Carries the guards on a call's arguments over into a saved trace.
#pragma once

#include <map>

#include "python/guards/guards.h"
#include "python/saving/literals.h"

namespace pliant::python {

class SavedArguments {
 public:
  /// `values` are those of `Guards::check_state`, with the first `bound` arguments given.
  /// Throws saved::Unsavable.
  SavedArguments(const Guards& guards, const Values& values, size_t bound, size_t positional,
                 handle keywords, format::Trace& trace);

  /// Whether a guard's source is an argument or a part of one, and not Python's state.
  [[nodiscard]] bool has(int guard) const { return is_argument_[guard]; }
  /// The saved source for it.
  size_t source_for(int guard);
  /// Likewise for an entry of a jagged tensor's cache of extreme lengths. Nothing if the guard's
  /// source is no such cache.
  std::optional<size_t> extreme_in(int guard, format::Route which);

 private:
  /// The jagged tensor whose `__dict__` a guard's source is, if any.
  [[nodiscard]] std::optional<int> jagged_behind(int guard) const;
  [[nodiscard]] std::optional<int> owner_of_cache(int guard) const;
  size_t add_source(format::Source source);
  void translate(int guard);
  void translate_identity(int guard);
  void translate_cache(int guard);
  void expect(int guard, size_t source, format::Expectation expects,
              std::vector<format::Literal> values = {}, size_t number = 0);
  void expect_constant(int guard, size_t source, handle value);
  [[nodiscard]] format::Literal key_of(int guard, handle key) const;
  void refuse_if_comparable(int guard) const;
  [[noreturn]] void refuse(int guard) const;

  const Guards& guards_;
  const Values& values_;
  format::Trace& trace_;
  std::vector<bool> is_argument_;
  size_t bound_;
  std::map<std::tuple<format::Route, size_t, std::string>, size_t> known_;
};

}  // namespace pliant::python
