// From a graph to a plan: the list of passes, and then the layout of steps, slots and registers.
#include "ir/printer.h"
#include "ir/verifier.h"
#include "passes/fuse.h"
#include "passes/hoist.h"
#include "passes/legalize.h"
#include "passes/narrow.h"
#include "passes/overlap.h"
#include "passes/products.h"
#include "passes/reuse.h"
#include "passes/simplify.h"
#include "runtime/executor/executor.h"
#include "runtime/executor/reference.h"

namespace pliant::runtime {
namespace {

ir::Graph optimize(ir::Graph graph, const Plan::Interface& interface,
                   const CompileOptions& options) {
  const auto run = [&](const char* name, const std::function<ir::Graph(const ir::Graph&)>& pass) {
    graph = pass(graph);
    try {
      if (options.verify) ir::verify(graph);
    } catch (const std::logic_error& error) {
      throw std::logic_error(std::string("after ") + name + ": " + error.what());
    }
  };
  run("capture", std::identity());
  if (!interface.written.empty() && !options.reference) {
    run("hoist-reads", passes::hoist_reads);
    run("write-inputs-in-place",
        [&](const ir::Graph& g) { return passes::write_inputs_in_place(g, interface.written); });
  }
  run("simplify", passes::simplify);
  run("skip-repeated-heads", passes::skip_repeated_heads);
  run("narrow-to-slices", passes::narrow_to_slices);
  run("copy-before-writes", passes::copy_before_writes);
  // After simplify, which may merge two outputs, or find that a reshape needs no copy.
  run("insert-copies", passes::insert_copies);
  run("delay-readers", passes::delay_readers);
  run("group-products", passes::group_products);
  if (options.reference) run("lower-to-aten", lower_to_aten);
  return graph;
}

}  // namespace

class Planner {
 public:
  Planner(Plan& plan, const CompileOptions& options)
      : plan_(plan),
        graph_(plan.graph_),
        sizes_(plan.sizes_),
        options_(options),
        places_(place_all(graph_)),
        producers_(graph_.producers()),
        names_(ir::value_names(graph_)) {
    for (const ir::Check& check : graph_.checks) untested_.push_back(&check);
  }

  void build(const Plan::Interface& interface) {
    for (const ir::Expr symbol : interface.given) plan_.given_.push_back(sizes_.bind(symbol));
    for (const ir::Node& node : graph_.nodes) {
      if (const auto* input = node.as<ir::Input>())
        plan_.inputs_.push_back(receive(node.results[0], input->index));
    }
    plan_.evaluated_before_inputs_ = sizes_.size();
    test_what_is_known();
    plan_.entry_steps_ = plan_.steps_.size();

    passes::Schedule schedule = passes::fuse(graph_);
    const size_t first_certain = first_that_cannot_miss(schedule);
    for (const ir::ValueId id : graph_.outputs) plan_.in_place_.push_back(graph_[id].lies_in >= 0);
    for (const size_t output :
         passes::overwrite_inputs(schedule, graph_, interface.written, first_certain))
      plan_.in_place_[output] = true;
    passes::reuse_operands(schedule, graph_);
    for (size_t i = 0; i < schedule.size(); ++i) {
      can_miss_later_ = i < first_certain;
      const auto* unfused = std::get_if<passes::Unfused>(&schedule[i]);
      if (unfused == nullptr || !graph_.nodes[unfused->node].is<ir::Matmul>()) {
        std::visit([&](const auto& work) { add(work); }, schedule[i]);
        continue;
      }
      const ir::Node& products = graph_.nodes[unfused->node];
      const auto* next =
          i + 1 < schedule.size() ? std::get_if<passes::Kernel>(&schedule[i + 1]) : nullptr;
      const bool fuses = next != nullptr && passes::is_epilogue(*next, products, graph_);
      add_products(products, fuses ? next : nullptr);
      if (fuses) ++i;
    }
    if (!arriving_.empty()) wait();
    if (!untested_.empty()) throw std::logic_error("a check mentions a size that is never known");

    for (const auto* list : {&graph_.outputs, &graph_.saved}) {
      for (const ir::ValueId id : *list) plan_.outputs_.push_back(operand(id));
    }
    for (const ir::Expr e : interface.reports) plan_.reports_.push_back(sizes_.add(e));
    plan_.point_of_no_return_ = first_unsaved_write_.value_or(plan_.steps_.size());
    // A size may overflow, so all are computed by then.
    for (Plan::Step& step : std::span(plan_.steps_).subspan(plan_.point_of_no_return_))
      step.evaluated = sizes_.size();
    if (last_custom_call_) plan_.last_custom_call_ = &plan_.steps_[*last_custom_call_];
    plan_.slots_ = last_use_.size();
    plan_.seconds_ = std::vector<std::atomic<double>>(plan_.steps_.size());
    for (size_t slot = 0; slot < last_use_.size(); ++slot) {
      if (last_use_[slot] < plan_.steps_.size())
        plan_.steps_[last_use_[slot]].dead.push_back(static_cast<int>(slot));
    }
  }

 private:
  /// Checks follow library calls and reads. Collectives may be waited for at the very end.
  [[nodiscard]] size_t first_that_cannot_miss(const passes::Schedule& schedule) const {
    if (std::ranges::any_of(graph_.nodes, ir::communicates)) return schedule.size();
    const auto can_miss = [&](const auto& work) {
      const auto* unfused = std::get_if<passes::Unfused>(&work);
      return unfused != nullptr && !graph_.nodes[unfused->node].template is<ir::Matmul>();
    };
    return std::find_if(schedule.rbegin(), schedule.rend(), can_miss).base() - schedule.begin();
  }

  /// What a Write or a Scatter changes.
  Plan::Target target_of(const ir::Node& node) {
    const auto* scatter = node.as<ir::Scatter>();
    if (scatter == nullptr) return {operand(node.operands[1])};
    Plan::Target target{operand(node.operands[0]), sizes_.add(graph_[node.operands[1]].sizes)};
    const std::vector<int> loops = coordinates_of(*scatter).value();
    for (const int loop : loops) target.indices.emplace_back(loop);
    for (size_t k = 0; k < scatter->dims.size(); ++k)
      target.indices[scatter->dims[k]] = operand(node.operands[k + 2]);
    return target;
  }

  /// The slot of a buffer, which the step being built uses.
  int slot_of(ir::ValueId buffer) {
    const int slot = slots_.try_emplace(buffer, slots_.size()).first->second;
    last_use_.resize(slots_.size());
    last_use_[slot] = plan_.steps_.size();
    if (!graph_.nodes[producers_[buffer]].is<ir::Input>()) {
      const size_t maker = makers_.try_emplace(buffer, plan_.steps_.size()).first->second;
      if (maker < plan_.steps_.size()) follows_.insert(maker);
    }
    return slot;
  }

  Plan::Operand operand(ir::ValueId id) {
    const auto& [root, layout] = places_[id];
    if (root == id) return {.slot = slot_of(root), .is_view = false};
    return {slot_of(root), true, sizes_.add(graph_[id].sizes), sizes_.add(layout.strides),
            sizes_.add(layout.offset)};
  }

  Plan::Received receive(ir::ValueId id, int input = -1) {
    return {slot_of(id), Arrival(graph_[id], sizes_), input};
  }

  template <class Work>
  void append(Work work, Note note) {
    plan_.steps_.push_back({sizes_.size(), std::move(work)});
    note.follows = std::exchange(follows_, {});
    plan_.notes_.push_back(std::move(note));
  }

  void test_what_is_known() {
    std::erase_if(untested_, [&](const ir::Check* check) {
      if (!sizes_.can_evaluate(check->condition)) return false;
      for_each_symbol(check->condition, [&](ir::Expr symbol) {
        plan_.checked_symbols_[symbol] = sizes_.add(symbol);
      });
      append(Plan::Test{sizes_.add(check->condition), check}, {Note::Kind::Check});
      return true;
    });
  }

  void wait_for(ir::ValueId buffer) {
    if (arriving_.contains(buffer)) wait();
  }

  void wait() {
    std::get<Plan::Call>(plan_.steps_[last_collective_].work).sends = true;
    for (const ir::ValueId id : arriving_) follows_.insert(makers_.at(id));
    for (const ir::ValueId id : std::exchange(arriving_, {})) makers_[id] = plan_.steps_.size();
    append(Plan::Wait{}, {Note::Kind::Library, "pliant::wait", "wait()",
                          "it waits for the collectives that are under way"});
  }

  void wait_for(const passes::Kernel& kernel) {
    for (const passes::LoopNest& nest : kernel.nests) {
      for (const passes::Cursor& cursor : nest.cursors) wait_for(cursor.buffer);
    }
  }

  void wait_for(const ir::Node& node) {
    for (const ir::ValueId id : node.operands) wait_for(places_[id].root);
  }

  Launch launch_of(const passes::Kernel& kernel) {
    ++plan_.kernels_;
    return {kernel, graph_, sizes_, [&](ir::ValueId id) { return slot_of(id); }, options_.clock};
  }

  void add(const passes::Kernel& kernel) {
    if (kernel.nests.empty()) return;
    wait_for(kernel);
    const ir::ValueId last = kernel.nests.back().cursors.back().buffer;
    std::optional<Plan::Target> saves;
    const auto takes_input = [&](const auto& result) {
      return result.second != ir::kNoValue &&
             graph_.nodes[producers_[result.second]].template is<ir::Input>();
    };
    if (kernel.in_place && can_miss_later_) {
      saves = target_of(graph_.nodes[*kernel.in_place]);
    } else if (kernel.in_place || std::ranges::any_of(kernel.results, takes_input)) {
      first_unsaved_write_ = first_unsaved_write_.value_or(plan_.steps_.size());
    }
    append(launch_of(kernel),
           {.kind = Note::Kind::Kernel,
            .name = "pliant::" + name_of(kernel),
            .text = to_string(kernel, names_),
            .where = kernel.in_place        ? graph_.nodes[*kernel.in_place].where
                     : last != ir::kNoValue ? graph_.nodes[producers_[last]].where
                                            : ""});
    plan_.steps_.back().saves = std::move(saves);
  }

  void add(const passes::Unfused& unfused) {
    const ir::Node& node = graph_.nodes[unfused.node];
    wait_for(node);
    if (const auto* bind = node.as<ir::Bind>()) {
      append(Plan::Read{operand(node.operands[0]), sizes_.bind(bind->symbol)},
             {.kind = Note::Kind::Read, .text = to_string(node, names_), .where = node.where});
    } else {
      add_call(node);
    }
    test_what_is_known();
  }

  void add_products(const ir::Node& node, const passes::Kernel* epilogue) {
    wait_for(node);
    if (epilogue != nullptr) wait_for(*epilogue);
    Plan::Multiply step;
    for (const ir::ValueId id : node.operands) step.operands.push_back(operand(id));
    for (const ir::ValueId id : node.results) step.results.push_back(slot_of(id));
    ++plan_.library_calls_;
    Note note{Note::Kind::Library, "pliant::call matmul", to_string(node, names_),
              "it is one of pliant's own routines", node.where};
    if (epilogue != nullptr) {
      step.epilogue.emplace(launch_of(*epilogue));
      note.kind = Note::Kind::Kernel;
      note.name = "pliant::matmul_" + name_of(*epilogue);
      note.text += "\n" + to_string(*epilogue, names_);
      note.why.clear();
    }
    append(std::move(step), std::move(note));
  }

  void add_call(const ir::Node& node) {
    const auto& [callee, numbers] = *node.as<ir::Library>();
    Plan::Call call{.routine = std::static_pointer_cast<const Routine>(callee),
                    .numbers = sizes_.add(numbers)};
    for (const ir::ValueId id : node.operands) call.operands.push_back(operand(id));
    for (const ir::ValueId id : node.results) {
      call.results.push_back(receive(id));
      if (graph_[id].lies_in < 0) continue;
      call.in_place.resize(node.operands.size());
      call.in_place[graph_[id].lies_in] = true;
    }
    if (communicates(node)) {
      arriving_.insert(node.results[0]);
      last_collective_ = plan_.steps_.size();
    } else {
      ++plan_.library_calls_;
    }
    if (const auto* op = dynamic_cast<const OperatorCall*>(callee.get()); op != nullptr && op->site)
      last_custom_call_ = plan_.steps_.size();
    const std::string text = to_string(node, names_);
    const std::string name = text.substr(0, text.find('('));
    const char* why = call.routine->why;
    append(std::move(call), {Note::Kind::Library, "pliant::call " + name, text, why, node.where});
  }

  Plan& plan_;
  const ir::Graph& graph_;
  shape::Program& sizes_;
  const CompileOptions& options_;
  std::vector<ir::Placement> places_;
  std::vector<int> producers_;
  std::vector<std::string> names_;
  std::unordered_map<ir::ValueId, size_t> makers_;  // the step that first touches each buffer
  std::set<size_t> follows_;                        // of the step being built
  std::vector<const ir::Check*> untested_;
  std::set<ir::ValueId> arriving_;  // the results of collectives since the last wait
  size_t last_collective_ = 0;
  std::optional<size_t> last_custom_call_;
  bool can_miss_later_ = false;  // than the step being built
  std::optional<size_t> first_unsaved_write_;
  std::unordered_map<ir::ValueId, int> slots_;
  std::vector<size_t> last_use_;  // by slot
};

Plan::Plan(ir::Graph graph, const Interface& interface, const CompileOptions& options)
    : graph_(optimize(std::move(graph), interface, options)),
      conforms_(interface.conforms),
      clock_(options.clock) {
  Planner(*this, options).build(interface);
}

}  // namespace pliant::runtime
