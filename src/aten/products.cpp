#include "aten/products.h"

namespace pliant::aten {

Dims product_sizes(const at::Tensor& a, const at::Tensor& b) {
  const auto batch = [](const at::Tensor& x) { return x.sizes().slice(0, x.dim() - 2); };
  TORCH_CHECK(a.dim() >= 1 && b.dim() >= 2 && a.size(-1) == b.size(-2) &&
                  (b.dim() == 2 || (a.dim() == b.dim() && batch(a) == batch(b))),
              "matmul: shapes ", a.sizes(), " and ", b.sizes(), " cannot be multiplied");
  Dims sizes(a.sizes());
  sizes.back() = b.size(-1);
  return sizes;
}

void multiply_into(const at::Tensor& a, const at::Tensor& b, const at::Tensor& result) {
  // The leading dimensions fold into the rows, or into one batch.
  const int64_t kept = b.dim() > 2 ? 2 : 1;
  const auto folded = [&](const at::Tensor& x) {
    if (x.dim() == kept + 1) return x;
    Dims shape(x.sizes().slice(x.dim() - kept));
    shape.insert(shape.begin(), c10::multiply_integers(x.sizes().slice(0, x.dim() - kept)));
    return x.reshape(shape);
  };
  at::Tensor out = folded(result);
  kept == 1 ? at::mm_out(out, folded(a), b) : at::bmm_out(out, folded(a), folded(b));
}

}  // namespace pliant::aten
