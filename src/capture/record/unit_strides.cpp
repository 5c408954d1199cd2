#include "capture/record/unit_strides.h"

namespace pliant::capture {

int UnitStrides::add(Step step) {
  steps_.push_back(std::move(step));
  is_guarded_.push_back(false);
  return static_cast<int>(steps_.size() - 1);
}

void UnitStrides::guard(Facts& facts, int step) {
  const auto guard_sizes = [&](const Step& of) {
    for (const Expr size : of.sizes) facts.guard_layout(eq(size, 1));
  };
  for (std::vector<int> pending = {step}; !pending.empty();) {
    const int next = pending.back();
    pending.pop_back();
    if (is_guarded_[next]) continue;
    is_guarded_[next] = true;
    const Step& at = steps_[next];
    for (const Expr condition : at.conditions) facts.guard_layout(condition);
    pending.insert(pending.end(), at.sources.begin(), at.sources.end());
    if (at.is_row_major) continue;
    guard_sizes(at);
    for (const int source : at.sources) guard_sizes(steps_[source]);
  }
}

}  // namespace pliant::capture
