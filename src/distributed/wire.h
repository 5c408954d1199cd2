// Collectives as they travel: alone, merged into a bucket, or behind the opening that says how
// many may be merged.
#pragma once

#include "aten/tensors.h"

namespace pliant::distributed {

using ir::Collective;

/// A process group of torch.distributed.
struct Group {
  static Group named(const std::string& name);
  explicit Group(c10::intrusive_ptr<torch::CustomClassHolder> process_group);

  c10::intrusive_ptr<torch::CustomClassHolder> handle;
  int64_t size;
  int64_t rank;
  bool can_merge;  // it has several ranks, and sends CPU tensors by Gloo
};

/// How long to wait for the other ranks. Negative means the group's own limit.
using Timeout = std::chrono::milliseconds;
constexpr Timeout kGroupTimeout(-1);

struct Request {
  /// `input` must be contiguous, and the request's own. For an all-to-all, `splits` has the rows to
  /// receive from each rank, and then those to send to each.
  Request(Collective what, Group group, at::Tensor input, at::IntArrayRef splits);

  [[nodiscard]] bool can_merge_with(const Request& other) const;

  Collective what;
  Group group;
  at::Tensor input;  // dropped once it is sent
  at::Tensor result;
  Dims sent, received;  // the elements in each block: there is one, or one for each rank
  Timeout timeout = kGroupTimeout;
};

using RequestPtr = std::shared_ptr<Request>;

/// Waits for one operation of the backend, and fills in the results that it carried.
using Transfer = std::function<void()>;

/// Starts requests that can be merged, as one operation. One alone is sent just as torch sends it.
Transfer start_bucket(std::vector<RequestPtr> bucket);

/// Whether a request can travel inside its opening, and so cost no second trip. It must be small,
/// and one that the backend would not refuse.
bool fits_opening(const Request& request);

/// Tells the group that this rank can merge `offer` requests, of which `first` is the first. The
/// transfer lowers `*agreed` to the least offer, and throws if the ranks' first requests differ.
Transfer start_opening(const RequestPtr& first, int64_t offer, int64_t* agreed);

}  // namespace pliant::distributed
