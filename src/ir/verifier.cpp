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
    expect(map.rank == result().sizes.size() && map.dims.size() == operand(0).sizes.size(),
           "the index map has the wrong rank");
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
    Sizes sizes = operand(0).sizes;
    for (const int dim : op.dims) {
      expect(static_cast<size_t>(dim) < sizes.size(), "no such dimension");
      sizes[dim] = 1;
    }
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
    arity(node.operands.size());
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
    expect(op.map.rank == operand(1).sizes.size() && op.map.dims.size() == result().sizes.size(),
           "the index map has the wrong rank");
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
        expect(
            std::ranges::is_permutation(value.packing.order, contiguous_order(value.sizes.size())),
            "the order is not a permutation");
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
      throw std::logic_error((node.where.empty() ? "" : node.where + ": ") +
                             to_string(node, value_names(graph)) + ": " + fault.message);
    }
  }
  if (!std::ranges::all_of(graph.outputs, is_defined) ||
      !std::ranges::all_of(graph.saved, is_defined)) {
    throw std::logic_error("an output is not defined");
  }
}

}  // namespace pliant::ir
