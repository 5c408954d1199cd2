// Jagged attention on a GPU: which rows go to which of torch's kernels. The offsets may be on the
// host, and then nothing waits.

#include "aten/keys.h"
#include "backend/cuda/varlen.h"
#include "ops/attention_formula.h"

namespace pliant::cuda {
namespace {

using at::Tensor;
using ops::JaggedAttention;

/// Rows that follow each other, as a call of their own.
struct Run {
  JaggedAttention call;
  int64_t first_query;
  const VarlenKernel* kernel;  // or null, for the formula
};

/// The first in the user's order. The formula serves when there is none, even if it is switched
/// off.
const VarlenKernel* kernel_for(const JaggedAttention& call) {
  for (const at::SDPBackend backend : at::globalContext().sDPPriorityOrder()) {
    if (backend == at::SDPBackend::flash_attention && kFlash.takes(call)) return &kFlash;
    if (backend == at::SDPBackend::efficient_attention && kEfficient.takes(call))
      return &kEfficient;
    if (backend == at::SDPBackend::math && at::globalContext().userEnabledMathSDP()) break;
  }
  return nullptr;
}

/// Leaves out the empty rows. One with only queries or only keys ends a run, as no kernel takes it.
std::vector<Run> runs_of(const JaggedAttention& whole) {
  // A grid has room for 65,535, but flash's backward sets 128 tokens of scratch aside for each.
  constexpr size_t kMostRows = 4096;
  const ops::AttentionRows& rows = whole.rows;
  if (rows.kept.defined()) return {{whole, 0, nullptr}};
  const auto is_empty = [&](size_t i) { return rows.queries_in(i) + rows.keys_in(i) == 0; };
  const auto has_both = [&](size_t i) { return rows.queries_in(i) > 0 && rows.keys_in(i) > 0; };

  std::vector<Run> runs;
  for (size_t first = 0, end = 0; first < rows.count(); first = end) {
    end = first + 1;
    if (is_empty(first)) continue;
    ops::AttentionRows own{{0}, {0}};
    for (end = first; end < rows.count() && own.count() < kMostRows; ++end) {
      if (is_empty(end)) continue;
      if (has_both(end) != has_both(first)) break;
      own.queries.push_back(rows.queries[end + 1] - rows.queries[first]);
      own.keys.push_back(rows.keys[end + 1] - rows.keys[first]);
    }
    const auto keys_of = [&](const Tensor& x) {
      return x.slice(0, rows.keys[first], rows.keys[end]);
    };
    JaggedAttention call{whole.q.slice(0, rows.queries[first], rows.queries[end]),
                         keys_of(whole.k),
                         keys_of(whole.v),
                         whole.causal,
                         whole.terms,
                         std::move(own)};
    const VarlenKernel* const kernel = has_both(first) ? kernel_for(call) : nullptr;
    runs.push_back({std::move(call), rows.queries[first], kernel});
  }
  if (runs.empty()) runs.push_back({whole, 0, nullptr});
  return runs;
}

/// One result of all the runs, contiguous.
template <size_t kResult, class Results>
Tensor joined(const std::vector<Results>& by_run) {
  Tensors parts;
  for (const Results& results : by_run) parts.push_back(std::get<kResult>(results));
  return (parts.size() == 1 ? parts[0] : at::cat(parts)).contiguous();
}

ops::AttentionResults segment_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                        const Tensor& q_offsets, const Tensor& k_offsets,
                                        std::optional<double> scale, bool causal, double dropout,
                                        const std::optional<Tensor>& kept) {
  const aten::BelowAutograd below;
  const JaggedAttention whole =
      ops::check_jagged_attention(q, k, v, q_offsets, k_offsets, scale, causal, dropout, kept);
  std::vector<ops::AttentionResults> by_run;
  for (const auto& [call, first_query, kernel] : runs_of(whole))
    by_run.push_back(kernel != nullptr ? kernel->forward(call) : ops::attend_by_formula(call));
  return {joined<0>(by_run), joined<1>(by_run)};
}

ops::QkvGradients segment_attention_backward(const Tensor& grad, const Tensor& q, const Tensor& k,
                                             const Tensor& v, const Tensor& out,
                                             const Tensor& logsumexp, const Tensor& q_offsets,
                                             const Tensor& k_offsets, std::optional<double> scale,
                                             bool causal, double dropout,
                                             const std::optional<Tensor>& kept) {
  const aten::BelowAutograd below;
  const JaggedAttention whole =
      ops::check_jagged_attention(q, k, v, q_offsets, k_offsets, scale, causal, dropout, kept);
  ops::check_attention_results(q, v, grad, out, logsumexp);
  std::vector<ops::QkvGradients> by_run;
  for (const Run& run : runs_of(whole)) {
    const auto part = [&](const Tensor& x) {
      return x.narrow(0, run.first_query, run.call.q.size(0));
    };
    by_run.push_back(run.kernel != nullptr
                         ? run.kernel->backward(run.call, {part(grad), part(out), part(logsumexp)})
                         : ops::gradients_by_formula(run.call, part(grad)));
  }
  return {joined<0>(by_run), joined<1>(by_run), joined<2>(by_run)};
}

void add_kernels(torch::Library& m) {
  m.impl("_segment_attention", segment_attention);
  m.impl("_segment_attention_backward", segment_attention_backward);
}

}  // namespace

// NOLINTBEGIN: torch's registration macros
TORCH_LIBRARY_IMPL(pliant, CUDA, m) { add_kernels(m); }
TORCH_LIBRARY_IMPL(pliant, PrivateUse1, m) { add_kernels(m); }
// NOLINTEND

}  // namespace pliant::cuda
