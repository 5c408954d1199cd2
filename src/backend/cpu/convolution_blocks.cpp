#include "backend/cpu/convolution_blocks.h"

#include "backend/cpu/balance.h"
#include "backend/cpu/pool.h"
#include "backend/cpu/vectors.h"
#include "backend/cpu/winograd.h"

namespace pliant::cpu {
namespace {

constexpr int64_t kLanes = Positions::kLanes;
constexpr int64_t kChannels = Positions::kChannels;

/// Calls `visit(image, first pixel there, count, count before)` for each image that a run touches.
void for_each_image(const Images& images, int64_t first, int64_t count, const auto& visit) {
  for (int64_t done = 0; done < count;) {
    const int64_t pixel = (first + done) % images.pixels();
    const int64_t here = std::min(count - done, images.pixels() - pixel);
    visit((first + done) / images.pixels(), pixel, here, done);
    done += here;
  }
}

void store(const Images& out, Matrix<float> made, int64_t channel, int64_t channels, int64_t first,
           int64_t count) {
  for_each_image(out, first, count, [&](int64_t image, int64_t pixel, int64_t here, int64_t done) {
    for (int64_t c = 0; c < channels; ++c)
      std::memcpy(out.plane(image, channel + c) + pixel, made.row(c) + done, here * sizeof(float));
  });
}

double work_of(const Convolution& c, int64_t depth) {
  return 1.0 * c.out.count * c.out.channels * c.out.pixels() * (depth + 8);
}

/// As the product of the weight with a matrix that has a column for each position of the window.
void by_products(const Convolution& c) {
  constexpr int64_t kMostPixels = 512;
  constexpr int64_t kMostPacked = 1 << 20;
  constexpr int64_t kBand = 96;
  const int64_t inputs = c.in.channels / c.groups;
  const int64_t outputs = c.out.channels / c.groups;
  const int64_t depth = inputs * c.window.taps();
  const auto [lanes, panel] = panel_widths();
  const Tasks tasks(c.out.count * c.out.pixels(),
                    std::clamp(kMostPacked / depth, panel, kMostPixels), c.out.channels,
                    c.groups > 1 ? outputs : Tasks::kRowUnit, threads_for(work_of(c, depth)), 8, 6);
  tasks.run([&, lanes = lanes, panel = panel](int64_t first, int64_t count, int64_t top,
                                              int64_t rows) {
    thread_local Positions positions;
    const int64_t room = round_up(count, std::max(lanes, kLanes));
    positions.aim(c.in, c.window, c.out.size, first, count, room);
    // A spare row keeps the panels out of each other's cache sets.
    const int64_t step = panel * (depth + 1);
    const int64_t packed = divide_up(room, panel) * step;
    const int64_t stride = round_up(count, kernel::kMaxVectorBytes / sizeof(float));
    const Scratch<float> scratch(packed + kBand * stride);
    const int64_t pixel = first % c.out.pixels();
    const bool is_direct = pixel + count <= c.out.pixels() && count % lanes == 0;
    const auto pack = [&](int64_t group) {
      const int64_t channel_stride = c.has_taps_outside ? panel : c.window.taps() * panel;
      for (int64_t k = 0; k < inputs; k += kChannels) {
        positions.read(group * inputs + k, std::min(kChannels, inputs - k), 0, room / kLanes,
                       {scratch.data() + k * channel_stride, channel_stride,
                        c.has_taps_outside ? inputs * panel : panel, panel, step});
      }
    };
    const auto make = [&](int64_t row, int64_t band) {
      const Matrix<float> made =
          is_direct ? Matrix{c.out.plane(first / c.out.pixels(), row) + pixel, c.out.channel_stride}
                    : Matrix{scratch.data() + packed, stride};
      multiply<float>({.rows = band,
                       .columns = count,
                       .depth = depth,
                       .a = c.weight.from(row),
                       .b = Matrix{scratch.data(), panel},
                       .c = made,
                       .padded = !is_direct,
                       .panel_step = step});
      if (!is_direct) store(c.out, made, row, band, first, count);
      c.pass_on(row, band, first, count);
    };
    // A core prefetches past its own pixels, so neighbours go through the planes in opposite order.
    const bool is_backwards = first / tasks.width % 2 == 1;
    for (int64_t row = top; row < top + rows; row += outputs) {
      pack(row / outputs);
      const int64_t here = std::min(outputs, rows);
      const int64_t bands = divide_up(here, kBand);
      for (int64_t i = 0; i < bands; ++i) {
        const int64_t skipped = (is_backwards ? bands - 1 - i : i) * kBand;
        make(row + skipped, std::min(kBand, here - skipped));
      }
    }
  });
}

/// For each of kChannels channels, combines the taps of one vector, which lie in a row of `seen`.
PLIANT_VECTORIZED void combine_taps(const float* seen, int64_t taps, const float* const* weights,
                                    bool takes_greatest, const Matrix<float>& out) {
  Floats totals[kChannels];
#pragma unroll
  for (Floats& total : totals) total = Floats{} - (takes_greatest ? INFINITY : 0);
  for (int64_t tap = 0; tap < taps; ++tap) {
#pragma unroll
    for (int64_t c = 0; c < kChannels; ++c) {
      const Floats x = floats_at(seen + (tap * kChannels + c) * kLanes).lanes;
      if (takes_greatest) {
        totals[c] = ((x > totals[c]) | (x != x)) ? x : totals[c];
      } else {
        totals[c] += x * load<float>(weights[c] + tap);
      }
    }
  }
#pragma unroll
  for (int64_t c = 0; c < kChannels; ++c)
    floats_at(out.data + c * out.row_stride).lanes = totals[c];
}

/// Where each channel of the result comes from the same channel alone.
void by_channel(const Convolution& c) {
  constexpr int64_t kMostPixels = 1024;
  const int64_t taps = c.window.taps();
  const bool takes_greatest = c.pools == ir::PointOp::Max;
  const std::vector<float> ones(c.pools ? taps : 0, 1);
  const Tasks tasks(c.out.count * c.out.pixels(), kMostPixels, c.out.channels, kChannels,
                    threads_for(4 * work_of(c, taps)), 8, 0);
  tasks.run([&](int64_t first, int64_t count, int64_t top, int64_t rows) {
    thread_local Positions positions;
    const int64_t room = round_up(count, kLanes);
    positions.aim(c.in, c.window, c.out.size, first, count, room);
    const Scratch<float> scratch(kChannels * (room + taps * kLanes));
    const Matrix<float> made{scratch.data(), room};
    float* const seen = made.row(kChannels);
    std::fill_n(seen, kChannels * taps * kLanes, 0);
    for (int64_t row = top; row < top + rows; row += kChannels) {
      const int64_t channels = std::min(kChannels, top + rows - row);
      std::array<const float*, kChannels> weights;
      for (int64_t i = 0; i < kChannels; ++i)
        weights[i] = c.pools ? ones.data() : c.weight.row(row + std::min(i, channels - 1));
      for (int64_t v = 0; v < room / kLanes; ++v) {
        positions.read(row, channels, v, 1, {seen, kLanes, kChannels * kLanes, kLanes, 0},
                       takes_greatest ? -INFINITY : 0);
        combine_taps(seen, taps, weights.data(), takes_greatest, made.from(0, v * kLanes));
      }
      store(c.out, made, row, channels, first, count);
      c.pass_on(row, channels, first, count);
    }
  });
}

}  // namespace

void Convolution::pass_on(int64_t channel, int64_t channels, int64_t first, int64_t count) const {
  if (!finish) return;
  for_each_image(out, first, count, [&](int64_t image, int64_t pixel, int64_t here, int64_t) {
    finish({channel, channels, pixel, here, image});
  });
}

void convolve(const Convolution& c) {
  if (c.pools || (c.groups == c.in.channels && c.groups == c.out.channels)) return by_channel(c);
  if (!suits_winograd(c) || !convolve_by_winograd(c)) by_products(c);
}

Tasks::Tasks(int64_t columns, int64_t most, int64_t rows, int64_t row_unit, int64_t threads,
             int64_t setup, int64_t start)
    : columns(columns), rows(rows), threads(threads) {
  const int64_t unit = std::max(panel_widths().panel / 2, 2 * kLanes);
  const int64_t fewest = divide_up(columns, most);
  int64_t best = std::numeric_limits<int64_t>::max();
  for (int64_t across = fewest; across < fewest + threads; ++across) {
    const int64_t wide = std::min(round_up(divide_up(columns, across), unit), columns);
    for (int64_t down = 1; down <= threads; ++down) {
      const int64_t high = round_up(divide_up(rows, down), row_unit);
      const int64_t turns = divide_up(divide_up(columns, wide) * divide_up(rows, high), threads);
      const int64_t time = turns * (wide + start) * (high + setup);
      if (time >= best) continue;
      best = time;
      width = wide;
      height = high;
    }
  }
}

void Tasks::run(const std::function<void(int64_t, int64_t, int64_t, int64_t)>& task) const {
  const int64_t down = divide_up(rows, height);
  run_tasks(divide_up(columns, width) * down, threads, [&](int64_t i) {
    const int64_t column = i / down * width;
    const int64_t row = i % down * height;
    task(column, std::min(width, columns - column), row, std::min(height, rows - row));
  });
}

}  // namespace pliant::cpu
