#include "format/describe.h"

#include <set>

#include "ir/printer.h"

namespace pliant::format {
namespace {

std::string counted(size_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string size_of(uint64_t bytes) {
  if (bytes < 10'000) return counted(bytes, "byte");
  const auto [unit, name] = bytes < 1'000'000 ? std::pair(100, " kB") : std::pair(100'000, " MB");
  const uint64_t tenths = (bytes + unit / 2) / unit;
  return std::to_string(tenths / 10) + "." + std::to_string(tenths % 10) + name;
}

std::string tensor(ir::DType dtype, ir::Sizes sizes, const ir::Graph& graph) {
  for (ir::Expr& size : sizes) size = graph.scope->simplify(size);
  return std::string(name(dtype)) + shape::to_string(sizes);
}

class TraceText {
 public:
  TraceText(const Model& model, const Trace& trace)
      : model_(model), trace_(trace), graph_(trace.graph), inputs_(graph_.inputs()) {}

  [[nodiscard]] std::string whole() {
    section("called as", {call()});
    section("inputs", inputs());
    std::vector<std::string> branches;
    for (const ir::Check& check : graph_.checks) {
      if (check.kind != ir::Check::Kind::Error)
        branches.push_back(shape::to_string(check.condition) + "  # " + check.where);
    }
    section("serves calls in which", branches);
    if (!trace_.conforms) section("serves only", {"the strides that it was captured with"});
    section("writes to", written());
    section("returns", {part(trace_.result)});
    std::set<std::string> custom;
    for (const ir::Node& node : graph_.nodes) {
      if (is_custom_operator(node)) custom.insert(callee_of(node)->as<ir::Operator>()->name);
    }
    section("needs the operators", {custom.begin(), custom.end()});
    return text_;
  }

 private:
  void section(const char* title, const std::vector<std::string>& lines) {
    if (!lines.empty()) text_ += std::string("  ") + title + ":\n";
    for (const std::string& line : lines) text_ += "    " + line + "\n";
  }

  [[nodiscard]] std::string call() const {
    std::vector<std::string> arguments;
    for (const Source& source : trace_.sources) {
      if (source.route == Route::Argument)
        arguments.push_back(source.name +
                            (std::holds_alternative<std::string>(source.key) ? "=..." : ""));
    }
    return model_.name + "(" + ir::join(arguments) + ")";
  }

  [[nodiscard]] std::vector<std::string> inputs() const {
    std::unordered_map<size_t, std::string> tensors;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const ir::Value& value = graph_[inputs_[i]];
      if (!trace_.tensor_inputs[i].is_weight)
        tensors[trace_.tensor_inputs[i].index] = tensor(value.dtype, value.sizes, graph_);
    }
    std::vector<std::string> lines;
    for (const Guard& guard : trace_.guards) {
      const Source& source = trace_.sources[guard.source];
      if (guard.expects == Expectation::Absent || source.route == Route::Attributes) continue;
      const bool has_type = guard.expects == Expectation::Tensor && tensors.contains(guard.source);
      lines.push_back(source.name + ": " +
                      (has_type ? tensors[guard.source] : expected_by(guard, trace_)));
    }
    return lines;
  }

  [[nodiscard]] std::vector<std::string> written() const {
    std::vector<std::string> names;
    for (const Store& store : trace_.stores) {
      names.push_back(name_of(trace_.tensor_inputs[store.input], trace_, model_));
    }
    return names;
  }

  [[nodiscard]] std::string output(const Output& x) const {
    const ir::Value& value = graph_[x.is_input ? inputs_[x.index] : graph_.outputs[x.index]];
    return tensor(value.dtype, x.layout ? x.sizes : value.sizes, graph_);
  }

  /// Parts may be shared, so the text of all could be of any length.
  std::string part(size_t index) {
    constexpr size_t kMostParts = 200;
    if (++parts_shown_ > kMostParts) return "...";
    const Part& x = trace_.parts[index];
    std::vector<std::string> items;
    for (size_t i = 0; i < x.operands.size() && parts_shown_ <= kMostParts; ++i) {
      if (x.kind == PartKind::Dict && i < x.keys.size()) {
        items.push_back(to_string(x.keys[i]) + ": " + part(x.operands[i]));
      } else if (x.kind != PartKind::Dict && (x.kind != PartKind::Jagged || i == 0)) {
        items.push_back((i < x.fields.size() ? std::get<std::string>(x.fields[i]) + "=" : "") +
                        part(x.operands[i]));
      }
    }
    std::string inside = ir::join(items);
    switch (x.kind) {
      case PartKind::Literal: return to_string(x.keys[0]);
      case PartKind::Tensor: return output(trace_.tensors[x.index]);
      case PartKind::Number: return shape::to_string(trace_.numbers[x.index]);
      case PartKind::Argument: return trace_.sources[x.index].name;
      case PartKind::Weight: return model_.weights[x.index].name;
      case PartKind::List: return "[" + inside + "]";
      case PartKind::Dict: return "{" + inside + "}";
      case PartKind::Tuple:
      case PartKind::Object: return x.class_name + "(" + inside + ")";
      case PartKind::Jagged: return "jagged " + inside;
      case PartKind::Measured: break;
    }
    return inside;
  }

  const Model& model_;
  const Trace& trace_;
  const ir::Graph& graph_;
  std::vector<ir::ValueId> inputs_;
  std::string text_;
  size_t parts_shown_ = 0;
};

}  // namespace

std::string describe(const File& file) {
  const Model& model = file.model;
  uint64_t data = 0;
  for (const Storage& storage : model.storages) data += storage.bytes;
  std::string text = model.name + ", from " + model.home + "\n";
  text += "format version " + std::to_string(file.version) + ", written by " + model.writer + "\n";
  text += size_of(file.bytes) + ": " + counted(model.weights.size(), "weight") + " of " +
          size_of(data) + ", and " + counted(model.traces.size(), "trace") + "\n";
  for (size_t i = 0; i < model.traces.size(); ++i) {
    const Trace& trace = model.traces[i];
    text += "\ntrace " + std::to_string(i + 1) + " (" + counted(trace.graph.nodes.size(), "node") +
            ", " + mode_of(trace) + ")\n" + TraceText(model, trace).whole();
  }
  return text;
}

}  // namespace pliant::format
