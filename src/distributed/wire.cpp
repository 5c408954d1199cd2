#include "distributed/wire.h"

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "aten/releases.h"
#include "backend/backend.h"

namespace pliant::distributed {
namespace {

using Kind = Collective::Kind;
using Methods = aten::GroupMethods<c10d::ProcessGroup>;
using Work = c10::intrusive_ptr<c10d::Work>;

static_assert(c10d::ReduceOp::SUM == 0 &&
              c10d::ReduceOp::BXOR + 1 == Collective::kReductions.size());
static_assert(kGroupTimeout == c10d::kUnsetTimeout);

constexpr std::array kGlooTypes = {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kBool,
                                   at::kByte,  at::kChar,   at::kInt,  at::kLong};

// Every rank receives every rank's opening.
constexpr int64_t kMostOpeningBytes = int64_t{128} << 10;

struct Header {
  int64_t offer;
  uint64_t signature;
};

c10d::ProcessGroup& process_group_of(const Group& group) {
  return static_cast<c10d::ProcessGroup&>(*group.handle);
}

bool is_in_place(Kind kind) { return kind == Kind::AllReduce || kind == Kind::Broadcast; }

int64_t total(const Dims& blocks) { return c10::sum_integers(blocks); }

/// Buckets and openings are put together byte by byte, so only requests on the CPU have them.
at::Tensor flat(int64_t elements, at::ScalarType type) {
  return backend::Backend::of(c10::kCPU).allocate({elements}, {0}, type);
}

char* bytes_of(const at::Tensor& tensor) { return static_cast<char*>(tensor.mutable_data_ptr()); }

Work launch(const Request& request) {
  c10d::ProcessGroup& group = process_group_of(request.group);
  std::vector<at::Tensor> in = {request.input.view(-1)};
  std::vector<at::Tensor> out = {request.result.view(-1)};
  const auto op = [&] { return static_cast<c10d::ReduceOp::RedOpType>(request.what.argument); };
  const Timeout timeout = request.timeout;
  switch (request.what.kind) {
    case Kind::AllReduce: return group.allreduce(out, {.reduceOp = op(), .timeout = timeout});
    case Kind::Broadcast:
      return group.broadcast(out, {.rootRank = request.what.argument, .timeout = timeout});
    // Not the coalesced form. Gloo's threads write the name of each finished operation to one
    // string with no lock, and that form's name is long enough to be on the heap, which they then
    // corrupt.
    case Kind::AllGather: return (group.*Methods::kAllGather)(out[0], in[0], {.timeout = timeout});
    case Kind::ReduceScatter:
      return (group.*Methods::kReduceScatterCoalesced)(out, in,
                                                       {.reduceOp = op(), .timeout = timeout});
    case Kind::AllToAll: break;
  }
  std::vector<int64_t> sent(request.sent.begin(), request.sent.end());
  std::vector<int64_t> received(request.received.begin(), request.received.end());
  return (group.*Methods::kAllToAll)(out[0], in[0], received, sent, {.timeout = timeout});
}

/// Visits the blocks of one side of a bucket as the merged tensor has them: rank by rank.
template <class Visit>
void interleave(const std::vector<RequestPtr>& bucket, at::Tensor Request::* side,
                Dims Request::* blocks, const at::Tensor& merged, const Visit& visit) {
  std::vector<char*> cursors;
  cursors.reserve(bucket.size());
  for (const RequestPtr& request : bucket) cursors.push_back(bytes_of(*request.*side));
  char* whole = bytes_of(merged);
  for (size_t b = 0; b < (*bucket[0].*blocks).size(); ++b) {
    for (size_t r = 0; r < bucket.size(); ++r) {
      const int64_t bytes = (*bucket[r].*blocks)[b] * merged.element_size();
      if (bytes > 0) visit(cursors[r], whole, bytes);
      cursors[r] += bytes;
      whole += bytes;
    }
  }
}

Request merge(const std::vector<RequestPtr>& bucket) {
  Request merged = *bucket[0];
  for (const RequestPtr& request : std::span(bucket).subspan(1)) {
    std::ranges::transform(merged.sent, request->sent, merged.sent.begin(), std::plus());
    std::ranges::transform(merged.received, request->received, merged.received.begin(),
                           std::plus());
  }
  merged.timeout = bucket.back()->timeout;  // one with a timeout is waited for at once
  const at::ScalarType type = merged.result.scalar_type();
  merged.input = flat(total(merged.sent), type);
  merged.result = is_in_place(merged.what.kind) ? merged.input : flat(total(merged.received), type);
  interleave(bucket, &Request::input, &Request::sent, merged.input,
             [](const char* own, char* whole, int64_t bytes) { std::memcpy(whole, own, bytes); });
  return merged;
}

uint64_t signature_of(const Request& request) {
  const Kind kind = request.what.kind;
  return c10::get_hash(static_cast<int>(kind), request.what.argument,
                       static_cast<int>(request.result.scalar_type()),
                       kind == Kind::AllToAll ? 0 : request.result.numel());
}

/// Does locally what the backend would have done, given each rank's input. Sums are taken in the
/// order of the ranks, so that all get the same bits.
void combine(const Request& request, char* first_input, int64_t step) {
  const at::Tensor& result = request.result;
  const Kind kind = request.what.kind;
  const int64_t bytes = request.received[0] * result.element_size();
  if (bytes == 0) return;
  if (kind == Kind::Broadcast) first_input += request.what.argument * step;
  if (kind == Kind::ReduceScatter) first_input += request.group.rank * bytes;
  std::memcpy(bytes_of(result), first_input, bytes);
  for (int64_t rank = 1; rank < request.group.size; ++rank) {
    char* const input = first_input + rank * step;
    if (kind == Kind::AllGather) std::memcpy(bytes_of(result) + rank * bytes, input, bytes);
    if (Collective{kind}.reduces())
      result.add_(at::from_blob(input, result.sizes(), result.options()));
  }
}

}  // namespace

Group Group::named(const std::string& name) { return Group(c10d::resolve_process_group(name)); }

Group::Group(c10::intrusive_ptr<torch::CustomClassHolder> process_group)
    : handle(std::move(process_group)),
      size(process_group_of(*this).getSize()),
      rank(process_group_of(*this).getRank()),
      can_merge(size > 1 && aten::has_backend_for(process_group_of(*this), c10::kCPU) &&
                process_group_of(*this).getBackend(c10::kCPU)->getBackendName() == "gloo") {}

Request::Request(Collective what, Group group, at::Tensor input, at::IntArrayRef splits)
    : what(what), group(std::move(group)), input(std::move(input)) {
  const at::Tensor& x = this->input;
  const int64_t ranks = this->group.size;
  sent = received = {x.numel()};
  if (is_in_place(what.kind)) {
    result = x;
    return;
  }
  Dims sizes(x.sizes().begin(), x.sizes().end());
  const int64_t row = c10::multiply_integers(sizes.begin() + 1, sizes.end());
  if (what.kind == Kind::AllGather) {
    received.assign(ranks, x.numel());
    sizes[0] *= ranks;
  } else if (what.kind == Kind::ReduceScatter) {
    sizes[0] /= ranks;
    received = {sizes[0] * row};
    sent.assign(ranks, received[0]);
  } else {
    sizes[0] = c10::sum_integers(splits.slice(0, ranks));
    sent = received = {};
    for (int64_t i = 0; i < 2 * ranks; ++i)
      (i < ranks ? received : sent).push_back(splits[i] * row);
  }
  result = backend::Backend::of(x.device())
               .allocate(sizes, ir::contiguous_order(sizes.size()), x.scalar_type());
}

bool Request::can_merge_with(const Request& other) const {
  return what == other.what && group.handle == other.group.handle &&
         result.scalar_type() == other.result.scalar_type();
}

Transfer start_bucket(std::vector<RequestPtr> bucket) {
  const Request merged = bucket.size() > 1 ? merge(bucket) : *bucket[0];
  const Work work = launch(merged);
  for (const RequestPtr& request : bucket) request->input.reset();
  return [work, merged, bucket = std::move(bucket)] {
    work->wait();
    if (bucket.size() == 1) return;
    interleave(bucket, &Request::result, &Request::received, merged.result,
               [](char* own, const char* whole, int64_t bytes) { std::memcpy(own, whole, bytes); });
  };
}

bool fits_opening(const Request& request) {
  const auto [kind, argument] = request.what;
  if (kind == Kind::AllToAll) return false;  // its size differs by rank
  if (std::ranges::count(kGlooTypes, request.result.scalar_type()) == 0) return false;
  if (request.what.reduces() &&
      (argument != c10d::ReduceOp::SUM || request.result.dtype() == at::kBool))
    return false;
  return total(request.sent) * request.result.element_size() * request.group.size <=
         kMostOpeningBytes;
}

Transfer start_opening(const RequestPtr& first, int64_t offer, int64_t* agreed) {
  constexpr int64_t kHeader = sizeof(Header);
  const bool carries = fits_opening(*first);
  const int64_t payload = carries ? static_cast<int64_t>(first->input.nbytes()) : 0;
  const int64_t length = kHeader + (payload + kHeader - 1) / kHeader * kHeader;
  const Header header{offer, signature_of(*first)};

  const at::Tensor message = flat(length, at::kByte);
  std::memset(bytes_of(message) + length - kHeader, 0, kHeader);
  std::memcpy(bytes_of(message), &header, kHeader);
  if (payload > 0) std::memcpy(bytes_of(message) + kHeader, first->input.const_data_ptr(), payload);
  if (carries) first->input.reset();

  Request opening({Kind::AllGather}, first->group, message, {});
  opening.timeout = first->timeout;
  return [=, work = launch(opening)] {
    work->wait();
    char* const all = bytes_of(opening.result);
    for (int64_t rank = 0; rank < opening.group.size; ++rank) {
      Header theirs{};
      std::memcpy(&theirs, all + rank * length, kHeader);
      TORCH_CHECK_WITH(DistBackendError, theirs.signature == header.signature,
                       "pliant: this rank calls ", first->what.to_string(), " for a result of ",
                       first->result.toString(), first->result.sizes(), ", and rank ", rank,
                       " of its group does not. Every rank must call the same collectives, from "
                       "inside the compiled function.");
      if (agreed != nullptr) *agreed = std::min(*agreed, theirs.offer);
    }
    if (carries) combine(*first, all + kHeader, length);
  };
}

}  // namespace pliant::distributed
