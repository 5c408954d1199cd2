#include "capture/handlers/matmul.h"
#include "capture/autograd/derivative.h"
#include "capture/handlers/handlers.h"
#include "capture/rules/view.h"

namespace pliant::capture {
namespace {

at::Tensor as_matrix(Recorder& recorder, const at::Tensor& x) {
  const Sizes sizes = recorder.sizes_of(x);
  return x.reshape_symint(
      recorder.sym_ints({product(std::span(sizes).first(sizes.size() - 1)), sizes.back()}));
}

/// The Matmul node: `b` is a matrix, or has the batch sizes of `a`.
at::Tensor multiply(Recorder& recorder, const at::Tensor& a, const at::Tensor& b) {
  Traced& left = *Traced::of(a);
  Traced& right = *Traced::of(b);
  at::Tensor example;
  run_for_real(recorder,
               [&] { example = at::matmul(left.example(), right.example()).contiguous(); });
  const Sizes from = recorder.sizes_of(b);
  Sizes sizes = recorder.sizes_of(a);
  recorder.facts().require(eq(sizes.back(), from[from.size() - 2]));
  sizes.back() = from.back();
  const Val value =
      recorder.builder().add(ir::Matmul{}, {left.read(), right.read()}, dtype_of(example), sizes);
  const at::Tensor result = recorder.make_tensor(recorder.window_on(value), example);

  // A weight is transposed on its way here, and its gradient should end up in the weight's layout.
  const bool transposed = recorder.builder().order(right.read()).back() + 1 != b.dim();
  const Tensors saved = {b.requires_grad() ? a : at::Tensor(),
                         a.requires_grad() ? b : at::Tensor()};
  differentiate(
      {a, b}, {result}, saved,
      [&recorder, transposed, shared = b.dim() == 2](
          const Tensors& gradients, const Tensors& operands, const std::vector<bool>& wanted) {
        Tensors results(2);
        if (wanted[0]) results[0] = multiply(recorder, gradients[0], operands[1].mT());
        if (wanted[1]) {
          const at::Tensor x = shared ? as_matrix(recorder, operands[0]) : operands[0];
          const at::Tensor g = shared ? as_matrix(recorder, gradients[0]) : gradients[0];
          results[1] =
              transposed ? multiply(recorder, g.mT(), x).mT() : multiply(recorder, x.mT(), g);
        }
        return results;
      });
  return result;
}

/// Drops a dimension of size 1, giving a tensor that is not a view.
at::Tensor without(Recorder& recorder, const at::Tensor& x, int from_end) {
  Sizes sizes = recorder.sizes_of(x);
  sizes.erase(sizes.end() - from_end);
  return at::_unsafe_view_symint(x, recorder.sym_ints(sizes));
}

/// Eager merges the first `count` dimensions of an operand into one, and saves the result for the
/// gradient of the `other`. That is a copy, unless the strides allow a view.
at::Tensor as_saved(Recorder& recorder, const at::Tensor& x, const Sizes& sizes, size_t count,
                    const at::Tensor& other) {
  if (!needs_gradient(other)) return x;
  const Window window =
      Traced::of(x)->window().broadcast(recorder.sizes_of(x), recorder.facts().simplify(sizes));
  Sizes merged = {product(std::span(sizes).first(count))};
  merged.insert(merged.end(), sizes.begin() + static_cast<ptrdiff_t>(count), sizes.end());
  // A view that is owed to a size of 0 or 1 says nothing about other calls.
  const bool is_typical =
      std::ranges::all_of(sizes, [](Expr size) { return size.is_constant() || size.hint() > 1; });
  const auto holds = [&](Expr e) { return e.is_true() || (is_typical && e.hint() != 0); };
  return reshape(recorder.facts(), window, merged, holds) ? x : saved_copy(x);
}

}  // namespace

at::Tensor matmul(Recorder& recorder, const at::Tensor& a, const at::Tensor& b) {
  if (a.dim() == 1 && b.dim() == 1 &&
      (a.scalar_type() == at::kFloat || a.scalar_type() == at::kDouble) &&
      b.scalar_type() == a.scalar_type()) {
    const Expr size = recorder.sizes_of(a)[0];
    recorder.facts().require(eq(size, recorder.sizes_of(b)[0]));
    return (a * b).sum();  // which threads can share
  }
  if (b.dim() == 1) return without(recorder, matmul(recorder, a, b.unsqueeze(1)), 1);
  if (b.dim() == 2)
    return multiply(recorder, as_saved(recorder, a, recorder.sizes_of(a), a.dim() - 1, b), b);
  if (a.dim() == 1) return without(recorder, matmul(recorder, a.unsqueeze(0), b), 2);
  const Sizes left = recorder.sizes_of(a);
  const Sizes right = recorder.sizes_of(b);
  const Sizes batch =
      recorder.facts().broadcast({left.begin(), left.end() - 2}, {right.begin(), right.end() - 2});
  const auto batched = [&](const at::Tensor& x, const Sizes& own, const at::Tensor& other) {
    Sizes sizes = batch;
    sizes.insert(sizes.end(), own.end() - 2, own.end());
    return broadcast_to(recorder, as_saved(recorder, x, sizes, batch.size(), other), sizes);
  };
  return multiply(recorder, batched(a, left, b), batched(b, right, a));
}

at::Tensor matmul_add(Recorder& recorder, const at::Tensor& a, const at::Tensor& b,
                      const at::Tensor& bias) {
  const at::Tensor product = matmul(recorder, a, b);
  const Sizes sizes = recorder.sizes_of(product);
  recorder.facts().require_broadcasts_to(recorder.sizes_of(bias), sizes);
  return product + broadcast_to(recorder, bias, sizes);
}

at::Tensor folded_addmm(Recorder& recorder, const at::Tensor& a, const at::Tensor& b,
                        const at::Tensor& bias) {
  Sizes sizes = recorder.sizes_of(a);
  sizes.back() = recorder.sizes_of(b).back();
  return at::_unsafe_view_symint(at::addmm(bias, as_matrix(recorder, a), b),
                                 recorder.sym_ints(sizes));
}

}  // namespace pliant::capture
