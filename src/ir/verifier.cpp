#include "ir/verifier.h"

#include <algorithm>
#include <utility>

#include "ir/printer.h"

namespace pliant::ir {
namespace {

struct Fault {
  const char* message;
};

void expect(bool condition, const char* message) {
  if (!condition) throw Fault{message};
}

bool is_order(const Order& order, size_t rank) {
  return std::ranges::is_permutation(order, contiguous_order(rank));
}

bool are_distinct_dims(std::vector<int> dims, size_t rank) {
  std::ranges::sort(dims);
  return std::ranges::adjacent_find(dims) == dims.end() &&
         (dims.empty() || (dims.front() >= 0 && std::cmp_less(dims.back(), rank)));
}

bool has_ranks(const IndexMap& map, size_t from, size_t to) {
  return map.rank == from && map.dims.size() == to &&
         std::ranges::all_of(map.dims, [&](const Affine& x) { return x.strides.size() == from; });
}

bool combines(PointOp op) {
  return op == PointOp::Add || op == PointOp::Mul || op == PointOp::Min || op == PointOp::Max;
}

void verify_layout(const Value& value, bool is_from_outside) {
  const size_t rank = value.sizes.size();
  const Packing& packing = value.packing;
  expect(rank <= kMaxRank, "too many dimensions");
  expect(std::ranges::all_of(value.sizes, [](Expr e) { return e.hint() >= 0; }), "a negative size");
  expect(is_order(packing.order, rank), "the order is not a permutation");
  expect(packing.gaps.size() == packing.spacing.size() &&
             (packing.is_dense() || packing.gaps.size() == rank),
         "the spacing has the wrong rank");
  expect(packing.unit_strides.operands().empty(), "the unit strides are no symbol");
  expect(!is_from_outside || value.declared.empty() || value.declared.size() == rank,
         "the declared sizes have the wrong rank");
}

/// Checks one node, whose operands are known to be defined.
struct NodeVerifier {
  const Graph& graph;
  const Node& node;
  const std::vector<int>& producers;

  [[nodiscard]] const Value& operand(size_t i) const { return graph[node.operands[i]]; }
  [[nodiscard]] const Value& result() const { return graph[node.results[0]]; }

  void arity(size_t count) const {
    expect(node.operands.size() == count, "wrong number of operands");
    expect(node.results.size() == 1, "expected one result");
  }

  // Sizes that a check ties together need not look alike, but they agreed when captured.
  static bool agree(const Sizes& a, const Sizes& b) {
    return std::ranges::equal(a, b, {}, &Expr::hint, &Expr::hint);
  }

  void elementwise(size_t i, const Sizes& sizes) const {
    expect(operand(i).sizes.empty() || agree(operand(i).sizes, sizes), "an operand's sizes differ");
  }

  void reads_through(const IndexMap& map) const {
    expect(operand(0).dtype == result().dtype, "the dtype changes");
    expect(has_ranks(map, result().sizes.size(), operand(0).sizes.size()),
           "the index map has the wrong rank");
  }

  void holes_are_filled(const Argument& argument, const Library& call) const {
    if (const auto* hole = std::get_if<Argument::Tensor>(&argument.value))
      expect(hole->operand < node.operands.size(), "no such operand");
    if (const auto* hole = std::get_if<Argument::Number>(&argument.value))
      expect(hole->index < call.numbers.size(), "no such number");
    if (const auto* items = std::get_if<Argument::Items>(&argument.value)) {
      expect(items->kind != Argument::Items::Kind::Dict || items->all.size() % 2 == 0,
             "a key has no value");
      for (const Argument& item : items->all) holes_are_filled(item, call);
    }
  }

  /// The passes look into these. The backward has a gradient first, and the results after the mask.
  void attends(const Operator& op, size_t gradients) const {
    const bool is_backward = gradients > 0;
    const size_t mask = gradients + 3;
    const size_t least = mask + (is_backward ? 2 : 0);
    expect(op.arguments.size() == least + 3 && node.results.size() == 2 + gradients &&
               (node.operands.size() == least || node.operands.size() == least + 1),
           "wrong number of operands");
    const auto has_rank = [&](ValueId id, size_t rank) { return graph[id].sizes.size() == rank; };
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const bool is_logsumexp = is_backward && i + 1 == node.operands.size();
      const bool is_mask = i == mask && node.operands.size() > least;
      expect(has_rank(node.operands[i], is_logsumexp ? 3 : 4) ||
                 (is_mask && has_rank(node.operands[i], 2)),
             "wrong ranks");
    }
    for (size_t i = 0; i < node.results.size(); ++i)
      expect(has_rank(node.results[i], !is_backward && i == 1 ? 3 : 4), "wrong ranks");
  }

  void operator()(const Input& /*op*/) const { arity(0); }
  void operator()(const Fill& /*op*/) const { arity(0); }

  void operator()(const Constant& op) const {
    arity(0);
    expect(result().packing.is_dense() &&
               shape::product(result().sizes) * bytes(result().dtype) == std::ssize(*op.bytes),
           "the bytes do not fit the sizes");
  }

  void operator()(const Library& call) const {
    const auto* op = call.callee->as<Operator>();
    if (op == nullptr) return;
    expect(std::ranges::none_of(op->arguments, &Argument::contains<Argument::Opaque>),
           "an argument has state");
    expect(op->written.size() <= node.results.size(), "a written operand has no new version");
    for (const Argument& argument : op->arguments) holes_are_filled(argument, call);
    for (const size_t i : op->written) expect(i < node.operands.size(), "no such operand");
    for (size_t i = 0; i < op->operand_orders.size(); ++i) {
      const Order& order = op->operand_orders[i];
      expect(
          order.empty() || (i < node.operands.size() && is_order(order, operand(i).sizes.size())),
          "an operand's order is not a permutation");
    }
    expect(!call.callee->groups_heads || (node.operands.size() >= 3 && !node.results.empty()),
           "it is no attention");
    if (op->name == "pliant::_attention") attends(*op, 0);
    if (op->name == "pliant::_attention_backward") attends(*op, 1);
  }

  void operator()(const Iota& op) const {
    arity(0);
    expect(result().dtype == DType::I64, "an iota is int64");
    expect(op.index.strides.size() == result().sizes.size(), "the index has the wrong rank");
  }

  void operator()(const Map& op) const {
    const PointOpInfo about = info(op.op);
    arity(about.arity);
    const DType dtype = operand(about.arity - 1).dtype;
    for (size_t i = 0; i < about.arity; ++i) {
      elementwise(i, result().sizes);
      const bool condition = op.op == PointOp::Select && i == 0;
      expect(operand(i).dtype == (condition ? DType::Bool : dtype), "the operands' dtypes differ");
    }
    const DType yields = about.signature == Signature::Compare ? DType::Bool : dtype;
    expect(op.op == PointOp::Cast || result().dtype == yields, "the result has the wrong dtype");
    expect(about.signature == Signature::Move || !is_half(dtype), "arithmetic in half precision");
    expect(op.op == PointOp::Copy || (!is_opaque(dtype) && !is_opaque(result().dtype)),
           "arithmetic on an opaque dtype");
    expect(about.signature != Signature::Bitwise || !is_float(dtype), "a bitwise op on floats");
    const bool real = about.signature == Signature::Rounding || about.signature == Signature::Maths;
    expect(!real || is_float(dtype), "a float op on integers");
  }

  void operator()(const Reduce& op) const {
    arity(1);
    expect(operand(0).dtype == result().dtype && is_accumulator(result().dtype),
           "not an accumulator's dtype");
    expect(combines(op.op), "it cannot combine so");
    Sizes sizes = operand(0).sizes;
    expect(are_distinct_dims(op.dims, sizes.size()), "no such dimension");
    for (const int dim : op.dims) sizes[dim] = 1;
    expect(agree(sizes, result().sizes), "the result has the wrong sizes");
  }

  void operator()(const View& op) const {
    arity(1);
    reads_through(op.map);
  }

  void operator()(const Reshape& /*op*/) const {
    arity(1);
    expect(operand(0).dtype == result().dtype, "the dtype changes");
    expect(agree({shape::product(operand(0).sizes)}, {shape::product(result().sizes)}),
           "the number of elements changes");
  }

  void operator()(const Concat& op) const {
    arity(std::max<size_t>(node.operands.size(), 1));
    Expr total = 0;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      Sizes sizes = operand(i).sizes;
      expect(static_cast<size_t>(op.dim) < std::min(sizes.size(), result().sizes.size()),
             "no such dimension");
      total = total + std::exchange(sizes[op.dim], result().sizes[op.dim]);
      expect(operand(i).dtype == result().dtype && agree(sizes, result().sizes),
             "a piece does not fit");
    }
    expect(agree({total}, {result().sizes[op.dim]}), "the pieces do not add up");
  }

  void operator()(const Gather& op) const {
    arity(1 + op.dims.size());
    reads_through(op.map);
    expect(are_distinct_dims(op.dims, operand(0).sizes.size()), "no such dimension");
    for (size_t i = 1; i < node.operands.size(); ++i) {
      elementwise(i, result().sizes);
      expect(operand(i).dtype == DType::I64, "an index is int64");
    }
  }

  void operator()(const Scatter& op) const {
    arity(2 + op.dims.size());
    expect(operand(0).dtype == result().dtype && operand(1).dtype == result().dtype,
           "the dtype changes");
    expect(op.op == PointOp::Copy || !is_half(result().dtype), "arithmetic in half precision");
    expect(agree(operand(0).sizes, result().sizes), "the result has the wrong sizes");
    expect(has_ranks(op.map, operand(1).sizes.size(), result().sizes.size()),
           "the index map has the wrong rank");
    expect(are_distinct_dims(op.dims, result().sizes.size()), "no such dimension");
    expect(op.op == PointOp::Copy || (combines(op.op) && !is_opaque(result().dtype)),
           "it cannot combine so");
    for (size_t i = 2; i < node.operands.size(); ++i) {
      elementwise(i, operand(1).sizes);
      expect(operand(i).dtype == DType::I64, "an index is int64");
    }
  }

  void operator()(const Write& /*op*/) const {
    arity(3);
    ValueId target = node.operands[1];
    while (graph.nodes[producers[target]].is<View, Reshape>()) {
      target = graph.nodes[producers[target]].operands[0];
    }
    expect(target == node.operands[0], "the target is not a view of the base");
    elementwise(2, operand(1).sizes);
    expect(operand(0).dtype == result().dtype && operand(2).dtype == result().dtype,
           "the dtype changes");
    expect(agree(operand(0).sizes, result().sizes), "the result has the wrong sizes");
  }

  void operator()(const Matmul& /*op*/) const {
    expect(!node.results.empty() && node.operands.size() == node.results.size() + 1,
           "wrong number of operands");
    const Sizes& a = operand(0).sizes;
    for (size_t i = 1; i < node.operands.size(); ++i) {
      const Sizes& b = operand(i).sizes;
      const bool is_batch = node.results.size() == 1 && b.size() > 2 && b.size() == a.size();
      expect(!a.empty() && (b.size() == 2 || is_batch), "wrong ranks");
      expect(agree({a.back()}, {b[b.size() - 2]}), "the inner sizes differ");
      Sizes sizes = a;
      sizes.back() = b.back();
      expect(agree(sizes, graph[node.results[i - 1]].sizes), "the result has the wrong sizes");
    }
  }

  void operator()(const Convolution& op) const {
    arity(op.pools ? 1 : 2);
    const size_t rank = result().sizes.size();
    expect((rank == 3 || rank == 4) && operand(0).sizes.size() == rank &&
               (op.pools ? op.size.size() + 2 : operand(1).sizes.size()) == rank,
           "wrong ranks");
    for (const auto* list : {&op.stride, &op.padding, &op.dilation})
      expect(list->size() + 2 == rank, "a number is missing for some dimension");
    const auto are_from = [](const std::vector<int64_t>& list, int64_t least) {
      return std::ranges::all_of(list, [&](int64_t x) { return x >= least; });
    };
    expect(are_from(op.stride, 1) && are_from(op.padding, 0) && are_from(op.dilation, 1) &&
               are_from(op.size, 1) && op.groups >= 1 && (!op.pools || combines(*op.pools)),
           "the window is malformed");
    for (const ValueId id : node.operands)
      expect(graph[id].dtype == DType::F32 && result().dtype == DType::F32, "it is not in float32");
    expect(op.pools || agree({operand(0).sizes[1], result().sizes[1]},
                             {operand(1).sizes[1] * op.groups, operand(1).sizes[0]}),
           "the channels do not fit the weight");
  }

  void operator()(const Bind& op) const {
    expect(node.operands.size() == 1 && node.results.empty(), "wrong number of operands");
    expect(op.symbol.kind() == shape::Kind::Symbol && !is_known_on_entry(op.symbol),
           "only a computed symbol can be bound");
  }
};

}  // namespace

void verify(const Graph& graph) {
  const std::vector<int> producers = graph.producers();
  std::vector<bool> defined(graph.values.size());
  const auto is_defined = [&](ValueId id) { return static_cast<bool>(defined.at(id)); };
  const auto owned = [&](Expr e) {
    expect(e.is_constant() || e.term()->scope == graph.scope.get(), "a size of another capture");
  };
  for (const Node& node : graph.nodes) {
    try {
      expect(std::ranges::all_of(node.operands, is_defined), "an operand is not defined yet");
      for (const ValueId id : node.results) {
        expect(!is_defined(id), "a value is defined twice");
        defined[id] = true;
        const Value& value = graph[id];
        std::ranges::for_each(value.sizes, owned);
        verify_layout(value, node.is<Input, Library>());
        expect(value.lies_in < 0 || (node.is<Write, Scatter, Library, Map>() &&
                                     value.lies_in < std::ssize(node.operands)),
               "it cannot write in place");
        const auto is_beside = [&](ValueId other) { return graph[other].device == value.device; };
        expect(node.is<Library>() || std::ranges::all_of(node.operands, is_beside),
               "an operand is on another device");
      }
      Op op = node.op;
      for_each_expr(op, owned);
      std::visit(NodeVerifier{graph, node, producers}, node.op);
    } catch (const Fault& fault) {
      // A call whose holes are not filled cannot be printed.
      const Operator* op = node.is<Library>() ? callee_of(node)->as<Operator>() : nullptr;
      throw std::logic_error((node.where.empty() ? "" : node.where + ": ") +
                             (op != nullptr ? op->name : to_string(node, value_names(graph))) +
                             ": " + fault.message);
    }
  }
  if (!std::ranges::all_of(graph.outputs, is_defined) ||
      !std::ranges::all_of(graph.saved, is_defined)) {
    throw std::logic_error("an output is not defined");
  }
}

}  // namespace pliant::ir
