#include <set>

#include "format/graph_reader.h"
#include "shape/arithmetic.h"

namespace pliant::format {
namespace {

Literal literal(Reader& r, const wire::Literal& x) {
  switch (known<wire::LiteralKind>(x.kind())) {
    case wire::LiteralKind::None: return {};
    case wire::LiteralKind::Bool: return x.bits() != 0;
    case wire::LiteralKind::Int: return x.bits();
    case wire::LiteralKind::Float: return std::bit_cast<double>(x.bits());
    case wire::LiteralKind::Text: break;
  }
  return r.string(x.text());
}

std::vector<Literal> literals(
    Reader& r, const flatbuffers::Vector<flatbuffers::Offset<wire::Literal>>* stored) {
  return r.list(stored, [&](const wire::Literal& x) { return literal(r, x); });
}

bool is_text(const Literal& value) { return std::holds_alternative<std::string>(value); }
bool is_position(const Literal& value) {
  return std::holds_alternative<int64_t>(value) && std::get<int64_t>(value) >= 0;
}

class TraceReader {
 public:
  TraceReader(Reader& reader, const Model& model, const wire::Trace& stored)
      : r_(reader), model_(model), g_(reader, *stored.graph()), inputs_(inputs_of(g_.graph)) {
    trace.autocast = Reader::autocast(*stored.autocast());
    trace.default_dtype = known<ir::DType>(stored.default_dtype());
    const auto read = [&](const auto* list) { r_.each(list, [&](const auto& x) { add(x); }); };
    read(stored.sources());
    read(stored.guards());
    read(stored.tensor_inputs());
    require(trace.tensor_inputs.size() == inputs_.size(), "the graph has other inputs");
    read(stored.number_inputs());
    read(stored.stores());
    read(stored.tensors());
    trace.numbers = r_.list(stored.numbers(), [&](uint32_t i) { return g_.expr(i); });
    read(stored.parts());
    trace.result = index_among(stored.result(), trace.parts.size());
    if (const wire::Autograd* mode = stored.autograd())
      trace.autograd = {mode->grad(), mode->inference()};
    trace.conforms = stored.conforms();
    require(!trace.conforms || !shares_arguments(trace), "it would write to a copy of an argument");
    trace.graph = std::move(g_.graph);
  }

  Trace trace;

 private:
  static std::vector<ir::ValueId> inputs_of(const ir::Graph& graph) {
    int next = 0;
    std::vector<int> indices;
    for (const ir::Node& node : graph.nodes) {
      if (node.is<ir::Input>()) indices.push_back(node.as<ir::Input>()->index);
    }
    std::ranges::sort(indices);
    for (const int index : indices) require(index == next++, "the inputs are not numbered in turn");
    return graph.inputs();
  }

  [[nodiscard]] size_t source(uint32_t index) const {
    return index_among(index, trace.sources.size());
  }

  void add(const wire::Source& x) {
    Source made{known<Route>(x.route()), 0, literal(r_, *x.key()), r_.string(x.name())};
    if (made.route == Route::Argument) {
      const bool is_next = is_same(made.key, positional_) && !has_keywords_;
      require((is_next || is_text(made.key)) &&
                  (trace.sources.empty() || trace.sources.back().route == Route::Argument),
              "the arguments are out of order");
      positional_ += is_next ? 1 : 0;
      has_keywords_ = !is_next;
    } else {
      made.parent = source(x.parent());
      require(made.route != Route::Element || is_position(made.key), "an element has no position");
    }
    require(made.name.size() <= kMaxTextBytes, "an argument's name is too long");
    trace.sources.push_back(std::move(made));
  }

  void add(const wire::Guard& x) {
    using enum Expectation;
    Guard made{source(x.source()), known<Expectation>(x.expects()), literals(r_, x.values()),
               x.number(), at(r_.texts, x.where())};
    if (made.expects == Same || made.expects == Other) made.number = source(x.number());
    require((made.expects != Equal && made.expects != Class) ||
                (made.values.size() == 1 && (made.expects == Equal || is_text(made.values[0]))),
            "a guard has nothing to compare with");
    guarded_.emplace(made.source, made.expects);
    trace.guards.push_back(std::move(made));
  }

  void add(const wire::TensorInput& x) {
    const ir::Value& value = g_.graph[at(inputs_, trace.tensor_inputs.size())];
    if (x.is_weight()) {
      const Weight& weight = at(model_.weights, x.index());
      require(weight.dtype == value.dtype && weight.sizes.size() == value.sizes.size(),
              "a weight does not fit the graph");
    } else {
      require(guarded_.contains({x.index(), Expectation::Tensor}), "an input has no guard");
    }
    trace.tensor_inputs.push_back({x.is_weight(), x.index(), x.requires_grad(), x.is_inference()});
  }

  void add(const wire::NumberInput& x) {
    const ir::Expr symbol = g_.expr(x.symbol());
    require(symbol.kind() == shape::Kind::Symbol, "a number is given to what is no symbol");
    const bool is_int = symbol.type() == shape::Type::Int;
    require(!x.source() ||
                guarded_.contains({*x.source(), is_int ? Expectation::Int : Expectation::Float}),
            "an input has no guard");
    trace.number_inputs.push_back({symbol, x.source(), x.bits()});
  }

  void add(const wire::Store& x) {
    const ir::Value& before = g_.graph[at(inputs_, x.input())];
    const ir::Value& after = g_.graph[at(g_.graph.outputs, x.output())];
    require(before.dtype == after.dtype &&
                std::ranges::equal(before.sizes, after.sizes, {}, &ir::Expr::hint, &ir::Expr::hint),
            "an input's new contents do not fit it");
    require(trace.stores.empty() ||
                (trace.stores.back().input < x.input() && trace.stores.back().output < x.output()),
            "the stores are out of order");
    trace.stores.push_back({x.input(), x.output(), x.bumps_version()});
  }

  void add(const wire::Output& x) {
    Output made{x.is_input(),
                index_among(x.index(), x.is_input() ? inputs_.size() : g_.graph.outputs.size()),
                g_.integers(x.sizes())};
    if (x.layout() != nullptr) made.layout = g_.affine(*x.layout());
    require(made.layout ? made.layout->strides.size() == made.sizes.size()
                        : made.sizes.empty() && !made.is_input,
            "a result's strides do not fit its sizes");
    trace.tensors.push_back(std::move(made));
  }

  [[nodiscard]] bool is_whole(const Part& part) const {
    const size_t count = part.operands.size();
    const auto is_below = [&](const auto& list) { return count == 0 && part.index < list.size(); };
    switch (part.kind) {
      case PartKind::Literal: return count == 0 && part.keys.size() == 1;
      case PartKind::Tensor: return is_below(trace.tensors);
      case PartKind::Number: return is_below(trace.numbers);
      case PartKind::Argument: return is_below(trace.sources);
      case PartKind::Weight: return is_below(model_.weights);
      case PartKind::List: return true;
      case PartKind::Tuple: return part.fields.empty() || part.fields.size() == count;
      case PartKind::Dict: return count == part.keys.size() + part.fields.size();
      case PartKind::Object: return count == part.fields.size();
      case PartKind::Jagged: return count == kJaggedParts;
      case PartKind::Measured: break;
    }
    return count == 1 && std::ranges::all_of(part.keys, [](const Literal& key) {
             return key == Literal("min_seqlen") || key == Literal("max_seqlen");
           });
  }

  void add(const wire::Part& x) {
    Part made{known<PartKind>(x.kind()),
              x.index(),
              r_.indices(x.operands(), trace.parts.size()),
              literals(r_, x.keys()),
              literals(r_, x.fields()),
              r_.string(x.class_name())};
    require(is_whole(made) && std::ranges::all_of(made.fields, is_text), "a result is malformed");
    size_t depth = 0;
    for (const size_t operand : made.operands) depth = std::max(depth, depths_[operand] + 1);
    require(depths_.emplace_back(depth) <= kMaxNesting, "a result is nested too deep");
    trace.parts.push_back(std::move(made));
  }

  Reader& r_;
  const Model& model_;
  GraphReader g_;
  std::vector<ir::ValueId> inputs_;
  int64_t positional_ = 0;
  bool has_keywords_ = false;
  std::set<std::pair<size_t, Expectation>> guarded_;
  std::vector<size_t> depths_;  // by part
};

Weight weight(Reader& r, const wire::Weight& x, const std::vector<Storage>& storages) {
  Weight made{r.string(x.name()), known<ir::DType>(x.dtype()),
              r.list(x.sizes()),  r.list(x.strides()),
              x.storage(),        x.offset()};
  const Storage& storage = at(storages, made.storage);
  require(made.sizes.size() == made.strides.size() && made.sizes.size() <= ir::kMaxRank &&
              made.offset >= 0,
          "a weight is malformed");
  int64_t last = made.offset;
  int64_t elements = 1;
  for (size_t d = 0; d < made.sizes.size(); ++d) {
    require(made.sizes[d] >= 0 && made.strides[d] >= 0, "a weight is malformed");
    elements = shape::checked(shape::Kind::Product, elements, made.sizes[d]);
    last = shape::checked(shape::Kind::Sum, std::max<int64_t>(made.sizes[d] - 1, 0),
                          made.strides[d], last);
  }
  require(elements == 0 || std::cmp_less(last, storage.bytes / bytes(made.dtype)),
          "a weight lies outside its storage");
  return made;
}

Model read_model(Reader& r, const wire::Model& stored, uint64_t data_bytes) {
  r.texts = r.list(stored.texts(), [&](const flatbuffers::String& x) {
    require(x.size() <= kMaxTextBytes, "a text is too long");
    return r.string(&x);
  });
  Model model{r.string(stored.name()), r.string(stored.home()), r.string(stored.writer()),
              literals(r, stored.named()), stored.zero_padding()};
  uint64_t end = 0;
  model.storages = r.list(stored.storages(), [&](const wire::Storage& x) {
    require(x.offset() % kAlignment == 0 && end <= x.offset() && x.offset() <= data_bytes &&
                x.bytes() <= data_bytes - x.offset(),
            "a storage is out of place");
    end = x.offset() + x.bytes();
    return Storage{x.offset(), x.bytes()};
  });
  model.weights =
      r.list(stored.weights(), [&](const wire::Weight& x) { return weight(r, x, model.storages); });
  model.traces = r.list(stored.traces(), [&](const wire::Trace& x) {
    return std::move(TraceReader(r, model, x).trace);
  });
  require(!model.traces.empty(), "it has no trace");
  return model;
}

}  // namespace

Model decode(std::span<const std::byte> program, uint64_t data_bytes) {
  constexpr flatbuffers::uoffset_t kMaxDepth = 32;
  require(program.size() <= kMaxProgramBytes, "its program takes more than 256 MiB");
  // A table and what refers to it take 8 bytes, so only tables that are shared can be more.
  flatbuffers::Verifier verifier(reinterpret_cast<const uint8_t*>(program.data()), program.size(),
                                 kMaxDepth, program.size() / 8);
  require(wire::VerifyModelBuffer(verifier), "its program does not follow the schema");
  try {
    // As much again is for the terms that are derived from those of the file.
    Reader reader(2 * program.size());
    return read_model(reader, *wire::GetModel(program.data()), data_bytes);
  } catch (const std::logic_error& error) {
    throw Invalid(error.what());
  } catch (const shape::Unrepresentable& error) {
    throw Invalid(error.what());
  }
}

}  // namespace pliant::format
