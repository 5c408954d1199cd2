#include "capture/record/writes.h"

namespace pliant::capture {

void settle_aliases(Recorder& recorder, const Memory& memory) {
  for (const PendingCopy& copy : std::exchange(*memory.pending, {})) {
    if (copy.eager_aliases) throw Retry(&Assumptions::reshapes_copy);
    for (const Expr reason : copy.reasons) recorder.facts().guard(reason);
  }
}

void imitate_view(Recorder& recorder, const at::Tensor& copy, const at::Tensor& base,
                  const char* what) {
  Memory& viewed = *Traced::of(base)->window().memory;
  Memory& own = *Traced::of(copy)->window().memory;
  settle_aliases(recorder, viewed);
  viewed.has_opaque_alias = own.has_opaque_alias = true;
  own.imitates = what;
}

void prepare_write(Recorder& recorder, const Traced& target) {
  Memory& memory = *target.window().memory;
  if (memory.aliases || memory.has_opaque_alias)
    throw Refusal("it writes to memory that is also seen through as_strided, conj or a like view");
  if (recorder.checkpoints().is_open() && !recorder.checkpoints().is_in_innermost(memory))
    throw Refusal(
        "a checkpoint writes to an older tensor, which eager would do again in the backward");
  settle_aliases(recorder, memory);
  memory.written = true;
  recorder.aliases_by_strides |= memory.is_reshaped;
}

void record_write(Recorder& recorder, Traced& target, Val value) {
  Builder& builder = recorder.builder();
  const Window& window = target.window();
  Memory& memory = *window.memory;
  Val& contents = memory.contents;
  std::vector<ir::Node>& nodes = builder.graph().nodes;
  const bool scatters = nodes.back().is<ir::Scatter>() && nodes.back().results[0] == value.id;
  if (memory.input >= 0) {
    if (std::ranges::any_of(builder.graph()[memory.first].packing.spacing, [](ir::Spacing s) {
          return s == ir::Spacing::Repeated || s == ir::Spacing::Overlapping;
        })) {
      throw Refusal("it writes to an input whose elements share memory");
    }
    if (scatters) {  // its indices are tested first, so that a bad one writes nothing
      const size_t position = nodes.size() - 1;
      builder.test_failures();
      std::rotate(nodes.begin() + position, nodes.begin() + position + 1, nodes.end());
    }
  }
  if (window.steps.empty()) {
    const ir::Order order = builder.graph()[contents.id].packing.order;
    contents = builder.copy(builder.expand(value, window.sizes), contents.dtype(), order);
    return;
  }
  if (std::ranges::any_of(window.steps, &ViewStep::overlaps))
    throw Refusal("it writes through expand or unfold");
  contents = builder.write(contents, target.read(),
                           builder.expand(value.to(contents.dtype()), window.sizes));
}

}  // namespace pliant::capture
