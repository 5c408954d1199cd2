// Chooses the tokens of a padded batch that a call computes. See passes/padding/proof.h.

#include "backend/cpu/balance.h"
#include "backend/cpu/operands.h"
#include "backend/cpu/vectors.h"
#include "ir/intervals.h"

namespace pliant::cpu {
namespace {

using at::Tensor;

// Reading every weight for its bounds costs about as much as computing this many tokens.
constexpr int64_t kFewestDropped = 12;

/// Floats, as integers with the same order. Each NaN is beyond the infinity of its sign.
template <class Bits>
Bits ordered(Bits bits) {
  return bits ^ (bits >> (8 * sizeof(Bits) - 1) & std::numeric_limits<Bits>::max());
}

struct Extremes {
  int64_t low, high;
};

template <class Bits>
[[gnu::always_inline]] inline Extremes extremes_of(const char* data, int64_t count) {
  Bits low = std::numeric_limits<Bits>::max();
  Bits high = std::numeric_limits<Bits>::min();
  for (int64_t i = 0; i < count; ++i) {
    const Bits key = ordered(load<Bits>(data + i * sizeof(Bits)));
    low = std::min(low, key);
    high = std::max(high, key);
  }
  return {low, high};
}

PLIANT_VECTORIZED Extremes extremes(const char* data, int64_t count, int64_t size) {
  if (size == 2) return extremes_of<int16_t>(data, count);
  return size == 4 ? extremes_of<int32_t>(data, count) : extremes_of<int64_t>(data, count);
}

double value_of(int64_t key, at::ScalarType type) {
  if (type == at::kDouble) return std::bit_cast<double>(ordered(key));
  if (type == at::kFloat) return std::bit_cast<float>(ordered(static_cast<int32_t>(key)));
  const int16_t bits = ordered(static_cast<int16_t>(key));
  return type == at::kHalf ? float{std::bit_cast<at::Half>(bits)}
                           : float{std::bit_cast<at::BFloat16>(bits)};
}

/// All in one parallel region, since most of the tensors are small.
std::vector<ir::Interval> measure(at::TensorList tensors) {
  constexpr int64_t kPiece = 1 << 16;
  struct Piece {
    size_t tensor;
    int64_t first;
    Extremes found;
  };
  Tensors dense;
  std::vector<Piece> pieces;
  std::vector<double> costs;
  for (const Tensor& x : tensors) {
    TORCH_CHECK(x.is_floating_point() && x.element_size() > 1, "live_rows: cannot measure ",
                x.scalar_type());
    for (int64_t first = 0; first < x.numel(); first += kPiece) {
      pieces.push_back({dense.size(), first});
      costs.push_back(static_cast<double>(std::min(kPiece, x.numel() - first) * x.element_size()));
    }
    dense.push_back(x.is_non_overlapping_and_dense() ? x : x.contiguous());
  }
  const int64_t threads = threads_for(std::reduce(costs.begin(), costs.end()));
  run_shares(costs, threads, threads, [&](int64_t, int64_t first, int64_t last) {
    for (auto& [tensor, start, found] : std::span(pieces).subspan(first, last - first)) {
      const Tensor& x = dense[tensor];
      found = extremes(elements<char>(x) + start * x.element_size(),
                       std::min(kPiece, x.numel() - start), x.element_size());
    }
  });
  std::vector<ir::Interval> intervals(tensors.size());
  Extremes all{};
  for (const auto& [tensor, first, found] : pieces) {
    all =
        first == 0 ? found : Extremes{std::min(all.low, found.low), std::max(all.high, found.high)};
    const at::ScalarType type = dense[tensor].scalar_type();
    intervals[tensor] = {value_of(all.low, type), value_of(all.high, type)};
  }
  return intervals;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> live_rows(int64_t count, int64_t length,
                                                             bool applies, at::TensorList needs,
                                                             at::TensorList measured,
                                                             at::IntArrayRef program,
                                                             at::ArrayRef<double> numbers) {
  const aten::BelowAutograd below;
  const std::array sizes = {count, length};
  const Tensor is_needed = allocate_contiguous(sizes, at::kBool);
  const std::span needed(elements<bool>(is_needed), is_needed.numel());
  applies &= std::ranges::all_of(needs, [&](const Tensor& need) { return need.sizes() == sizes; });
  std::ranges::fill(needed, !applies);
  for (const Tensor& need : applies ? needs : at::TensorList()) {
    const auto marks = need.accessor<const bool, 2>();
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < length; ++j) needed[i * length + j] |= marks[i][j];
    }
  }

  const bool drops = std::ranges::count(needed, false) >= kFewestDropped &&
                     holds(ir::decode_intervals(program), numbers, measure(measured));
  const Tensor is_live = allocate_contiguous(sizes, at::kBool);
  const std::span live(elements<bool>(is_live), needed.size());
  std::ranges::transform(needed, live.begin(), [&](bool x) { return x || !drops; });
  if (!live.empty() && std::ranges::count(live, true) == 0)
    live[0] = true;  // for dead rows to repeat

  const int64_t total = std::ranges::count(live, true);
  const Tensor sequences = allocate_contiguous({total}, at::kLong);
  const Tensor positions = allocate_contiguous({total}, at::kLong);
  const Tensor slots = allocate_contiguous(sizes, at::kLong);
  auto* const sequence = elements<int64_t>(sequences);
  auto* const position = elements<int64_t>(positions);
  auto* const slot = elements<int64_t>(slots);
  for (int64_t i = 0, next = 0; i < std::ssize(live); ++i) {
    slot[i] = live[i] ? next : 0;
    if (!live[i]) continue;
    sequence[next] = i / length;
    position[next++] = i % length;
  }
  return {sequences, positions, slots, is_live, is_needed};
}

}  // namespace

TORCH_LIBRARY_IMPL(pliant, CPU, m) {  // NOLINT: torch's registration macro
  m.impl("_live_rows", live_rows);
}

}  // namespace pliant::cpu
