#include <unordered_set>

#include "format/enums.h"
#include "format/program.h"
#include "shape/walk.h"

namespace pliant::format {
namespace {

using flatbuffers::Offset;
using ir::Expr;

/// Numbers things in the order in which they are first seen.
template <class T>
struct Numbering {
  std::unordered_map<T, uint32_t> numbers;
  std::vector<T> all;

  uint32_t operator()(const T& item) {
    const auto [it, is_new] = numbers.try_emplace(item, all.size());
    if (is_new) all.push_back(item);
    return it->second;
  }
};

class Writer {
 public:
  flatbuffers::FlatBufferBuilder b;

  /// An empty list is left out.
  template <class Items, class Convert>
  auto list(const Items& items, const Convert& convert) {
    std::vector<decltype(convert(*items.begin()))> converted;
    for (const auto& item : items) converted.push_back(convert(item));
    if (b.GetSize() > kMaxProgramBytes)
      throw Invalid("its traces take more than 256 MiB, besides the weights");
    return converted.empty() ? decltype(b.CreateVector(converted))() : b.CreateVector(converted);
  }
  template <class Number, class Items>
  Offset<flatbuffers::Vector<Number>> numbers(const Items& items) {
    return list(items, [](auto item) { return static_cast<Number>(item); });
  }

  Offset<wire::Literal> literal(const Literal& value) {
    const ir::Overloaded bits{[](bool flag) -> int64_t { return flag ? 1 : 0; },
                              [](int64_t number) { return number; },
                              [](double number) { return std::bit_cast<int64_t>(number); },
                              [](const auto& /*other*/) -> int64_t { return 0; }};
    const auto* string = std::get_if<std::string>(&value);
    return wire::CreateLiteral(b, static_cast<wire::LiteralKind>(value.index()),
                               std::visit(bits, value),
                               string != nullptr ? b.CreateString(*string) : 0);
  }
  auto literals(const std::vector<Literal>& values) {
    return list(values, [&](const Literal& value) { return literal(value); });
  }
  Offset<wire::Autocast> autocast(ir::Autocast state) {
    return wire::CreateAutocast(b, state.is_on, static_cast<wire::DType>(state.dtype));
  }

  uint32_t text(const std::string& words) { return texts_(words.substr(0, kMaxTextBytes)); }
  auto texts() {
    return list(texts_.all, [&](const std::string& words) { return b.CreateString(words); });
  }

 private:
  Numbering<std::string> texts_;
};

class TraceWriter {
 public:
  TraceWriter(Writer& writer, const Trace& trace)
      : w_(writer), b_(writer.b), trace_(trace), graph_(trace.graph) {
    std::unordered_set<Expr> seen;
    for_each_expr(trace, [&](Expr root) {
      shape::walk(
          root, [&](Expr e) { return seen.contains(e); },
          [&](Expr e) {
            seen.insert(e);
            (e.kind() == shape::Kind::Symbol ? symbols_ : terms_).push_back(e);
          });
    });
    std::ranges::sort(symbols_, {}, [](Expr e) { return e.term()->newest_symbol; });
    for (const auto* exprs : {&symbols_, &terms_}) std::ranges::for_each(*exprs, std::ref(expr_));
  }

  Offset<wire::Trace> write() {
    const auto source = [&](const Source& x) {
      return wire::CreateSource(b_, x.route, x.parent, w_.literal(x.key), b_.CreateString(x.name));
    };
    const auto guard = [&](const Guard& x) {
      return wire::CreateGuard(b_, x.source, x.expects, w_.literals(x.values), x.number,
                               w_.text(x.where));
    };
    const auto tensor_input = [&](const TensorInput& x) {
      return wire::CreateTensorInput(b_, x.is_weight, x.index, x.requires_grad, x.is_inference);
    };
    const auto number_input = [&](const NumberInput& x) {
      return wire::CreateNumberInput(b_, expr_(x.symbol), x.source, x.bits);
    };
    const auto store = [&](const Store& x) {
      return wire::CreateStore(b_, x.input, x.output, x.bumps_version);
    };
    const auto output = [&](const Output& x) {
      return wire::CreateOutput(b_, x.is_input, x.index, exprs(x.sizes),
                                x.layout ? affine(*x.layout) : 0);
    };
    const auto part = [&](const Part& x) {
      return wire::CreatePart(b_, x.kind, x.index, w_.numbers<uint32_t>(x.operands),
                              w_.literals(x.keys), w_.literals(x.fields),
                              x.class_name.empty() ? 0 : b_.CreateString(x.class_name));
    };
    return wire::CreateTrace(
        b_, w_.autocast(trace_.autocast), static_cast<wire::DType>(trace_.default_dtype),
        w_.list(trace_.sources, source), w_.list(trace_.guards, guard),
        w_.list(trace_.tensor_inputs, tensor_input), w_.list(trace_.number_inputs, number_input),
        graph(), w_.list(trace_.stores, store), w_.list(trace_.tensors, output),
        exprs(trace_.numbers), w_.list(trace_.parts, part), trace_.result,
        trace_.autograd
            ? wire::CreateAutograd(b_, trace_.autograd->grad, trace_.autograd->inference)
            : 0,
        trace_.conforms);
  }

 private:
  using Indices = Offset<flatbuffers::Vector<uint32_t>>;
  using AnyOp = std::pair<wire::Op, Offset<void>>;

  Indices exprs(std::span<const Expr> list) { return w_.list(list, std::ref(expr_)); }
  Indices values(const std::vector<ir::ValueId>& ids) {
    return w_.list(ids, [&](ir::ValueId id) { return value_.numbers.at(id); });
  }

  Offset<wire::Symbol> symbol(Expr e) {
    using Place = std::tuple<wire::Origin, int, shape::Field, int>;
    const shape::Symbol& about = graph_.scope->symbol(e);
    const auto [origin, owner, field, dim] = std::visit(
        ir::Overloaded{[](shape::InputField x) {
                         return Place(wire::Origin::InputField, x.tensor, x.field, x.dim);
                       },
                       [](shape::InputNumber x) {
                         return Place(wire::Origin::InputNumber, x.number, shape::Field::Value, 0);
                       },
                       [](shape::Computed x) {
                         return Place(wire::Origin::Computed, x.producer, x.field, x.dim);
                       }},
        about.origin);
    return wire::CreateSymbol(b_, b_.CreateString(about.name), static_cast<wire::Type>(e.type()),
                              origin, owner, static_cast<wire::Field>(field), dim, e.hint(),
                              about.range.low, about.range.high);
  }

  Offset<wire::Term> term(Expr e) {
    return wire::CreateTerm(
        b_, static_cast<wire::TermKind>(e.kind()), static_cast<wire::Type>(e.type()),
        exprs(e.operands()),
        w_.numbers<int64_t>(e.is_constant() ? std::vector{e.hint()} : e.term()->coefficients));
  }

  Offset<wire::Affine> affine(const ir::Affine& x) {
    return wire::CreateAffine(b_, expr_(x.offset), exprs(x.strides));
  }
  Offset<wire::IndexMap> index_map(const ir::IndexMap& map) {
    return wire::CreateIndexMap(b_, map.rank,
                                w_.list(map.dims, [&](const ir::Affine& x) { return affine(x); }));
  }

  Offset<wire::Value> define(ir::ValueId id) {
    const ir::Value& x = graph_[id];
    if (x.device != ir::Device::Cpu) throw std::logic_error("a saved value is on a GPU");
    value_(id);
    return wire::CreateValue(b_, static_cast<wire::DType>(x.dtype), exprs(x.sizes),
                             w_.numbers<int>(x.packing.order),
                             w_.numbers<uint8_t>(x.packing.spacing), exprs(x.packing.gaps),
                             expr_(x.packing.unit_strides), exprs(x.declared), x.is_alias);
  }

  Offset<flatbuffers::Vector<Offset<wire::Argument>>> arguments(
      const std::vector<ir::Argument>& all) {
    using Kind = wire::ArgumentKind;
    using Argument = ir::Argument;
    const auto plain = [&](Kind kind, auto bits) {
      return wire::CreateArgument(b_, kind, std::bit_cast<int64_t>(bits));
    };
    const auto worded = [&](Kind kind, const std::string& text) {
      return wire::CreateArgument(b_, kind, 0, 0, b_.CreateString(text));
    };
    const ir::Overloaded write{
        [&](std::monostate) { return wire::CreateArgument(b_, Kind::None); },
        [&](Argument::UndefinedTensor) { return wire::CreateArgument(b_, Kind::UndefinedTensor); },
        [&](bool x) { return plain(Kind::Bool, int64_t{x ? 1 : 0}); },
        [&](int64_t x) { return plain(Kind::Int, x); },
        [&](uint64_t x) { return plain(Kind::Unsigned, x); },
        [&](double x) { return plain(Kind::Float, x); },
        [&](Argument::Tensor x) { return plain(Kind::Tensor, x.operand); },
        [&](const std::string& x) { return worded(Kind::Text, x); },
        [&](const Argument::Device& x) { return worded(Kind::Device, x.name); },
        [&](const Argument::Complex& x) {
          return wire::CreateArgument(b_, Kind::Complex, std::bit_cast<int64_t>(x.value.real()),
                                      std::bit_cast<int64_t>(x.value.imag()), 0, wire::Type::Int,
                                      x.is_wrapped);
        },
        [&](const Argument::Number& x) {
          return wire::CreateArgument(b_, Kind::Number, static_cast<int64_t>(x.index), 0, 0,
                                      static_cast<wire::Type>(x.type), x.is_wrapped);
        },
        [&](const Argument::Items& x) {
          constexpr std::array kKinds = {Kind::List, Kind::Tuple, Kind::Dict};
          return wire::CreateArgument(b_, kKinds[static_cast<size_t>(x.kind)], 0, 0, 0,
                                      wire::Type::Int, false, arguments(x.all));
        },
        [](const Argument::Opaque& x) -> Offset<wire::Argument> {
          throw std::logic_error("a saved operator is given a " + x.type);
        }};
    return w_.list(all, [&](const Argument& x) { return std::visit(write, x.value); });
  }

  Offset<wire::Operator> library(const ir::Library& call) {
    const ir::Callee& callee = *call.callee;
    const auto* op = callee.as<ir::Operator>();
    if (op == nullptr) throw std::logic_error("a saved library call is no operator");
    const auto order = [&](const ir::Order& x) {
      return wire::CreateOrder(b_, w_.numbers<int>(x));
    };
    const auto& site = op->site;
    return wire::CreateOperator(
        b_, b_.CreateString(op->name), b_.CreateString(op->overload), arguments(op->arguments),
        exprs(call.numbers), w_.numbers<uint32_t>(op->written), w_.list(op->operand_orders, order),
        site ? wire::CreateCallSite(b_, w_.autocast(site->autocast.cpu),
                                    w_.autocast(site->autocast.gpu), site->grad, site->inference)
             : 0,
        op->needs_undo, callee.draws_random_numbers, callee.groups_heads, w_.text(callee.why));
  }

  Offset<wire::Convolution> convolution(const ir::Convolution& x) {
    const auto longs = [&](const std::vector<int64_t>& list) { return w_.numbers<int64_t>(list); };
    return wire::CreateConvolution(
        b_, longs(x.stride), longs(x.padding), longs(x.dilation), x.groups,
        x.pools ? std::optional(static_cast<wire::PointOp>(*x.pools)) : std::nullopt,
        longs(x.size));
  }

  AnyOp op(const ir::Op& given) {
    const auto point = [](ir::PointOp x) { return static_cast<wire::PointOp>(x); };
    const auto dims = [&](const auto& x) { return w_.numbers<int>(x.dims); };
    const ir::Overloaded write{
        [&](const ir::Input& x) { return wire::CreateInput(b_, x.index); },
        [&](const ir::Constant& x) { return wire::CreateConstant(b_, constant_(x.bytes.get())); },
        [&](const ir::Fill& x) { return wire::CreateFill(b_, expr_(x.value)); },
        [&](const ir::Iota& x) { return wire::CreateIota(b_, affine(x.index)); },
        [&](const ir::Map& x) { return wire::CreateMap(b_, point(x.op)); },
        [&](const ir::Reduce& x) { return wire::CreateReduce(b_, point(x.op), dims(x)); },
        [&](const ir::View& x) { return wire::CreateView(b_, index_map(x.map)); },
        [&](const ir::Reshape&) { return wire::CreateReshape(b_); },
        [&](const ir::Concat& x) { return wire::CreateConcat(b_, x.dim); },
        [&](const ir::Gather& x) { return wire::CreateGather(b_, index_map(x.map), dims(x)); },
        [&](const ir::Scatter& x) {
          return wire::CreateScatter(b_, point(x.op), index_map(x.map), dims(x));
        },
        [&](const ir::Write&) { return wire::CreateWrite(b_); },
        [&](const ir::Matmul&) { return wire::CreateMatmul(b_); },
        [&](const ir::Convolution& x) { return convolution(x); },
        [&](const ir::Library& x) { return library(x); },
        [&](const ir::Bind& x) { return wire::CreateBind(b_, expr_(x.symbol)); }};
    const auto tagged = []<class T>(Offset<T> table) {
      return AnyOp(wire::OpTraits<T>::enum_value, table.Union());
    };
    return std::visit([&](const auto& x) { return tagged(write(x)); }, given);
  }

  Offset<wire::Graph> graph() {
    const auto nodes = w_.list(graph_.nodes, [&](const ir::Node& node) {
      const auto [kind, table] = op(node.op);
      return wire::CreateNode(b_, kind, table, values(node.operands),
                              w_.list(node.results, [&](ir::ValueId id) { return define(id); }),
                              w_.text(node.where));
    });
    const auto bytes = [&](const ir::Bytes* x) {
      return wire::CreateBytes(b_, w_.numbers<uint8_t>(*x));
    };
    const auto check = [&](const ir::Check& x) {
      return wire::CreateCheck(b_, expr_(x.condition), static_cast<wire::CheckKind>(x.kind),
                               x.is_assumed, w_.text(x.where));
    };
    return wire::CreateGraph(b_, w_.list(symbols_, [&](Expr e) { return symbol(e); }),
                             w_.list(terms_, [&](Expr e) { return term(e); }),
                             w_.list(constant_.all, bytes), nodes, w_.list(graph_.checks, check),
                             values(graph_.outputs));
  }

  Writer& w_;
  flatbuffers::FlatBufferBuilder& b_;
  const Trace& trace_;
  const ir::Graph& graph_;
  std::vector<Expr> symbols_, terms_;
  Numbering<Expr> expr_;
  Numbering<ir::ValueId> value_;
  Numbering<const ir::Bytes*> constant_;
};

}  // namespace

ir::Bytes encode(const Model& model) {
  Writer w;
  flatbuffers::FlatBufferBuilder& b = w.b;
  const auto storage = [&](const Storage& x) { return wire::CreateStorage(b, x.offset, x.bytes); };
  const auto weight = [&](const Weight& x) {
    return wire::CreateWeight(b, b.CreateString(x.name), static_cast<wire::DType>(x.dtype),
                              w.numbers<int64_t>(x.sizes), w.numbers<int64_t>(x.strides), x.storage,
                              x.offset);
  };
  const auto traces =
      w.list(model.traces, [&](const Trace& trace) { return TraceWriter(w, trace).write(); });
  b.Finish(wire::CreateModel(b, b.CreateString(model.name), b.CreateString(model.home),
                             b.CreateString(model.writer), w.literals(model.named),
                             model.zero_padding, w.texts(), w.list(model.storages, storage),
                             w.list(model.weights, weight), traces));
  const auto bytes = std::as_bytes(std::span(b.GetBufferPointer(), b.GetSize()));
  return {bytes.begin(), bytes.end()};
}

}  // namespace pliant::format
