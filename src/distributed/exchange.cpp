#include "distributed/exchange.h"

#include <list>

#include "ir/printer.h"

namespace pliant::runtime::exchange {

struct State {
  Call* innermost = nullptr;
  int64_t bucket_bytes = 0;
  int retrying_calls = 0;
  bool is_sending = false;

  std::vector<RequestPtr> journal;
  size_t next = 0;  // the request that the attempt under way comes to next
  std::vector<RequestPtr> queue;
  int64_t queued_bytes = 0;
  std::list<Transfer> in_flight;
  int64_t transfers = 0;
  std::exception_ptr failure;  // which every later attempt meets too

  [[nodiscard]] size_t first_request() const { return innermost->first_request_; }

  void stop_retrying() {
    if (std::exchange(innermost->may_retry_, false)) --retrying_calls;
  }

  void drop_unfinished() {
    queue.clear();
    in_flight.clear();
    queued_bytes = 0;
  }

  template <class Action>
  void communicate(const Action& action) {
    if (!failure) {
      const BelowAutograd below;
      is_sending = true;
      try {
        action();
      } catch (const std::exception&) {
        failure = std::current_exception();
        drop_unfinished();
      }
      is_sending = false;
    }
    if (failure) std::rethrow_exception(retrying_calls > 0 ? failure : std::exchange(failure, {}));
  }

  void start(Transfer transfer) {
    ++transfers;
    in_flight.push_back(std::move(transfer));
  }

  /// The oldest request, and those of its group that the limit allows to go with it.
  [[nodiscard]] std::vector<RequestPtr> offer() const {
    std::vector<RequestPtr> offered;
    int64_t bytes = 0;
    for (const RequestPtr& request : queue) {
      if (request->group.handle != queue[0]->group.handle) continue;
      bytes += static_cast<int64_t>(request->input.nbytes());
      if (!offered.empty() && (bytes > bucket_bytes || !merges(*request))) break;
      offered.push_back(request);
    }
    return offered;
  }

  [[nodiscard]] bool merges(const Request& request) const {
    return bucket_bytes > 0 && request.group.can_merge;
  }

  void send_some() {
    std::vector<RequestPtr> batch = offer();
    const bool opens = merges(*batch[0]);
    const bool carries_first = opens && fits_opening(*batch[0]);
    if (opens && batch.size() == 1) {
      start(start_opening(batch[0], 1, nullptr));  // the answer can only be 1
    } else if (opens) {
      int64_t agreed = std::ssize(batch);
      ++transfers;
      start_opening(batch[0], agreed, &agreed)();
      batch.resize(agreed);
    }
    auto taken = batch.begin();
    std::erase_if(queue, [&](const RequestPtr& request) {
      const bool is_taken = taken != batch.end() && request == *taken;
      if (is_taken) ++taken;
      return is_taken;
    });

    for (auto first = batch.begin() + (carries_first ? 1 : 0); first != batch.end();) {
      const auto last = std::stable_partition(
          first, batch.end(),
          [like = *first](const auto& other) { return like->can_merge_with(*other); });
      start(start_bucket({first, last}));
      first = last;
    }
  }
};

namespace {

thread_local State state;

bool is_repeat(const Request& earlier, const Request& request) {
  return earlier.can_merge_with(request) && earlier.sent == request.sent &&
         earlier.received == request.received;
}

[[noreturn]] void throw_diverged(const std::string& name) {
  TORCH_CHECK(false, "pliant: a first attempt at this call sent ",
              state.journal[state.next]->what.to_string(), " where the second asks for ", name,
              " or for other sizes. The function must not choose its collectives by chance.");
}

}  // namespace

Call::Call(int64_t bucket_bytes)
    : state_(state),
      outer_(std::exchange(state_.innermost, this)),
      first_request_(state_.next),
      first_transfer_(state_.transfers) {
  if (outer_ == nullptr) state_.bucket_bytes = bucket_bytes;
  ++state_.retrying_calls;
}

Call::~Call() {  // NOLINT(bugprone-exception-escape): only out of memory
  state_.stop_retrying();
  state_.innermost = outer_;
  if (state_.journal.empty() && state_.queue.empty() && state_.in_flight.empty()) return;
  if (state_.retrying_calls > 0) {  // the caller may write to what it was handed
    for (size_t i = first_request_; i < state_.next; ++i)
      state_.journal[i]->result = state_.journal[i]->result.clone();
  } else if (outer_ == nullptr || state_.next == state_.journal.size()) {
    // Anything unfinished was queued by an attempt that went further than the one that raised.
    state_.drop_unfinished();
    state_.journal.clear();
    state_.next = 0;
    state_.failure = nullptr;
  }
}

int64_t Call::transfers() const { return state_.transfers - first_transfer_; }

void rewind() {
  if (state.innermost != nullptr) state.next = state.first_request();
}

void commit() {
  rewind();
  state.stop_retrying();
}

size_t position() { return state.next; }

void skip(size_t count) { state.next += count; }

at::Tensor post(Collective what, Group group, at::Tensor input, at::IntArrayRef splits,
                Timeout timeout) {
  const BelowAutograd below;
  const bool is_own = input.use_count() == 1 && input.storage().use_count() == 1 &&
                      input.is_contiguous() && input.storage().nbytes() == input.nbytes();
  if (!is_own)
    input = allocate(input.sizes(), ir::contiguous_order(input.dim()), input.scalar_type())
                .copy_(input);
  const auto bytes = static_cast<int64_t>(input.nbytes());
  const auto request = std::make_shared<Request>(what, std::move(group), std::move(input), splits);
  request->timeout = timeout;

  if (state.next < state.journal.size()) {
    const Request& earlier = *state.journal[state.next];
    if (!is_repeat(earlier, *request)) throw_diverged(what.to_string());
    ++state.next;
    return alias_of(earlier.result, request->result.sizes(), request->result.strides(),
                    earlier.result.storage_offset());
  }
  if (state.retrying_calls > 0) {
    state.journal.push_back(request);
    ++state.next;
  }
  state.queue.push_back(request);
  state.queued_bytes += bytes;
  if (state.queued_bytes >= state.bucket_bytes) send();
  return request->result;
}

void send() {
  state.communicate([] {
    while (!state.queue.empty()) state.send_some();
    state.queued_bytes = 0;
  });
}

void wait() {
  send();
  state.communicate([] {
    for (; !state.in_flight.empty(); state.in_flight.pop_front()) state.in_flight.front()();
  });
}

bool is_open() { return state.innermost != nullptr && !state.is_sending; }

void make_way(const std::string& name) {
  TORCH_CHECK(state.retrying_calls == 0, "pliant: ", name,
              " cannot be taken back, and so cannot be captured");
  if (state.next < state.journal.size()) throw_diverged(name);
  send();
}

Tensors Node::run(Tensors operands, at::IntArrayRef numbers) const {
  return {post(what_, Group::named(group_), std::move(operands[0]), numbers)};
}

std::string Node::print(std::span<const std::string> tensors,
                        std::span<const std::string> numbers) const {
  return what_.to_string() + "(" + tensors[0] +
         (numbers.empty() ? "" : ", [" + ir::join(numbers) + "]") + ", group " + group_ + ")";
}

}  // namespace pliant::runtime::exchange
