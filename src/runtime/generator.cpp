#include "runtime/generator.h"

namespace pliant::runtime {

at::Tensor generator_state() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void set_generator_state(const at::Tensor& state) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::lock_guard lock(generator.mutex());
  generator.set_state(state);
}

bool GeneratorRollback::has_drawn() const {
  return std::memcmp(state_.const_data_ptr(), generator_state().const_data_ptr(),
                     state_.nbytes()) != 0;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the state is the generator's own
GeneratorRollback::~GeneratorRollback() {
  if (state_.defined()) set_generator_state(state_);
}

}  // namespace pliant::runtime
