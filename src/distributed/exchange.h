// The one queue through which plans, captures and fallbacks communicate, so that ranks agree
// however each of them serves a call.
//
// Collectives queue in program order. To send them, the ranks of a group tell each other how many
// they have queued, and merge as many as the one with the fewest has. A journal keeps the results
// until the call is over, so that a second attempt sends nothing a second time.
#pragma once

#include "aten/operator_call.h"
#include "distributed/wire.h"

namespace pliant::runtime::exchange {

/// One call of a compiled function, or of its backward. They nest, and the outermost sets the most
/// bytes to merge. With 0, each collective is sent as torch sends it, and nothing else is sent.
class Call {
 public:
  explicit Call(int64_t bucket_bytes);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  /// The operations that the backend has been given since the call began.
  [[nodiscard]] int64_t transfers() const;

 private:
  friend struct State;
  struct State& state_;
  Call* outer_;
  size_t first_request_;
  int64_t first_transfer_;
  bool may_retry_ = true;
};

/// Begins another attempt at the innermost call.
void rewind();

/// Begins its last attempt.
void commit();

/// How many collectives the attempts so far have come to.
size_t position();

/// Passes over the collectives of code that this attempt does not run again.
void skip(size_t count);

/// Queues a collective. The result may not be read before `wait`, nor written at all.
at::Tensor post(Collective what, Group group, at::Tensor input, at::IntArrayRef splits = {},
                Timeout timeout = kGroupTimeout);

/// Sends all that is queued.
void send();

/// Sends, and waits for all that was sent.
void wait();

/// Whether this thread is in a call, so that torch's own collectives must come through here.
bool is_open();

/// To be called before communication that `post` cannot do. Throws if it might be repeated.
void make_way(const std::string& name);

/// A collective as a node of the graph. Its numbers are the splits.
class Node final : public Routine {
 public:
  Node(Collective what, std::string group) : what_(what), group_(std::move(group)) {
    why = "it is a collective";
  }

  [[nodiscard]] Tensors run(Tensors operands, at::IntArrayRef numbers) const override;
  [[nodiscard]] bool communicates() const override { return true; }
  [[nodiscard]] std::string print(std::span<const std::string> tensors,
                                  std::span<const std::string> numbers) const override;

 private:
  Collective what_;
  std::string group_;
};

}  // namespace pliant::runtime::exchange
