// Ops that copy elements from place to place.
#include "capture/views.h"

namespace pliant::capture {
namespace {

using ir::IndexMap;

void copy(Call& call) { call.yield(call.value(0), call.format_order()); }

/// Eager orders the result of these ops by rules of their own when an operand is not in row-major
/// order.
void require_usual_order(Val x) {
  if (x.builder->order(x) != ir::contiguous_order(x.rank())) throw Decline();
}

void concat(Call& call, bool stacks) {
  std::vector<Val> pieces;
  for (const at::Tensor& tensor : call[0].toTensorVector())
    pieces.push_back(Traced::of(tensor)->read());
  const auto rank = static_cast<size_t>(call.example().dim());
  // An empty vector may stand beside tensors of any rank.
  std::erase_if(pieces, [&](Val piece) {
    return !stacks && piece.rank() != rank && call.facts.guard(eq(piece.sizes()[0], 0));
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
  const auto channels_last =
      order_of(rank == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d, rank);
  if (std::ranges::all_of(pieces,
                          [&](Val piece) { return call.builder.order(piece) == channels_last; }))
    throw Decline();
  call.yield(call.builder.add(ir::Concat{dim}, pieces, call.dtype(), sizes));
}

void flip(Call& call) {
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

void repeat(Call& call) {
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
void yield_embedded(Call& call, Val value, Expr rest, const Sizes& sizes, const Cut& part) {
  const Val base = call.builder.fill(rest, value.dtype(), sizes);
  call.facts.require_broadcasts_to(value.sizes(), part.sizes);
  call.yield(call.builder.write(base, call.builder.view(base, part.map, part.sizes),
                                call.builder.expand(value, part.sizes)));
}

void pad(Call& call) {
  const Val x = call.value(0);
  require_usual_order(x);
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

void triangle(Call& call, bool upper) {
  const Val x = call.value(0);
  require_usual_order(x);
  const Sizes sizes = x.sizes();
  const Val above =
      call.builder.iota(sizes, sizes.size() - 1) - call.builder.iota(sizes, sizes.size() - 2);
  const Val diagonal = above.like(call.number(1));
  call.yield(where(upper ? above >= diagonal : above <= diagonal, x, x.like(0)));
}

/// An index that is safe to use: one that is out of range is reported, and meanwhile clamped.
Val checked_index(Call& call, Val index, Expr size, bool wraps) {
  if (index.dtype() != DType::I64 && index.dtype() != DType::I32) throw Decline();
  call.facts.require(gt(size, 0) || eq(product(index.sizes()), 0));
  index = index.to(DType::I64);
  const Val end = index.like(size);
  call.builder.fail_if_any((index < index.like(wraps ? -size : 0)) | (index >= end));
  if (wraps) index = where(index < 0, index + end, index);
  return maximum(minimum(index, index.like(size - 1)), 0);
}

/// Replaces the indexed dimensions, in ascending order, by those of the indices, placed at `at`.
void yield_indexed(Call& call, Val source, const std::vector<int>& dims, std::vector<Val> indices,
                   int at, bool wraps) {
  const Sizes from = source.sizes();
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
  std::vector<int> in_block = ir::contiguous_order(block.size());
  for (int& coordinate : in_block) coordinate += at;
  std::vector<Val> operands = {source};
  for (const Val index : indices) {
    operands.push_back(call.builder.view(call.builder.expand(index, block),
                                         IndexMap::following(sizes.size(), in_block), sizes));
  }
  call.yield(call.builder.add(ir::Gather{IndexMap::following(sizes.size(), coordinates), dims},
                              operands, source.dtype(), sizes));
}

void index(Call& call) {
  require_usual_order(call.value(0));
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
  yield_indexed(call, call.value(0), dims, indices, adjacent ? dims.front() : 0, true);
}

void index_select(Call& call) {
  const Val source = call.value(0);
  if (source.rank() == 0) throw Decline();
  const int dim = call.dim(1, source.rank());
  yield_indexed(call, source, {dim},
                {call.builder.reshape(call.value(2), {product(call.value(2).sizes())})}, dim,
                false);
}

void gather(Call& call) {
  const Val source = call.value(0);
  const Sizes sizes = call.value(2).sizes();
  if (source.rank() == 0 || sizes.size() != source.rank()) throw Decline();
  const int dim = call.dim(1, source.rank());
  std::vector<int> coordinates = ir::contiguous_order(sizes.size());
  coordinates[dim] = -1;
  for (const int d : coordinates) {
    if (d >= 0) call.facts.require(le(sizes[d], source.sizes()[d]) || eq(product(sizes), 0));
  }
  const Val index = checked_index(call, call.value(2), source.sizes()[dim], false);
  call.yield(call.builder.add(ir::Gather{IndexMap::following(sizes.size(), coordinates), {dim}},
                              {source, index}, source.dtype(), sizes));
}

}  // namespace

void add_movement_rules(Rules& rules) {
  rules["clone"] = rules["_to_copy"] = copy;
  rules["copy"] = [](Call& call) {
    if (!call.is_in_place()) throw Decline();
    call.yield(call.value(1));
  };
  rules["cat"] = [](Call& call) { concat(call, false); };
  rules["stack"] = [](Call& call) { concat(call, true); };
  rules["flip"] = flip;
  rules["repeat"] = repeat;
  rules["constant_pad_nd"] = pad;
  rules["triu"] = [](Call& call) { triangle(call, true); };
  rules["tril"] = [](Call& call) { triangle(call, false); };
  rules["embedding"] = [](Call& call) {
    yield_indexed(call, call.value(0), {0}, {call.value(1)}, 0, false);
  };
  rules["index.Tensor"] = index;
  rules["index_select"] = index_select;
  rules["gather"] = gather;
  using MakeCut = Cut (*)(const Call&, const Sizes&, size_t);
  for (const auto& [name, cut] : {std::pair<std::string, MakeCut>{"slice", slice},
                                  {"select", select},
                                  {"diagonal", diagonal}}) {
    rules[name + "_backward"] = [cut = cut](Call& call) {
      const Sizes sizes = call.numbers(1);
      yield_embedded(call, call.value(0), 0, sizes, cut(call, sizes, 2));
    };
  }
}

}  // namespace pliant::capture
