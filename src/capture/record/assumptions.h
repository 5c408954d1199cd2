#pragma once

#include <stdexcept>

namespace pliant::capture {

/// What a capture assumes at first, since it costs no guard. If the program could observe that one
/// is false, `Retry` starts the capture again without it.
struct Assumptions {
  bool reshapes_copy = true;       // `reshape` and `contiguous` copy, also where eager's alias
  bool distinct_inputs = true;     // a tensor that arrives twice is two inputs
  bool symbolic_numbers = true;    // every op accepts the front end's numbers as symbols
  bool private_writes = true;      // no custom operator looks at an input that has been written
  bool unread_checkpoints = true;  // nothing depends on the values inside a finished checkpoint
  bool unread_products = true;     // nor on the values of a large matrix product
};

struct Retry : std::runtime_error {
  explicit Retry(bool Assumptions::* refuted)
      : runtime_error("the capture must start again"), refuted(refuted) {}
  bool Assumptions::* refuted;
};

}  // namespace pliant::capture
