#include "backend/cuda/varlen.h"

namespace pliant::cuda {
namespace {

using at::Tensor;
using ops::JaggedAttention;

constexpr int64_t kVectorBytes = 16;  // what the kernels load at once
constexpr int64_t kMostInt32 = std::numeric_limits<int32_t>::max();

int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

/// The host does not wait, as it might for a source that is not pinned.
template <class T>
Tensor upload(const std::vector<int64_t>& list, at::Device device) {
  const Tensor pinned = at::empty({std::ssize(list)}, at::dtype<T>().pinned_memory(true));
  std::ranges::transform(list, pinned.mutable_data_ptr<T>(),
                         [](int64_t n) { return static_cast<T>(n); });
  return pinned.to(device, pinned.scalar_type(), /*non_blocking=*/true);
}

/// The rows as the kernels take them.
struct Offsets {
  explicit Offsets(const JaggedAttention& call)
      : queries(upload<int32_t>(call.rows.queries, call.q.device())),
        keys(call.rows.keys == call.rows.queries
                 ? queries
                 : upload<int32_t>(call.rows.keys, call.q.device())) {
    for (size_t i = 0; i < call.rows.count(); ++i) {
      most_queries = std::max(most_queries, call.rows.queries_in(i));
      most_keys = std::max(most_keys, call.rows.keys_in(i));
    }
  }

  Tensor queries, keys;
  int64_t most_queries = 0;
  int64_t most_keys = 0;
};

int64_t padded_width(const Tensor& x) {
  return round_up(x.size(2), kVectorBytes / x.element_size());
}

/// An operand in which each head is whole, aligned vectors. Zeros at the end change no product.
Tensor in_vectors(const Tensor& x) {
  const int64_t width = padded_width(x);
  if (width != x.size(2)) {
    const Tensor padded = x.new_zeros({x.size(0), x.size(1), width});
    padded.narrow(2, 0, x.size(2)).copy_(x);
    return padded;
  }
  const auto fits = [&](int64_t stride) {
    return stride > 0 && stride <= kMostInt32 && stride * x.element_size() % kVectorBytes == 0;
  };
  const bool is_ready = x.stride(2) == 1 && fits(x.stride(1)) && fits(x.stride(0)) &&
                        reinterpret_cast<uintptr_t>(x.const_data_ptr()) % kVectorBytes == 0;
  return is_ready ? x : x.new_empty(x.sizes()).copy_(x);
}

/// A backward takes `out` and its gradient to be contiguous.
Tensor in_dense_vectors(const Tensor& x, const JaggedAttention& call) {
  return in_vectors(x.to(call.q.scalar_type()).contiguous());
}

Tensor unpadded(const Tensor& x, const Tensor& like) { return x.narrow(2, 0, like.size(2)); }

bool both_take(const JaggedAttention& call) {
  constexpr int64_t kMostHeads = 65535;  // along one side of the grid
  // A masked score is -inf before it is scaled.
  const auto scale = static_cast<float>(call.terms.scale);
  // ROCm's kernels have the same names and other layouts.
  return scale > 0 && std::isfinite(scale) && !call.rows.kept.defined() && call.q.numel() > 0 &&
         call.v.numel() > 0 && call.q.size(1) <= kMostHeads &&
         std::max(call.q.size(0), call.k.size(0)) <= kMostInt32 && !at::Context::hasROCM();
}

bool is_half(const Tensor& x) {
  return x.scalar_type() == at::kHalf || x.scalar_type() == at::kBFloat16;
}

bool flash_takes(const JaggedAttention& call) {
  const int64_t width = padded_width(call.q);
  // Some chips have too little shared memory for the backward of the widths left out.
  const bool has_kernel = width <= 192 || (width > 224 && width <= 256);
  // Its causal mask ends at the last key, and ours starts at the first.
  return at::globalContext().userEnabledFlashSDP() && both_take(call) && is_half(call.q) &&
         has_kernel && width == padded_width(call.v) &&
         (!call.causal || call.rows.queries == call.rows.keys);
}

// Flash's logsumexp is [heads, tokens].
ops::AttentionResults flash_forward(const JaggedAttention& call) {
  const Offsets offsets(call);
  const auto results = at::_flash_attention_forward(
      in_vectors(call.q), in_vectors(call.k), in_vectors(call.v), offsets.queries, offsets.keys,
      offsets.most_queries, offsets.most_keys, /*dropout_p=*/0, call.causal,
      /*return_debug_mask=*/false, call.terms.scale);
  return {unpadded(std::get<0>(results), call.v), std::get<1>(results).t()};
}

ops::QkvGradients flash_backward(const JaggedAttention& call, const Upstream& upstream) {
  const Offsets offsets(call);
  const Tensor no_seed = call.q.new_empty({2}, at::kUInt64);
  const auto [dq, dk, dv] = at::_flash_attention_backward(
      in_dense_vectors(upstream.grad, call), in_vectors(call.q), in_vectors(call.k),
      in_vectors(call.v), in_dense_vectors(upstream.out, call),
      upstream.logsumexp.to(at::kFloat).t().contiguous(), offsets.queries, offsets.keys,
      offsets.most_queries, offsets.most_keys, /*dropout_p=*/0, call.causal, no_seed, no_seed[0],
      call.terms.scale);
  return {unpadded(dq, call.q), unpadded(dk, call.k), unpadded(dv, call.v)};
}

bool efficient_takes(const JaggedAttention& call) {
  constexpr int64_t kMostWidth = 65536;
  return at::globalContext().userEnabledMemEfficientSDP() && both_take(call) &&
         (is_half(call.q) || call.q.scalar_type() == at::kFloat) &&
         std::max(call.q.size(2), call.v.size(2)) <= kMostWidth;
}

/// [1, tokens, heads, width], with the heads of q. Torch 2.11 has no grouped heads here.
Tensor as_one_batch(const Tensor& x, int64_t group = 1) {
  return in_vectors(group == 1 ? x : x.repeat_interleave(group, 1)).unsqueeze(0);
}

/// The gradient of `x`, from that of `as_one_batch(x, group)`.
Tensor from_one_batch(const Tensor& gradient, const Tensor& x, int64_t group = 1) {
  const Tensor heads = unpadded(gradient[0], x);
  return group == 1 ? heads : heads.unflatten(1, {x.size(1), group}).sum(2);
}

/// Efficient attention's logsumexp is [rows, heads, room]. This is each token's [row, position].
Tensor places_in_rows(const JaggedAttention& call, int64_t room) {
  std::vector<int64_t> places(call.q.size(0));
  const auto first_of = [&](size_t row) { return places.begin() + call.rows.queries[row]; };
  for (size_t row = 0; row < call.rows.count(); ++row)
    std::iota(first_of(row), first_of(row + 1), static_cast<int64_t>(row) * room);
  return upload<int64_t>(places, call.q.device());
}

int64_t mask_type(const JaggedAttention& call) { return call.causal ? 1 : 0; }  // from the top left

ops::AttentionResults efficient_forward(const JaggedAttention& call) {
  const Offsets offsets(call);
  const int64_t group = call.terms.group;
  const auto results = at::_efficient_attention_forward(
      as_one_batch(call.q), as_one_batch(call.k, group), as_one_batch(call.v, group),
      /*bias=*/std::nullopt, offsets.queries, offsets.keys, offsets.most_queries, offsets.most_keys,
      /*dropout_p=*/0, mask_type(call), /*compute_log_sumexp=*/true, call.terms.scale);
  const Tensor& by_row = std::get<1>(results);
  return {unpadded(std::get<0>(results)[0], call.v),
          by_row.mT().flatten(0, 1).index_select(0, places_in_rows(call, by_row.size(2)))};
}

ops::QkvGradients efficient_backward(const JaggedAttention& call, const Upstream& upstream) {
  const Offsets offsets(call);
  const int64_t group = call.terms.group;
  // The kernel reads blocks of 32, and an infinity gives no weight to what is past a row's end.
  const int64_t room = round_up(offsets.most_queries, 32);
  const auto rows = static_cast<int64_t>(call.rows.count());
  const Tensor by_row =
      call.q.new_full({rows * room, call.q.size(1)}, INFINITY, at::kFloat)
          .index_copy_(0, places_in_rows(call, room), upstream.logsumexp.to(at::kFloat))
          .unflatten(0, {rows, room})
          .mT()
          .clone(at::MemoryFormat::Contiguous);
  const Tensor no_seed = at::zeros({}, at::kLong);
  const auto results = at::_efficient_attention_backward(
      in_dense_vectors(upstream.grad, call).unsqueeze(0), as_one_batch(call.q),
      as_one_batch(call.k, group), as_one_batch(call.v, group), /*bias=*/std::nullopt,
      in_dense_vectors(upstream.out, call).unsqueeze(0), offsets.queries, offsets.keys,
      offsets.most_queries, offsets.most_keys, by_row, /*dropout_p=*/0, no_seed, no_seed,
      mask_type(call), /*bias_requires_grad=*/false, call.terms.scale);
  return {from_one_batch(std::get<0>(results), call.q),
          from_one_batch(std::get<1>(results), call.k, group),
          from_one_batch(std::get<2>(results), call.v, group)};
}

}  // namespace

const VarlenKernel kFlash = {flash_takes, flash_forward, flash_backward};
const VarlenKernel kEfficient = {efficient_takes, efficient_forward, efficient_backward};

}  // namespace pliant::cuda
