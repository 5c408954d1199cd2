// Stand-ins for CUDA's attention on rows of different lengths. They keep its layouts, and raise
// wherever it would raise, fault or give junk in either torch 2.11 or 2.14. They have no dropout.
#include "support/simulator/device/aliases.h"

namespace pliant::simulator {
namespace {

using at::Tensor;

/// A call's arguments by name, as the schemas differ between versions. Tensors come on the host.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack* stack)
      : schema_(op.schema()),
        arguments_(torch::jit::pop(*stack, schema_.arguments().size())),
        device_(arguments_[0].toTensor().device()),
        aliases_(device_),
        stack_(stack) {}

  const c10::IValue& operator[](std::string_view name) const {
    return arguments_[schema_.argumentIndexWithName(name).value()];
  }

  Tensor tensor(std::string_view name) {
    const Tensor& x = (*this)[name].toTensor();
    TORCH_CHECK(x.device() == device_, name, " must be on ", device_);
    return aliases_.on_host(x);
  }

  /// One that a kernel loads 16 bytes at a time.
  Tensor vectors(std::string_view name, int64_t rank) {
    Tensor x = tensor(name);
    TORCH_CHECK(x.dim() == rank && x.stride(-1) == 1, name, " must have ", rank,
                " dimensions, of which the last is contiguous");
    for (const int64_t n : {x.storage_offset(), x.size(-1), x.stride(-2), x.stride(-3)})
      TORCH_CHECK(n * x.element_size() % 16 == 0, name, " is not correctly aligned");
    TORCH_CHECK(x.scalar_type() == arguments_[0].toTensor().scalar_type(), name,
                " must have the dtype of the other operands");
    return x;
  }

  std::vector<int64_t> offsets(std::string_view name, int64_t tokens, int64_t longest) {
    const Tensor x = tensor(name);
    TORCH_CHECK(x.scalar_type() == at::kInt && x.dim() == 1 && x.is_contiguous(), name,
                " must be contiguous int32");
    TORCH_CHECK(x.numel() > 1 && x.numel() - 1 <= 65535, "the rows do not fit a grid");
    const auto* first = static_cast<const int*>(x.const_data_ptr());
    std::vector<int64_t> list(first, first + x.numel());
    TORCH_CHECK(list.front() == 0 && list.back() == tokens, name, " must cover the tokens");
    for (size_t i = 1; i < list.size(); ++i) {
      TORCH_CHECK(list[i] > list[i - 1], "torch gives these kernels no empty row");
      TORCH_CHECK(list[i] - list[i - 1] <= longest, "a row is longer than the longest");
    }
    return list;
  }

  /// Unless the argument has its default, or this version lacks it.
  void refuse(std::initializer_list<std::string_view> names) const {
    for (const std::string_view name : names) {
      TORCH_CHECK_NOT_IMPLEMENTED(!schema_.argumentIndexWithName(name) || (*this)[name].isNone(),
                                  "the sim device has no ", name);
    }
  }

  void give(const Tensors& results) {
    for (const Tensor& x : results) stack_->emplace_back(aliases_.on_device(x));
  }

 private:
  InKernel in_kernel_;
  const c10::FunctionSchema& schema_;
  Stack arguments_;
  c10::Device device_;
  Aliases aliases_;
  Stack* stack_;
};

enum class Mask : uint8_t { None, FromTopLeft, FromBottomRight };

/// What both kernels compute, on [tokens, heads, width].
struct Attention {
  Attention(const Call& call, Tensor query, Tensor key, Tensor value)
      : q(std::move(query)),
        k(std::move(key)),
        v(std::move(value)),
        scale(call["scale"].toOptional<double>().value_or(1 / std::sqrt(q.size(2)))) {
    TORCH_CHECK_NOT_IMPLEMENTED(call["dropout_p"].toDouble() == 0, "the sim device has no dropout");
    TORCH_CHECK(q.numel() > 0 && v.numel() > 0 && q.size(2) == k.size(2) &&
                    k.size(0) == v.size(0) && k.size(1) == v.size(1) && q.size(1) % k.size(1) == 0,
                "the sizes of query, key and value do not agree");
    TORCH_CHECK(scale > 0, "scaling would spoil the masked scores");
  }

  void read_rows(Call& call, const std::string& offsets, const std::string& longest) {
    queries = call.offsets(offsets + "_q", q.size(0), call[longest + "_q"].toInt());
    keys = call.offsets(offsets + "_k", k.size(0), call[longest + "_k"].toInt());
    TORCH_CHECK(queries.size() == keys.size(), "query and key differ in their rows");
  }

  [[nodiscard]] int64_t rows() const { return std::ssize(queries) - 1; }
  [[nodiscard]] int64_t length(int64_t row) const { return queries[row + 1] - queries[row]; }

  /// A view of one row, with the heads first.
  static Tensor part(const Tensor& x, const std::vector<int64_t>& offsets, int64_t row) {
    return x.slice(0, offsets[row], offsets[row + 1]).transpose(0, 1);
  }
  [[nodiscard]] Tensor spread(const Tensor& x, int64_t row) const {
    return part(x, keys, row).to(at::kFloat).repeat_interleave(q.size(1) / k.size(1), 0);
  }

  [[nodiscard]] Tensor scores(int64_t row) const {
    Tensor all = part(q, queries, row).to(at::kFloat).bmm(spread(k, row).mT()) * scale;
    if (mask == Mask::None) return all;
    const int64_t shift = mask == Mask::FromTopLeft ? 0 : all.size(2) - all.size(1);
    return all.masked_fill(at::ones_like(all, at::kBool).triu(shift + 1), -INFINITY);
  }

  /// `logsumexp` gives a view of a row's [heads, queries].
  void forward(const Tensor& out, c10::function_ref<Tensor(int64_t)> logsumexp) const {
    for (int64_t row = 0; row < rows(); ++row) {
      const Tensor logits = scores(row);
      logsumexp(row).copy_(logits.logsumexp(-1));
      part(out, queries, row).copy_(logits.softmax(-1).bmm(spread(v, row)));
    }
  }

  /// As the kernels do, it trusts `out` and `logsumexp`.
  [[nodiscard]] Tensors backward(const Tensor& grad, const Tensor& out,
                                 c10::function_ref<Tensor(int64_t)> logsumexp) const {
    TORCH_CHECK(grad.sizes().equals({q.size(0), q.size(1), v.size(2)}) && out.is_same_size(grad),
                "the sizes of out or its gradient are wrong");
    Tensors results = {at::empty_like(q), at::empty_like(k), at::empty_like(v)};
    const auto by_group = [&](const Tensor& x) { return x.unflatten(0, {k.size(1), -1}).sum(1); };
    for (int64_t row = 0; row < rows(); ++row) {
      const Tensor incoming = part(grad, queries, row).to(at::kFloat);
      const Tensor weights = (scores(row) - logsumexp(row).unsqueeze(2)).exp();
      const Tensor delta = (incoming * part(out, queries, row)).sum(-1, true);
      const Tensor slopes = weights * (incoming.bmm(spread(v, row).mT()) - delta) * scale;
      part(results[0], queries, row).copy_(slopes.bmm(spread(k, row)));
      part(results[1], keys, row)
          .copy_(by_group(slopes.mT().bmm(part(q, queries, row).to(at::kFloat))));
      part(results[2], keys, row).copy_(by_group(weights.mT().bmm(incoming)));
    }
    return results;
  }

  Tensor q, k, v;
  double scale;
  Mask mask = Mask::None;
  std::vector<int64_t> queries, keys;
};

bool is_half(const Tensor& x) { return x.dtype() == at::kHalf || x.dtype() == at::kBFloat16; }

// Flash attention. Its logsumexp is [heads, tokens].

Attention flash(Call& call) {
  call.refuse({"window_size_left", "window_size_right", "seqused_k", "alibi_slopes", "block_table",
               "num_splits"});
  Attention a(call, call.vectors("query", 3), call.vectors("key", 3), call.vectors("value", 3));
  TORCH_CHECK(is_half(a.q), "FlashAttention only support fp16 and bf16 data type");
  TORCH_CHECK(a.q.size(2) <= 256 && a.v.size(2) == a.q.size(2),
              "FlashAttention needs one head dimension of at most 256");
  a.read_rows(call, "cum_seq", "max");
  if (call["is_causal"].toBool()) a.mask = Mask::FromBottomRight;
  return a;
}

void flash_forward(const c10::OperatorHandle& op, Stack* stack) {
  Call call(op, stack);
  const Attention a = flash(call);
  TORCH_CHECK(!call["return_debug_mask"].toBool(), "a debug mask needs dropout");
  const Tensor out = at::empty_like(a.q);
  const Tensor logsumexp = at::empty({a.q.size(1), a.q.size(0)}, at::kFloat);
  a.forward(out, [&](int64_t row) { return Attention::part(logsumexp.t(), a.queries, row); });
  call.give({out, logsumexp, at::empty({2}, at::kUInt64), at::empty({}, at::kUInt64),
             a.q.new_empty({0})});
}

void flash_backward(const c10::OperatorHandle& op, Stack* stack) {
  Call call(op, stack);
  const Attention a = flash(call);
  TORCH_CHECK(a.q.size(2) <= 192 || a.q.size(2) > 224, "sm_86 has no backward for this head size");
  const Tensor logsumexp = call.tensor("logsumexp");
  TORCH_CHECK(logsumexp.dtype() == at::kFloat && logsumexp.is_contiguous() &&
                  logsumexp.sizes().equals({a.q.size(1), a.q.size(0)}),
              "logsumexp must be contiguous float32 of [heads, tokens]");
  call.give(a.backward(call.vectors("grad_out", 3), call.vectors("out", 3), [&](int64_t row) {
    return Attention::part(logsumexp.t(), a.queries, row);
  }));
}

// Efficient attention. Its operands have a batch of one. Its logsumexp is [rows, heads, room], and
// each row's last block of 32 ends in infinities.

int64_t in_blocks(int64_t length) { return (length + 31) / 32 * 32; }

Tensor only_batch(Call& call, std::string_view name) {
  const Tensor x = call.vectors(name, 4);
  TORCH_CHECK(x.size(0) == 1, "cu_seqlen only supports batch_size=1");
  return x[0];
}

Attention efficient(Call& call) {
  call.refuse({"bias", "seqlen_k", "window_size", "num_splits_key"});
  Attention a(call, only_batch(call, "query"), only_batch(call, "key"), only_batch(call, "value"));
  TORCH_CHECK(is_half(a.q) || a.q.dtype() == at::kFloat, "cutlassF: no kernel found to launch!");
  TORCH_CHECK(a.q.size(1) == a.k.size(1), "torch 2.11 has no grouped heads here");
  a.read_rows(call, "cu_seqlens", "max_seqlen");
  const int64_t mask = call["custom_mask_type"].toInt();
  TORCH_CHECK(mask >= 0 && mask <= 2, "invalid value for `custom_mask_type`");
  a.mask = static_cast<Mask>(mask);
  return a;
}

void efficient_forward(const c10::OperatorHandle& op, Stack* stack) {
  Call call(op, stack);
  const Attention a = efficient(call);
  const int64_t longest = call["max_seqlen_q"].toInt();
  const Tensor out = a.q.new_empty({1, a.q.size(0), a.q.size(1), a.v.size(2)});
  const Tensor logsumexp = at::full({a.rows(), a.q.size(1), in_blocks(longest)}, NAN, at::kFloat);
  a.forward(out[0], [&](int64_t row) {
    const Tensor blocks = logsumexp[row].narrow(1, 0, in_blocks(a.length(row)));
    return blocks.fill_(INFINITY).narrow(1, 0, a.length(row));
  });
  call.give({out, call["compute_log_sumexp"].toBool() ? logsumexp : logsumexp.narrow(2, 0, 0)});
  torch::jit::push(stack, at::zeros({}, at::kLong), at::zeros({}, at::kLong), longest,
                   call["max_seqlen_k"]);
}

void efficient_backward(const c10::OperatorHandle& op, Stack* stack) {
  Call call(op, stack);
  const Attention a = efficient(call);
  TORCH_CHECK(!call["bias_requires_grad"].toBool() && !call["shared_storage_dqdkdv"].toBool());
  TORCH_CHECK(
      call["max_seqlen_q"].toInt() <= a.q.size(0) && call["max_seqlen_k"].toInt() <= a.k.size(0),
      "Invalid max_seqlen");
  const Tensor out = only_batch(call, "out");
  TORCH_CHECK(out.is_contiguous(), "the kernel does not read the stride of out's tokens");
  const Tensor logsumexp = call.tensor("logsumexp");
  TORCH_CHECK(logsumexp.dtype() == at::kFloat && logsumexp.dim() == 3 && logsumexp.stride(2) == 1 &&
                  logsumexp.stride(1) % 8 == 0 && logsumexp.stride(0) % 8 == 0,
              "LSE is not correctly aligned");
  Tensors results = a.backward(only_batch(call, "grad_out_"), out, [&](int64_t row) {
    const Tensor blocks = logsumexp[row].narrow(1, 0, in_blocks(a.length(row)));
    TORCH_CHECK(blocks.slice(1, a.length(row)).isposinf().all().item<bool>(),
                "a row's logsumexp must be padded with infinities");
    return blocks.narrow(1, 0, a.length(row));
  });
  for (Tensor& x : results) x = x.contiguous().unsqueeze(0);
  results.emplace_back();  // for the bias
  call.give(results);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  using torch::CppFunction;
  library.impl("_flash_attention_forward", CppFunction::makeFromBoxedFunction<flash_forward>());
  library.impl("_flash_attention_backward", CppFunction::makeFromBoxedFunction<flash_backward>());
  library.impl("_efficient_attention_forward",
               CppFunction::makeFromBoxedFunction<efficient_forward>());
  library.impl("_efficient_attention_backward",
               CppFunction::makeFromBoxedFunction<efficient_backward>());
}

}  // namespace pliant::simulator
