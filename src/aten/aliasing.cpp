#include "aten/aliasing.h"

#include "aten/tensors.h"

namespace pliant::aten {
namespace {

struct Extent {
  intptr_t begin, end;
  size_t position;
  bool is_written;
};

/// The bytes from a tensor's first element to the end of its last, leaving out whole periods.
int64_t reach_within(const at::Tensor& tensor, int64_t period) {
  int64_t reach = tensor.element_size();
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    const int64_t step = tensor.stride(d) * tensor.element_size();
    if (step % period != 0) reach += (tensor.size(d) - 1) * step;
  }
  return reach;
}

/// Whether, for some stride, each keeps to a part of its own in every period of that length.
/// `distance` is from the first element of `a` to that of `b`.
bool take_turns(const at::Tensor& a, const at::Tensor& b, int64_t distance) {
  const auto by_stride_of = [&](const at::Tensor& tensor) {
    return std::ranges::any_of(tensor.strides(), [&](int64_t stride) {
      const int64_t period = stride * tensor.element_size();
      return period > 0 && reach_within(a, period) <= distance % period &&
             distance % period + reach_within(b, period) <= period;
    });
  };
  return by_stride_of(a) || by_stride_of(b);
}

}  // namespace

std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const at::Tensor* const> tensors,
                                                      std::span<const size_t> written) {
  c10::SmallVector<Extent, 16> extents;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto [begin, end] =
        has_elements(*tensors[i]) ? span_of(*tensors[i]) : std::pair<intptr_t, intptr_t>();
    extents.push_back({begin, end, i, false});
  }
  for (const size_t i : written) extents[i].is_written = true;
  std::ranges::sort(extents, {}, &Extent::begin);
  for (auto a = extents.begin(); a != extents.end(); ++a) {
    for (auto b = a + 1; b != extents.end() && b->begin < a->end; ++b) {
      if ((a->is_written || b->is_written) &&
          !take_turns(*tensors[a->position], *tensors[b->position], b->begin - a->begin))
        return std::minmax({a->position, b->position});
    }
  }
  return std::nullopt;
}

}  // namespace pliant::aten
