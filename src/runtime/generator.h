// The default CPU generator, as a transaction sees it.
#pragma once

#include "runtime/torch.h"

namespace pliant::runtime {

at::Tensor generator_state();
void set_generator_state(const at::Tensor& state);

/// Puts the generator back as it was, unless `keep` is called.
class GeneratorRollback {
 public:
  GeneratorRollback() = default;
  GeneratorRollback(const GeneratorRollback&) = delete;
  GeneratorRollback& operator=(const GeneratorRollback&) = delete;
  ~GeneratorRollback();

  /// Returns the state that it would have gone back to.
  at::Tensor keep() { return std::exchange(state_, {}); }
  /// Makes the present state the one to go back to.
  void mark() { state_ = generator_state(); }
  [[nodiscard]] bool has_drawn() const;

 private:
  at::Tensor state_ = generator_state();
};

}  // namespace pliant::runtime
