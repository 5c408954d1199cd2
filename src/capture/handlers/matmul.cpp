#include "capture/handlers/matmul.h"
#include "aten/products.h"
#include "capture/autograd/derivative.h"
#include "capture/calls/sparing.h"
#include "capture/handlers/handlers.h"
#include "capture/rules/view.h"

namespace pliant::capture {
namespace {

at::Tensor as_matrix(Recorder& recorder, const at::Tensor& x) {
  const Sizes sizes = recorder.sizes_of(x);
  return x.reshape_symint(
      recorder.sym_ints({product(std::span(sizes).first(sizes.size() - 1)), sizes.back()}));
}

/// The value of the Matmul node: `b` is a matrix, or has the batch sizes of `a`.
Val product_of(Recorder& recorder, const at::Tensor& a, const at::Tensor& b, DType dtype) {
  const Sizes from = recorder.sizes_of(b);
  Sizes sizes = recorder.sizes_of(a);
  recorder.facts().require(eq(sizes.back(), from[from.size() - 2]));
  sizes.back() = from.back();
  return recorder.builder().add(ir::Matmul{}, {Traced::of(a)->read(), Traced::of(b)->read()}, dtype,
                                sizes);
}

/// On many processors, torch's kernels for narrow types would take longer than all of a capture.
at::Tensor example_of_product(Recorder& recorder, const at::Tensor& a, const at::Tensor& b,
                              std::optional<at::ScalarType> type = {}) {
  const at::Tensor& left = Traced::of(a)->example();
  const at::Tensor& right = Traced::of(b)->example();
  if (auto spared = spare_product(recorder, left, right, type.value_or(left.scalar_type())))
    return *std::move(spared);
  if (!type && (!left.is_cpu() || !at::isReducedFloatingType(left.scalar_type())))
    return at::matmul(left, right).contiguous();
  Stack stack = {left, right, type};
  c10::Dispatcher::singleton().findSchemaOrThrow("pliant::_matmul", "").callBoxed(stack);
  return stack[0].toTensor();
}

at::Tensor multiply(Recorder& recorder, const at::Tensor& a, const at::Tensor& b);

/// Gives a history to `a @ b`, or to that and a bias, which is then the third input.
void differentiate_product(Recorder& recorder, const Tensors& inputs, const at::Tensor& result) {
  const at::Tensor& a = inputs[0];
  const at::Tensor& b = inputs[1];
  // A weight is transposed on its way here, and its gradient should end up in the weight's layout.
  const bool transposed = recorder.builder().order(Traced::of(b)->read()).back() + 1 != b.dim();
  const Tensors saved = {b.requires_grad() ? a : at::Tensor(),
                         a.requires_grad() ? b : at::Tensor()};
  differentiate(
      inputs, {result}, saved,
      [&recorder, transposed, shared = b.dim() == 2, count = inputs.size()](
          const Tensors& gradients, const Tensors& operands, const std::vector<bool>& wanted) {
        Tensors results(count);
        if (wanted[0]) results[0] = multiply(recorder, gradients[0], operands[1].mT());
        if (wanted[1]) {
          const at::Tensor x = shared ? as_matrix(recorder, operands[0]) : operands[0];
          const at::Tensor g = shared ? as_matrix(recorder, gradients[0]) : gradients[0];
          results[1] =
              transposed ? multiply(recorder, g.mT(), x).mT() : multiply(recorder, x.mT(), g);
        }
        if (count > 2 && wanted[2]) results[2] = as_matrix(recorder, gradients[0]).sum(0);
        return results;
      });
}

at::Tensor multiply(Recorder& recorder, const at::Tensor& a, const at::Tensor& b) {
  at::Tensor example;
  run_for_real(recorder, [&] { example = example_of_product(recorder, a, b); });
  const Val value = product_of(recorder, a, b, dtype_of(example));
  const at::Tensor result = recorder.make_tensor(recorder.window_on(value), example);
  differentiate_product(recorder, {a, b}, result);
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

at::Tensor matmul_add_in_float(Recorder& recorder, const at::Tensor& a, const at::Tensor& b,
                               const at::Tensor& bias) {
  at::Tensor example;
  run_for_real(recorder, [&] {
    const at::Tensor sums = example_of_product(recorder, a, b, at::kFloat);
    example = sums.add_(Traced::of(bias)->example()).to(a.scalar_type());
    if (recorder.examples().is_made_up(sums)) recorder.examples().add_made_up(example);
  });
  const at::Tensor saved = as_saved(recorder, a, recorder.sizes_of(a), a.dim() - 1, b);
  const Val sums = product_of(recorder, saved, b, DType::F32);
  const Val value = (sums + Traced::of(bias)->read().to(DType::F32)).to(dtype_of(example));
  const at::Tensor result = recorder.make_tensor(recorder.window_on(value), example);
  differentiate_product(recorder, {saved, b, bias}, result);
  return result;
}

at::Tensor integer_matmul(Recorder& recorder, const at::Tensor& a, const at::Tensor& b) {
  at::Tensor example;
  run_for_real(recorder, [&] { example = example_of_product(recorder, a, b, at::kInt); });
  return recorder.make_tensor(recorder.window_on(product_of(recorder, a, b, DType::I32)), example);
}

at::Tensor folded_addmm(Recorder& recorder, const at::Tensor& a, const at::Tensor& b,
                        const at::Tensor& bias) {
  Sizes sizes = recorder.sizes_of(a);
  sizes.back() = recorder.sizes_of(b).back();
  return at::_unsafe_view_symint(at::addmm(bias, as_matrix(recorder, a), b),
                                 recorder.sym_ints(sizes));
}

}  // namespace pliant::capture
