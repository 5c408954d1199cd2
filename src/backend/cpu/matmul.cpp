#include "backend/cpu/matmul.h"

#include "aten/products.h"
#include "backend/cpu/balance.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/loops.h"
#include "backend/cpu/operands.h"

namespace pliant::cpu {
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

/// A cut of a result into at most `count` patches.
struct Grid {
  static constexpr int64_t kColumnUnit = 16;  // threads then write to different cache lines

  Grid(int64_t rows, int64_t columns, int64_t count) : rows(rows) {
    // Each patch packs its own columns, which costs more than reading its rows in place.
    const auto time_for = [&](int64_t parts) {
      return (divide_up(rows, count / parts) + 8) * (std::min(width(columns, parts), columns) + 2);
    };
    for (int64_t parts = 2; parts <= count; ++parts) {
      if (time_for(parts) < time_for(across)) across = parts;
    }
    down = count / across;
  }

  static int64_t width(int64_t columns, int64_t parts) {
    return round_up(divide_up(columns, parts), kColumnUnit);
  }

  [[nodiscard]] int64_t size() const { return down * across; }

  /// It may be empty.
  [[nodiscard]] Patch patch(int64_t index, int64_t columns) const {
    const int64_t high = divide_up(rows, down);
    const int64_t wide = width(columns, across);
    const int64_t row = std::min(index / across * high, rows);
    const int64_t column = std::min(index % across * wide, columns);
    return {row, std::min(high, rows - row), column, std::min(wide, columns - column)};
  }

  int64_t rows;
  int64_t across = 1;
  int64_t down = 1;
};

template <class T>
Product<T> part_of(const Product<T>& whole, const Patch& patch) {
  const auto [row, rows, column, columns] = patch;
  return {rows,
          columns,
          whole.depth,
          whole.a.from(row),
          whole.b.from(0, column),
          whole.c.from(row, column)};
}

template <class T>
void split(const Product<T>& whole, int64_t count, std::vector<Product<T>>& pieces) {
  const Grid grid(whole.rows, whole.columns, count);
  for (int64_t i = 0; i < grid.size(); ++i)
    pieces.push_back(part_of(whole, grid.patch(i, whole.columns)));
}

/// For products with the same rows.
template <class T>
void multiply_together(std::span<const Product<T>> products, const Finish& finish) {
  // A larger patch would leave the cache before it is finished. A smaller one packs too often.
  constexpr int64_t kMostRows = 768;
  constexpr int64_t kMostColumns = 384;
  double cost = 0;
  int64_t widest = 0;
  for (const Product<T>& product : products) {
    cost += cost_of(product);
    widest = std::max(widest, product.columns);
  }
  const int64_t threads = threads_for(cost);
  Grid grid(products[0].rows, widest, threads);
  grid.across *= divide_up(Grid::width(widest, grid.across), kMostColumns);
  grid.down *= divide_up(divide_up(grid.rows, grid.down), kMostRows);

  std::atomic<int64_t> next = threads;
  const auto work = [&](int64_t thread) {
    for (int64_t i = thread; i < grid.size(); i = next++) {
      for (const Product<T>& product : products)
        multiply(part_of(product, grid.patch(i, product.columns)));
      if (const Patch patch = grid.patch(i, widest); finish && patch.rows * patch.columns > 0)
        finish(patch);
    }
  };
  threads == 1 ? work(0) : parallel_for(threads, work);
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
void multiply_rows(const at::Tensor& a, at::TensorList right, at::TensorList results,
                   const Finish& finish) {
  const std::optional<int64_t> stride = a.numel() > 0 ? folded_stride(a) : 0;
  if (!stride) return multiply_rows<T>(a.contiguous(), right, results, finish);
  const int64_t rows = c10::multiply_integers(a.sizes().slice(0, a.dim() - 1));
  c10::SmallVector<Product<T>, 4> products;
  for (size_t i = 0; i < right.size(); ++i) {
    Product<T>& product = products.emplace_back(product_of<T>(a, right[i], results[i]));
    product.rows = rows;
    product.a.row_stride = *stride;
  }
  if (rows > 0) multiply_together<T>(products, finish);
}

template <class T>
void multiply_batch(const at::Tensor& a, const at::Tensor& b, const at::Tensor& result) {
  const Product<T> first = product_of<T>(a, b, result);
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

bool prefers_generated(const at::Tensor& a, const at::Tensor& b) {
  const at::ScalarType type = a.scalar_type();
  if ((type != at::kFloat && type != at::kDouble) || b.scalar_type() != type ||
      !aten::is_plain(a) || !aten::is_plain(b) || !b.is_cpu())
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

at::Tensor allocate_product(const at::Tensor& a, const at::Tensor& b) {
  return allocate_contiguous(aten::product_sizes(a, b), a.scalar_type());
}

bool multiply_into(const at::Tensor& a, at::TensorList right, at::TensorList results,
                   const Finish& finish) {
  const aten::BelowAutograd below;
  const auto is_generated = [&](const at::Tensor& b) { return prefers_generated(a, b); };
  if (right[0].dim() == 2 && std::ranges::all_of(right, is_generated)) {
    with_working_type(a.scalar_type(),
                      [&]<class T>(T) { multiply_rows<T>(a, right, results, finish); });
    return true;
  }
  for (size_t i = 0; i < right.size(); ++i) {
    if (!is_generated(right[i])) {
      aten::multiply_into(a, right[i], results[i]);
    } else if (right[i].dim() == 2) {
      multiply_into(a, right[i], results[i], nullptr);
    } else if (results[i].numel() > 0) {
      with_working_type(a.scalar_type(),
                        [&]<class T>(T) { multiply_batch<T>(a, right[i], results[i]); });
    }
  }
  return false;
}

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b) {
  at::Tensor result = allocate_product(a, b);
  multiply_into(a, b, result, nullptr);
  return result;
}

at::Tensor segment_matmul(const at::Tensor& x, const at::Tensor& offsets, const at::Tensor& w) {
  const aten::BelowAutograd below;
  const auto [starts, type] = ops::check_segment_matmul(x, offsets, w);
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
  const aten::BelowAutograd below;
  const auto [starts, type] = ops::check_segment_outer(a, b, offsets);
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

TORCH_LIBRARY_IMPL(pliant, CPU, m) {  // NOLINT: torch's registration macro
  m.impl("_matmul", matmul);
  m.impl("_segment_matmul", segment_matmul);
  m.impl("_segment_outer", segment_outer);
}

}  // namespace pliant::cpu
