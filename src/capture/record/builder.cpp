#include "capture/record/builder.h"

#include <algorithm>
#include <ranges>

namespace pliant::capture {

using ir::IndexMap;

DType Val::dtype() const { return builder->graph()[id].dtype; }
Sizes Val::sizes() const { return builder->facts().simplify(builder->graph()[id].sizes); }
size_t Val::rank() const { return builder->graph()[id].sizes.size(); }
ir::Device Val::device() const { return builder->graph()[id].device; }

Val Val::like(Expr number) const {
  return builder->add_external(ir::Fill{number}, {}, {{.dtype = dtype(), .device = device()}})[0];
}

Val Val::to(DType dtype) const {
  if (dtype == this->dtype()) return *this;
  return builder->copy(*this, dtype, builder->order(*this));
}

Val Builder::add(ir::Op op, std::vector<Val> operands, DType dtype, Sizes sizes, ir::Order order) {
  if (order.empty()) order = ir::contiguous_order(sizes.size());
  ir::Value result{dtype, std::move(sizes), {std::move(order)}};
  if (std::ranges::any_of(operands, &Val::is_on_gpu)) result.device = ir::Device::Gpu;
  for (Val& operand : operands) operand = on(result.device, operand);
  return add_external(std::move(op), operands, {std::move(result)})[0];
}

Val Builder::on(ir::Device device, Val x) {
  if (x.device() == device) return x;
  if (device == ir::Device::Cpu) throw Decline();
  int most_nodes = 256;
  return remake_on_gpu(x, most_nodes);
}

Val Builder::remake_on_gpu(Val x, int& budget) {
  const auto makes_it = [&](const ir::Node& node) {
    return std::ranges::count(node.results, x.id) > 0;
  };
  const ir::Node node = *std::ranges::find_if(std::views::reverse(graph_.nodes), makes_it);
  if (--budget < 0 ||
      !node.is<ir::Fill, ir::Iota, ir::Constant, ir::Map, ir::View, ir::Reshape, ir::Concat>())
    throw Decline();
  std::vector<Val> operands;
  for (const ir::ValueId id : node.operands) operands.push_back(remake_on_gpu({this, id}, budget));
  ir::Value result = graph_[x.id];
  result.device = ir::Device::Gpu;
  return add_external(node.op, operands, {std::move(result)})[0];
}

std::vector<Val> Builder::add_external(ir::Op op, const std::vector<Val>& operands,
                                       std::vector<ir::Value> results) {
  constexpr size_t kMaxNodes = 100'000;
  if (graph_.nodes.size() >= kMaxNodes)
    throw Refusal("its graph has more than " + std::to_string(kMaxNodes) + " nodes");
  ir::Node node{.op = std::move(op), .where = where_()};
  for (const Val operand : operands) node.operands.push_back(operand.id);
  std::vector<Val> added;
  for (ir::Value& value : results) {
    if (value.sizes.size() > ir::kMaxRank)
      throw Refusal("a tensor has more than " + std::to_string(ir::kMaxRank) + " dimensions");
    const ir::ValueId id = graph_.add_value(std::move(value));
    const auto placed =
        place(graph_, node, id, {.layout = operands.empty() ? ir::Affine() : layout(operands[0])});
    layouts_.push_back(placed ? placed->layout : layout_of(graph_[id].packing, graph_[id].sizes));
    node.results.push_back(id);
    added.push_back({this, id});
  }
  graph_.nodes.push_back(std::move(node));
  return added;
}

Val Builder::fill(Expr value, DType dtype, Sizes sizes, ir::Order order) {
  return add(ir::Fill{value}, {}, dtype, std::move(sizes), std::move(order));
}

Val Builder::iota(const Sizes& sizes, size_t dim) {
  const Val line = add(ir::Iota{ir::Affine::unit(1, 0)}, {}, DType::I64, {sizes[dim]});
  return view(line, IndexMap::following(sizes.size(), {static_cast<int>(dim)}), sizes);
}

Val Builder::map(PointOp op, std::vector<Val> operands) {
  Sizes sizes;
  for (const Val operand : operands) sizes = facts_.broadcast(sizes, operand.sizes());
  std::vector<Sizes> strides;
  for (Val& operand : operands) {
    if (operand.rank() == 0) continue;
    operand = expand(operand, sizes);
    strides.push_back(layout(operand).strides);
  }
  const DType dtype =
      info(op).signature == ir::Signature::Compare ? DType::Bool : operands.back().dtype();
  return add(ir::Map{op}, operands, dtype, sizes, ir::pointwise_order(sizes, strides));
}

Val Builder::copy(Val x, DType dtype, ir::Order order) {
  return add(ir::Map{dtype == x.dtype() ? PointOp::Copy : PointOp::Cast}, {x}, dtype, x.sizes(),
             std::move(order));
}

Val Builder::view(Val x, IndexMap map, Sizes sizes) {
  return add(ir::View{std::move(map)}, {x}, x.dtype(), std::move(sizes));
}

Val Builder::reshape(Val x, Sizes sizes) {
  if (auto map = ir::split_map(x.sizes(), sizes)) return view(x, std::move(*map), std::move(sizes));
  return add(ir::Reshape{}, {x}, x.dtype(), std::move(sizes));
}

Val Builder::expand(Val x, const Sizes& sizes) {
  const Sizes to = facts_.simplify(sizes);
  const Sizes from = x.sizes();
  return from == to ? x : view(x, ir::broadcast_map(from, to), to);
}

Val Builder::reduce(PointOp op, Val x, const std::vector<int>& dims) {
  const bool accumulates = op == PointOp::Add || op == PointOp::Mul;
  if (accumulates || !is_accumulator(x.dtype())) {
    const DType narrow = is_float(x.dtype()) ? DType::F32 : DType::I32;
    const DType wide = is_float(x.dtype()) ? DType::F64 : DType::I64;
    // Most GPUs are slow in float64, and their trees of sums lose little in float32.
    const bool stays_single = x.is_on_gpu() && math_type(x.dtype()) == DType::F32;
    x = x.to(accumulates && !stays_single ? wide : narrow);
  }
  Sizes sizes = x.sizes();
  for (const int dim : dims) sizes[dim] = 1;
  return dims.empty() ? x : add(ir::Reduce{op, dims}, {x}, x.dtype(), sizes, order(x));
}

Val Builder::sum_to(Val x, const Sizes& sizes) {
  // A dimension is cut in two, of which one part has size 1, and the outer part is summed.
  const Sizes from = x.sizes();
  const size_t added = from.size() - sizes.size();
  Sizes cut;
  std::vector<int> source;
  std::vector<int> summed;
  for (size_t d = 0; d < from.size(); ++d) {
    const Expr kept = d < added ? Expr(1) : facts_.simplify(sizes[d - added]);
    if (kept != from[d]) {
      summed.push_back(static_cast<int>(cut.size()));
      cut.push_back(select(eq(kept, 1), from[d], 1));
    }
    cut.push_back(kept);
    source.resize(cut.size(), static_cast<int>(d));
  }
  IndexMap map{cut.size(), std::vector(from.size(), ir::Affine::zero(cut.size()))};
  for (size_t i = 0; i < cut.size(); ++i) map.dims[source[i]].strides[i] = 1;
  return reshape(reduce(PointOp::Add, view(x, std::move(map), cut), summed), facts_.simplify(sizes))
      .to(x.dtype());
}

Val Builder::write(Val base, Val target, Val value) {
  value = on(base.device(), value);
  return add(ir::Write{}, {base, target, value}, base.dtype(), base.sizes(),
             graph_[base.id].packing.order);
}

Expr Builder::read_number(Val x, int64_t hint, const std::string& name) {
  // An integer that was only just put in a tensor need not be read back.
  for (size_t n = graph_.nodes.size(); x.dtype() == DType::I64 && n-- > 0;) {
    if (std::ranges::count(graph_.nodes[n].results, x.id) == 0) continue;
    const auto* fill = graph_.nodes[n].as<ir::Fill>();
    if (fill == nullptr || fill->value.type() != shape::Type::Int) break;
    return fill->value;
  }
  const int producer = next_producer();
  const Expr symbol = graph_.scope->declare(
      shape::Computed{producer, shape::Field::Value, 0}, name + std::to_string(producer),
      is_float(x.dtype()) ? shape::Type::Float : shape::Type::Int, hint);
  add_external(ir::Bind{symbol}, {x}, {});
  return symbol;
}

Builder::Mark Builder::mark() const {
  return {graph_.nodes.size(), graph_.checks.size(), graph_.scope->symbols().size(),
          failures_.size()};
}

bool Builder::draws_since(size_t position) const {
  return std::ranges::any_of(std::span(graph_.nodes).subspan(position), ir::draws_random_numbers);
}

void Builder::abandon_since(const Mark& mark) {
  const auto is_new = [&](Expr e) {
    return !e.is_constant() && std::cmp_greater_equal(e.term()->newest_symbol, mark.symbols);
  };
  const auto ties_old_to_new = [&](const ir::Check& check) {
    bool has_old = false;
    for_each_symbol(check.condition, [&](Expr symbol) { has_old |= !is_new(symbol); });
    return has_old && is_new(check.condition) && !facts_.is_guarded(check.condition);
  };
  const std::span nodes = std::span(graph_.nodes).subspan(mark.nodes);
  const std::span checks = std::span(graph_.checks).subspan(mark.checks);
  if (failures_.size() != mark.failures || std::ranges::any_of(checks, ties_old_to_new) ||
      std::ranges::any_of(nodes, [](const ir::Node& node) {
        return node.is<ir::Input, ir::Bind>() || ir::communicates(node);
      }))
    return;

  // The others stay, since a tensor from before may have been read through them.
  std::unordered_set<ir::ValueId> removed;
  std::vector<ir::Node> kept;
  for (ir::Node& node : nodes) {
    bool goes = node.is<ir::Library>();
    for_each_expr(node.op, [&](Expr e) { goes |= is_new(e); });
    for (const ir::ValueId id : node.operands) goes |= removed.contains(id);
    for (const ir::ValueId id : node.results) goes |= std::ranges::any_of(graph_[id].sizes, is_new);
    if (goes) {
      removed.insert(node.results.begin(), node.results.end());
    } else {
      kept.push_back(std::move(node));
    }
  }
  graph_.nodes.resize(mark.nodes);
  std::ranges::move(kept, std::back_inserter(graph_.nodes));
  const auto dropped = std::ranges::remove_if(checks, is_new, &ir::Check::condition);
  graph_.checks.resize(graph_.checks.size() - dropped.size());
  // No node binds their symbols any more.
  for (const shape::Symbol& symbol : std::span(graph_.scope->symbols()).subspan(mark.symbols))
    graph_.scope->assume(eq(symbol.expr, symbol.expr.hint()));
}

void Builder::fail_if_any(Val condition) {
  // Whatever a backward indexes or divides by, its forward has tested.
  if (!facts_.in_backward())
    failures_.emplace_back(reduce(PointOp::Max, condition, ir::contiguous_order(condition.rank())),
                           where_());
}

void Builder::test_failures() {
  std::vector<std::pair<Val, std::string>> on_gpu;
  for (const auto& [failed, where] : std::exchange(failures_, {})) {
    if (failed.is_on_gpu()) {
      on_gpu.emplace_back(failed, where);
    } else {
      graph_.checks.push_back(
          {le(read_number(failed, 0, "invalid"), 0), ir::Check::Kind::Error, where});
    }
  }
  if (!on_gpu.empty()) assert_none(on_gpu);
}

void Builder::assert_none(std::span<const std::pair<Val, std::string>> failures) {
  constexpr size_t kLongestMessage = 240;  // torch passes it among the kernel's parameters
  std::string message = "pliant: an index, a label or an assertion is invalid at";
  Val holds = fill(1, DType::Bool);
  for (const auto& [failed, where] : failures) {
    holds = holds & (reshape(failed, {}) <= 0);
    const std::string place = " " + where.substr(where.rfind('/') + 1);
    if (message.find(place) == std::string::npos) message += place;
  }
  const ir::Operator assertion{
      .name = "aten::_assert_async",
      .overload = "msg",
      .arguments = {{ir::Argument::Tensor{0}}, {message.substr(0, kLongestMessage)}}};
  add_external(ir::Library({assertion, "it stops the GPU if an index was out of range"}), {holds},
               {});
}

}  // namespace pliant::capture
