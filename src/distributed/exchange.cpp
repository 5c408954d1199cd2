#include "distributed/exchange.h"

#include <list>

#include "aten/keys.h"
#include "backend/backend.h"
#include "transaction/communicator.h"

namespace pliant::distributed {

namespace {

/// One call of a compiled function, or of its backward.
struct OpenCall {
  size_t first_request;
  int64_t first_transfer;
  bool may_retry = true;
};

struct State {
  std::vector<OpenCall> calls;  // the innermost is last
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

  void stop_retrying() {
    if (std::exchange(calls.back().may_retry, false)) --retrying_calls;
  }

  void drop_unfinished() {
    queue.clear();
    in_flight.clear();
    queued_bytes = 0;
  }

  template <class Action>
  void communicate(const Action& action) {
    if (!failure) {
      const aten::BelowAutograd below;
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
    return bucket_bytes > 0 && request.group.can_merge && request.result.is_cpu();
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

void send_queue() {
  state.communicate([] {
    while (!state.queue.empty()) state.send_some();
    state.queued_bytes = 0;
  });
}

void wait_for_all() {
  send_queue();
  state.communicate([] {
    for (; !state.in_flight.empty(); state.in_flight.pop_front()) state.in_flight.front()();
  });
}

at::Tensor enqueue(Collective what, Group group, at::Tensor input, at::IntArrayRef splits,
                   Timeout timeout) {
  const aten::BelowAutograd below;
  const bool is_own = input.use_count() == 1 && input.storage().use_count() == 1 &&
                      input.is_contiguous() && input.storage().nbytes() == input.nbytes();
  if (!is_own)
    input = backend::Backend::of(input.device())
                .allocate(input.sizes(), ir::contiguous_order(input.dim()), input.scalar_type())
                .copy_(input);
  const auto bytes = static_cast<int64_t>(input.nbytes());
  const auto request = std::make_shared<Request>(what, std::move(group), std::move(input), splits);
  request->timeout = timeout;

  if (state.next < state.journal.size()) {
    const Request& earlier = *state.journal[state.next];
    if (!is_repeat(earlier, *request)) throw_diverged(what.to_string());
    ++state.next;
    return aten::alias_of(earlier.result, request->result.sizes(), request->result.strides(),
                          earlier.result.storage_offset());
  }
  if (state.retrying_calls > 0) {
    state.journal.push_back(request);
    ++state.next;
  }
  state.queue.push_back(request);
  state.queued_bytes += bytes;
  if (state.queued_bytes >= state.bucket_bytes) send_queue();
  return request->result;
}

class Exchange final : public transaction::Communicator {
 public:
  void enter_call(int64_t bucket_bytes) override {
    State& own = state;
    if (own.calls.empty()) own.bucket_bytes = bucket_bytes;
    own.calls.push_back({own.next, own.transfers});
    ++own.retrying_calls;
  }

  int64_t leave_call() noexcept override {  // NOLINT(bugprone-exception-escape): only out of memory
    State& own = state;
    own.stop_retrying();
    const OpenCall call = own.calls.back();
    own.calls.pop_back();
    if (!own.journal.empty() || !own.queue.empty() || !own.in_flight.empty()) settle(call);
    return own.transfers - call.first_transfer;
  }

  void begin_attempt() override {
    if (State& own = state; !own.calls.empty()) own.next = own.calls.back().first_request;
  }
  void begin_last_attempt() override {
    begin_attempt();
    state.stop_retrying();
  }

  [[nodiscard]] size_t position() const override { return state.next; }
  void skip(size_t count) override { state.next += count; }

  at::Tensor post(const ir::Communication& call, at::Tensor input,
                  at::IntArrayRef splits) override {
    return enqueue(call.what, Group::named(call.group), std::move(input), splits, kGroupTimeout);
  }
  void send() override { send_queue(); }
  void wait() override { wait_for_all(); }

 private:
  static void settle(const OpenCall& ended) {
    if (state.retrying_calls > 0) {  // the caller may write to what it was handed
      for (size_t i = ended.first_request; i < state.next; ++i)
        state.journal[i]->result = state.journal[i]->result.clone();
    } else if (state.calls.empty() || state.next == state.journal.size()) {
      // Anything unfinished was queued by an attempt that went further than the one that raised.
      state.drop_unfinished();
      state.journal.clear();
      state.next = 0;
      state.failure = nullptr;
    }
  }
};

constinit Exchange the_exchange;
[[maybe_unused]] const bool is_installed = (transaction::communicator = &the_exchange, true);

}  // namespace

at::Tensor exchange(Collective what, Group group, at::Tensor input, at::IntArrayRef splits,
                    Timeout timeout) {
  at::Tensor result = enqueue(what, std::move(group), std::move(input), splits, timeout);
  wait_for_all();
  return result;
}

bool is_open() { return !state.calls.empty() && !state.is_sending; }

void make_way(const std::string& name) {
  TORCH_CHECK(state.retrying_calls == 0, "pliant: ", name,
              " cannot be taken back, and so cannot be captured");
  if (state.next < state.journal.size()) throw_diverged(name);
  send_queue();
}

}  // namespace pliant::distributed
