#include "backend/cpu/matmul.h"

#include <ATen/OpMathType.h>
#include <ATen/cpu/Utils.h>

#include "aten/products.h"
#include "backend/cpu/balance.h"
#include "backend/cpu/convert.h"
#include "backend/cpu/loops.h"
#include "backend/cpu/operands.h"

namespace pliant::cpu {
namespace {

using kernel::Element;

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
  // With this many each, threads keep to the rows that they have made in the step before.
  static constexpr int64_t kOwnRows = 64;

  Grid(int64_t rows, int64_t columns, int64_t count) : rows(rows) {
    // Each patch packs its own columns, which costs more than reading its rows in place.
    const auto time_for = [&](int64_t parts) {
      return (divide_up(rows, count / parts) + 8) * (std::min(width(columns, parts), columns) + 2);
    };
    for (int64_t parts = 2; parts <= count && rows / count < kOwnRows; ++parts) {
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
  const auto [row, rows, column, columns, sheet] = patch;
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

/// A product whose result may be in half precision. It is then rounded a patch at a time.
template <class T>
struct Rounded : Product<T> {
  std::optional<ir::DType> half;

  void make(const Patch& patch) const {
    Product<T> part = part_of<T>(*this, patch);
    if (!half) return multiply(part);
    const int64_t stride = round_up(part.columns, Grid::kColumnUnit);
    const Scratch<T> sums(part.rows * stride);
    part.c = {sums.data(), stride};
    part.padded = true;
    multiply(part);
    store(part.c, patch);
  }

  /// Each thread takes whole rows of B, so that it reads memory in order.
  void make_by_depth(int64_t threads) const {
    threads = std::min(threads, this->depth / kStreamedDepth);  // one of them adds up all parts
    const int64_t stride = round_up(this->columns, Grid::kColumnUnit);
    const int64_t each = this->rows * stride;
    const Scratch<T> sums(threads * each);
    parallel_for(threads, [&](int64_t i) {
      const int64_t first = this->depth * i / threads;
      multiply<T>({this->rows,
                   this->columns,
                   this->depth * (i + 1) / threads - first,
                   this->a.from(0, first),
                   this->b.from(first),
                   {sums.data() + i * each, stride},
                   1,
                   false,
                   true});
    });
    for (int64_t row = 0; row < this->rows; ++row) {
      T* const total = sums.data() + row * stride;
      for (int64_t i = 1; i < threads; ++i)
        std::transform(total, total + this->columns, total + i * each, total, std::plus());
    }
    store({sums.data(), stride}, {0, this->rows, 0, this->columns});
  }

  void store(Matrix<T> sums, const Patch& patch) const {
    const ir::DType dtype = half.value_or(kDTypeOf<T>);
    auto* const out = reinterpret_cast<char*>(this->c.data) +
                      (patch.row * this->c.row_stride + patch.column) * bytes(dtype);
    if constexpr (std::is_floating_point_v<T>)
      convert(sums, patch.rows, patch.columns, dtype, out, this->c.row_stride);
  }
};

/// For products with the same rows.
template <class T>
void multiply_together(std::span<const Rounded<T>> products, const Finish& finish) {
  // A larger patch would leave the cache before it is finished. A smaller one packs too often.
  constexpr int64_t kMostRows = 768;
  constexpr int64_t kMostColumns = 384;
  constexpr int64_t kFewestElements = 8 << 10;
  double cost = 0;
  int64_t widest = 0;
  for (const Product<T>& product : products) {
    cost += cost_of(product);
    widest = std::max(widest, product.columns);
  }
  const int64_t threads = threads_for(cost);
  // With longer rows, a thread's part of each is a good stream already.
  const auto is_narrow = [&](const Product<T>& product) {
    constexpr int64_t kLongRun = 8 << 10;
    return is_streamed_by_rows(product) && product.columns * product.b.size() < kLongRun * threads;
  };
  if (threads > 1 && std::ranges::all_of(products, is_narrow)) {
    for (const Rounded<T>& product : products) product.make_by_depth(threads);
    if (finish) finish({0, products[0].rows, 0, widest});
    return;
  }
  Grid grid(products[0].rows, widest, threads);
  grid.across *= divide_up(Grid::width(widest, grid.across),
                           std::max(kMostColumns, kFewestElements / grid.rows));
  grid.down *= divide_up(divide_up(grid.rows, grid.down), kMostRows);

  run_tasks(grid.size(), threads, [&](int64_t i) {
    for (const Rounded<T>& product : products) product.make(grid.patch(i, product.columns));
    if (const Patch patch = grid.patch(i, widest); finish && patch.rows * patch.columns > 0)
      finish(patch);
  });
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

int64_t rows_of(const at::Tensor& a) {
  return c10::multiply_integers(a.sizes().slice(0, a.dim() - 1));
}

/// How the tiles take the operands of a product with a matrix.
struct Form {
  at::ScalarType left;            // to which A is converted
  int64_t run = 1;                // the numbers in an element
  std::optional<Element> packed;  // B's element, if that is more than one

  friend bool operator==(const Form&, const Form&) = default;
};

/// Nothing if ATen is to multiply them.
std::optional<Form> form_of(const at::Tensor& a, const at::Tensor& b, at::ScalarType result) {
  // From this many rows on, arithmetic counts for more than reading B.
  constexpr int64_t kManyRows = 8;
  constexpr int64_t kFewestRuns = 16;
  static const kernel::Registers registers = jit::registers();
  static const bool has_amx = at::cpu::init_amx();
  const at::ScalarType left = a.scalar_type();
  const at::ScalarType right = b.scalar_type();
  if (b.dim() != 2 || !aten::is_plain(a) || !aten::is_plain(b) || !b.is_cpu()) return std::nullopt;
  const auto has_runs = [&](int64_t run) {
    return b.size(0) % run == 0 && b.size(0) >= kFewestRuns * run;
  };
  const bool is_long = rows_of(a) >= kManyRows;
  if (result == at::kInt && right == at::kChar && (left == at::kChar || left == at::kByte)) {
    if (has_amx && is_long && a.dim() == 2) return std::nullopt;
    if (registers.has_int8_quads && left == at::kByte && has_runs(4))
      return Form{left, 4, Element::I8Quad};
    return has_runs(2) ? std::optional(Form{at::kShort, 2, Element::I8Pair}) : std::nullopt;
  }
  // Where packing no longer counts, a vendor's library is a few percent quicker. On some processors
  // it does not use AVX-512.
  constexpr int64_t kLarge = 1024;
  if (left == right && left == result && !at::isReducedFloatingType(left) && registers.bits < 512 &&
      std::min({rows_of(a), b.size(0), b.size(1)}) >= kLarge)
    return std::nullopt;
  if (left == at::kDouble && right == left && result == left) return Form{left};
  const auto is_single = [](at::ScalarType type) {
    return type == at::kFloat || at::isReducedFloatingType(type);
  };
  if (!is_single(left) || !is_single(result) || !element_of(left) || !element_of(right) ||
      right == at::kDouble)
    return std::nullopt;
  if (left == at::kBFloat16 && right == left && is_long) {
    if (has_amx && result == left) return std::nullopt;
    if (registers.has_bf16_pairs && has_runs(2) && b.stride(0) == 1)
      return Form{left, 2, Element::BF16Pair};
  }
  return Form{at::kFloat};
}

/// A matrix whose rows are evenly spaced, and can be read in elements of `run` numbers.
at::Tensor in_form(const at::Tensor& x, at::ScalarType type, int64_t run) {
  const std::optional<int64_t> stride = folded_stride(x);
  if (stride && x.scalar_type() == type && (run == 1 || (x.stride(-1) == 1 && *stride % run == 0)))
    return x;
  constexpr int64_t kFewElements = 1 << 15;  // for which ATen would start no threads
  at::Tensor copy = allocate_contiguous(x.sizes(), type);
  const std::optional<Element> element = element_of(x.scalar_type());
  if (!stride || !element || x.numel() > kFewElements) return copy.copy_(x);
  convert({x.const_data_ptr(), *stride, x.stride(-1), *element}, rows_of(x), x.size(-1),
          *aten::from_torch(type), elements<void>(copy), x.size(-1));
  return copy;
}

template <class T>
void multiply_rows(const at::Tensor& given, at::TensorList right, at::TensorList results,
                   const Form& form, const Finish& finish) {
  const int64_t rows = rows_of(given);
  if (rows == 0) return;
  const at::Tensor a = in_form(given, form.left, form.run);
  const Matrix<T> left{elements<T>(a), folded_stride(a).value_or(0) / form.run, a.stride(-1)};
  c10::SmallVector<at::Tensor, 4> held;
  c10::SmallVector<Rounded<T>, 4> products;
  for (size_t i = 0; i < right.size(); ++i) {
    const at::Tensor& b =
        form.packed ? held.emplace_back(in_form(right[i].t(), right[i].scalar_type(), form.run).t())
                    : right[i];
    const Stored stored{b.const_data_ptr(), b.stride(0), b.stride(1) / form.run,
                        form.packed ? *form.packed : *element_of(b.scalar_type())};
    const ir::DType dtype = *aten::from_torch(results[i].scalar_type());
    products.push_back({{rows,
                         b.size(1),
                         b.size(0) / form.run,
                         left,
                         stored,
                         {elements<T>(results[i]), b.size(1)}},
                        is_half(dtype) ? std::optional(dtype) : std::nullopt});
  }
  multiply_together<T>(products, finish);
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
      product.b = product.b.moved(index % batch[d] * b_strides[d]);
    }
    return product;
  });
}

/// ATen has a plain loop for matrices that are smaller than a tile.
bool suits_batch(const at::Tensor& a, const at::Tensor& b) {
  constexpr double kTiny = 400;
  const at::ScalarType type = a.scalar_type();
  return b.dim() > 2 && a.is_floating_point() && element_of(type) && b.scalar_type() == type &&
         aten::is_plain(a) && aten::is_plain(b) && b.is_cpu() &&
         1.0 * a.size(-2) * b.size(-2) * b.size(-1) >= kTiny;
}

void multiply_by_aten(const at::Tensor& a, const at::Tensor& b, at::Tensor result) {
  const at::ScalarType type = result.scalar_type();
  if (type == at::kInt && b.scalar_type() == at::kChar && a.dim() == 2) {
    at::_int_mm_out(result, a, b);
  } else {
    const bool is_widened = type != a.scalar_type() || b.element_size() < a.element_size();
    aten::multiply_into(as_type(a, type), is_widened ? as_type(b, type) : b, result);
  }
}

}  // namespace

at::Tensor allocate_product(const at::Tensor& a, const at::Tensor& b, at::ScalarType type) {
  return allocate_contiguous(aten::product_sizes(a, b), type);
}

bool multiply_into(const at::Tensor& a, at::TensorList right, at::TensorList results,
                   const Finish& finish) {
  const aten::BelowAutograd below;
  const at::ScalarType type = results[0].scalar_type();
  const std::optional<Form> form = form_of(a, right[0], type);
  const auto agrees = [&](const at::Tensor& b) { return form_of(a, b, type) == form; };
  if (form && std::ranges::all_of(right.slice(1), agrees)) {
    const auto run = [&]<class T>(T) { multiply_rows<T>(a, right, results, *form, finish); };
    type == at::kInt ? run(int32_t{}) : with_working_type(type, run);
    return true;
  }
  if (right.size() > 1) {
    for (size_t i = 0; i < right.size(); ++i) multiply_into(a, right[i], results[i], nullptr);
  } else if (!suits_batch(a, right[0])) {
    multiply_by_aten(a, right[0], results[0]);
  } else if (results[0].numel() > 0) {
    const at::ScalarType working = at::toOpMathType(type);
    const at::Tensor sums =
        working == type ? results[0] : allocate_contiguous(results[0].sizes(), working);
    with_working_type(working, [&]<class T>(T) {
      multiply_batch<T>(as_type(a, working), as_type(right[0], working), sums);
    });
    if (working != type) results[0].copy_(sums);
  }
  return false;
}

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, std::optional<at::ScalarType> type) {
  TORCH_CHECK(type || a.scalar_type() == b.scalar_type(),
              "matmul: expected operands of the same dtype, but got ", a.scalar_type(), " and ",
              b.scalar_type());
  at::Tensor result = allocate_product(a, b, type.value_or(a.scalar_type()));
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
      product.b = whole.b.moved(row * step);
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
