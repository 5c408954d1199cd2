// What a window that slides over images sees: for each of its taps, eight positions at a time.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace pliant::cpu {

using Pair = std::array<int64_t, 2>;  // down, and across

/// `[count, channels, height, width]` of float32, in which each plane is contiguous.
struct Images {
  float* data;
  int64_t count, channels;
  Pair size;
  int64_t image_stride, channel_stride;

  [[nodiscard]] int64_t pixels() const { return size[0] * size[1]; }
  [[nodiscard]] float* plane(int64_t image, int64_t channel) const {
    return data + image * image_stride + channel * channel_stride;
  }
};

struct Window {
  Pair size, stride, padding, dilation;

  [[nodiscard]] int64_t taps() const { return size[0] * size[1]; }
};

/// Some consecutive positions of a window, counted through all images in row-major order.
class Positions {
 public:
  static constexpr int64_t kLanes = 8;
  static constexpr int64_t kChannels = 8;  // read at a time

  /// `grid` has the positions in one image. Lanes from `count` to `room` read only padding.
  void aim(const Images& images, const Window& window, Pair grid, int64_t first, int64_t count,
           int64_t room);

  /// Where a tap of a channel goes. The lanes of a position go on in runs of `panel`.
  struct Target {
    float* data;
    int64_t channel_stride, tap_stride;
    int64_t panel, panel_stride;
  };

  /// Copies all taps of at most kChannels channels, with `padding` for what is outside an image.
  /// The positions are counted in vectors.
  void read(int64_t channel, int64_t channels, int64_t first, int64_t vectors, const Target& target,
            float padding = 0) const;

  /// The lanes of one vector that read evenly spaced pixels. Lane 0 would read `start`.
  struct Run {
    int64_t start;
    int16_t first, end;
    bool is_last;
  };

 private:
  void add_run(size_t first_of_vector, Run run);
  /// Adds the runs of a vector that starts at this position, if none of its taps sees padding.
  bool add_if_inside(const Window& window, int64_t image, Pair position);

  const Images* images_ = nullptr;
  int64_t taps_ = 0, step_ = 1;
  int64_t lowest_ = 0, highest_ = 0;  // of what the whole vectors of the runs touch
  std::vector<Run> runs_;             // by vector and then by tap; each has at least one
  std::vector<size_t> starts_;        // by vector
};

}  // namespace pliant::cpu
