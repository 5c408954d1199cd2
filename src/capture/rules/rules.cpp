#include "capture/rules/rules.h"

#include "capture/calls/library.h"
#include "capture/calls/op_effects.h"

namespace pliant::capture {

const Rule* find_rule(const OpCall& call) {
  static const Rules rules = [] {
    Rules all;
    for (const auto add : {add_pointwise_rules, add_reduction_rules, add_view_rules,
                           add_movement_rules, add_factory_rules, add_index_rules, add_loss_rules,
                           add_convolution_rules, add_segment_rules})
      add(all);
    return all;
  }();
  const auto ours = rules.find(call.op.schema().name());
  return ours != rules.end() ? &ours->second : find_entry(rules, call);
}

Stack record_op(OpCall& call) {
  const Rule* rule = spares_elements_of_input(call) ? nullptr : find_rule(call);
  if (rule == nullptr) refuse_hidden_effects(call);
  if (!call.op.hasTag(at::Tag::inplace_view)) {
    prepare_effects(call);
  } else if (call.recorder.inputs().contains(call[0].toTensor())) {
    throw Refusal(call.name() + "_ changes the shape of an input");
  }
  call.run_example();
  if (!call.op.hasTag(at::Tag::inplace_view)) call.separate_writes_from_reads();
  try {
    if (rule != nullptr) {
      if (call.has_opaque_dtype() && !aten::is_view_op(call.op) && !call.examples().empty())
        throw Decline();
      (*rule)(call);
      return call.results();
    }
  } catch (const Decline&) {
    call.forget_results();
    refuse_hidden_effects(call);
  }
  record_library_call(call, find_rule(call) != nullptr ? "its rule does not cover these arguments"
                                                       : "there is no rule for it");
  return call.results();
}

}  // namespace pliant::capture
