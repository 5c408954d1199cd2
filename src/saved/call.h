// One call of a loaded model, as its guards see it. Python and C++ each implement this.
#pragma once

#include "aten/torch.h"
#include "format/model.h"

namespace pliant::saved {

/// One of the front end's objects, which lives as long as the call. Null stands for an absent one.
using Handle = const void*;

struct Found {
  Handle handle = nullptr;
  Handle identity = nullptr;  // equal for what Python's `is` would take for one object
  std::string class_name;     // as Python has it, with the fields of a named tuple
  std::optional<format::Literal> literal;
  at::Tensor tensor;
  bool is_jagged = false;
  std::optional<size_t> length;
};

class Call {
 public:
  size_t positional = 0;
  std::vector<std::string> keywords;
  /// Whether its jagged tensors keep no extreme lengths, so that a trace that wants them gets them.
  bool measures_rows = false;

  /// The positional ones, and then those of the keywords.
  virtual Handle argument(size_t index) = 0;
  /// Takes any route but Argument. The parent is there, and may be of any kind.
  virtual Handle follow(const Found& parent, const format::Source& source) = 0;
  virtual Found look_at(Handle handle) = 0;
  /// Nothing unless it is a dict whose keys are literals.
  virtual std::optional<std::vector<format::Literal>> keys_of(Handle handle) = 0;

  /// Between these two, none of the methods above is called. The first may be left out.
  virtual void before_long_work() {}
  virtual void after_work() {}

 protected:
  ~Call() = default;
};

/// By source.
using Sources = c10::SmallVector<Found, 4>;

/// Fetches the sources of a trace, and returns the position of the first guard that fails. If the
/// arguments are other ones than the trace takes, that is -1.
std::optional<int> match(const format::Model& model, const format::Trace& trace, Call& call,
                         Sources& found);

std::string describe_mismatch(const format::Model& model, const format::Trace& trace, Call& call,
                              const Sources& found, int failed);

}  // namespace pliant::saved
