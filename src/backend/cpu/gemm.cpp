#include "backend/cpu/gemm.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <utility>

#include "jit/jit.h"

namespace pliant::cpu {
namespace {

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

/// The tiles of one element type, each compiled when it is first run.
template <class T>
class Tiles : public kernel::Tiling {
 public:
  static Tiles& instance() {
    static Tiles tiles;
    return tiles;
  }

  void run(Kind kind, int height, int width, const Strip& strip) {
    auto& slot = functions_[static_cast<size_t>(kind)][height - 1][width - 1];
    kernel::TileFunction function = slot.load(std::memory_order_acquire);
    if (function == nullptr) {
      function = jit::compile({kind, kDTypeOf<T>, height, width});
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

  std::atomic<kernel::TileFunction> functions_[3][kMaxTileHeight][kMaxTileWidth] = {};
};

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

template <class T>
class Multiplier {
 public:
  explicit Multiplier(const Product<T>& product) : p_(product) {}

  void run() {
    if (p_.a.column_stride != 1 || p_.b.row_stride != 1 || p_.depth < tiles_.lanes)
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

  /// The part of a strip that depends on the piece of the depth alone.
  [[nodiscard]] Strip strip_at(int64_t k, int64_t depth) const {
    return {.c_stride = p_.c.row_stride,
            .depth = depth,
            .accumulate = p_.accumulate || k > 0,
            .scale = p_.scale,
            .ahead = &p_};
  }

  /// Runs one tile that is wider than the `columns` left in C.
  void run_at_edge(Kind kind, int height, int width, int64_t columns, Strip strip) {
    strip.count = 1;
    strip.columns = columns;
    if (p_.padded) return tiles_.run(kind, height, width, strip);
    alignas(kMaxVectorBytes) T spare[kMaxTileHeight][kMostColumns];
    const Matrix<T> c{static_cast<T*>(std::exchange(strip.c, spare)),
                      std::exchange(strip.c_stride, kMostColumns)};
    const bool adds = std::exchange(strip.accumulate, 0) != 0;
    tiles_.run(kind, height, width, strip);
    for (int64_t i = 0; i < strip.rows; ++i) {
      T* const row = c.row(i);
      for (int64_t j = 0; j < columns; ++j) row[j] = adds ? row[j] + spare[i][j] : spare[i][j];
    }
  }

  void by_dot_tiles() {
    constexpr int64_t kGroupBytes = 8 << 10;
    const int64_t most = even_piece(p_.depth, kMostDotDepth, 1);
    for (int64_t k = 0, depth = 0; k < p_.depth; k += depth) {
      depth = p_.depth - k < most + tiles_.lanes ? p_.depth - k : most;
      // The columns that the first rows read are still in the first cache for the others.
      const int64_t group = p_.rows <= tiles_.dot_height
                                ? p_.columns
                                : round_up(divide_up(kGroupBytes / kSize, depth), kDotWidth);
      for (int64_t j = 0; j < p_.columns; j += group)
        dot_group(k, depth, j, std::min(group, p_.columns - j));
    }
  }

  void dot_group(int64_t k, int64_t depth, int64_t j, int64_t columns) {
    constexpr int64_t kLookAheadBytes = 4 << 10;
    Strip strip = strip_at(k, depth);
    strip.a_row_stride = p_.a.row_stride;
    strip.b_stride = p_.b.column_stride;
    strip.b_step = kDotWidth * strip.b_stride;
    strip.count = columns / kDotWidth;
    strip.columns = kDotWidth;
    const int64_t whole = strip.count * kDotWidth;
    const Matrix<T> b = p_.b.from(k, j);
    // Each pass over these columns fetches its part of the next, so memory is never idle.
    const int64_t passes = divide_up(p_.rows, tiles_.dot_height);
    const T* ahead = b.data + (passes == 1 ? kLookAheadBytes / kSize : columns * depth);
    if (strip.b_stride == depth) {
      strip.ahead_pace = divide_up(kDotWidth * kSize, passes);
      strip.ahead_step = strip.ahead_pace * depth / kSize;
    }
    for (int64_t i = 0; i < p_.rows; i += strip.rows) {
      // A tile of one row waits on its sums, and takes as long as one of two.
      const int64_t left = p_.rows - i;
      strip.rows = left == tiles_.dot_height + 1 ? (left + 1) / 2
                                                 : std::min<int64_t>(left, tiles_.dot_height);
      const int height = std::max<int>(strip.rows, 2);
      strip.a = p_.a.from(i, k).data;
      strip.b = b.data;
      strip.c = p_.c.row(i) + j;
      strip.ahead = ahead;
      ahead += strip.count * strip.ahead_step;
      if (whole > 0) tiles_.run(Kind::Dot, height, kDotWidth, strip);
      if (whole == columns) continue;
      strip.b = b.from(0, whole).data;
      strip.c = p_.c.row(i) + j + whole;
      run_at_edge(Kind::Dot, height, kDotWidth, columns - whole, strip);
    }
  }

  /// Transposing A and C costs in proportion to the rows, and packing B does not.
  [[nodiscard]] bool repays_swapping() const {
    return !p_.accumulate && p_.rows >= panel_ && p_.depth >= 128 &&
           p_.rows <= std::min({p_.columns, p_.depth / 2, kMostSwappedRows});
  }

  /// Computes the transpose, in which B takes the place of A and so is read where it lies.
  void by_swapping() {
    const Matrix<T> swapped{Workspace<T>::mine().swapped,
                            round_up(p_.rows, kMaxVectorBytes / kSize)};
    const int64_t most = even_piece(p_.columns, kSwappedColumns, kBandRows);
    for (int64_t j = 0; j < p_.columns; j += most) {
      const int64_t columns = std::min(most, p_.columns - j);
      const Product<T> part{
          columns,  p_.rows, p_.depth, p_.b.from(0, j).transposed(), p_.a.transposed(), swapped,
          p_.scale, false,   true};
      Multiplier(part).by_outer_tiles();
      const int64_t whole = columns - columns % tiles_.lanes;
      copy(swapped.transposed(), p_.rows, whole, p_.c.from(0, j));
      for (int64_t column = whole; column < columns; ++column) {
        for (int64_t i = 0; i < p_.rows; ++i) p_.c.row(i)[j + column] = swapped.row(column)[i];
      }
    }
  }

  /// Copies to rows that have room for whole vectors.
  void copy(Matrix<T> from, int64_t rows, int64_t columns, Matrix<T> to) {
    const int64_t lanes = tiles_.lanes;
    if (from.row_stride == 1 && rows * kSize >= kernel::kChunkBytes) {
      Strip strip{.b_stride = from.column_stride, .c_stride = to.row_stride, .depth = rows};
      for (int64_t j = 0; j < columns; j += lanes) {
        strip.b = from.from(0, j).data;
        strip.c = to.data + j;
        strip.columns = columns - j;
        tiles_.run(Kind::Transpose, 1, 1, strip);
      }
      return;
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) to.row(i)[j] = *from.from(i, j).data;
      // What was there before could be subnormal, which is slow.
      for (int64_t j = columns; (j & (lanes - 1)) != 0; ++j) to.row(i)[j] = 0;
    }
  }

  /// Where a block of B is: whole panels, each as wide as a tile, and a narrower one after them.
  struct Panels {
    Matrix<T> whole;
    int64_t step;
    int64_t count;
    Matrix<T> last;
    int64_t last_columns;
  };

  Panels arrange(Matrix<T> b, int64_t depth, int64_t columns, bool in_place) {
    const int64_t panel = panel_;
    const int64_t count = columns / panel;
    const int64_t done = count * panel;
    Panels panels{b, panel, count, b.from(0, done), columns - done};
    if (in_place && panels.last_columns % tiles_.lanes == 0) return panels;
    T* const memory = Workspace<T>::mine().panels;
    // A spare row keeps the panels out of each other's cache sets.
    const int64_t step = panel * (depth + 1);
    panels.last = {memory + (in_place ? 0 : count * step), panel};
    if (done < columns) copy(b.from(0, done), depth, columns - done, panels.last);
    if (in_place) return panels;
    panels.whole = {memory, panel};
    panels.step = step;
    if (b.column_stride != 1) {
      for (int64_t j = 0; j < count; ++j)
        copy(b.from(0, j * panel), depth, panel, {memory + j * step, panel});
      return panels;
    }
    // Row by row, which reads memory in order. Every panel is a multiple of this wide.
    constexpr int64_t kPiece = kernel::kChunkBytes / kSize * 2;
    constexpr int64_t kRowsAhead = 6;
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < count; ++j) {
        __builtin_prefetch(b.row(k + kRowsAhead) + j * panel);
        for (int64_t i = 0; i < panel; i += kPiece)
          std::memcpy(memory + j * step + k * panel + i, b.row(k) + j * panel + i, kPiece * kSize);
      }
    }
    return panels;
  }

  void by_outer_tiles() {
    constexpr int64_t kFirstCache = 32 << 10;
    // Rows that lie far apart are counted as larger, because they share the sets of a cache.
    const bool small = p_.depth * std::min(p_.b.row_stride, 4 * p_.columns) * kSize <= kFirstCache;
    const bool in_place = p_.b.column_stride == 1 && (small || p_.rows <= kFewRows);
    // Each step along a row of such an A touches a new cache line, once for every panel.
    const bool transposes =
        p_.a.row_stride == 1 && p_.a.column_stride > 16 && p_.rows > kFewRows && p_.columns >= 128;
    // It is transposed for each block of B, and shallower blocks are wider and so fewer.
    int64_t most = transposes ? kMostDepth * 2 / 3 : kMostDepth;
    // A wide B that is read in place is swept a few rows at a time, which prefetchers can follow.
    if (in_place && !small && p_.columns > 4 * panel_)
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
          copy(p_.a.from(i, k), rows, strip.depth, band);
          outer_band(strip, band, rows, panels, p_.c.from(i, j));
        }
      }
    }
  }

  void outer_band(Strip strip, Matrix<T> a, int64_t rows, const Panels& panels, Matrix<T> c) {
    strip.a_row_stride = a.row_stride;
    strip.a_column_stride = a.column_stride;
    strip.b_step = panels.step;
    // The next rows of A are fetched as one run where they are one, and else a row for each tile.
    const bool is_run = a.row_stride == strip.depth && panels.count > 0;
    if (a.column_stride == 1) {
      strip.ahead_pace = is_run ? divide_up(kMaxTileHeight * kSize, panels.count) : kSize;
      strip.ahead_step = strip.ahead_pace * a.row_stride / kSize;
    }
    const auto last_width = static_cast<int>(divide_up(panels.last_columns, tiles_.lanes));
    for (int64_t i = 0; i < rows; i += strip.rows) {
      // Under eight sums a tile waits on them, so few heights are worth compiling.
      const int64_t left = rows - i;
      strip.rows = left <= kMaxTileHeight ? left : (left <= 8 ? 4 : kMaxTileHeight);
      const auto height = [&](int width) {
        return strip.rows > 4 || width == 1 ? kMaxTileHeight : (rows > 2 ? 4 : 2);
      };
      strip.a = a.row(i);
      strip.ahead = a.row(i + kMaxTileHeight);
      const auto aim = [&](Matrix<T> b, int64_t column, int64_t count) {
        strip.b = b.data;
        strip.b_stride = b.row_stride;
        strip.c = c.row(i) + column;
        strip.count = count;
      };
      const int width = tiles_.outer_width;
      aim(panels.whole, 0, panels.count);
      if (panels.count > 0)
        in_halves(strip,
                  [&](const Strip& half) { tiles_.run(Kind::Outer, height(width), width, half); });
      if (last_width == 0) continue;
      aim(panels.last, panels.count * panel_, 1);
      in_halves(strip, [&](const Strip& half) {
        if (int64_t{last_width} * tiles_.lanes == panels.last_columns) {
          tiles_.run(Kind::Outer, height(last_width), last_width, half);
        } else {
          run_at_edge(Kind::Outer, height(last_width), last_width, panels.last_columns, half);
        }
      });
    }
  }

  /// Rounding grows with the length of a running sum. Halving a long one matches ATen's accuracy.
  static void in_halves(const Strip& strip, const auto& run) {
    constexpr int64_t kLongestSum = 256;
    if (strip.depth <= kLongestSum) return run(strip);
    Strip half = strip;
    half.depth /= 2;
    run(half);
    half.a = static_cast<const T*>(strip.a) + half.depth * strip.a_column_stride;
    half.b = static_cast<const T*>(strip.b) + half.depth * strip.b_stride;
    half.ahead = static_cast<const char*>(strip.ahead) + half.depth * strip.ahead_pace;
    half.depth = strip.depth - half.depth;
    half.accumulate = 1;
    run(half);
  }

  const Product<T>& p_;
  Tiles<T>& tiles_ = Tiles<T>::instance();
  int64_t panel_ = int64_t{tiles_.outer_width} * tiles_.lanes;
};

}  // namespace

template <class T>
void multiply(const Product<T>& product) {
  const auto& [rows, columns, depth, a, b, c, scale, accumulate, padded] = product;
  if (rows == 0 || columns == 0) return;
  if (depth == 0) {
    for (int64_t i = 0; i < rows && !accumulate; ++i) std::fill_n(c.row(i), columns, 0);
  } else if (columns == 1 && rows > 1 && c.row_stride == 1) {
    // A single column would fill one lane of each vector. Its transpose lies in the same memory.
    multiply<T>({1, rows, depth, b.transposed(), a.transposed(), c, scale, accumulate});
  } else {
    Multiplier<T>(product).run();
  }
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);

}  // namespace pliant::cpu
