#include "backend/cpu/attention.h"

#include "backend/cpu/attention_blocks.h"
#include "backend/cpu/operands.h"

namespace pliant::cpu {
namespace {

/// Checks the arguments of one call, and describes them as an Attention.
class AttentionCall {
 public:
  AttentionCall(bool jagged, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                std::optional<double> scale, bool causal)
      : jagged_(jagged), q_(q), k_(k), v_(v) {
    const ops::AttentionTerms terms = ops::check_attention(jagged, q, k, v, scale);
    type_ = terms.type;
    a_.heads = q.size(1);
    a_.group = terms.group;
    a_.width = q.size(-1);
    a_.value_width = v.size(-1);
    a_.scale = terms.scale;
    a_.causal = causal;
    a_.q = vectors(q);
    a_.k = vectors(k);
    a_.v = vectors(v);
  }

  AttentionCall& over_rows(const at::Tensor& q_offsets, const at::Tensor& k_offsets, double dropout,
                           const std::optional<at::Tensor>& kept) {
    const ops::AttentionRows rows =
        ops::check_attention_rows(q_, k_, q_offsets, k_offsets, dropout, kept);
    int64_t weights = 0;
    for (size_t i = 0; i < rows.count(); ++i) {
      const Sequence& row = a_.sequences.emplace_back(
          Sequence{0, rows.queries[i], rows.queries_in(i), rows.keys[i], rows.keys_in(i), weights});
      weights += a_.heads * row.queries * row.keys;
    }
    if (rows.kept.defined()) a_.kept = elements<bool>(held_.emplace_back(rows.kept));
    a_.kept_factor = rows.kept_factor;
    return *this;
  }

  AttentionCall& over_batch(const std::optional<at::Tensor>& given) {
    for (int64_t i = 0; i < q_.size(0); ++i)
      a_.sequences.push_back({i, 0, q_.size(2), 0, k_.size(2)});
    if (!given || !given->defined()) return *this;
    const at::ScalarType type = given->scalar_type();
    TORCH_CHECK(type == at::kBool || type == at::kFloat || type == q_.scalar_type(),
                "attention: expected a mask of bool, float32 or the dtype of q, but got ", type);
    const std::array sizes = {q_.size(0), q_.size(1), q_.size(2), k_.size(2)};
    TORCH_CHECK(at::is_expandable_to(given->sizes(), sizes), "attention: a mask of size ",
                given->sizes(), " does not broadcast to ", at::IntArrayRef(sizes));
    a_.mask_is_bool = type == at::kBool;
    const at::Tensor& mask = held_.emplace_back(a_.mask_is_bool ? *given : as_type(*given, type_));
    const auto stride = [&](int64_t d) {
      return -d <= mask.dim() && mask.size(d) != 1 ? mask.stride(d) : 0;
    };
    a_.mask = {elements<void>(mask), stride(-4), stride(-3), stride(-2)};
    a_.mask_key_stride = stride(-1);
    return *this;
  }

  AttentionResults forward() {
    const at::Tensor out = allocate_heads(out_sizes());
    const at::Tensor logsumexp = allocate_contiguous(leading(q_), type_);
    a_.out = heads_of(out);
    a_.logsumexp = heads_of(logsumexp);
    with_working_type(type_, [&]<class T>(T) { attend<T>(a_); });
    return {as_type(out, q_.scalar_type()), logsumexp};
  }

  QkvGradients backward(const at::Tensor& grad, const at::Tensor& out,
                        const at::Tensor& logsumexp) {
    ops::check_attention_results(q_, v_, grad, out, logsumexp);
    a_.out = vectors(out);
    a_.logsumexp = heads_of(held_.emplace_back(as_type(logsumexp, type_)));
    const at::Tensor dq = allocate_heads(q_.sizes());
    const at::Tensor dk = allocate_heads(k_.sizes()).zero_();
    const at::Tensor dv = allocate_heads(v_.sizes()).zero_();
    const AttentionGradients gradients{vectors(grad), heads_of(dq), heads_of(dk), heads_of(dv)};
    with_working_type(type_, [&]<class T>(T) { attend_backward<T>(a_, gradients); });
    const at::ScalarType type = q_.scalar_type();
    return {as_type(dq, type), as_type(dk, type), as_type(dv, type)};
  }

 private:
  static at::IntArrayRef leading(const at::Tensor& x) { return x.sizes().slice(0, x.dim() - 1); }

  [[nodiscard]] Dims out_sizes() const {
    Dims sizes(q_.sizes());
    sizes.back() = a_.value_width;
    return sizes;
  }

  [[nodiscard]] at::Tensor allocate_heads(at::IntArrayRef sizes) const {
    return jagged_ ? allocate_contiguous(sizes, type_) : allocate(sizes, {0, 2, 1, 3}, type_);
  }

  [[nodiscard]] Heads heads_of(const at::Tensor& x) const {
    return {elements<void>(x), jagged_ ? 0 : x.stride(0), x.stride(1), x.stride(jagged_ ? 0 : 2)};
  }

  /// An operand in place, or else a copy that has the working type and contiguous vectors.
  Heads vectors(const at::Tensor& x) {
    if (x.scalar_type() == type_ && (x.stride(-1) == 1 || x.size(-1) <= 1)) return heads_of(x);
    return heads_of(held_.emplace_back(allocate_contiguous(x.sizes(), type_).copy_(x)));
  }

  aten::BelowAutograd below_;
  bool jagged_;
  const at::Tensor& q_;
  const at::Tensor& k_;
  const at::Tensor& v_;
  at::ScalarType type_;
  Attention a_{};
  std::vector<at::Tensor> held_;  // that `a_` points into
};

}  // namespace

AttentionResults segment_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                   const at::Tensor& q_offsets, const at::Tensor& k_offsets,
                                   std::optional<double> scale, bool causal, double dropout,
                                   const std::optional<at::Tensor>& kept) {
  return AttentionCall(true, q, k, v, scale, causal)
      .over_rows(q_offsets, k_offsets, dropout, kept)
      .forward();
}

QkvGradients segment_attention_backward(const at::Tensor& grad, const at::Tensor& q,
                                        const at::Tensor& k, const at::Tensor& v,
                                        const at::Tensor& out, const at::Tensor& logsumexp,
                                        const at::Tensor& q_offsets, const at::Tensor& k_offsets,
                                        std::optional<double> scale, bool causal, double dropout,
                                        const std::optional<at::Tensor>& kept) {
  return AttentionCall(true, q, k, v, scale, causal)
      .over_rows(q_offsets, k_offsets, dropout, kept)
      .backward(grad, out, logsumexp);
}

AttentionResults attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                           const std::optional<at::Tensor>& mask, std::optional<double> scale,
                           bool causal) {
  return AttentionCall(false, q, k, v, scale, causal).over_batch(mask).forward();
}

QkvGradients attention_backward(const at::Tensor& grad, const at::Tensor& q, const at::Tensor& k,
                                const at::Tensor& v, const std::optional<at::Tensor>& mask,
                                const at::Tensor& out, const at::Tensor& logsumexp,
                                std::optional<double> scale, bool causal) {
  return AttentionCall(false, q, k, v, scale, causal)
      .over_batch(mask)
      .backward(grad, out, logsumexp);
}

TORCH_LIBRARY_IMPL(pliant, CPU, m) {  // NOLINT: torch's registration macro
  m.impl("_attention", attention);
  m.impl("_attention_backward", attention_backward);
  m.impl("_segment_attention", segment_attention);
  m.impl("_segment_attention_backward", segment_attention_backward);
}

}  // namespace pliant::cpu
