// Ops that read or write at places that another tensor names.
#include "capture/calls/library.h"
#include "capture/rules/rules.h"

namespace pliant::capture {
namespace {

using ir::IndexMap;

/// An index that is safe to use: one that is out of range is reported, and meanwhile clamped.
Val checked_index(OpCall& call, Val index, Expr size, bool wraps) {
  if (index.dtype() != DType::I64 && index.dtype() != DType::I32) throw Decline();
  call.facts.require(gt(size, 0) || eq(product(index.sizes()), 0));
  index = index.to(DType::I64);
  const Val end = index.like(size);
  call.builder.fail_if_any((index < index.like(wraps ? -size : 0)) | (index >= end));
  if (wraps) index = where(index < 0, index + end, index);
  return maximum(minimum(index, index.like(size - 1)), 0);
}

/// For each element of a domain, a place in an indexed tensor.
struct Places {
  Sizes domain;
  IndexMap map;
  std::vector<int> dims;
  std::vector<Val> indices;

  [[nodiscard]] Val gather(Val source) const {
    std::vector<Val> operands = {source};
    std::ranges::copy(indices, std::back_inserter(operands));
    return source.builder->add(ir::Gather{map, dims}, operands, source.dtype(), domain);
  }

  /// The caller has checked that the value broadcasts to the domain.
  [[nodiscard]] Val scatter(PointOp op, Val base, Val value) const {
    // Eager rounds after each element.
    if (op != PointOp::Copy && is_half(base.dtype())) throw Decline();
    // A GPU's threads come in any order, and have no atomics for narrow types.
    if (base.is_on_gpu() && (at::globalContext().deterministicAlgorithms() ||
                             (op != PointOp::Copy && !is_accumulator(base.dtype()))))
      throw Decline();
    Builder& builder = *base.builder;
    std::vector<Val> operands = {base, builder.expand(value.to(base.dtype()), domain)};
    std::ranges::copy(indices, std::back_inserter(operands));
    return builder.add(ir::Scatter{op, map, dims}, operands, base.dtype(), base.sizes(),
                       builder.order(base));
  }
};

/// Replaces the indexed dimensions, in ascending order, by those of the indices, placed at `at`.
Places block_places(OpCall& call, const Sizes& from, const std::vector<int>& dims,
                    std::vector<Val> indices, int at, bool wraps) {
  Sizes block;
  for (size_t k = 0; k < dims.size(); ++k) {
    indices[k] = checked_index(call, indices[k], from[dims[k]], wraps);
    block = call.facts.broadcast(block, indices[k].sizes());
  }
  Sizes sizes;
  std::vector<int> coordinates(from.size(), -1);
  for (int d = 0; d < std::ssize(from); ++d) {
    if (std::ranges::find(dims, d) != dims.end()) continue;
    coordinates[d] = static_cast<int>(sizes.size() + (std::ssize(sizes) >= at ? block.size() : 0));
    sizes.push_back(from[d]);
  }
  sizes.insert(sizes.begin() + at, block.begin(), block.end());
  if (sizes.size() > ir::kMaxRank) throw Decline();
  std::vector<int> in_block = ir::contiguous_order(block.size());
  for (int& coordinate : in_block) coordinate += at;
  for (Val& index : indices)
    index = call.builder.view(call.builder.expand(index, block),
                              IndexMap::following(sizes.size(), in_block), sizes);
  return {sizes, IndexMap::following(sizes.size(), coordinates), dims, std::move(indices)};
}

/// From the arguments `self, indices`, as Python's indexing gives them.
Places listed_places(OpCall& call) {
  std::vector<int> dims;
  std::vector<Val> indices;
  const auto list = call[1].toListRef();
  for (size_t d = 0; d < list.size(); ++d) {
    if (list[d].isNone() || !list[d].toTensor().defined()) continue;
    dims.push_back(static_cast<int>(d));
    const Val index = indices.emplace_back(Traced::of(list[d].toTensor())->read());
    if (bytes(index.dtype()) == 1) throw Decline();  // a mask
    require_usual_order(index);
  }
  if (dims.empty()) throw Decline();
  const bool adjacent = dims.back() - dims.front() + 1 == std::ssize(dims);
  return block_places(call, call.value(0).sizes(), dims, indices, adjacent ? dims.front() : 0,
                      true);
}

/// From `self, dim, index`, where the index names whole slices.
Places slice_places(OpCall& call, bool wraps = false) {
  const Sizes sizes = call.value(0).sizes();
  if (sizes.empty() || call.value(2).rank() > 1) throw Decline();
  const int dim = call.dim(1, sizes.size());
  return block_places(call, sizes, {dim},
                      {call.builder.reshape(call.value(2), {product(call.value(2).sizes())})}, dim,
                      wraps);
}

/// From `self, dim, index`, where the index names single elements.
Places element_places(OpCall& call) {
  const Sizes from = call.value(0).sizes();
  const Sizes sizes = call.value(2).sizes();
  if (from.empty() || sizes.size() != from.size()) throw Decline();
  const int dim = call.dim(1, from.size());
  std::vector<int> coordinates = ir::contiguous_order(sizes.size());
  coordinates[dim] = -1;
  for (const int d : coordinates) {
    if (d >= 0) call.facts.require(le(sizes[d], from[d]) || eq(product(sizes), 0));
  }
  return {sizes,
          IndexMap::following(sizes.size(), coordinates),
          {dim},
          {checked_index(call, call.value(2), from[dim], false)}};
}

/// The tensor that a scatter starts from.
Val base_of(OpCall& call) {
  if (!call.is_in_place()) require_usual_order(call.value(0));
  return call.value(0);
}

/// On a GPU, eager sorts these by their indices, and so its sums are the same on every run.
void leave_sorted_sums_to_torch(const OpCall& call) {
  if (call.device() == ir::Device::Gpu) throw Decline();
}

void index_put(OpCall& call) {
  if (call[3].toBool()) leave_sorted_sums_to_torch(call);
  const Places places = listed_places(call);
  call.facts.require_broadcasts_to(call.value(2).sizes(), places.domain);
  call.yield(places.scatter(call[3].toBool() ? PointOp::Add : PointOp::Copy, base_of(call),
                            call.value(2)));
}

void scatter_slices(OpCall& call, PointOp op) {
  const Places places = slice_places(call);
  Val value = call.value(3);
  if (value.rank() != places.domain.size()) throw Decline();
  for (size_t d = 0; d < value.rank(); ++d)
    call.facts.require(eq(value.sizes()[d], places.domain[d]));
  if (op == PointOp::Add && to_float(call.number(4)) != Expr::real(1)) {
    if (is_half(value.dtype())) throw Decline();
    value = value * value.like(call.fitting(4, value.dtype()));
  }
  call.yield(places.scatter(op, base_of(call), value));
}

void index_fill(OpCall& call) {
  if (!call.is_number(3) && call.value(3).dtype() != call.dtype())
    throw Decline();  // its value is checked
  const Val value = call.is_number(3)
                        ? call.builder.fill(call.fitting(3, call.dtype()), call.dtype())
                        : call.value(3);
  call.yield(slice_places(call, true).scatter(PointOp::Copy, base_of(call), value));
}

/// The source of `scatter`: a number, or the corner of a tensor that the index covers.
Val scattered(OpCall& call, const Sizes& domain) {
  if (call.is_number(3)) return call.builder.fill(call.fitting(3, call.dtype()), call.dtype());
  const Val source = call.value(3);
  if (source.rank() != domain.size()) throw Decline();
  for (size_t d = 0; d < domain.size(); ++d)
    call.facts.require(le(domain[d], source.sizes()[d]) || eq(product(domain), 0));
  return call.builder.view(source, IndexMap::identity(domain.size()), call.facts.simplify(domain));
}

void scatter_elements(OpCall& call, PointOp op) {
  const Places places = element_places(call);
  call.yield(places.scatter(op, base_of(call), scattered(call, places.domain)));
}

void scatter_reduce(OpCall& call) {
  static const std::unordered_map<std::string_view, PointOp> ops = {{"sum", PointOp::Add},
                                                                    {"prod", PointOp::Mul},
                                                                    {"amin", PointOp::Min},
                                                                    {"amax", PointOp::Max}};
  const auto op = ops.find(call[4].toStringView());
  if (op == ops.end()) throw Decline();
  const Places places = element_places(call);
  const Val value = scattered(call, places.domain);
  Val base = base_of(call);
  if (!call[5].toBool()) {
    // Any of the elements that reach a place will do to start a minimum or a maximum.
    const bool is_extreme = op->second == PointOp::Min || op->second == PointOp::Max;
    base = places.scatter(PointOp::Copy, base,
                          is_extreme ? value : base.like(Expr(op->second == PointOp::Mul ? 1 : 0)));
  }
  call.yield(places.scatter(op->second, base, value));
}

void embedding_backward(OpCall& call) {
  leave_sorted_sums_to_torch(call);
  const Val gradient = call.value(0);
  const Val ids = call.value(1).to(DType::I64);
  if (call[4].toBool() || gradient.rank() != ids.rank() + 1) throw Decline();
  const Sizes sizes = {call.number(2), gradient.sizes().back()};
  const Places places = block_places(call, sizes, {0}, {ids}, 0, false);
  for (size_t d = 0; d < ids.rank(); ++d)
    call.facts.require(eq(gradient.sizes()[d], ids.sizes()[d]));
  const Expr padding = call.number(3);
  const Val value = padding == -1
                        ? gradient
                        : where(places.indices[0] == ids.like(padding), gradient.like(0), gradient);
  call.yield(places.scatter(PointOp::Add, call.builder.fill(0, gradient.dtype(), sizes), value));
}

/// A library call, of which all but the count is known. Eager puts each coordinate in a row of its
/// own.
void nonzero(OpCall& call) {
  const LibraryArguments split(call);
  const int producer = call.builder.next_producer();
  const Expr count = call.builder.graph().scope->declare(
      shape::Computed{producer, shape::Field::Size, 0}, c10::str("nonzero", producer, ".size(0)"),
      shape::Type::Int, call.example().size(0), {.low = 0});
  const Sizes sizes = {count, call.example().size(1)};
  const ir::Order order = {1, 0};
  const ir::Library library = split.library(call, "the size of its result depends on data");
  ir::Value result{DType::I64, sizes, {order}, sizes};
  result.device = call.device();
  call.yield(call.builder.add_external(library, split.operands, {result})[0], order);
}

}  // namespace

void add_index_rules(Rules& rules) {
  rules["embedding"] = [](OpCall& call) {
    call.yield(block_places(call, call.value(0).sizes(), {0}, {call.value(1)}, 0, false)
                   .gather(call.value(0)));
  };
  rules["embedding_dense_backward"] = embedding_backward;
  rules["index.Tensor"] = [](OpCall& call) {
    require_usual_order(call.value(0));
    call.yield(listed_places(call).gather(call.value(0)));
  };
  rules["index_put"] = rules["_index_put_impl"] = index_put;
  rules["index_select"] = [](OpCall& call) {
    call.yield(slice_places(call).gather(call.value(0)));
  };
  rules["index_add"] = [](OpCall& call) { scatter_slices(call, PointOp::Add); };
  rules["index_copy"] = [](OpCall& call) { scatter_slices(call, PointOp::Copy); };
  rules["index_fill"] = index_fill;
  rules["gather"] = [](OpCall& call) { call.yield(element_places(call).gather(call.value(0))); };
  rules["scatter.src"] =
      rules["scatter.value"] = [](OpCall& call) { scatter_elements(call, PointOp::Copy); };
  rules["scatter_add"] = [](OpCall& call) { scatter_elements(call, PointOp::Add); };
  rules["scatter_reduce"] = scatter_reduce;
  rules["nonzero"] = nonzero;
}

}  // namespace pliant::capture
