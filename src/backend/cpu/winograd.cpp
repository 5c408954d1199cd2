#include "backend/cpu/winograd.h"

#include <atomic>

#include "backend/cpu/balance.h"
#include "backend/cpu/pool.h"
#include "backend/cpu/vectors.h"

namespace pliant::cpu {
namespace {

constexpr int64_t kLanes = Positions::kLanes;
constexpr int64_t kChannels = Positions::kChannels;
constexpr int64_t kPoints = 16;  // of a transformed tile
constexpr int64_t kTaps = 9;

constexpr int64_t kBand = 48;    // output channels at a time
constexpr int64_t kDepth = 256;  // input channels at a time

/// Sixteen matrices, one for each point.
struct Planes {
  float* data;
  int64_t row_stride, plane_stride;

  [[nodiscard]] Matrix<float> operator[](int64_t point) const {
    return {data + point * plane_stride, row_stride};
  }
};

/// One vector of tiles of kChannels channels, whose pixels are `[16][kChannels][kLanes]`.
PLIANT_VECTORIZED void transform_tiles(const float* pixels, const Planes& to) {
  const auto [data, row_stride, plane_stride] = to;
  for (int64_t c = 0; c < kChannels; ++c) {
    Floats t[4][4];
#pragma unroll
    for (int64_t j = 0; j < 4; ++j) {
      Floats d[4];
#pragma unroll
      for (int64_t i = 0; i < 4; ++i)
        d[i] = floats_at(pixels + ((4 * i + j) * kChannels + c) * kLanes).lanes;
      t[0][j] = d[0] - d[2];
      t[1][j] = d[1] + d[2];
      t[2][j] = d[2] - d[1];
      t[3][j] = d[1] - d[3];
    }
#pragma unroll
    for (int64_t i = 0; i < 4; ++i) {
      float* const out = data + c * row_stride + 4 * i * plane_stride;
      floats_at(out).lanes = t[i][0] - t[i][2];
      floats_at(out + plane_stride).lanes = t[i][1] + t[i][2];
      floats_at(out + 2 * plane_stride).lanes = t[i][2] - t[i][1];
      floats_at(out + 3 * plane_stride).lanes = t[i][1] - t[i][3];
    }
  }
}

/// Four consecutive taps of eight filters, with a filter in each lane.
[[gnu::always_inline]] inline void read_taps(const float* first, Floats* taps) {
  using Four = float __attribute__((vector_size(16)));
  Floats rows[4];
#pragma unroll
  for (int64_t i = 0; i < 4; ++i) {
    rows[i] = __builtin_shufflevector(load<Four>(first + i * kTaps),
                                      load<Four>(first + (i + 4) * kTaps), 0, 1, 2, 3, 4, 5, 6, 7);
  }
#pragma unroll
  for (int round = 0; round < 2; ++round) {
    const Floats old[4] = {rows[0], rows[1], rows[2], rows[3]};
#pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      rows[2 * i] = __builtin_shufflevector(old[i], old[i + 2], 0, 8, 1, 9, 4, 12, 5, 13);
      rows[2 * i + 1] = __builtin_shufflevector(old[i], old[i + 2], 2, 10, 3, 11, 6, 14, 7, 15);
    }
  }
#pragma unroll
  for (int64_t i = 0; i < 4; ++i) taps[i] = rows[i];
}

/// Without the factors of one half, which `untransform` applies. The taps of a filter are next to
/// each other, or else `filters.column_stride` apart.
PLIANT_VECTORIZED void transform_filters(const Matrix<float>& filters, int64_t rows,
                                         int64_t channels, const Planes& to) {
  const auto [data, row_stride, plane_stride] = to;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t c = 0; c < channels; c += kLanes) {
      const float* const first = filters.data + row * filters.row_stride;
      Floats g[kTaps];
      if (filters.column_stride == 1) {
#pragma unroll
        for (int64_t line = 0; line < 5; ++line)
          __builtin_prefetch(first + filters.row_stride + c * kTaps + 16 * line, 0, 2);
        read_taps(first + c * kTaps + 5, g + 5);
        read_taps(first + c * kTaps + 4, g + 4);
        read_taps(first + c * kTaps, g);
      } else {
#pragma unroll
        for (int64_t tap = 0; tap < kTaps; ++tap)
          g[tap] = floats_at(first + c + tap * filters.column_stride).lanes;
      }
      Floats t[4][3];
#pragma unroll
      for (int64_t j = 0; j < 3; ++j) {
        t[0][j] = g[j];
        t[1][j] = g[j] + g[6 + j] + g[3 + j];
        t[2][j] = g[j] + g[6 + j] - g[3 + j];
        t[3][j] = g[6 + j];
      }
#pragma unroll
      for (int64_t i = 0; i < 4; ++i) {
        float* const out = data + row * row_stride + c + 4 * i * plane_stride;
        floats_at(out).lanes = t[i][0];
        floats_at(out + plane_stride).lanes = t[i][0] + t[i][2] + t[i][1];
        floats_at(out + 2 * plane_stride).lanes = t[i][0] + t[i][2] - t[i][1];
        floats_at(out + 3 * plane_stride).lanes = t[i][2];
      }
    }
  }
}

/// From the sums of one channel to the upper and the lower pixels of its tiles, in order. Returns
/// whether all are finite.
PLIANT_VECTORIZED bool untransform(const float* sums, int64_t plane_stride, int64_t tiles,
                                   const Matrix<float>& lines) {
  Floats zeros = {};
  for (int64_t tile = 0; tile < tiles; tile += kLanes) {
    Floats t[2][4];
#pragma unroll
    for (int64_t j = 0; j < 4; ++j) {
      Floats m[4];
#pragma unroll
      for (int64_t i = 0; i < 4; ++i)
        m[i] = floats_at(sums + (4 * i + j) * plane_stride + tile).lanes;
      t[0][j] = m[0] + (m[1] + m[2]) * 0.5F;
      t[1][j] = (m[1] - m[2]) * 0.5F - m[3];
    }
#pragma unroll
    for (int64_t i = 0; i < 2; ++i) {
      const Floats left = t[i][0] + (t[i][1] + t[i][2]) * 0.5F;
      const Floats right = (t[i][1] - t[i][2]) * 0.5F - t[i][3];
      zeros += (left + right) * 0.0F;
      float* const out = lines.data + i * lines.row_stride + 2 * tile;
      floats_at(out).lanes = __builtin_shufflevector(left, right, 0, 8, 1, 9, 2, 10, 3, 11);
      floats_at(out + kLanes).lanes =
          __builtin_shufflevector(left, right, 4, 12, 5, 13, 6, 14, 7, 15);
    }
  }
  bool is_finite = true;
  for (int64_t i = 0; i < kLanes; ++i) is_finite &= zeros[i] == 0;
  return is_finite;
}

Pair grid_of(const Convolution& c) {
  return {divide_up(c.out.size[0], 2), divide_up(c.out.size[1], 2)};
}

/// Consecutive tiles, counted through all images, for some output channels.
class Block {
 public:
  Block(const Convolution& c, int64_t first, int64_t count)
      : c_(c),
        count_(count),
        room_(round_up(count, kernel::kMaxVectorBytes / sizeof(float))),
        step_(panel_ * (c.in.channels + 1)),
        // An odd number of cache lines keeps the planes out of each other's sets.
        tiles_{nullptr, panel_, divide_up(room_, panel_) * step_ | 16},
        filters_{nullptr, std::min(kDepth, c.in.channels),
                 round_up(kBand * std::min(kDepth, c.in.channels), 16) | 16},
        sums_{nullptr, room_, kBand * room_ | 16},
        scratch_(kPoints * (tiles_.plane_stride + filters_.plane_stride + sums_.plane_stride) +
                 4 * room_) {
    tiles_.data = scratch_.data();
    filters_.data = tiles_[kPoints].data;
    sums_.data = filters_[kPoints].data;
    find_spans(first);
    read(first);
  }

  bool make(int64_t row, int64_t rows) {
    for (int64_t k = 0; k < c_.in.channels; k += kDepth) {
      const int64_t depth = std::min(kDepth, c_.in.channels - k);
      const Matrix<float> filters{c_.weight.row(row) + (c_.has_taps_outside ? k : k * kTaps),
                                  c_.weight.row_stride, c_.has_taps_outside ? c_.in.channels : 1};
      transform_filters(filters, rows, depth, filters_);
      for (int64_t point = 0; point < kPoints; ++point) {
        multiply<float>({.rows = rows,
                         .columns = count_,
                         .depth = depth,
                         .a = filters_[point],
                         .b = tiles_[point].from(k),
                         .c = sums_[point],
                         .accumulate = k > 0,
                         .padded = true,
                         .panel_step = step_});
      }
    }
    const Matrix<float> lines{sums_[kPoints].data, 2 * room_};
    for (int64_t i = 0; i < rows; ++i) {
      if (!untransform(sums_[0].row(i), sums_.plane_stride, count_, lines)) return false;
      for (const auto& [image, pixel, count, source] : spans_)
        std::memcpy(c_.out.plane(image, row + i) + pixel, lines.data + source,
                    count * sizeof(float));
    }
    for (const auto& [first, count] : runs_) c_.pass_on(row, rows, first, count);
    return true;
  }

 private:
  /// Pixels of one row of an image, and where `untransform` leaves them.
  struct Span {
    int64_t image, pixel, count, source;
  };

  void find_spans(int64_t first) {
    const auto [down, across] = grid_of(c_);
    const auto [height, width] = c_.out.size;
    for (int64_t done = 0, tiles = 0; done < count_; done += tiles) {
      const int64_t image = (first + done) / (down * across);
      const int64_t top = (first + done) / across % down * 2;
      const int64_t left = (first + done) % across * 2;
      tiles = std::min(count_ - done, across - left / 2);
      for (int64_t y = top; y < std::min(top + 2, height); ++y) {
        const Span& span =
            spans_.emplace_back(Span{image, y * width + left, std::min(2 * tiles, width - left),
                                     2 * ((y - top) * room_ + done)});
        const int64_t start = image * c_.out.pixels() + span.pixel;
        if (runs_.empty() || runs_.back()[0] + runs_.back()[1] != start)
          runs_.push_back({start, 0});
        runs_.back()[1] += span.count;
      }
    }
  }

  void read(int64_t first) {
    thread_local Positions positions;
    const int64_t room = round_up(count_, std::max(panel_widths().lanes, kLanes));
    positions.aim(c_.in, {{4, 4}, {2, 2}, c_.window.padding, {1, 1}}, grid_of(c_), first, count_,
                  room);
    alignas(kernel::kMaxVectorBytes) std::array<float, kPoints * kChannels * kLanes> pixels;
    for (int64_t k = 0; k < c_.in.channels; k += kChannels) {
      for (int64_t tile = 0; tile < room; tile += kLanes) {
        positions.read(k, kChannels, tile / kLanes, 1,
                       {pixels.data(), kLanes, kChannels * kLanes, kLanes, 0});
        transform_tiles(pixels.data(), {tiles_[0].row(k) + tile / panel_ * step_ + tile % panel_,
                                        panel_, tiles_.plane_stride});
      }
    }
  }

  const Convolution& c_;
  int64_t panel_ = panel_widths().panel;
  int64_t count_, room_, step_;
  Planes tiles_, filters_, sums_;
  Scratch<float> scratch_;
  std::vector<Span> spans_;
  std::vector<Pair> runs_;  // of pixels: the first, and how many
};

}  // namespace

bool suits_winograd(const Convolution& c) {
  constexpr int64_t kFewestChannels = 32;
  constexpr int64_t kMostChannels = 4096;
  // Transforming a filter costs about as much as using it on this many tiles.
  constexpr int64_t kFilterCost = 6;
  const int64_t lanes = panel_widths().lanes;
  const int64_t tiles = round_up(c.out.count * grid_of(c)[0] * grid_of(c)[1], lanes);
  return c.window.size == Pair{3, 3} && c.window.stride == Pair{1, 1} &&
         c.window.dilation == Pair{1, 1} && c.groups == 1 && c.in.channels % kChannels == 0 &&
         c.in.channels <= kMostChannels &&
         std::min(c.in.channels, c.out.channels) >= kFewestChannels &&
         kPoints * (tiles + kFilterCost * lanes / kLanes) <
             kTaps * round_up(c.out.count * c.out.pixels(), lanes);
}

bool convolve_by_winograd(const Convolution& c) {
  const int64_t tiles = c.out.count * grid_of(c)[0] * grid_of(c)[1];
  constexpr int64_t kMostTiles = 208;
  const int64_t most =
      std::max(kMostTiles * kDepth / std::max(c.in.channels, kDepth), panel_widths().panel);
  const Tasks tasks(tiles, most, c.out.channels, Tasks::kRowUnit,
                    threads_for(1.0 * kPoints * tiles * c.in.channels * c.out.channels), 12, 6);
  std::atomic<bool> is_finite = true;
  tasks.run([&](int64_t first, int64_t count, int64_t top, int64_t rows) {
    Block block(c, first, count);
    for (int64_t row = top; row < top + rows && is_finite; row += kBand) {
      if (!block.make(row, std::min(kBand, top + rows - row))) is_finite = false;
    }
  });
  return is_finite;
}

}  // namespace pliant::cpu
