#include "python/state/input_table.h"

#include "capture/record/facts.h"

namespace pliant::python {

void InputTable::add_tensor(int source, const at::Tensor& traced) {
  sources_.tensors.push_back({source});
  table_[source].stand_in = steal(THPVariable_Wrap(traced));
  by_traced_[table_[source].stand_in.ptr()] = source;
}

void InputTable::add_number(int source, int plain, object symbolic) {
  table_[source].stand_in = std::move(symbolic);
  table_.index_stand_in(source);
  sources_.numbers.push_back(plain);
}

void InputTable::set_wrapper(const InputSources::Tensor& input) {
  const auto found =
      std::ranges::find(sources_.tensors, input.source, &InputSources::Tensor::source);
  if (found == sources_.tensors.end()) throw capture::Refusal("a tensor subclass wraps another");
  *found = input;
}

handle InputTable::real_tensor(handle traced) const {
  const auto it = by_traced_.find(traced.ptr());
  return it != by_traced_.end() ? handle(table_[it->second].value) : handle();
}

std::optional<int> InputTable::find(handle real) const {
  for (const InputSources::Tensor& input : sources_.tensors) {
    if (table_[input.source].value.is(real)) return input.source;
  }
  return std::nullopt;
}

}  // namespace pliant::python
