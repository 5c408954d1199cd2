#include "format/graph_reader.h"

#include "ir/verifier.h"
#include "shape/arithmetic.h"

namespace pliant::format {
namespace {

using ir::Expr;
using shape::Kind;
using shape::Type;

bool takes(Kind kind, std::span<const Expr> operands) {
  const size_t count = operands.size();
  const auto all = [&](Type type) {
    return std::ranges::count(operands, type, &Expr::type) == std::ssize(operands);
  };
  if (kind == Kind::Select)
    return count == 3 && operands[0].type() == Type::Bool &&
           operands[1].type() == operands[2].type();
  if (kind == Kind::ToFloat) return count == 1;
  const bool is_logic = kind >= Kind::Not && kind <= Kind::Or;
  const bool is_unary = (kind >= Kind::IsZero && kind <= Kind::Not) || kind >= Kind::FloatNeg;
  const bool is_list = kind == Kind::Sum || is_variadic(kind);
  return (is_list ? count > 0 : count == (is_unary ? 1 : 2)) &&
         all(is_logic ? Type::Bool : (kind >= Kind::FloatEqual ? Type::Float : Type::Int));
}

template <class T>
const T& table_of(const wire::Node& node) {
  return *static_cast<const T*>(node.op());
}

}  // namespace

GraphReader::GraphReader(Reader& reader, const wire::Graph& stored) : r_(reader) {
  r_.each(stored.symbols(), [&](const wire::Symbol& x) { declare(x); });
  r_.each(stored.terms(), [&](const wire::Term& x) {
    exprs_.push_back(term(x));
    pay_for_terms();
  });
  constants_ = r_.list(stored.constants(), [&](const wire::Bytes& x) {
    return std::make_shared<const ir::Bytes>(
        r_.list(x.all(), [](uint8_t byte) { return std::byte{byte}; }));
  });
  graph.nodes = r_.list(stored.nodes(), [&](const wire::Node& x) {
    return ir::Node{
        op(x), r_.indices<ir::ValueId>(x.operands(), graph.values.size()),
        r_.list(x.results(), [&](const wire::Value& y) { return graph.add_value(value(y)); }),
        at(r_.texts, x.where())};
  });
  graph.outputs = r_.indices<ir::ValueId>(stored.outputs(), graph.values.size());
  graph.checks = r_.list(stored.checks(), [&](const wire::Check& x) {
    const Expr condition = expr(x.condition());
    require(condition.type() == Type::Bool && condition.hint() != 0,
            "a check fails for the call that was captured");
    return ir::Check{condition, known<ir::Check::Kind>(x.kind()), at(r_.texts, x.where()),
                     x.is_assumed()};
  });
  // Only now, or the checks themselves would have been taken as true.
  for (const ir::Check& check : graph.checks) {
    if (check.is_assumed) graph.scope->assume(check.condition);
    pay_for_terms();
  }
  ir::verify(graph);
}

void GraphReader::pay_for_terms() {
  const size_t count = graph.scope->term_count();
  r_.spend(count - std::exchange(terms_paid_for_, count));
}

Expr GraphReader::integer(uint32_t index) const {
  require(expr(index).type() == Type::Int, "a size is no integer");
  return expr(index);
}

ir::Sizes GraphReader::integers(const flatbuffers::Vector<uint32_t>* indices) {
  return r_.list(indices, [&](uint32_t i) { return integer(i); });
}

ir::Affine GraphReader::affine(const wire::Affine& stored) {
  return {integer(stored.offset()), integers(stored.strides())};
}

void GraphReader::declare(const wire::Symbol& stored) {
  const auto field = known<shape::Field>(stored.field());
  const std::array<shape::Origin, 3> origins = {
      shape::InputField{stored.owner(), field, stored.dim()}, shape::InputNumber{stored.owner()},
      shape::Computed{stored.owner(), field, stored.dim()}};
  const auto type = known<Type>(stored.type());
  require(type != Type::Bool && stored.owner() >= 0 && stored.owner() < (1 << 30) &&
              stored.low() <= stored.hint() && stored.hint() <= stored.high(),
          "a symbol is out of its range");
  require(stored.name()->size() <= kMaxTextBytes, "a symbol's name is too long");
  exprs_.push_back(graph.scope->declare(origins[known<size_t>(stored.origin())],
                                        r_.string(stored.name()), type, stored.hint(),
                                        {stored.low(), stored.high()}));
}

/// Through the constructors that normalise, since a later release may have another normal form.
Expr GraphReader::term(const wire::Term& stored) {
  const shape::Term like{.kind = known<Kind>(stored.kind()),
                         .type = known<Type>(stored.type()),
                         .coefficients = r_.list(stored.numbers())};
  const std::vector<Expr> operands =
      r_.list(stored.operands(), [&](uint32_t i) { return expr(i); });
  if (like.kind == Kind::Constant) {
    const std::vector<int64_t>& bits = like.coefficients;
    require(bits.size() == 1 && (like.type != Type::Bool || bits[0] == 0 || bits[0] == 1),
            "a constant is malformed");
    return Expr::constant(like.type, bits[0]);
  }
  require(like.kind != Kind::Symbol && takes(like.kind, operands) &&
              like.coefficients.size() == (like.kind == Kind::Sum ? operands.size() + 1 : 0),
          "a size has the wrong operands");
  const Expr made = shape::rebuild(Expr(like), operands);
  r_.spend(made.operands().size());
  return made;
}

ir::IndexMap GraphReader::index_map(const wire::IndexMap& stored) {
  return {stored.rank(), r_.list(stored.dims(), [&](const wire::Affine& x) { return affine(x); })};
}

ir::Value GraphReader::value(const wire::Value& stored) {
  const auto spacing = [](uint8_t x) { return known<ir::Spacing>(wire::Spacing{x}); };
  return {.dtype = known<ir::DType>(stored.dtype()),
          .sizes = integers(stored.sizes()),
          .packing = {r_.list(stored.order()), r_.list(stored.spacing(), spacing),
                      integers(stored.gaps()), integer(stored.unit_strides())},
          .declared = integers(stored.declared()),
          .is_alias = stored.is_alias()};
}

ir::Argument GraphReader::argument(const wire::Argument& stored) {
  using Argument = ir::Argument;
  using enum wire::ArgumentKind;
  const int64_t bits = stored.bits();
  const auto items = [&](Argument::Items::Kind kind) {
    return Argument{Argument::Items{
        r_.list(stored.items(), [&](const wire::Argument& x) { return argument(x); }), kind}};
  };
  switch (known<wire::ArgumentKind>(stored.kind())) {
    case None: return {};
    case Bool: return {bits != 0};
    case Int: return {bits};
    case Unsigned: return {static_cast<uint64_t>(bits)};
    case Float: return {std::bit_cast<double>(bits)};
    case Text: return {r_.string(stored.text())};
    case Complex:
      return {Argument::Complex{
          {std::bit_cast<double>(bits), std::bit_cast<double>(stored.imaginary())},
          stored.is_wrapped()}};
    case Device: return {Argument::Device{r_.string(stored.text())}};
    case UndefinedTensor: return {Argument::UndefinedTensor{}};
    case Tensor: return {Argument::Tensor{static_cast<size_t>(bits)}};
    case Number:
      return {Argument::Number{static_cast<size_t>(bits), known<Type>(stored.type()),
                               stored.is_wrapped()}};
    case List: return items(Argument::Items::Kind::List);
    case Tuple: return items(Argument::Items::Kind::Tuple);
    case Dict: break;
  }
  return items(Argument::Items::Kind::Dict);
}

ir::Library GraphReader::library(const wire::Operator& stored) {
  ir::Operator op{
      .name = r_.string(stored.name()),
      .overload = r_.string(stored.overload()),
      .arguments =
          r_.list(stored.arguments(), [&](const wire::Argument& x) { return argument(x); }),
      .written = r_.list(stored.written(), [](size_t i) { return i; }),
      .operand_orders =
          r_.list(stored.operand_orders(), [&](const wire::Order& x) { return r_.list(x.dims()); }),
      .needs_undo = stored.needs_undo()};
  if (const wire::CallSite* site = stored.site()) {
    op.site = {{Reader::autocast(*site->cpu()), Reader::autocast(*site->gpu())},
               site->grad(),
               site->inference()};
  }
  return ir::Library({std::move(op), at(r_.texts, stored.why()), stored.draws_random_numbers(),
                      stored.groups_heads()},
                     r_.list(stored.numbers(), [&](uint32_t i) { return expr(i); }));
}

ir::Op GraphReader::op(const wire::Node& stored) {
  require(stored.op() != nullptr, "a node has no op");
  const auto point = [](const auto& x) { return known<ir::PointOp>(x.op()); };
  switch (known<wire::Op>(stored.op_type())) {
    case wire::Op::Input:
      return ir::Input{
          static_cast<int>(index_among(table_of<wire::Input>(stored).index(), INT_MAX))};
    case wire::Op::Constant:
      return ir::Constant{at(constants_, table_of<wire::Constant>(stored).bytes())};
    case wire::Op::Fill: return ir::Fill{expr(table_of<wire::Fill>(stored).value())};
    case wire::Op::Iota: return ir::Iota{affine(*table_of<wire::Iota>(stored).index())};
    case wire::Op::Map: return ir::Map{point(table_of<wire::Map>(stored))};
    case wire::Op::Reduce: {
      const auto& x = table_of<wire::Reduce>(stored);
      return ir::Reduce{point(x), r_.list(x.dims())};
    }
    case wire::Op::View: return ir::View{index_map(*table_of<wire::View>(stored).map())};
    case wire::Op::Reshape: return ir::Reshape{};
    case wire::Op::Concat: return ir::Concat{table_of<wire::Concat>(stored).dim()};
    case wire::Op::Gather: {
      const auto& x = table_of<wire::Gather>(stored);
      return ir::Gather{index_map(*x.map()), r_.list(x.dims())};
    }
    case wire::Op::Scatter: {
      const auto& x = table_of<wire::Scatter>(stored);
      return ir::Scatter{point(x), index_map(*x.map()), r_.list(x.dims())};
    }
    case wire::Op::Write: return ir::Write{};
    case wire::Op::Matmul: return ir::Matmul{};
    case wire::Op::Convolution: {
      const auto& x = table_of<wire::Convolution>(stored);
      return ir::Convolution{
          r_.list(x.stride()),
          r_.list(x.padding()),
          r_.list(x.dilation()),
          x.groups(),
          x.pools() ? std::optional(known<ir::PointOp>(*x.pools())) : std::nullopt,
          r_.list(x.size())};
    }
    case wire::Op::Operator: return library(table_of<wire::Operator>(stored));
    case wire::Op::Bind: return ir::Bind{expr(table_of<wire::Bind>(stored).symbol())};
    case wire::Op::NONE: break;
  }
  throw Invalid("a node has no op");
}

}  // namespace pliant::format
