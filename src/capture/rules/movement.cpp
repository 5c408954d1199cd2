// Ops that copy elements from place to place.
#include "capture/record/memory_format.h"
#include "capture/rules/rules.h"
#include "capture/rules/view.h"

namespace pliant::capture {
namespace {

using ir::IndexMap;

void copy(OpCall& call) { call.yield(call.value(0), call.format_order()); }

/// The result is channels-last if all the pieces look so. The example then shows whether it is.
void guard_format_of_pieces(const OpCall& call, const Sizes& result, bool stacks) {
  const bool has_one_format = !stacks && result.size() > 2 &&
                              (result[1] == 1 || product(std::span(result).subspan(2)) == 1);
  if (has_one_format) return;
  Tensors pieces = call[0].toTensorVector();
  if (!std::ranges::all_of(pieces,
                           [](const at::Tensor& x) { return x.dim() == 4 || x.dim() == 5; }))
    return;
  const auto row_major = std::ranges::find_if(pieces, [&](const at::Tensor& x) {
    return call.builder.unit_strides()[Traced::of(x)->window().unit_strides].is_row_major;
  });
  if (row_major != pieces.end()) pieces = {*row_major};
  for (const at::Tensor& piece : pieces) guard_memory_format(*Traced::of(piece));
}

void concat(OpCall& call, bool stacks) {
  std::vector<Val> pieces;
  for (const at::Tensor& tensor : call[0].toTensorVector())
    pieces.push_back(Traced::of(tensor)->read());
  const auto rank = static_cast<size_t>(call.example().dim());
  if (call[1].toInt() >= static_cast<int64_t>(rank) ||
      call[1].toInt() < -static_cast<int64_t>(rank))
    throw Decline();
  // An empty vector may stand beside tensors of any rank.
  std::erase_if(pieces, [&](Val piece) {
    return !stacks && piece.rank() != rank && call.facts.specialize(piece.sizes()[0]) == 0;
  });
  const int dim = call.dim(1, rank);
  Sizes sizes;
  for (Val& piece : pieces) {
    Sizes own = piece.sizes();
    if (stacks) own.insert(own.begin() + dim, 1);
    piece = call.builder.reshape(piece.to(call.dtype()), own);
    if (sizes.empty()) {
      sizes = own;
      continue;
    }
    sizes[dim] = sizes[dim] + own[dim];
    for (size_t d = 0; d < rank; ++d) {
      if (static_cast<int>(d) != dim) call.facts.require(eq(own[d], sizes[d]));
    }
  }
  guard_format_of_pieces(call, sizes, stacks);
  const auto channels_last = channels_last_order(rank);
  if (std::ranges::all_of(pieces,
                          [&](Val piece) { return call.builder.order(piece) == channels_last; }))
    throw Decline();
  call.yield(call.builder.add(ir::Concat{dim}, pieces, call.dtype(), sizes));
}

void flip(OpCall& call) {
  const Val x = call.value(0);
  const Sizes sizes = x.sizes();
  IndexMap map = IndexMap::identity(sizes.size());
  for (const int d :
       call[1].toListRef().empty() ? std::vector<int>() : call.dims(1, sizes.size())) {
    map.dims[d].offset = sizes[d] - 1;
    map.dims[d].strides[d] = -1;
  }
  call.yield(call.builder.view(x, std::move(map), sizes), call.builder.order(x));
}

void repeat(OpCall& call) {
  const Sizes counts = call.numbers(1);
  if (2 * counts.size() > ir::kMaxRank) throw Decline();
  Sizes sizes = call.value(0).sizes();
  sizes.insert(sizes.begin(), counts.size() - sizes.size(), 1);
  Sizes tiled;
  Sizes merged;
  std::vector<int> coordinates;
  for (size_t d = 0; d < counts.size(); ++d) {
    call.facts.require(ge(counts[d], 0));
    tiled.insert(tiled.end(), {counts[d], sizes[d]});
    merged.push_back(counts[d] * sizes[d]);
    coordinates.push_back(static_cast<int>(2 * d + 1));
  }
  Builder& builder = call.builder;
  const Val tiles = builder.view(builder.reshape(call.value(0), sizes),
                                 IndexMap::following(tiled.size(), coordinates), tiled);
  call.yield(builder.reshape(builder.copy(tiles, call.dtype(), {}), merged));
}

/// `value` in one part of a tensor that is filled with `rest`.
void yield_embedded(OpCall& call, Val value, Expr rest, const Sizes& sizes, const Cut& part) {
  const Val base = call.builder.on(value.device(), call.builder.fill(rest, value.dtype(), sizes));
  call.facts.require_broadcasts_to(value.sizes(), part.sizes);
  call.yield(call.builder.write(base, call.builder.view(base, part.map, part.sizes),
                                call.builder.expand(value, part.sizes)));
}

void pad(OpCall& call) {
  const Val x = call.value(0);
  require_usual_order(x);
  if (channels_last_order(x.rank())) guard_memory_format(call.traced(0));
  const Sizes amounts = call.numbers(1);
  Sizes sizes = x.sizes();
  Cut inside{IndexMap::identity(sizes.size()), sizes};
  for (size_t i = 0; i < amounts.size(); ++i) {
    call.facts.require(ge(amounts[i], 0), ir::Check::Kind::Branch);
    const size_t d = sizes.size() - 1 - i / 2;
    sizes[d] = sizes[d] + amounts[i];
    if (i % 2 == 0) inside.map.dims[d].offset = amounts[i];
  }
  yield_embedded(call, x, call.fitting(2, x.dtype()), sizes, inside);
}

void triangle(OpCall& call, bool upper) {
  const Val x = call.value(0);
  require_usual_order(x);
  const Sizes sizes = x.sizes();
  const Val above =
      call.builder.iota(sizes, sizes.size() - 1) - call.builder.iota(sizes, sizes.size() - 2);
  const Val diagonal = above.like(call.number(1));
  call.yield(where(upper ? above >= diagonal : above <= diagonal, x, x.like(0)));
}

/// `select_scatter` and its like: a copy of the first argument, with the second in one part.
void yield_replaced(OpCall& call, const Cut& part) {
  const Val base = call.value(0);
  const Val value = call.value(1);
  require_usual_order(base);
  // Eager's copy keeps the strides of its source, gaps included.
  if (value.rank() != part.sizes.size() ||
      !is_packed(call.builder.layout(base), base.sizes(), call.builder.order(base)).is_true())
    throw Decline();
  for (size_t d = 0; d < value.rank(); ++d) call.facts.require(eq(value.sizes()[d], part.sizes[d]));
  const Val fresh = call.builder.copy(base, base.dtype(), {});
  call.yield(call.builder.write(fresh, call.builder.view(fresh, part.map, part.sizes),
                                value.to(base.dtype())));
}

}  // namespace

void add_movement_rules(Rules& rules) {
  rules["clone"] = rules["_to_copy"] = copy;
  rules["copy"] = [](OpCall& call) {
    if (!call.is_in_place()) throw Decline();
    call.yield(call.value(1));
  };
  rules["cat"] = [](OpCall& call) { concat(call, false); };
  rules["stack"] = [](OpCall& call) { concat(call, true); };
  rules["flip"] = flip;
  rules["repeat"] = repeat;
  rules["constant_pad_nd"] = pad;
  rules["triu"] = [](OpCall& call) { triangle(call, true); };
  rules["tril"] = [](OpCall& call) { triangle(call, false); };
  using MakeCut = Cut (*)(const OpCall&, const Sizes&, size_t);
  for (const auto& [name, cut] : {std::pair<std::string, MakeCut>{"slice", slice},
                                  {"select", select},
                                  {"diagonal", diagonal}}) {
    rules[name + "_backward"] = [cut = cut](OpCall& call) {
      const Sizes sizes = call.numbers(1);
      yield_embedded(call, call.value(0), 0, sizes, cut(call, sizes, 2));
    };
    rules[name + "_scatter"] = [cut = cut](OpCall& call) {
      yield_replaced(call, cut(call, call.value(0).sizes(), 2));
    };
  }
}

}  // namespace pliant::capture
