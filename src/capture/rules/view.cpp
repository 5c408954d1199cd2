#include "capture/rules/view.h"

#include "capture/rules/rules.h"

namespace pliant::capture {

using ir::IndexMap;

namespace {

const Window& source(const OpCall& call) { return call.traced(0).window(); }
Sizes source_sizes(const OpCall& call) { return call.facts.simplify(source(call).sizes); }
void yield(OpCall& call, Cut cut) {
  call.yield(source(call).through(std::move(cut.map), std::move(cut.sizes)));
}

/// Dimension `i` of the result is dimension `picked[i]` of the source, or a new one for -1.
Cut pick(const Sizes& sizes, const std::vector<int>& picked) {
  Cut cut;
  std::vector<int> coordinates(sizes.size(), -1);
  for (const int d : picked) {
    if (d >= 0) coordinates[d] = static_cast<int>(cut.sizes.size());
    cut.sizes.push_back(d >= 0 ? sizes[d] : 1);
  }
  cut.map = IndexMap::following(picked.size(), coordinates);
  return cut;
}

Cut drop(const Sizes& sizes, int dim, Expr index) {
  std::vector<int> picked = ir::contiguous_order(sizes.size());
  std::erase(picked, dim);
  Cut cut = pick(sizes, picked);
  cut.map.dims[dim].offset = index;
  return cut;
}

void transpose(OpCall& call, int a, int b) {
  const Sizes sizes = source_sizes(call);
  std::vector<int> picked = ir::contiguous_order(sizes.size());
  if (sizes.size() > 1) std::swap(picked[a], picked[b]);
  yield(call, pick(sizes, picked));
}

void permute(OpCall& call) {
  const Sizes sizes = source_sizes(call);
  std::vector<int> picked;
  for (const int64_t d : call[1].toIntVector())
    picked.push_back(static_cast<int>(c10::maybe_wrap_dim(d, std::ssize(sizes))));
  yield(call, pick(sizes, picked));
}

void unsqueeze(OpCall& call) {
  const Sizes sizes = source_sizes(call);
  std::vector<int> picked = ir::contiguous_order(sizes.size());
  picked.insert(picked.begin() + call.dim(1, sizes.size() + 1), -1);
  yield(call, pick(sizes, picked));
}

void squeeze(OpCall& call) {
  const Sizes sizes = source_sizes(call);
  std::vector<int> picked = ir::contiguous_order(sizes.size());
  const bool none = call.has(1) && call[1].isList() && call[1].toListRef().empty();
  for (const int d : none ? std::vector<int>() : call.dims(1, sizes.size())) {
    if (!call.facts.guard(eq(sizes[d], 1))) continue;
    call.facts.specialize(sizes[d]);
    std::erase(picked, d);
  }
  yield(call, pick(sizes, picked));
}

void expand(OpCall& call) {
  const Sizes to = expanded_sizes(call, source_sizes(call));
  const Sizes from = source_sizes(call);
  call.yield(source(call).broadcast(from, to));
}

void view(OpCall& call) {
  const Sizes sizes = call.facts.infer_sizes(call.numbers(1), product(source(call).sizes));
  auto window = reshape(call.facts, source(call), sizes, ir::provable);
  if (!window) {
    // Learnt, so that the passes too can see that this is a view.
    window = reshape(call.facts, source(call), sizes, [&](Expr condition) {
      if (call.facts.guard(condition)) call.facts.require(condition, ir::Check::Kind::Branch);
      return condition.hint() != 0;
    });
  }
  if (!window) throw Refusal("the layout that view gives is not known");
  call.yield(std::move(*window));
}

void split(OpCall& call) {
  const Sizes sizes = source_sizes(call);
  const int dim = call.dim(2, sizes.size());
  const Expr each = call.number(1);
  const auto count = std::ssize(call.examples());
  call.facts.require(ge(each, 0) && le(sizes[dim], each * count) &&
                         (count == 1 ? Expr::boolean(true) : gt(sizes[dim], each * (count - 1))),
                     ir::Check::Kind::Branch);
  for (int64_t i = 0; i < count; ++i)
    yield(call, narrow(sizes, dim, each * i, i + 1 < count ? each : sizes[dim] - each * i));
}

void split_with_sizes(OpCall& call) {
  const Sizes sizes = source_sizes(call);
  const int dim = call.dim(2, sizes.size());
  Expr start = 0;
  for (const Expr length : call.numbers(1)) {
    call.facts.require(ge(length, 0));
    yield(call, narrow(sizes, dim, start, length));
    start = start + length;
  }
  call.facts.require(eq(start, sizes[dim]));
}

void unbind(OpCall& call) {
  const Sizes sizes = source_sizes(call);
  const int dim = call.dim(1, sizes.size());
  for (int64_t i = 0, count = call.facts.specialize(sizes[dim]).hint(); i < count; ++i)
    yield(call, drop(sizes, dim, i));
}

void unfold(OpCall& call) {
  Sizes sizes = source_sizes(call);
  if (sizes.empty()) throw Decline();
  const int dim = call.dim(1, sizes.size());
  const Expr length = call.number(2);
  const Expr step = call.number(3);
  call.facts.require(le(length, sizes[dim]));
  IndexMap map = IndexMap::following(sizes.size() + 1, ir::contiguous_order(sizes.size()));
  map.dims[dim].strides[dim] = step;
  map.dims[dim].strides.back() = 1;
  sizes[dim] = floordiv(sizes[dim] - length, step) + 1;
  sizes.push_back(length);
  Window window = source(call).through(std::move(map), std::move(sizes));
  window.steps.back().overlaps |= !le(length, step).is_true();
  call.yield(std::move(window));
}

}  // namespace

Cut narrow(const Sizes& sizes, int dim, Expr start, Expr length, Expr step) {
  Cut cut{IndexMap::identity(sizes.size()), sizes};
  cut.map.dims[dim].offset = start;
  cut.map.dims[dim].strides[dim] = step;
  cut.sizes[dim] = length;
  return cut;
}

Cut slice(const OpCall& call, const Sizes& sizes, size_t first) {
  const int dim = call.dim(first, sizes.size());
  const Expr size = sizes[dim];
  const auto bound = [&](size_t i, Expr otherwise) {
    if (!call.has(i)) return otherwise;
    const Expr index = call.number(i);
    // Python's indexing passes the largest integer for "to the end".
    if (index.is_constant() && std::abs(static_cast<double>(index.hint())) >= 0x1p61)
      return index.hint() > 0 ? size : 0;
    return select(lt(index, 0), max(index + size, 0), min(index, size));
  };
  const Expr start = bound(first + 1, 0);
  const Expr step = call.number(first + 3);
  call.facts.require(gt(step, 0));
  const Expr end = bound(first + 2, size);
  // For `x[-k:]`, a form that stays small when a loop applies it to its own result.
  const bool is_tail =
      end == size && start != 0 && call.facts.proves(lt(call.number(first + 1), 0));
  const Expr span = is_tail ? min(size, -call.number(first + 1)) : max(end - start, 0);
  return narrow(sizes, dim, start, ceildiv(span, step), step);
}

Cut select(const OpCall& call, const Sizes& sizes, size_t first) {
  const int dim = call.dim(first, sizes.size());
  const Expr index = call.number(first + 1);
  call.facts.require(ge(index, -sizes[dim]) && lt(index, sizes[dim]));
  return drop(sizes, dim, select(lt(index, 0), index + sizes[dim], index));
}

Cut diagonal(const OpCall& call, const Sizes& sizes, size_t first) {
  const int64_t offset = call[first].toInt();
  const std::array dims = {call.dim(first + 1, sizes.size()), call.dim(first + 2, sizes.size())};
  const std::array starts = {std::max<int64_t>(-offset, 0), std::max<int64_t>(offset, 0)};
  std::vector<int> picked = ir::contiguous_order(sizes.size());
  std::erase_if(picked, [&](int d) { return d == dims[0] || d == dims[1]; });
  picked.push_back(-1);
  Cut cut = pick(sizes, picked);
  cut.sizes.back() = max(min(sizes[dims[0]] - starts[0], sizes[dims[1]] - starts[1]), 0);
  for (const int k : {0, 1}) {
    cut.map.dims[dims[k]].offset = starts[k];
    cut.map.dims[dims[k]].strides.back() = 1;
  }
  return cut;
}

Sizes expanded_sizes(const OpCall& call, const Sizes& sizes) {
  Sizes to = call.numbers(1);
  for (size_t back = 1; back <= to.size(); ++back) {
    Expr& size = to[to.size() - back];
    if (back <= sizes.size() && call.facts.guard(eq(size, -1))) size = sizes[sizes.size() - back];
    call.facts.require(ge(size, 0));
  }
  call.facts.require_broadcasts_to(sizes, to);
  return call.facts.simplify(to);
}

std::optional<Window> reshape(Facts& facts, const Window& window, const Sizes& sizes,
                              const ir::Oracle& holds) {
  const Sizes from = facts.simplify(window.sizes);
  if (auto map = ir::split_map(from, sizes)) return window.through(std::move(*map), sizes);
  auto layout = ir::reshape_layout({window.layout.offset, facts.simplify(window.layout.strides)},
                                   from, sizes, holds);
  if (!layout) return std::nullopt;
  Window result{window.memory, window.steps, sizes, std::move(*layout), window.unit_strides};
  result.steps.push_back({.sizes = sizes});
  return result;
}

void add_view_rules(Rules& rules) {
  rules["alias"] = rules["detach"] = [](OpCall& call) { call.yield(source(call)); };
  rules["view."] = rules["_unsafe_view"] = rules["_reshape_alias"] = view;
  rules["t"] = [](OpCall& call) { transpose(call, 0, 1); };
  rules["transpose"] = [](OpCall& call) {
    const size_t rank = source(call).sizes.size();
    transpose(call, call.dim(1, rank), call.dim(2, rank));
  };
  rules["permute"] = permute;
  rules["unsqueeze"] = unsqueeze;
  rules["squeeze"] = squeeze;
  rules["expand"] = expand;
  rules["slice"] = [](OpCall& call) { yield(call, slice(call, source_sizes(call), 1)); };
  rules["select"] = [](OpCall& call) { yield(call, select(call, source_sizes(call), 1)); };
  rules["diagonal"] = [](OpCall& call) { yield(call, diagonal(call, source_sizes(call), 1)); };
  rules["split"] = rules["unsafe_split"] = split;
  rules["split_with_sizes"] = rules["unsafe_split_with_sizes"] = split_with_sizes;
  rules["unbind"] = unbind;
  rules["unfold"] = unfold;
}

}  // namespace pliant::capture
