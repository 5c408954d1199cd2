#include "saved/draft.h"

#include "aten/tensors.h"

namespace pliant::saved {
namespace {

using Kind = runtime::OutputSpec::Kind;

void require_portable(const ir::Graph& graph) {
  for (const ir::Node& node : graph.nodes) {
    for (const ir::ValueId id : node.results) {
      if (graph[id].device != ir::Device::Cpu) throw Unsavable(node.where, "it uses a GPU");
    }
    if (communicates(node)) throw Unsavable(node.where, "it runs a collective");
    if (node.is<ir::Library>() && callee_of(node)->as<ir::Operator>() == nullptr)
      throw Unsavable(node.where, "it takes a derivative that only torch's autograd has");
  }
}

/// With no autograd, a view is an alias like any other.
format::Output output_of(const runtime::Trace& trace, const runtime::OutputSpec& spec,
                         const std::string& home) {
  if (spec.kind == Kind::Sharded) throw Unsavable(home, "it returns a DTensor");
  if (spec.kind == Kind::Output) return {false, spec.index};
  const runtime::OutputSpec& base = spec.kind == Kind::View ? trace.output_specs[spec.index] : spec;
  const bool is_input = base.kind == Kind::Input || base.kind == Kind::AliasOfInput;
  return {is_input, base.index, spec.sizes, spec.layout};
}

bool are_elements_read(const format::Trace& trace, size_t input, ir::ValueId id) {
  const auto reads = [&](const ir::Node& node) {
    return std::ranges::count(node.operands, id) > 0;
  };
  const auto shows = [&](const format::Output& x) { return x.is_input && x.index == input; };
  return std::ranges::any_of(trace.graph.nodes, reads) ||
         std::ranges::any_of(trace.tensors, shows) ||
         std::ranges::count(trace.graph.outputs, id) > 0 ||
         std::ranges::count(trace.stores, input, &format::Store::input) > 0;
}

/// As `as_strided` does, which may reach any part of a tensor's storage.
bool reads_by_address(const ir::Graph& graph) {
  const auto by_name = [](const ir::Node& node) {
    const std::string name =
        node.is<ir::Library>() ? callee_of(node)->as<ir::Operator>()->name : "";
    return name.starts_with("aten::as_strided") || name.starts_with("aten::resize");
  };
  return std::ranges::any_of(graph.values, &ir::Value::is_alias) ||
         std::ranges::any_of(graph.nodes, by_name);
}

/// The same trace for dense arguments, if it has others and nothing else mentions their gaps.
std::optional<format::Trace> for_dense_arguments(format::Trace trace) {
  const std::vector<ir::ValueId> ids = trace.graph.inputs();
  bool differs = false;
  std::unordered_set<ir::Expr> gaps;
  for (size_t i = 0; i < ids.size(); ++i) {
    ir::Packing& packing = trace.graph.values[ids[i]].packing;
    if (trace.tensor_inputs[i].is_weight || packing.is_dense()) continue;
    differs = true;
    gaps.insert(packing.gaps.begin(), packing.gaps.end());
    packing.gaps.clear();
    packing.spacing.clear();
  }
  if (!differs) return std::nullopt;
  bool is_mentioned = false;
  for_each_expr(trace, [&](ir::Expr e) {
    for_each_symbol(e, [&](ir::Expr symbol) { is_mentioned |= gaps.contains(symbol); });
  });
  return is_mentioned ? std::nullopt : std::optional(std::move(trace));
}

}  // namespace

format::Trace start_trace(const runtime::Executable& executable, const aten::Mode& mode,
                          const std::string& home) {
  const runtime::Trace& from = executable.trace();
  require_portable(executable.captured());
  format::Trace trace{.autocast = mode.autocast.cpu,
                      .default_dtype = aten::from_torch(mode.default_dtype).value(),
                      .graph = executable.captured(),
                      .numbers = from.number_results};
  // A draw fills memory in order.
  trace.conforms = !from.aliases_by_strides && !reads_by_address(trace.graph) &&
                   std::ranges::none_of(trace.graph.nodes, ir::draws_random_numbers);
  for (const ir::Expr symbol : from.number_inputs) trace.number_inputs.push_back({symbol});
  for (const runtime::Trace::Store& store : from.stores)
    trace.stores.push_back({store.input, store.output, store.bumps_version});
  for (const runtime::OutputSpec& spec : from.output_specs)
    trace.tensors.push_back(output_of(from, spec, home));
  return trace;
}

size_t Draft::add_weight(const at::Tensor& tensor, const std::string& name) {
  const auto [it, is_new] = positions_.try_emplace(tensor.unsafeGetTensorImpl(), tensors_.size());
  if (is_new) {
    tensors_.push_back(tensor);
    model.weights.push_back({name, aten::from_torch(tensor.scalar_type()).value(),
                             tensor.sizes().vec(), tensor.strides().vec()});
  }
  return it->second;
}

void Draft::add_weight_input(format::Trace& trace, const at::Tensor& tensor,
                             const std::string& name, const std::string& where) {
  const size_t input = trace.tensor_inputs.size();
  const ir::ValueId id = trace.graph.inputs()[input];
  ir::Packing& packing = trace.graph.values[id].packing;
  at::Tensor kept = tensor;
  if (packing.is_dense() && packing.unit_strides.hint() == 0 &&
      !are_elements_read(trace, input, id)) {
    kept = at::zeros({}, at::dtype(tensor.scalar_type())).expand(tensor.sizes());
    if (tensor.numel() > 1) {
      packing.spacing.assign(tensor.dim(), ir::Spacing::Repeated);
      packing.gaps.resize(tensor.dim());
    }
  }
  if (!aten::is_plain(kept)) throw Unsavable(where, name + " is no plain dense tensor");
  trace.tensor_inputs.push_back({true, add_weight(kept, name)});
  if (reads_by_address(trace.graph)) kept_whole_.insert(trace.tensor_inputs.back().index);
}

void Draft::add_trace(format::Trace trace) {
  trace.conforms = trace.conforms && !shares_arguments(trace);
  if (trace.conforms) std::erase_if(trace.graph.checks, std::mem_fn(&ir::Check::is_for_layout));
  model.traces.push_back(trace);
  if (auto dense = trace.conforms ? for_dense_arguments(std::move(trace)) : std::nullopt)
    model.traces.push_back(std::move(*dense));
}

std::pair<intptr_t, intptr_t> Draft::span_of(size_t weight) const {
  const at::Tensor& tensor = tensors_[weight];
  if (tensor.numel() == 0) return {};
  if (!kept_whole_.contains(weight)) return aten::span_of(tensor);
  const auto start = reinterpret_cast<intptr_t>(tensor.storage().data());
  return {start, start + tensor.storage().nbytes()};
}

std::vector<const std::byte*> Draft::lay_out() {
  std::vector<std::pair<std::pair<intptr_t, intptr_t>, size_t>> spans;
  for (size_t i = 0; i < tensors_.size(); ++i) spans.emplace_back(span_of(i), i);
  std::ranges::sort(spans);
  // In the order of the weights and not of their addresses, so that equal models give equal files.
  struct Block {
    intptr_t begin, end;
    std::optional<size_t> storage;
  };
  std::vector<Block> blocks;
  std::vector<std::pair<size_t, intptr_t>> places(tensors_.size());  // a block, and bytes into it
  for (const auto& [span, i] : spans) {
    if (blocks.empty() || span.first >= blocks.back().end) blocks.push_back({span.first});
    blocks.back().end = std::max(blocks.back().end, span.second);
    const intptr_t first = span.first != 0 ? aten::span_of(tensors_[i]).first : 0;
    places[i] = {blocks.size() - 1, first - blocks.back().begin};
  }
  std::vector<const std::byte*> contents;
  uint64_t end = 0;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const auto [number, bytes] = places[i];
    Block& block = blocks[number];
    if (!block.storage) {
      block.storage = model.storages.size();
      model.storages.push_back(
          {format::aligned(end), static_cast<uint64_t>(block.end - block.begin)});
      end = model.storages.back().offset + model.storages.back().bytes;
      contents.push_back(static_cast<const std::byte*>(tensors_[i].const_data_ptr()) - bytes);
    }
    format::Weight& weight = model.weights[i];
    if (bytes % tensors_[i].element_size() != 0)
      throw Unsavable(model.home, weight.name + " overlaps another weight by part of an element");
    weight.storage = *block.storage;
    weight.offset = bytes / tensors_[i].element_size();
  }
  return contents;
}

void Draft::write(const std::filesystem::path& path) {
  const std::vector<const std::byte*> contents = lay_out();
  format::write_file(path, model, contents);
}

}  // namespace pliant::saved
