// Gives each value that comes from outside the call a guard and a stand-in.
#pragma once

#include "python/state/state.h"
#include "python/values/overrides.h"

namespace pliant::python {

/// Guards a value, and returns its source.
int add_source(PythonState& state, Source source, handle value, std::string name);
/// Likewise, but returns what the program should see in its place: a traced tensor, a symbolic
/// number, the copy of a container, a tuple of such, or the value itself.
object adopt(PythonState& state, Source source, handle value, std::string name);

/// The source of an object, which becomes a root if it has none.
int pin(PythonState& state, handle value);
/// Pins an object, and returns what the program should see in its place.
inline object stand_in_of(PythonState& state, handle value) {
  return state.sources[pin(state, value)].stand_in;
}

// The rest are for a TensorKind.

/// Makes a tensor an input. `real` is what the plan is to get for it.
int adopt_tensor(PythonState& state, Source source, handle value, const std::string& name,
                 const at::Tensor& real);
/// If a tensor is an input already, and the capture tells such tensors apart: its new source.
std::optional<int> adopt_again(PythonState& state, const Source& source, handle tensor,
                               const std::string& name);
/// Which of a tensor's sizes are fixed, by the settings, its marks and the path that leads to it.
std::vector<capture::DimensionSpec> dimensions_of(PythonState& state, int source);
/// Refuses a tensor that no plan can hold.
void require_compilable(const at::Tensor& real, const std::string& name);
/// Refuses a traced tensor that comes from outside the call.
void require_real(const at::Tensor& tensor, const std::string& name);

/// Runs Python that is no part of the program.
template <class Action>
auto for_real(const Action& action) {
  const Untraced untraced;
  const capture::Recorder::Pause pause;
  const WithoutOverrides plainly;
  return action();
}

}  // namespace pliant::python
