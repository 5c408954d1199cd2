// The graph: a list of nodes in SSA form. A view is an index map, and a write yields a new version.
#pragma once

#include <memory>
#include <variant>

#include "ir/callee.h"
#include "shape/scope.h"

namespace pliant::ir {

using ValueId = int32_t;
constexpr ValueId kNoValue = -1;

/// The most dimensions that a value may have.
constexpr size_t kMaxRank = 16;

struct Value {
  DType dtype = DType::F32;
  Sizes sizes;
  /// The layout that eager gives it, which it has whenever it is stored. Unused for a view.
  Packing packing;
  /// For a tensor that comes from outside the plan: the sizes to bind or verify when it arrives.
  /// Unlike `sizes`, these are never simplified.
  Sizes declared;
  /// A library result that shares memory with an operand, in a way that no index map describes.
  bool is_alias = false;
  /// For a version of an input that is written in place: the position of the operand whose memory
  /// it takes. Otherwise -1.
  int lies_in = -1;
  /// Only a library call has operands on another device than its results.
  Device device = Device::Cpu;
};

/// The tensor at this position among the arguments of a plan.
struct Input {
  int index;
};
using Bytes = std::vector<std::byte>;
/// A dense tensor whose sizes and elements are known when the graph is captured. It is read where
/// it lies, and copied only to be written or handed out.
struct Constant {
  std::shared_ptr<const Bytes> bytes;
};
/// One number everywhere, converted to the result's type.
struct Fill {
  Expr value;
};
/// An int64 function of the index.
struct Iota {
  Affine index;
};
/// Element by element. An operand has the result's sizes, or no dimensions.
struct Map {
  PointOp op;
};
/// Combines along `dims`, which stay in the result with size 1.
struct Reduce {
  PointOp op;
  std::vector<int> dims;
};
/// `result[i] = operand[map(i)]`, in the operand's memory.
struct View {
  IndexMap map;
};
/// The same elements in row-major order, where no index map can say so.
struct Reshape {};
struct Concat {
  int dim;
};
/// As View, with operand `k + 1` added to coordinate `dims[k]`. The indices must be in range.
struct Gather {
  IndexMap map;
  std::vector<int> dims;
};
/// Operands: a base, a value and indices. Yields the base with each element of the value put where
/// a Gather would take it from, in row-major order: stored if `op` is Copy, and else combined.
struct Scatter {
  PointOp op;
  IndexMap map;
  std::vector<int> dims;
};
/// Operands: a base, a view of it, and a value. Yields the base with the value in that view.
struct Write {
  bool is_done = false;  // the value was made in place, and is in the view already
};
/// `[..., m, k] x [..., k, n]`, or `[..., k] x [k, n]`. The second form may have several right
/// operands, and a result for each. On the CPU an operand may be narrower than the result.
struct Matmul {};
/// Of `[images, channels, ...]` with one or two more dimensions, by a weight, as torch has it. The
/// result is contiguous, and its sizes say where the window stops.
struct Convolution {
  std::vector<int64_t> stride, padding, dilation;
  int64_t groups = 1;
  /// With this it has no weight, and combines what a window of that size sees of each channel.
  std::optional<PointOp> pools;
  std::vector<int64_t> size;
};
/// Whatever is not fused: mostly a call of one of torch's kernels.
struct Library {
  explicit Library(Callee callee, std::vector<Expr> numbers = {})
      : callee(std::make_shared<const Callee>(std::move(callee))), numbers(std::move(numbers)) {}

  std::shared_ptr<const Callee> callee;
  std::vector<Expr> numbers;
};
/// Gives a symbol the value of a tensor with one element.
struct Bind {
  Expr symbol;
};

using Op = std::variant<Input, Constant, Fill, Iota, Map, Reduce, View, Reshape, Concat, Gather,
                        Scatter, Write, Matmul, Convolution, Library, Bind>;

struct Node {
  Op op;
  std::vector<ValueId> operands;
  std::vector<ValueId> results;
  std::string where;  // the user's file and line

  template <class... Ops>
  [[nodiscard]] bool is() const {
    return (std::holds_alternative<Ops>(op) || ...);
  }
  template <class T>
  [[nodiscard]] const T* as() const {
    return std::get_if<T>(&op);
  }
};

/// A condition that the graph relies on. A plan tests it as soon as its symbols are known.
struct Check {
  enum class Kind : uint8_t {
    Branch,  // otherwise the program does something else, so another trace is needed
    Error,   // otherwise eager raises
    Range,   // otherwise a size is outside the range that the user marked
  };
  Expr condition;
  Kind kind;
  std::string where;
  bool is_assumed = false;     // by the scope, so that sizes are simplified by it
  bool is_for_layout = false;  // without it only strides could differ from eager's
};

struct Graph {
  std::shared_ptr<shape::Scope> scope = std::make_shared<shape::Scope>();
  std::vector<Value> values;  // passes keep the numbering, so some are no longer defined
  std::vector<Node> nodes;
  std::vector<Check> checks;
  std::vector<ValueId> outputs;  // each is handed out in memory of its own
  std::vector<ValueId> saved;    // kept for backward, in memory that the caller cannot reach

  const Value& operator[](ValueId id) const { return values[id]; }
  ValueId add_value(Value value);
  /// Appends a node with one result, dense in `order` (contiguous if that is empty), and on the
  /// device of its operands.
  ValueId add(Op op, std::vector<ValueId> operands, DType dtype, Sizes sizes, Order order = {},
              std::string where = {});
  /// The same graph with no nodes, for a pass to fill.
  [[nodiscard]] Graph without_nodes() const;
  /// The value of each input, by its index.
  [[nodiscard]] std::vector<ValueId> inputs() const;
  /// For each value, the position of its node, or -1.
  [[nodiscard]] std::vector<int> producers() const;
  /// For each value, how often it is an operand, an output or saved.
  [[nodiscard]] std::vector<int> readers() const;
};

/// Calls `visit` on each expression among a node's attributes, other than a symbol that it binds.
void for_each_expr(Op& op, const std::function<void(Expr&)>& visit);

/// A value's place in the memory of a root: a value that is not a view.
struct Placement {
  ValueId root = kNoValue;
  Affine layout;
};

/// The operand in whose memory a result lies, if it does, and else the first or kNoValue.
ValueId placing_operand(const Graph& graph, const Node& node, ValueId result);
/// The placement of a result of `node`, given that operand's. A reshape may have none.
std::optional<Placement> place(const Graph& graph, const Node& node, ValueId result,
                               const Placement& operand);
/// The placement of every value of a graph in which each reshape has one.
std::vector<Placement> place_all(const Graph& graph);

/// For each value, the one that it is a view of, or itself.
std::vector<ValueId> view_bases(const Graph& graph);

/// Whether a node writes in the memory of an input.
bool writes_in_place(const Graph& graph, const Node& node);
inline bool is_done_write(const Node& node) {
  return node.is<Write>() && node.as<Write>()->is_done;
}
/// For each version of an input, the position of the node that overwrites it. For any other value,
/// kNever.
std::vector<size_t> in_place_writes(const Graph& graph);
constexpr size_t kNever = SIZE_MAX;

/// For each dimension of a scatter's base, the coordinate that it follows, or -1 where an index
/// takes its place. Nothing if its map does more than that.
std::optional<std::vector<int>> coordinates_of(const Scatter& scatter);

/// Whether it runs as a Product of a plan.
inline bool is_product(const Node& node) { return node.is<Matmul, Convolution>(); }

/// Whether it is a step of a plan by itself, and no part of a kernel.
inline bool is_unfused(const Node& node) { return is_product(node) || node.is<Library, Bind>(); }

/// Whether a node must run even if nothing reads its results: it may raise, draw or bind.
inline bool has_effect(const Node& node) { return node.is<Input, Library, Bind>(); }

/// Whether its result is there before the plan runs, in memory that the plan does not own.
inline bool is_given(const Node& node) { return node.is<Input, Constant>(); }

/// Null unless it is a library call.
inline const Callee* callee_of(const Node& node) {
  return node.is<Library>() ? node.as<Library>()->callee.get() : nullptr;
}
inline bool communicates(const Node& node) {
  return node.is<Library>() && callee_of(node)->as<Communication>() != nullptr;
}
inline bool draws_random_numbers(const Node& node) {
  return node.is<Library>() && callee_of(node)->draws_random_numbers;
}
inline bool is_custom_operator(const Node& node) {
  return node.is<Library>() && callee_of(node)->is_custom_operator();
}

template <class... Functions>
struct Overloaded : Functions... {
  using Functions::operator()...;
};
template <class... Functions>
Overloaded(Functions...) -> Overloaded<Functions...>;

}  // namespace pliant::ir
