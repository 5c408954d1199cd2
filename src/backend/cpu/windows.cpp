#include "backend/cpu/windows.h"

#include <algorithm>

#include "backend/cpu/gemm.h"
#include "backend/cpu/vectors.h"

namespace pliant::cpu {
namespace {

using Run = Positions::Run;
using Target = Positions::Target;
constexpr int64_t kLanes = Positions::kLanes;
constexpr int64_t kChannels = Positions::kChannels;

struct Reading {
  const Run* run;
  const float* plane;
  int64_t channel_stride, channels, taps, vectors, step;
  float padding;
};

/// With a `kStep` of 0, only the lanes of a run are read, at any step.
template <int kStep>
[[gnu::always_inline]] inline void load_run(Floats& into, const float* start, const Run& run,
                                            int64_t step) {
  if constexpr (kStep == 1) {
    into = floats_at(start).lanes;
  } else if constexpr (kStep == 2) {
    into = __builtin_shufflevector(floats_at(start).lanes, floats_at(start + kLanes).lanes, 0, 2, 4,
                                   6, 8, 10, 12, 14);
  } else {
    into = Floats{};
    for (int64_t i = run.first; i < run.end; ++i) into[i] = load<float>(start + i * step);
  }
}

template <int kStep, int kCount>
[[gnu::always_inline]] inline void read_channels(const Reading& reading, const Target& target) {
  constexpr Integers kNumbers = {0, 1, 2, 3, 4, 5, 6, 7};
  const auto [first_run, plane, channel_stride, channels, taps, vectors, step, padding] = reading;
  const auto [data, out_stride, tap_stride, panel, panel_stride] = target;
  const Run* run = first_run;
  float* start = data;
  for (int64_t v = 0, lane = 0; v < vectors; ++v) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      float* const out = start + lane + tap * tap_stride;
      Floats seen[kCount];
      // The planes are too short for the processor to foresee. The next channels are read next.
      if (kCount == kChannels && (taps == 1 || tap % 4 == 1)) {
#pragma unroll
        for (int c = 0; c < kCount; ++c)
          __builtin_prefetch(plane + (c + kCount) * channel_stride + run->start);
      }
      if (run->end - run->first == kLanes) {
#pragma unroll
        for (int c = 0; c < kCount; ++c)
          load_run<kStep>(seen[c], plane + c * channel_stride + run->start, *run, step);
        ++run;
      } else {
#pragma unroll
        for (int c = 0; c < kCount; ++c) seen[c] = Floats{} + padding;
        do {
          const Integers mask = kNumbers >= run->first & kNumbers < run->end;
#pragma unroll
          for (int c = 0; c < kCount; ++c) {
            Floats loaded;
            load_run<kStep>(loaded, plane + c * channel_stride + run->start, *run, step);
            seen[c] = mask ? loaded : seen[c];
          }
        } while (!run++->is_last);
      }
#pragma unroll
      for (int c = 0; c < kCount; ++c) floats_at(out + c * out_stride).lanes = seen[c];
    }
    lane += kLanes;
    if (lane < panel) continue;
    lane = 0;
    start += panel_stride;
  }
}

template <int kStep>
[[gnu::always_inline]] inline void read_with(Reading reading, Target target) {
  if (kStep != 0 && reading.channels == kChannels)
    return read_channels<kStep, kChannels>(reading, target);
  for (int64_t c = 0; c < reading.channels; ++c) {
    read_channels<kStep, 1>(reading, target);
    reading.plane += reading.channel_stride;
    target.data += target.channel_stride;
  }
}

PLIANT_VECTORIZED void read_runs(const Reading& reading, const Target& target, bool has_room) {
  if (has_room && reading.step == 1) return read_with<1>(reading, target);
  has_room&& reading.step == 2 ? read_with<2>(reading, target) : read_with<0>(reading, target);
}

/// Lanes of one vector whose positions are in one row.
struct Piece {
  int64_t image, row, column, lane, lanes;
};

}  // namespace

void Positions::add_run(size_t first_of_vector, Run run) {
  if (runs_.size() > first_of_vector && runs_.back().start == run.start &&
      runs_.back().end == run.first) {
    runs_.back().end = run.end;
    return;
  }
  runs_.push_back(run);
  lowest_ = std::min(lowest_, run.start);
  highest_ = std::max(highest_, run.start + kLanes * step_);
}

bool Positions::add_if_inside(const Window& window, int64_t image, Pair position) {
  const auto [height, width] = images_->size;
  const int64_t y = position[0] * window.stride[0] - window.padding[0];
  const int64_t x = position[1] * step_ - window.padding[1];
  const Pair reach{(window.size[0] - 1) * window.dilation[0],
                   (window.size[1] - 1) * window.dilation[1]};
  if (y < 0 || x < 0 || y + reach[0] >= height || x + reach[1] + (kLanes - 1) * step_ >= width)
    return false;
  const int64_t corner = image * images_->image_stride + y * width + x;
  for (int64_t down = 0; down <= reach[0]; down += window.dilation[0]) {
    for (int64_t across = 0; across <= reach[1]; across += window.dilation[1])
      runs_.push_back({corner + down * width + across, 0, kLanes, true});
  }
  lowest_ = std::min(lowest_, corner);
  highest_ = std::max(highest_, runs_.back().start + kLanes * step_);
  return true;
}

void Positions::aim(const Images& images, const Window& window, Pair grid, int64_t first,
                    int64_t count, int64_t room) {
  images_ = &images;
  taps_ = window.taps();
  step_ = window.stride[1];
  runs_.clear();
  starts_.clear();
  Piece next{first / (grid[0] * grid[1]), first / grid[1] % grid[0], first % grid[1]};
  lowest_ = highest_ = next.image * images.image_stride;
  const Run nothing{lowest_, 0, 0};
  const auto [height, width] = images.size;
  for (int64_t done = 0; done < room; done += kLanes) {
    std::array<Piece, kLanes> pieces;
    size_t used = 0;
    for (next.lane = 0; next.lane < std::min(kLanes, count - done); next.lane += next.lanes) {
      next.lanes = std::min(std::min(kLanes, count - done) - next.lane, grid[1] - next.column);
      pieces[used++] = next;
      next.column += next.lanes;
      if (next.column < grid[1]) continue;
      next.column = 0;
      next.row = next.row + 1 < grid[0] ? next.row + 1 : 0;
      next.image += next.row == 0 ? 1 : 0;
    }
    starts_.push_back(runs_.size());
    if (pieces[0].lanes == kLanes &&
        add_if_inside(window, pieces[0].image, {pieces[0].row, pieces[0].column}))
      continue;
    for (int64_t down = 0; down < window.size[0]; ++down) {
      for (int64_t across = 0; across < window.size[1]; ++across) {
        const size_t before = runs_.size();
        for (const auto& [image, row, column, lane, lanes] : std::span(pieces).first(used)) {
          const int64_t y = row * window.stride[0] + down * window.dilation[0] - window.padding[0];
          const int64_t x = column * step_ + across * window.dilation[1] - window.padding[1];
          const int64_t begin = x < 0 ? divide_up(-x, step_) : 0;
          const int64_t end = x + (lanes - 1) * step_ < width ? lanes : divide_up(width - x, step_);
          if (y < 0 || y >= height || begin >= end) continue;
          add_run(before, {image * images.image_stride + y * width + x - lane * step_,
                           static_cast<int16_t>(lane + begin), static_cast<int16_t>(lane + end)});
        }
        if (runs_.size() == before) add_run(before, nothing);
        runs_.back().is_last = true;
      }
    }
  }
}

void Positions::read(int64_t channel, int64_t channels, int64_t first, int64_t vectors,
                     const Target& target, float padding) const {
  const Images& images = *images_;
  // Whole vectors may reach into other planes, but not past the ends of the tensor.
  const int64_t extent =
      images.plane(images.count - 1, images.channels - 1) - images.data + images.pixels();
  const bool has_room = channel * images.channel_stride + lowest_ >= 0 &&
                        (channel + channels - 1) * images.channel_stride + highest_ <= extent;
  if (!has_room && channels > 1) {
    Target one = target;
    for (int64_t c = 0; c < channels; ++c, one.data += one.channel_stride)
      read(channel + c, 1, first, vectors, one, padding);
    return;
  }
  read_runs({&runs_[starts_[first]], images.plane(0, channel), images.channel_stride, channels,
             taps_, vectors, step_, padding},
            target, has_room);
}

}  // namespace pliant::cpu
