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
    const std::array sizes = {q_.size(0), q_.size(1), q_.size(2), k_.size(2)};
    const bool is_masked = given && given->defined();
    TORCH_CHECK(!is_masked || at::is_expandable_to(given->sizes(), sizes),
                "attention: a mask of size ", given->sizes(), " does not broadcast to ",
                at::IntArrayRef(sizes));
    const Mask mask = is_masked ? take_mask(*given) : Mask();
    for (int64_t i = 0; i < q_.size(0); ++i) {
      Sequence& row = a_.sequences.emplace_back(Sequence{i, 0, q_.size(2), 0, k_.size(2)});
      if (is_masked) mask.give(row, i, 0);
    }
    return *this;
  }

  /// The tokens are some of those of a batch, in order, and the mask is that of all of it.
  AttentionCall& over_live_rows(const at::Tensor& given, const at::Tensor& sequences,
                                const at::Tensor& positions) {
    const std::vector<int64_t> owners = ops::read_integers(sequences);
    const std::vector<int64_t> places = ops::read_integers(positions);
    TORCH_CHECK(std::ssize(owners) == q_.size(0) && places.size() == owners.size() &&
                    k_.size(0) == q_.size(0) && given.dim() == 4 &&
                    (given.size(1) == 1 || given.size(1) == a_.heads),
                "packed_attention: the sizes of its operands do not agree");
    const Mask mask = take_mask(given);
    for (int64_t first = 0, end = 0; first < q_.size(0); first = end) {
      for (; end < q_.size(0) && owners[end] == owners[first]; ++end) {
        const auto has = [&](int64_t d, int64_t i) {
          return i >= 0 && (given.size(d) == 1 || i < given.size(d));
        };
        TORCH_CHECK(has(0, owners[end]) && has(2, places[end]) && has(3, places[end]) &&
                        (end == first || places[end] > places[end - 1]),
                    "packed_attention: a token is out of order, or outside the mask");
      }
      Sequence& row =
          a_.sequences.emplace_back(Sequence{0, first, end - first, first, end - first});
      const std::span own = std::span(places).subspan(first, end - first);
      if (own.back() - own[0] < row.keys) {
        mask.give(row, owners[first], own[0]);
      } else {
        const at::Tensor index = positions.narrow(0, first, row.keys);
        at::Tensor part = given.narrow(0, given.size(0) == 1 ? 0 : owners[first], 1);
        for (const int64_t d : {2, 3})
          part = part.size(d) == 1 ? part : part.index_select(d, index);
        take_mask(part).give(row, 0, 0);
      }
      if (shows_all(row)) row.mask = {};
    }
    return *this;
  }

  AttentionResults forward() {
    const bool in_place = k_.scalar_type() != type_ && !jagged_ && q_.size(2) < kManyQueries &&
                          k_.stride(-1) == 1 && v_.stride(-1) == 1;
    if (in_place) a_.narrow = element_of(k_.scalar_type());
    a_.k = in_place ? heads_of(k_) : vectors(k_);
    a_.v = in_place ? heads_of(v_) : vectors(v_);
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
    a_.k = vectors(k_);
    a_.v = vectors(v_);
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
  struct Mask {
    Heads heads;
    int64_t key_stride = 0;
    int64_t element_size = 0;

    /// To a sequence whose queries and keys start at this position.
    void give(Sequence& row, int64_t batch, int64_t first) const {
      const int64_t offset = batch * heads.batch_stride + first * (heads.token_stride + key_stride);
      row.mask = heads;
      row.mask.data = static_cast<char*>(heads.data) + offset * element_size;
      row.mask_key_stride = key_stride;
    }
  };

  Mask take_mask(const at::Tensor& given) {
    const at::ScalarType type = given.scalar_type();
    TORCH_CHECK(type == at::kBool || type == at::kFloat || type == q_.scalar_type(),
                "attention: expected a mask of bool, float32 or the dtype of q, but got ", type);
    a_.mask_is_bool = type == at::kBool;
    const at::Tensor& mask = held_.emplace_back(a_.mask_is_bool ? given : as_type(given, type_));
    const auto stride = [&](int64_t d) {
      return -d <= mask.dim() && mask.size(d) != 1 ? mask.stride(d) : 0;
    };
    return {{elements<void>(mask), stride(-4), stride(-3), stride(-2)},
            stride(-1),
            mask.element_size()};
  }

  [[nodiscard]] bool shows_all(const Sequence& row) const {
    if (!a_.mask_is_bool || row.mask.head_stride != 0 || row.mask_key_stride != 1) return false;
    for (int64_t i = 0; i < (row.mask.token_stride == 0 ? 1 : row.queries); ++i) {
      if (std::memchr(static_cast<char*>(row.mask.data) + i * row.mask.token_stride, 0, row.keys) !=
          nullptr)
        return false;
    }
    return true;
  }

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

AttentionResults packed_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                  const at::Tensor& mask, std::optional<double> scale, bool causal,
                                  const at::Tensor& sequences, const at::Tensor& positions) {
  return AttentionCall(true, q, k, v, scale, causal)
      .over_live_rows(mask, sequences, positions)
      .forward();
}

QkvGradients packed_attention_backward(const at::Tensor& grad, const at::Tensor& q,
                                       const at::Tensor& k, const at::Tensor& v,
                                       const at::Tensor& mask, const at::Tensor& out,
                                       const at::Tensor& logsumexp, std::optional<double> scale,
                                       bool causal, const at::Tensor& sequences,
                                       const at::Tensor& positions) {
  return AttentionCall(true, q, k, v, scale, causal)
      .over_live_rows(mask, sequences, positions)
      .backward(grad, out, logsumexp);
}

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
  m.impl("_packed_attention", packed_attention);
  m.impl("_packed_attention_backward", packed_attention_backward);
  m.impl("_segment_attention", segment_attention);
  m.impl("_segment_attention_backward", segment_attention_backward);
}

}  // namespace pliant::cpu
