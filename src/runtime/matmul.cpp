#include "runtime/matmul.h"

#include "runtime/gemm.h"
#include "runtime/operands.h"
#include "runtime/shares.h"

namespace pliant::runtime {
namespace {

/// The product of the first matrices of these tensors.
template <class T>
Product<T> product_of(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c) {
  const auto matrix = [](const at::Tensor& x) {
    return Matrix<T>{elements<T>(x), x.dim() > 1 ? x.stride(-2) : 0, x.stride(-1)};
  };
  return {a.dim() > 1 ? a.size(-2) : 1, b.size(-1), b.size(-2), matrix(a), matrix(b), matrix(c)};
}

/// In multiply-adds. Each element that is read or written costs a few, and so does the call.
template <class T>
double cost_of(const Product<T>& product) {
  const auto more = [](int64_t size) { return static_cast<double>(size + 4); };
  return product.rows == 0
             ? 0
             : more(product.rows) * more(product.columns) * more(product.depth) + 2000;
}

/// Cuts the result into a grid of at most `count` pieces.
template <class T>
void split(const Product<T>& whole, int64_t count, std::vector<Product<T>>& pieces) {
  constexpr int64_t kColumnUnit = 16;  // threads then write to different cache lines
  const auto size_for = [&](int64_t across) {
    return std::pair(divide_up(whole.rows, count / across),
                     round_up(divide_up(whole.columns, across), kColumnUnit));
  };
  // Each piece packs its own columns, which costs more than reading its rows in place.
  const auto time_for = [&](int64_t across) {
    const auto [rows, columns] = size_for(across);
    return (rows + 8) * (std::min(columns, whole.columns) + 2);
  };
  int64_t best = 1;
  for (int64_t across = 2; across <= count; ++across) {
    if (time_for(across) < time_for(best)) best = across;
  }
  const auto [rows, columns] = size_for(best);
  for (int64_t i = 0; i < whole.rows; i += rows) {
    for (int64_t j = 0; j < whole.columns; j += columns) {
      pieces.push_back({std::min(rows, whole.rows - i), std::min(columns, whole.columns - j),
                        whole.depth, whole.a.from(i), whole.b.from(0, j), whole.c.from(i, j)});
    }
  }
}

/// Runs `product(0)` to `product(count - 1)`, whose results have at least one column.
template <class T>
void multiply_all(int64_t count, const auto& product) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += cost_of<T>(product(i));
  const int64_t threads = threads_for(total);
  if (threads == 1) {
    for (int64_t i = 0; i < count; ++i) multiply<T>(product(i));
    return;
  }
  std::vector<Product<T>> pieces;
  for (int64_t i = 0; i < count; ++i) {
    // A product that is a good part of one thread's share would leave the shares uneven.
    const Product<T> whole = product(i);
    const auto quarters = static_cast<int64_t>(4.0 * threads * cost_of(whole) / total);
    quarters == 0 ? pieces.push_back(whole) : split(whole, std::min(quarters + 1, threads), pieces);
  }
  std::vector<double> costs(pieces.size());
  std::ranges::transform(pieces, costs.begin(), cost_of<T>);
  run_shares(costs, threads, threads, [&](int64_t, int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) multiply(pieces[i]);
  });
}

/// The stride of all dimensions but the last taken as one, if they have one.
std::optional<int64_t> folded_stride(const at::Tensor& x) {
  std::optional<int64_t> stride;
  int64_t rows = 1;
  for (int64_t d = x.dim() - 1; d-- > 0; rows *= x.size(d)) {
    if (x.size(d) == 1) continue;
    if (!stride) stride = x.stride(d);
    if (x.stride(d) != *stride * rows) return std::nullopt;
  }
  return stride.value_or(0);
}

template <class T>
void generated_matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& result) {
  Product<T> first = product_of<T>(a, b, result);
  if (b.dim() == 2) {
    const std::optional<int64_t> stride = folded_stride(a);
    if (!stride) return generated_matmul<T>(a.contiguous(), b, result);
    first.rows = result.numel() / first.columns;
    first.a.row_stride = *stride;
    return multiply_all<T>(1, [&](int64_t) { return first; });
  }
  const at::IntArrayRef batch = a.sizes().slice(0, a.dim() - 2);
  const at::IntArrayRef a_strides = a.strides();
  const at::IntArrayRef b_strides = b.strides();
  multiply_all<T>(c10::multiply_integers(batch), [&](int64_t index) {
    Product<T> product = first;
    product.c = first.c.from(index * first.rows);
    for (size_t d = batch.size(); d-- > 0 && index > 0; index /= batch[d]) {
      product.a.data += index % batch[d] * a_strides[d];
      product.b.data += index % batch[d] * b_strides[d];
    }
    return product;
  });
}

void library_matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& result) {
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

bool prefers_generated(const at::Tensor& a, const at::Tensor& b) {
  const at::ScalarType type = a.scalar_type();
  if ((type != at::kFloat && type != at::kDouble) || b.scalar_type() != type || !is_plain(a) ||
      !is_plain(b))
    return false;
  // A vendor's library is as fast where packing no longer counts, and ATen has a plain loop for
  // batches of matrices that are smaller than a tile.
  constexpr int64_t kLarge = 512;
  constexpr double kTiny = 400;
  const int64_t depth = b.size(-2);
  const int64_t columns = b.size(-1);
  if (b.dim() == 2) return std::min(depth, columns) < kLarge || a.numel() / depth < kLarge;
  const int64_t rows = a.size(-2);
  return std::min({rows, depth, columns}) < kLarge && 1.0 * rows * depth * columns >= kTiny;
}

}  // namespace

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b) {
  const auto batch = [](const at::Tensor& x) { return x.sizes().slice(0, x.dim() - 2); };
  TORCH_CHECK(a.dim() >= 1 && b.dim() >= 2 && a.size(-1) == b.size(-2) &&
                  (b.dim() == 2 || (a.dim() == b.dim() && batch(a) == batch(b))),
              "matmul: shapes ", a.sizes(), " and ", b.sizes(), " cannot be multiplied");
  const BelowAutograd below;
  Dims sizes(a.sizes());
  sizes.back() = b.size(-1);
  at::Tensor result = allocate_contiguous(sizes, a.scalar_type());
  if (!prefers_generated(a, b)) {
    library_matmul(a, b, result);
  } else if (result.numel() > 0) {
    with_working_type(a.scalar_type(), [&]<class T>(T) { generated_matmul<T>(a, b, result); });
  }
  return result;
}

at::Tensor segment_matmul(const at::Tensor& x, const at::Tensor& offsets, const at::Tensor& w) {
  constexpr const char* kOp = "segment_matmul";
  TORCH_CHECK(
      x.dim() == 2 && w.dim() == 3 && x.size(1) == w.size(1) && offsets.numel() == w.size(0) + 1,
      kOp, ": expected [tokens, k], [rows + 1] and [rows, k, n], but got ", x.sizes(), ", ",
      offsets.sizes(), " and ", w.sizes());
  const BelowAutograd below;
  const std::vector<int64_t> starts = read_offsets(kOp, offsets, x.size(0));
  const at::ScalarType type = working_type(kOp, {x, w});
  const at::Tensor a = as_type(x, type);
  const at::Tensor b = as_type(w, type);
  const at::Tensor result = allocate_contiguous({x.size(0), w.size(2)}, type);
  with_working_type(type, [&]<class T>(T) {
    const Product<T> whole = product_of<T>(a, b, result);
    multiply_all<T>(result.numel() > 0 ? b.size(0) : 0, [&, step = b.stride(0)](int64_t row) {
      Product<T> product = whole;
      product.rows = starts[row + 1] - starts[row];
      product.a = whole.a.from(starts[row]);
      product.b.data += row * step;
      product.c = whole.c.from(starts[row]);
      return product;
    });
  });
  return as_type(result, x.scalar_type());
}

at::Tensor segment_outer(const at::Tensor& a, const at::Tensor& b, const at::Tensor& offsets) {
  constexpr const char* kOp = "segment_outer";
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(0) == b.size(0), kOp,
              ": expected [tokens, m] and [tokens, n], but got ", a.sizes(), " and ", b.sizes());
  const BelowAutograd below;
  const std::vector<int64_t> starts = read_offsets(kOp, offsets, a.size(0));
  const at::ScalarType type = working_type(kOp, {a, b});
  const at::Tensor left = as_type(a, type).t();
  const at::Tensor right = as_type(b, type);
  const at::Tensor result = allocate_contiguous({offsets.numel() - 1, a.size(1), b.size(1)}, type);
  with_working_type(type, [&]<class T>(T) {
    const Product<T> whole = product_of<T>(left, right, result);
    multiply_all<T>(result.numel() > 0 ? result.size(0) : 0, [&](int64_t row) {
      Product<T> product = whole;
      product.depth = starts[row + 1] - starts[row];
      product.a = whole.a.from(0, starts[row]);
      product.b = whole.b.from(starts[row]);
      product.c = whole.c.from(row * whole.rows);
      return product;
    });
  });
  return as_type(result, a.scalar_type());
}

TORCH_LIBRARY_FRAGMENT(pliant, m) {
  define_on_cpu(m, "_matmul(Tensor a, Tensor b) -> Tensor", &matmul);
  define_on_cpu(m, "_segment_matmul(Tensor x, Tensor offsets, Tensor w) -> Tensor",
                &segment_matmul);
  define_on_cpu(m, "_segment_outer(Tensor a, Tensor b, Tensor offsets) -> Tensor", &segment_outer);
}

}  // namespace pliant::runtime
