#include "plan/planner.h"

#include "ir/printer.h"
#include "passes/pipeline.h"
#include "passes/products.h"

namespace pliant::plan {
namespace {

/// How the cursors moved along the innermost loop in the call that was captured, or how they are
/// likely to if that loop was too short to tell.
kernel::Variant expected_variant(const passes::LoopNest& nest) {
  using enum kernel::Stride;
  kernel::Variant variant;
  for (size_t i = 0; i < nest.cursors.size(); ++i) {
    int64_t stride = 1;
    if (!nest.extents.empty()) {
      const ir::Expr e = nest.cursors[i].address.strides.back();
      stride = nest.extents.back().hint() > 1
                   ? e.hint()
                   : static_cast<int64_t>(std::min(ir::magnitude(e), 2.0));
    }
    variant.set(i, stride == 1 ? Unit : (stride == 0 ? Still : Strided));
  }
  return variant;
}

/// The op with which a kernel accumulates into a buffer, if it does.
std::optional<ir::PointOp> accumulation(const passes::Kernel& kernel, ir::ValueId buffer) {
  for (const passes::LoopNest& nest : kernel.nests) {
    for (const kernel::Instruction& instruction : nest.body) {
      if (instruction.code == kernel::Instruction::Code::Accumulate &&
          nest.cursors[instruction.slot].buffer == buffer)
        return instruction.op;
    }
  }
  return std::nullopt;
}

class Planner {
 public:
  Planner(Plan& plan, const ir::Graph& graph)
      : plan_(plan),
        graph_(graph),
        sizes_(plan.sizes),
        places_(place_all(graph)),
        producers_(graph.producers()),
        names_(ir::value_names(graph)) {}

  void enter(const Interface& interface) {
    plan_.conforms = interface.conforms;
    for (const ir::Expr symbol : interface.given) plan_.given.push_back(sizes_.bind(symbol));
    for (const ir::Node& node : graph_.nodes) {
      if (node.is<ir::Input>())
        plan_.inputs.push_back({node.as<ir::Input>()->index, binding_of(node.results[0])});
      if (node.is<ir::Constant>()) plan_.constants.push_back(constant_of(node));
    }
    plan_.evaluated_before_inputs = evaluated();
    for (const ir::Check& check : graph_.checks) {
      untested_.push_back(plan_.checks.size());
      plan_.checks.push_back({check.kind, to_string(check.condition), check.where});
    }
    test_what_is_known();
    plan_.entry_steps = plan_.steps.size();
  }

  void follow(const passes::Scheduled& scheduled, const ir::ByDevice<Capabilities>& capabilities) {
    const passes::Schedule& schedule = scheduled.schedule;
    plan_.in_place = scheduled.in_place;
    for (size_t i = 0; i < schedule.size(); ++i) {
      if (const auto* kernel = std::get_if<passes::Kernel>(&schedule[i])) {
        add_kernel(*kernel, i < scheduled.first_certain);
        continue;
      }
      const ir::Node& node = graph_.nodes[std::get<passes::Unfused>(schedule[i]).node];
      wait_for(node);
      if (!is_product(node)) {
        node.is<ir::Bind>() ? add_read(node) : add_call(node);
        test_what_is_known();
        continue;
      }
      const auto* next =
          capabilities[graph_[node.results[0]].device].epilogues && i + 1 < schedule.size()
              ? std::get_if<passes::Kernel>(&schedule[i + 1])
              : nullptr;
      const bool fuses = next != nullptr && passes::is_epilogue(*next, node, graph_);
      add_products(node, fuses ? next : nullptr);
      if (fuses) ++i;
    }
    if (!arriving_.empty()) wait();
    if (!untested_.empty()) throw std::logic_error("a check mentions a size that is never known");
  }

  void finish(const Interface& interface) {
    for (const auto* list : {&graph_.outputs, &graph_.saved}) {
      for (const ir::ValueId id : *list) plan_.outputs.push_back(operand(id));
    }
    plan_.reports = sizes_.add(interface.reports);
    plan_.point_of_no_return = first_unsaved_write_.value_or(plan_.steps.size());
    // A size may overflow, so all are computed by then.
    for (Step& step : std::span(plan_.steps).subspan(plan_.point_of_no_return))
      step.evaluated = evaluated();
    if (last_custom_call_) call_at(*last_custom_call_).is_last_custom = true;
    plan_.slots = last_use_.size();
    for (size_t slot = 0; slot < last_use_.size(); ++slot) {
      if (last_use_[slot] < plan_.steps.size())
        plan_.steps[last_use_[slot]].dead.push_back(static_cast<int>(slot));
    }
  }

 private:
  [[nodiscard]] size_t evaluated() const { return plan_.sizes.code.size(); }
  [[nodiscard]] const ir::Node& producer(ir::ValueId id) const {
    return graph_.nodes[producers_[id]];
  }
  LibraryCall& call_at(size_t step) { return std::get<LibraryCall>(plan_.steps[step].work); }

  /// The slot of a buffer, which the step being built uses.
  int slot_of(ir::ValueId buffer) {
    if (buffer == ir::kNoValue) return kNone;
    const int slot = slots_.try_emplace(buffer, slots_.size()).first->second;
    last_use_.resize(slots_.size());
    last_use_[slot] = plan_.steps.size();
    if (!is_given(producer(buffer))) {
      const size_t maker = makers_.try_emplace(buffer, plan_.steps.size()).first->second;
      if (maker < plan_.steps.size()) follows_.insert(maker);
    }
    return slot;
  }

  Operand operand(ir::ValueId id) {
    const auto& [root, layout] = places_[id];
    if (root == id) return {slot_of(root)};
    return {slot_of(root), true, sizes_.add(graph_[id].sizes), sizes_.add(layout.strides),
            sizes_.add(layout.offset)};
  }

  Binding binding_of(ir::ValueId id) {
    const ir::Value& value = graph_[id];
    const auto& [order, spacing, gaps, unit_strides] = value.packing;
    Binding binding{slot_of(id), value.dtype,
                    spacing.empty() && order == ir::contiguous_order(value.sizes.size()), order,
                    spacing};
    binding.device = value.device;
    const auto number = [&](ir::Expr e) {
      const bool binds = e.kind() == shape::Kind::Symbol && !sizes_.is_bound(e);
      return Binding::Number{binds ? sizes_.bind(e) : sizes_.add(e), binds};
    };
    std::ranges::transform(value.declared, std::back_inserter(binding.sizes), number);
    std::ranges::transform(gaps, std::back_inserter(binding.gaps), number);
    if (!unit_strides.is_constant() && !sizes_.is_bound(unit_strides))
      binding.unit_strides = sizes_.bind(unit_strides);
    return binding;
  }

  Constant constant_of(const ir::Node& node) {
    const ir::Value& value = graph_[node.results[0]];
    Constant constant{slot_of(node.results[0]),       value.dtype, {}, value.packing.order,
                      node.as<ir::Constant>()->bytes, value.device};
    std::ranges::transform(value.sizes, std::back_inserter(constant.sizes), &ir::Expr::hint);
    return constant;
  }

  /// What a Write or a Scatter changes.
  Target target_of(const ir::Node& node) {
    const auto* scatter = node.as<ir::Scatter>();
    if (scatter == nullptr) return {operand(node.operands[1])};
    Target target{operand(node.operands[0]), sizes_.add(graph_[node.operands[1]].sizes)};
    const std::vector<int> loops = coordinates_of(*scatter).value();
    for (const int loop : loops) target.indices.emplace_back(loop);
    for (size_t k = 0; k < scatter->dims.size(); ++k)
      target.indices[scatter->dims[k]] = operand(node.operands[k + 2]);
    return target;
  }

  Launch launch_of(const passes::Kernel& kernel) {
    ++plan_.kernels;
    Launch launch{kernel.shared, kernel.in_place.has_value()};
    launch.device = kernel.device;
    if (kernel.device == ir::Device::Gpu) {
      launch.rows_are_adjacent = kernel.rows_are_adjacent;
      launch.zero = sizes_.add(ir::Expr(0));
      launch.one = sizes_.add(ir::Expr(1));
    }
    for (const passes::LoopNest& from : kernel.nests) {
      Launch::LoopNest& nest =
          launch.nests.emplace_back(Launch::LoopNest{from.body,
                                                     expected_variant(from),
                                                     sizes_.add(from.extents),
                                                     sizes_.add(product(from.extents)),
                                                     {},
                                                     sizes_.add(from.scalars)});
      for (const auto& [buffer, address] : from.cursors) {
        const auto scratch = std::ranges::find(kernel.scratch, buffer, &passes::Scratch::value);
        const bool is_scratch = scratch != kernel.scratch.end();
        nest.cursors.push_back(
            {is_scratch ? kNone : slot_of(buffer),
             is_scratch ? static_cast<int>(scratch - kernel.scratch.begin()) : kNone,
             sizes_.add(address.offset), sizes_.add(address.strides)});
      }
    }
    const auto buffer_of = [&](ir::ValueId id) {
      return Launch::Buffer{graph_[id].dtype, accumulation(kernel, id)};
    };
    for (const auto& [id, dead] : kernel.results) {
      launch.results.push_back({buffer_of(id), slot_of(id), slot_of(dead),
                                sizes_.add(graph_[id].sizes), graph_[id].packing.order});
    }
    for (const auto& [id, row_elements] : kernel.scratch)
      launch.scratch.push_back({buffer_of(id), sizes_.add(row_elements)});
    return launch;
  }

  template <class Work>
  void append(Work work, Note note) {
    plan_.steps.push_back({evaluated(), std::move(work)});
    note.follows = std::exchange(follows_, {});
    plan_.notes.push_back(std::move(note));
  }

  void test_what_is_known() {
    std::erase_if(untested_, [&](size_t check) {
      const ir::Expr condition = graph_.checks[check].condition;
      if (!sizes_.can_evaluate(condition)) return false;
      for_each_symbol(condition, [&](ir::Expr symbol) {
        plan_.checks[check].symbols.push_back(
            {graph_.scope->symbol(symbol).name, symbol.type(), sizes_.add(symbol)});
      });
      append(Test{sizes_.add(condition), check}, {Note::Kind::Check});
      return true;
    });
  }

  void wait() {
    call_at(last_collective_).sends = true;
    for (const ir::ValueId id : arriving_) follows_.insert(makers_.at(id));
    for (const ir::ValueId id : std::exchange(arriving_, {})) makers_[id] = plan_.steps.size();
    append(Wait{}, {Note::Kind::Library, "pliant::wait", "wait()",
                    "it waits for the collectives that are under way"});
  }

  void wait_for(ir::ValueId buffer) {
    if (arriving_.contains(buffer)) wait();
  }

  void wait_for(const passes::Kernel& kernel) {
    for (const passes::LoopNest& nest : kernel.nests) {
      for (const passes::Cursor& cursor : nest.cursors) wait_for(cursor.buffer);
    }
  }

  void wait_for(const ir::Node& node) {
    for (const ir::ValueId id : node.operands) wait_for(places_[id].root);
  }

  void add_kernel(const passes::Kernel& kernel, bool can_miss_later) {
    if (kernel.nests.empty()) return;
    wait_for(kernel);
    const ir::ValueId last = kernel.nests.back().cursors.back().buffer;
    std::optional<Target> saves;
    const auto takes_input = [&](const auto& result) {
      return result.second != ir::kNoValue && producer(result.second).template is<ir::Input>();
    };
    if (kernel.in_place && can_miss_later) {
      saves = target_of(graph_.nodes[*kernel.in_place]);
    } else if (kernel.in_place || std::ranges::any_of(kernel.results, takes_input)) {
      first_unsaved_write_ = first_unsaved_write_.value_or(plan_.steps.size());
    }
    append(launch_of(kernel), {.kind = Note::Kind::Kernel,
                               .name = "pliant::" + name_of(kernel),
                               .text = to_string(kernel, names_),
                               .where = kernel.in_place ? graph_.nodes[*kernel.in_place].where
                                        : last != ir::kNoValue ? producer(last).where
                                                               : ""});
    plan_.steps.back().saves = std::move(saves);
  }

  void add_read(const ir::Node& node) {
    const bool is_on_gpu = graph_[node.operands[0]].device == ir::Device::Gpu;
    append(Read{operand(node.operands[0]), sizes_.bind(node.as<ir::Bind>()->symbol)},
           {.kind = Note::Kind::Read,
            .text = to_string(node, names_) + (is_on_gpu ? ", which waits for the GPU" : ""),
            .where = node.where});
  }

  void add_products(const ir::Node& node, const passes::Kernel* epilogue) {
    if (epilogue != nullptr) wait_for(*epilogue);
    const ir::Value& first = graph_[node.results[0]];
    Product step{.device = first.device, .dtype = first.dtype};
    if (const auto* convolution = node.as<ir::Convolution>()) {
      step.convolution = *convolution;
      step.sizes = sizes_.add(first.sizes);
    }
    const std::string text = to_string(node, names_);
    const std::string name = name_of(node);
    for (const ir::ValueId id : node.operands) step.operands.push_back(operand(id));
    for (const ir::ValueId id : node.results) step.results.push_back(slot_of(id));
    ++plan_.library_calls;
    Note note{Note::Kind::Library, "pliant::call " + name, text,
              step.device == ir::Device::Cpu ? "it is one of pliant's own routines"
                                             : "torch multiplies on a GPU",
              node.where};
    if (epilogue != nullptr) {
      step.epilogue = launch_of(*epilogue);
      note.kind = Note::Kind::Kernel;
      note.name = "pliant::" + name + "_" + name_of(*epilogue);
      note.text += "\n" + to_string(*epilogue, names_);
      note.why.clear();
    }
    append(std::move(step), std::move(note));
  }

  void add_call(const ir::Node& node) {
    const auto& [callee, numbers] = *node.as<ir::Library>();
    LibraryCall call{.callee = callee, .numbers = sizes_.add(numbers)};
    for (const ir::ValueId id : node.operands) call.operands.push_back(operand(id));
    for (const ir::ValueId id : node.results) {
      call.results.push_back(binding_of(id));
      if (graph_[id].lies_in < 0) continue;
      call.in_place.resize(node.operands.size());
      call.in_place[graph_[id].lies_in] = true;
    }
    if (communicates(node)) {
      arriving_.insert(node.results[0]);
      last_collective_ = plan_.steps.size();
    } else {
      ++plan_.library_calls;
    }
    if (callee->is_custom_operator()) last_custom_call_ = plan_.steps.size();
    const std::string text = to_string(node, names_);
    append(std::move(call),
           {Note::Kind::Library, "pliant::call " + name_of(node), text, callee->why, node.where});
  }

  Plan& plan_;
  const ir::Graph& graph_;
  shape::ProgramBuilder sizes_;
  std::vector<ir::Placement> places_;
  std::vector<int> producers_;
  std::vector<std::string> names_;
  std::unordered_map<ir::ValueId, size_t> makers_;  // the step that first touches each buffer
  std::set<size_t> follows_;                        // of the step being built
  std::vector<size_t> untested_;                    // checks
  std::set<ir::ValueId> arriving_;  // the results of collectives since the last wait
  size_t last_collective_ = 0;
  std::optional<size_t> last_custom_call_;
  std::optional<size_t> first_unsaved_write_;
  std::unordered_map<ir::ValueId, int> slots_;
  std::vector<size_t> last_use_;  // by slot
};

}  // namespace

Plan make_plan(const ir::Graph& graph, const Interface& interface,
               const ir::ByDevice<Capabilities>& capabilities) {
  Plan plan;
  Planner planner(plan, graph);
  planner.enter(interface);
  planner.follow(passes::schedule(graph, interface.written), capabilities);
  planner.finish(interface);
  return plan;
}

}  // namespace pliant::plan
