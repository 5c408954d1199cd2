// All that calls and plans know of other ranks. src/distributed implements it.
#pragma once

#include "aten/torch.h"
#include "ir/callee.h"

namespace pliant::transaction {

/// A collective cannot be undone. So it is sent once, and a later attempt at the same call is given
/// its result. Each method acts on the calling thread's queue.
class Communicator {
 public:
  /// Calls nest, and the outermost sets the most bytes to merge. With 0, each collective is sent as
  /// torch sends it, and nothing else is sent.
  virtual void enter_call(int64_t bucket_bytes) = 0;
  /// Returns how many operations the process groups were given during the call.
  virtual int64_t leave_call() noexcept = 0;

  /// Of the innermost call, if there is one.
  virtual void begin_attempt() = 0;
  virtual void begin_last_attempt() = 0;

  /// How many collectives the attempt has come to.
  [[nodiscard]] virtual size_t position() const = 0;
  /// Passes over the collectives of code that this attempt does not run again.
  virtual void skip(size_t count) = 0;

  /// Queues a collective. The result may not be read before `wait`, nor written at all.
  virtual at::Tensor post(const ir::Communication& call, at::Tensor input,
                          at::IntArrayRef splits) = 0;
  /// Sends all that is queued.
  virtual void send() = 0;
  /// Sends, and waits for all that was sent.
  virtual void wait() = 0;

 protected:
  ~Communicator() = default;
};

/// Set when the library is loaded.
inline constinit Communicator* communicator = nullptr;

}  // namespace pliant::transaction
