#include "backend/cpu/gemm.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <utility>

#include "backend/cpu/convert.h"
#include "jit/jit.h"

namespace pliant::cpu {
namespace {

using kernel::Element;
using kernel::kDotWidth;
using kernel::kMaxTileHeight;
using kernel::kMaxTileWidth;
using kernel::kMaxVectorBytes;
using kernel::Strip;
using Kind = kernel::Tile::Kind;

// A tile's rows of A stay in the first cache at this depth.
constexpr int64_t kMostDepth = 384;
constexpr int64_t kMostDotDepth = 2048;
constexpr int64_t kMostBlockBytes = 1 << 20;
// Up to this many rows, copying B costs more than it saves.
constexpr int64_t kFewRows = 28;
// How much of A, and of C, is transposed at a time.
constexpr int64_t kBandRows = 48;
constexpr int64_t kBandStride = kMostDepth + 16;
constexpr int64_t kMostSwappedRows = 192;
constexpr int64_t kSwappedColumns = 384;
constexpr int64_t kStreamedColumns = 4096;

/// The tiles of one element type, each compiled when it is first run.
template <class T>
class Tiles : public kernel::Tiling {
 public:
  static Tiles& instance() {
    static Tiles tiles;
    return tiles;
  }

  void run(const kernel::Tile& tile, const Strip& strip) {
    auto& slot = functions_[static_cast<size_t>(tile.element)][static_cast<size_t>(tile.kind)]
                           [tile.height - 1][tile.width - 1];
    kernel::TileFunction function = slot.load(std::memory_order_acquire);
    if (function == nullptr) {
      function = jit::compile(tile);
      slot.store(function, std::memory_order_release);
    }
    function(&strip);
  }

  /// The elements of a packed block of B, which takes half of the second cache.
  const int64_t block =
      std::clamp(sysconf(_SC_LEVEL2_CACHE_SIZE) / 2, kMostBlockBytes / 4, kMostBlockBytes) /
      sizeof(T);

 private:
  Tiles() : Tiling(jit::registers(), kDTypeOf<T>) {}

  std::atomic<kernel::TileFunction> functions_[kernel::kElements][3][kMaxTileHeight]
                                              [kMaxTileWidth] = {};
};

template <class T>
T plus(T a, T b) {
  if constexpr (std::is_integral_v<T>) return static_cast<T>(int64_t{a} + b);  // which wraps
  return a + b;
}

/// Each thread keeps one.
template <class T>
struct alignas(kMaxVectorBytes) Workspace {
  static Workspace& mine() {
    thread_local const auto workspace = std::make_unique_for_overwrite<Workspace>();
    return *workspace;
  }

  T band[kBandRows * kBandStride];
  T panels[kMostBlockBytes / sizeof(T)];
  T swapped[kSwappedColumns * kMostSwappedRows];
};

bool is_plain(const Stored& b) { return b.element == Element::F32 || b.element == Element::F64; }

template <class T>
Matrix<T> typed_as(const Stored& b) {
  return {reinterpret_cast<T*>(const_cast<char*>(b.data)), b.row_stride, b.column_stride};
}

template <class T>
class Multiplier {
 public:
  explicit Multiplier(const Product<T>& product) : p_(product) {}

  void run() {
    if (is_streamed_by_rows(p_)) return by_distant_rows();
    if (p_.panel_step != 0 || p_.a.column_stride != 1 || p_.b.row_stride != 1 ||
        p_.depth < tiles_.lanes)
      return by_outer_tiles();
    // Adding up lanes costs the same at any depth, and packing B the same for any number of rows.
    if (p_.rows <= std::min(divide_up(p_.depth, 8), kFewRows)) return by_dot_tiles();
    if (!repays_swapping()) return by_outer_tiles();
    // A few rows over a whole number of panels would leave most lanes idle.
    const int64_t over = p_.rows % panel_ < kMaxTileHeight ? p_.rows % panel_ : 0;
    Product<T> part = p_;
    part.rows -= over;
    Multiplier(part).by_swapping();
    part = {over, p_.columns, p_.depth, p_.a.from(part.rows), p_.b, p_.c.from(part.rows), p_.scale};
    multiply(part);
  }

 private:
  static constexpr int64_t kSize = sizeof(T);
  static constexpr int64_t kMostColumns = int64_t{kMaxTileWidth} * kMaxVectorBytes / kSize;

  [[nodiscard]] Stored like_a(Matrix<T> matrix) const {
    return {matrix.data, matrix.row_stride, matrix.column_stride, widened(p_.b.element)};
  }

  /// The part of a strip that depends on the piece of the depth alone.
  [[nodiscard]] Strip strip_at(int64_t k, int64_t depth) const {
    return {.c_stride = p_.c.row_stride,
            .depth = depth,
            .accumulate = p_.accumulate || k > 0,
            .scale = static_cast<double>(p_.scale),
            .ahead = &p_};
  }

  /// Runs one tile that is wider than the `columns` left in C.
  void run_at_edge(const kernel::Tile& tile, int64_t columns, Strip strip) {
    strip.count = 1;
    strip.columns = columns;
    if (p_.padded) return tiles_.run(tile, strip);
    alignas(kMaxVectorBytes) T spare[kMaxTileHeight][kMostColumns];
    const Matrix<T> c{static_cast<T*>(std::exchange(strip.c, spare)),
                      std::exchange(strip.c_stride, kMostColumns)};
    const bool adds = std::exchange(strip.accumulate, 0) != 0;
    tiles_.run(tile, strip);
    for (int64_t i = 0; i < strip.rows; ++i) {
      T* const row = c.row(i);
      for (int64_t j = 0; j < columns; ++j) row[j] = adds ? plus(row[j], spare[i][j]) : spare[i][j];
    }
  }

  /// As in `stream`, a tile takes rows of B that are far apart, and the next one those after them.
  void by_distant_rows() {
    constexpr int64_t kStreams = 8;
    const int64_t apart = p_.depth / kStreams;
    Product<T> part = p_;
    part.depth = kStreams;
    part.a.column_stride *= apart;
    part.b.row_stride *= apart;
    for (int64_t k = 0; k < apart; ++k) {
      part.a.data = p_.a.from(0, k).data;
      part.b.data = p_.b.from(k).data;
      Multiplier(part).by_outer_tiles();
      part.accumulate = true;
    }
    const int64_t done = apart * kStreams;
    multiply<T>({p_.rows, p_.columns, p_.depth - done, p_.a.from(0, done), p_.b.from(done), p_.c,
                 p_.scale, true, p_.padded});
  }

  void by_dot_tiles() {
    constexpr int64_t kGroupBytes = 8 << 10;
    const int64_t most =
        even_piece(p_.depth, kMostDotDepth * (p_.rows <= tiles_.dot_height ? 2 : 1), 1);
    for (int64_t k = 0, depth = 0; k < p_.depth; k += depth) {
      depth = p_.depth - k < most + tiles_.lanes ? p_.depth - k : most;
      if (p_.rows <= tiles_.dot_height) {
        for (int64_t j = 0; j < p_.columns; j += kStreamedColumns)
          stream(k, depth, j, std::min(kStreamedColumns, p_.columns - j));
        continue;
      }
      // The columns that the first rows read are still in the first cache for the others.
      const int64_t group = round_up(divide_up(kGroupBytes / p_.b.size(), depth), kDotWidth);
      for (int64_t j = 0; j < p_.columns; j += group)
        dot_group(k, depth, j, std::min(group, p_.columns - j));
    }
  }

  /// For rows that one tile takes. Memory is quickest with a few streams that are far apart, so a
  /// tile has a column from each quarter.
  void stream(int64_t k, int64_t depth, int64_t j, int64_t columns) {
    constexpr int64_t kShortestStream = 4 << 10;
    const int64_t quarter = columns / kDotWidth;
    if (quarter * depth * p_.b.size() < kShortestStream) return dot_group(k, depth, j, columns);
    const Matrix<T> sums{Workspace<T>::mine().swapped, columns};
    Strip strip = strip_at(k, depth);
    const bool adds = std::exchange(strip.accumulate, 0) != 0;
    strip.a = p_.a.from(0, k).data;
    strip.a_row_stride = p_.a.row_stride;
    strip.b = p_.b.from(k, j).data;
    strip.b_stride = quarter * p_.b.column_stride;
    strip.b_step = p_.b.column_stride;
    strip.c = sums.data;
    strip.c_stride = sums.row_stride;
    strip.count = quarter;
    strip.rows = p_.rows;
    strip.columns = kDotWidth;
    tiles_.run({Kind::Dot, p_.b.element, std::max<int>(p_.rows, 2), kDotWidth}, strip);
    for (int64_t i = 0; i < p_.rows; ++i) {
      for (int64_t part = 0; part < kDotWidth; ++part) {
        T* const out = p_.c.row(i) + j + part * quarter;
        const T* const made = sums.row(i) + part;
        for (int64_t n = 0; n < quarter; ++n)
          out[n] = adds ? plus(out[n], made[n * kDotWidth]) : made[n * kDotWidth];
      }
    }
    if (columns % kDotWidth != 0) dot_group(k, depth, j + quarter * kDotWidth, columns % kDotWidth);
  }

  void dot_group(int64_t k, int64_t depth, int64_t j, int64_t columns) {
    Strip strip = strip_at(k, depth);
    strip.a_row_stride = p_.a.row_stride;
    strip.b_stride = p_.b.column_stride;
    strip.b_step = kDotWidth * strip.b_stride;
    strip.count = columns / kDotWidth;
    strip.columns = kDotWidth;
    const int64_t whole = strip.count * kDotWidth;
    const Stored b = p_.b.from(k, j);
    // Each pass over these columns fetches its part of the next, so memory is never idle.
    const char* ahead = b.from(0, columns).data;
    if (strip.b_stride == depth) {
      strip.ahead_pace = divide_up(kDotWidth * b.size(), divide_up(p_.rows, tiles_.dot_height));
      strip.ahead_step = strip.ahead_pace * depth;
    }
    for (int64_t i = 0; i < p_.rows; i += strip.rows) {
      // A tile of one row waits on its sums, and takes as long as one of two.
      const int64_t left = p_.rows - i;
      strip.rows = left == tiles_.dot_height + 1 ? (left + 1) / 2
                                                 : std::min<int64_t>(left, tiles_.dot_height);
      const kernel::Tile tile{Kind::Dot, b.element, std::max<int>(strip.rows, 2), kDotWidth};
      strip.a = p_.a.from(i, k).data;
      strip.b = b.data;
      strip.c = p_.c.row(i) + j;
      strip.ahead = ahead;
      ahead += strip.count * strip.ahead_step;
      if (whole > 0) tiles_.run(tile, strip);
      if (whole == columns) continue;
      strip.b = b.from(0, whole).data;
      strip.c = p_.c.row(i) + j + whole;
      run_at_edge(tile, columns - whole, strip);
    }
  }

  /// Transposing A and C costs in proportion to the rows, and packing B does not.
  [[nodiscard]] bool repays_swapping() const {
    return is_plain(p_.b) && !p_.accumulate && p_.rows >= panel_ && p_.depth >= 128 &&
           p_.rows <= std::min({p_.columns, p_.depth / 2, kMostSwappedRows});
  }

  /// Computes the transpose, in which B takes the place of A and so is read where it lies.
  void by_swapping() {
    const Matrix<T> swapped{Workspace<T>::mine().swapped,
                            round_up(p_.rows, kMaxVectorBytes / kSize)};
    const int64_t most = even_piece(p_.columns, kSwappedColumns, kBandRows);
    for (int64_t j = 0; j < p_.columns; j += most) {
      const int64_t columns = std::min(most, p_.columns - j);
      const Product<T> part{columns,
                            p_.rows,
                            p_.depth,
                            typed_as<T>(p_.b.from(0, j).transposed()),
                            like_a(p_.a.transposed()),
                            swapped,
                            p_.scale,
                            false,
                            true};
      Multiplier(part).by_outer_tiles();
      const int64_t whole = columns - columns % tiles_.lanes;
      copy(like_a(swapped.transposed()), p_.rows, whole, p_.c.from(0, j));
      for (int64_t column = whole; column < columns; ++column) {
        for (int64_t i = 0; i < p_.rows; ++i) p_.c.row(i)[j + column] = swapped.row(column)[i];
      }
    }
  }

  /// Copies to rows that have room for whole vectors.
  void copy(const Stored& from, int64_t rows, int64_t columns, Matrix<T> to) {
    const int64_t lanes = tiles_.lanes;
    if (from.row_stride == 1 && rows * kSize >= kernel::kChunkBytes) {
      Strip strip{.b_stride = from.column_stride, .c_stride = to.row_stride, .depth = rows};
      for (int64_t j = 0; j < columns; j += lanes) {
        strip.b = from.from(0, j).data;
        strip.c = to.data + j;
        strip.columns = columns - j;
        tiles_.run({Kind::Transpose, from.element}, strip);
      }
      return;
    }
    if (!is_plain(from)) convert(from, rows, columns, kDTypeOf<T>, to.data, to.row_stride);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; is_plain(from) && j < columns; ++j)
        to.row(i)[j] = *typed_as<T>(from).from(i, j).data;
      // What was there before could be subnormal, which is slow.
      for (int64_t j = columns; (j & (lanes - 1)) != 0; ++j) to.row(i)[j] = 0;
    }
  }

  /// Where a block of B is: whole panels, each as wide as a tile, and a narrower one after them.
  struct Panels {
    Stored whole;
    int64_t step;
    int64_t count;
    Stored last;
    int64_t last_columns;
  };

  Panels arrange(const Stored& b, int64_t depth, int64_t columns, bool in_place) {
    const int64_t panel = panel_;
    const int64_t count = columns / panel;
    const int64_t done = count * panel;
    if (p_.panel_step != 0)
      return {b, p_.panel_step, count, b.moved(count * p_.panel_step), columns - done};
    Panels panels{b, panel, count, b.from(0, done), columns - done};
    if (in_place && panels.last_columns % tiles_.lanes == 0) return panels;
    T* const memory = Workspace<T>::mine().panels;
    // A spare row keeps the panels out of each other's cache sets.
    const int64_t step = panel * (depth + 1);
    const Matrix<T> last{memory + (in_place ? 0 : count * step), panel};
    panels.last = like_a(last);
    if (done < columns) copy(b.from(0, done), depth, columns - done, last);
    if (in_place) return panels;
    panels.whole = like_a({memory, panel});
    panels.step = step;
    if (b.column_stride != 1 || !is_plain(b)) {
      for (int64_t j = 0; j < count; ++j)
        copy(b.from(0, j * panel), depth, panel, {memory + j * step, panel});
      return panels;
    }
    // Row by row, which reads memory in order. Every panel is a multiple of this wide.
    constexpr int64_t kPiece = kernel::kChunkBytes / kSize * 2;
    constexpr int64_t kRowsAhead = 6;
    const Matrix<T> rows = typed_as<T>(b);
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < count; ++j) {
        __builtin_prefetch(rows.row(k + kRowsAhead) + j * panel);
        for (int64_t i = 0; i < panel; i += kPiece)
          std::memcpy(memory + j * step + k * panel + i, rows.row(k) + j * panel + i,
                      kPiece * kSize);
      }
    }
    return panels;
  }

  void by_outer_tiles() {
    constexpr int64_t kFirstCache = 32 << 10;
    // Rows that lie far apart are counted as larger, because they share the sets of a cache.
    const bool small = p_.depth * std::min(p_.b.row_stride, 4 * p_.columns) * kSize <= kFirstCache;
    const bool is_packed = p_.panel_step != 0;
    const bool in_place = is_packed || (p_.b.column_stride == 1 && (small || p_.rows <= kFewRows));
    // Each step along a row of such an A touches a new cache line, once for every panel.
    const bool transposes =
        p_.a.row_stride == 1 && p_.a.column_stride > 16 && p_.rows > kFewRows && p_.columns >= 128;
    // It is transposed for each block of B, and shallower blocks are wider and so fewer.
    int64_t most = transposes || is_packed ? kMostDepth * 2 / 3 : kMostDepth;
    // A wide B that is read in place is swept a few rows at a time, which prefetchers can follow.
    if (in_place && !is_packed && !small && p_.columns > 4 * panel_)
      most = p_.depth * p_.columns <= tiles_.block ? 64 : 16;
    most = even_piece(p_.depth, most, 1);
    const int64_t block =
        in_place || (most + 1) * (p_.columns + panel_) <= tiles_.block
            ? p_.columns
            : even_piece(p_.columns, tiles_.block / (most + 1) / panel_ * panel_, panel_);
    for (int64_t j = 0; j < p_.columns; j += block) {
      for (int64_t k = 0; k < p_.depth; k += most) {
        const Strip strip = strip_at(k, std::min(most, p_.depth - k));
        const Panels panels =
            arrange(p_.b.from(k, j), strip.depth, std::min(block, p_.columns - j), in_place);
        if (!transposes) outer_band(strip, p_.a.from(0, k), p_.rows, panels, p_.c.from(0, j));
        for (int64_t i = 0; transposes && i < p_.rows; i += kBandRows) {
          const int64_t rows = std::min(kBandRows, p_.rows - i);
          const Matrix<T> band{Workspace<T>::mine().band, kBandStride};
          copy(like_a(p_.a.from(i, k)), rows, strip.depth, band);
          outer_band(strip, band, rows, panels, p_.c.from(i, j));
        }
      }
    }
  }

  void outer_band(Strip strip, Matrix<T> a, int64_t rows, const Panels& panels, Matrix<T> c) {
    strip.a_row_stride = a.row_stride;
    strip.a_column_stride = a.column_stride;
    strip.b_step = panels.step;
    // The next rows of A are fetched as one run where they are one, and else two for each tile.
    const int64_t tiles = std::max<int64_t>(panels.count, 1);
    if (a.column_stride == 1 && a.row_stride == strip.depth) {
      strip.ahead_pace = divide_up(kMaxTileHeight * kSize, tiles);
      strip.ahead_step = strip.ahead_pace * strip.depth;
      strip.ahead_gap = 2 * strip.ahead_pace;
    } else if (a.column_stride == 1) {
      strip.ahead_pace = kSize;
      strip.ahead_gap = tiles < kMaxTileHeight ? a.row_stride * kSize : 0;
      strip.ahead_step = a.row_stride * kSize + strip.ahead_gap;
    }
    const auto last_width = static_cast<int>(divide_up(panels.last_columns, tiles_.lanes));
    // So few columns would leave most lanes idle, and as dot products they fill them.
    const bool by_dots = p_.panel_step != 0 && last_width == 1 && panels.count > 0 &&
                         panels.last_columns <= kDotWidth && strip.depth >= 8 * tiles_.lanes;
    const Matrix<T> turned{Workspace<T>::mine().band, kBandStride};
    for (int64_t j = 0; by_dots && j < panels.last_columns; ++j) {
      for (int64_t k = 0; k < strip.depth; ++k)
        turned.row(j)[k] = typed_as<T>(panels.last).row(k)[j];
    }
    for (int64_t i = 0; i < rows; i += strip.rows) {
      // Under eight sums a tile waits on them, so few heights are worth compiling.
      const int64_t left = rows - i;
      strip.rows = left <= kMaxTileHeight ? left : (left <= 8 ? 4 : kMaxTileHeight);
      const auto height = [&](int width) {
        return strip.rows > 4 || width == 1 ? kMaxTileHeight : (rows > 2 ? 4 : 2);
      };
      strip.a = a.row(i);
      strip.ahead = a.row(i + kMaxTileHeight);
      const auto aim = [&](const Stored& b, int64_t column, int64_t count, int width) {
        strip.b = b.data;
        strip.b_stride = b.row_stride;
        strip.c = c.row(i) + column;
        strip.count = count;
        return kernel::Tile{Kind::Outer, b.element, height(width), width};
      };
      kernel::Tile tile = aim(panels.whole, 0, panels.count, width_);
      if (panels.count > 0)
        in_halves(strip, panels.whole, [&](const Strip& half) { tiles_.run(tile, half); });
      if (by_dots) dot_edge(strip, turned, panels.last_columns, c.from(i, panels.count * panel_));
      if (by_dots || last_width == 0) continue;
      tile = aim(panels.last, panels.count * panel_, 1, last_width);
      in_halves(strip, panels.last, [&](const Strip& half) {
        if (int64_t{last_width} * tiles_.lanes == panels.last_columns) {
          tiles_.run(tile, half);
        } else {
          run_at_edge(tile, panels.last_columns, half);
        }
      });
    }
  }

  /// For the rows of an outer strip, with columns of B that are the rows of `turned`.
  void dot_edge(Strip strip, Matrix<T> turned, int64_t columns, Matrix<T> c) {
    const Matrix<const T> a{static_cast<const T*>(strip.a), strip.a_row_stride};
    const int64_t rows = strip.rows;
    strip.b = turned.data;
    strip.b_stride = turned.row_stride;
    strip.ahead_pace = 0;
    for (int64_t i = 0; i < rows; i += tiles_.dot_height) {
      strip.rows = std::min<int64_t>(rows - i, tiles_.dot_height);
      strip.a = a.row(i);
      strip.c = c.row(i);
      run_at_edge({Kind::Dot, p_.b.element, tiles_.dot_height, kDotWidth}, columns, strip);
    }
  }

  /// Rounding grows with the length of a running sum. Halving a long one matches ATen's accuracy.
  static void in_halves(const Strip& strip, const Stored& b, const auto& run) {
    constexpr int64_t kLongestSum = 256;
    if (std::is_integral_v<T> || strip.depth <= kLongestSum) return run(strip);
    Strip half = strip;
    half.depth /= 2;
    run(half);
    half.a = static_cast<const T*>(strip.a) + half.depth * strip.a_column_stride;
    half.b = b.from(half.depth).data;
    half.ahead = static_cast<const char*>(strip.ahead) + half.depth * strip.ahead_pace;
    half.depth = strip.depth - half.depth;
    half.accumulate = 1;
    run(half);
  }

  const Product<T>& p_;
  Tiles<T>& tiles_ = Tiles<T>::instance();
  // Two rows leave room for the widest tile, and need its sums to keep busy.
  int width_ = p_.rows <= 2 && p_.panel_step == 0 ? kMaxTileWidth : tiles_.outer_width;
  int64_t panel_ = int64_t{width_} * tiles_.lanes;
};

}  // namespace

template <class T>
void multiply(const Product<T>& product) {
  const auto& [rows, columns, depth, a, b, c, scale, accumulate, padded, panel_step] = product;
  if (rows == 0 || columns == 0) return;
  if (depth == 0) {
    for (int64_t i = 0; i < rows && !accumulate; ++i) std::fill_n(c.row(i), columns, 0);
  } else if (columns == 1 && rows > 1 && c.row_stride == 1 && is_plain(b) && panel_step == 0) {
    // A single column would fill one lane of each vector. Its transpose lies in the same memory.
    multiply<T>({1,
                 rows,
                 depth,
                 typed_as<T>(b.transposed()),
                 {a.data, a.column_stride, a.row_stride, b.element},
                 c,
                 scale,
                 accumulate});
  } else {
    Multiplier<T>(product).run();
  }
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);
template void multiply(const Product<int32_t>&);

PanelWidths panel_widths() {
  const kernel::Tiling& tiling = Tiles<float>::instance();
  return {tiling.lanes, int64_t{tiling.outer_width} * tiling.lanes};
}

}  // namespace pliant::cpu
