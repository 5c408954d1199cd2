// pliant's own operators. Those that ATen's ops can express are implemented here, and each back end
// registers its kernels for the rest. A jagged batch is values, with the tokens along one
// dimension, and offsets. A segment is one of its rows.

#include "ops/checks.h"

namespace pliant::ops {
namespace {

at::Tensor restride(const at::Tensor& x, at::IntArrayRef strides) {
  return at::empty_strided(x.sizes(), strides, x.options()).copy_(x);
}

at::Tensor mute_holes(const at::Tensor& x, const at::Tensor& /*inside*/) { return x.clone(); }

}  // namespace

// NOLINTBEGIN: torch's registration macros
TORCH_LIBRARY(pliant, m) {
  m.def("_restride(Tensor x, int[] strides) -> Tensor");
  m.def("_check_rows(Tensor values, int dim, Tensor offsets, Tensor? lengths) -> ()");
  m.def("_mute_holes(Tensor x, Tensor inside) -> Tensor");

  m.def("_token_rows(Tensor offsets, SymInt tokens) -> Tensor");
  m.def("_segment_cumsum(Tensor values, Tensor offsets, bool backwards) -> Tensor");

  m.def("_matmul(Tensor a, Tensor b, ScalarType? dtype=None) -> Tensor");
  m.def("_segment_matmul(Tensor x, Tensor offsets, Tensor w) -> Tensor");
  m.def("_segment_outer(Tensor a, Tensor b, Tensor offsets) -> Tensor");

  m.def(
      "_attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float? scale, bool causal) "
      "-> (Tensor out, Tensor logsumexp)");
  m.def(
      "_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out, "
      "Tensor logsumexp, float? scale, bool causal) -> (Tensor, Tensor, Tensor)");
  m.def(
      "_live_rows(int count, int length, bool applies, Tensor[] needs, Tensor[] measured, "
      "int[] program, float[] numbers) -> (Tensor sequences, Tensor positions, Tensor slots, "
      "Tensor is_live, Tensor is_needed)");
  m.def(
      "_packed_attention(Tensor q, Tensor k, Tensor v, Tensor mask, float? scale, bool causal, "
      "Tensor sequences, Tensor positions) -> (Tensor out, Tensor logsumexp)");
  m.def(
      "_packed_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor mask, "
      "Tensor out, Tensor logsumexp, float? scale, bool causal, Tensor sequences, "
      "Tensor positions) -> (Tensor, Tensor, Tensor)");
  m.def(
      "_torch_attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, bool causal, "
      "float? scale, bool grouped, bool[4] wanted) -> (Tensor out, Tensor history)",
      {at::Tag::nondeterministic_seeded});
  m.def(
      "_torch_attention_backward(Tensor grad, Tensor history, Tensor[] kept) "
      "-> (Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "_segment_attention(Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, "
      "float? scale, bool causal, float dropout, Tensor? kept) -> (Tensor out, Tensor logsumexp)");
  m.def(
      "_segment_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, "
      "Tensor logsumexp, Tensor q_offsets, Tensor k_offsets, float? scale, bool causal, "
      "float dropout, Tensor? kept) -> (Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(pliant, CompositeExplicitAutograd, m) {
  m.impl("_restride", restride);
  m.impl("_check_rows", check_rows);
  m.impl("_mute_holes", mute_holes);
}
// NOLINTEND

}  // namespace pliant::ops
