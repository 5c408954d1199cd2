#include "pliant/jagged.h"

#include "aten/torch.h"

namespace pliant {
namespace {

Stack call(const char* name, Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return stack;
}

void check_types(const Jagged& x) {
  TORCH_CHECK(x.values.defined() && x.values.dim() > 0,
              "pliant::Jagged: the values must be [tokens, ...]");
  TORCH_CHECK(x.offsets.defined() && x.offsets.dim() == 1 && x.offsets.scalar_type() == at::kLong,
              "pliant::Jagged: the offsets must be [rows + 1] of int64");
}

/// The row of each token. It raises unless the offsets fit the values, which only the host can see.
at::Tensor rows_of(const Jagged& x) {
  check_types(x);
  return call("pliant::_token_rows", {x.offsets.cpu(), x.values.sym_size(0)})[0].toTensor().to(
      x.values.device(), at::kLong, true);
}

at::Tensor zeros_by_row(const Jagged& x) {
  std::vector<c10::SymInt> sizes = x.values.sym_sizes().vec();
  sizes[0] = x.offsets.sym_size(0) - 1;
  return x.values.new_zeros_symint(sizes);
}

at::Tensor as_leading(at::Tensor line, int64_t rank) {
  while (line.dim() < rank) line = line.unsqueeze(-1);
  return line;
}

}  // namespace

at::Tensor Jagged::sum() const {
  const at::Tensor rows = rows_of(*this);
  return zeros_by_row(*this).index_add(0, rows, values);
}

at::Tensor Jagged::mean() const {
  const at::Tensor total = sum();
  const at::Tensor lengths = offsets.slice(0, 1) - offsets.slice(0, 0, -1);
  return total / as_leading(lengths.to(total.device(), at::kLong, !total.is_cpu()), total.dim());
}

Jagged Jagged::softmax() const {
  const at::Tensor rows = rows_of(*this);
  const at::Tensor zeros = zeros_by_row(*this);
  const at::Tensor index = as_leading(rows, values.dim()).expand_as(values);
  const at::Tensor peaks = zeros.scatter_reduce(0, index, values.detach(), "amax", false);
  const at::Tensor weights = (values - peaks.index_select(0, rows)).exp();
  return with(weights / zeros.index_add(0, rows, weights).index_select(0, rows));
}

Jagged Jagged::spread(const at::Tensor& per_row) const {
  const at::Tensor rows = rows_of(*this);
  TORCH_SYM_CHECK(per_row.sym_size(0).sym_eq(offsets.sym_size(0) - 1),
                  "pliant::Jagged::spread: expected one entry for each row");
  return with(per_row.index_select(0, rows));
}

Jagged attention(const Jagged& query, const Jagged& key, const Jagged& value, bool is_causal) {
  for (const Jagged* x : {&query, &key, &value}) check_types(*x);
  TORCH_CHECK(key.offsets.is_same(value.offsets) || key.offsets.equal(value.offsets),
              "pliant::attention: keys and values must have the same offsets");
  const c10::IValue none;
  return query.with(
      call("pliant::_segment_attention", {query.values, key.values, value.values, query.offsets,
                                          key.offsets, none, is_causal, 0.0, none})[0]
          .toTensor());
}

}  // namespace pliant
