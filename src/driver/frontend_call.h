// One call of a compiled function, as the driver sees it. Python and C++ each implement this.
//
// The driver has no lock of its own. A front end holds one while it is in the driver, which for
// Python is the GIL, and lets go of it inside those of these methods that may take long.
#pragma once

#include "driver/captured.h"
#include "driver/ledger.h"

namespace pliant::driver {

/// What the user has asked of all compiled functions. Most are `torch.compiler.set_stance`'s.
enum class Stance : uint8_t {
  Default,
  ForceEager,
  EagerOnRecompile,
  FailOnRecompile,
  NoCompiling,  // one of the last two, by `fullgraph`
};

class FrontendCall {
 public:
  explicit FrontendCall(Tally& tally) : tally(tally) {}

  Tally& tally;
  Stance stance = Stance::Default;
  /// Whether Python that a capture runs for real has made this call. No plan may then run.
  bool is_inside_capture = false;

  /// Tests an entry's guards, and runs its plan. If that is a trace's, keeps the results.
  virtual std::optional<Mismatch> run(const CacheEntry& entry, Lookup& lookup) = 0;
  /// For a trace that was just made from this call: runs it on what the capture read, if that may
  /// have changed since. Returns whether it has served the call.
  virtual bool run_as_captured(const CacheEntry& /*entry*/) { return false; }
  /// Runs the function itself, and keeps the results.
  virtual void run_eagerly(bool compiles_submodules) = 0;

  /// Why this thread cannot capture now, or null.
  [[nodiscard]] virtual const char* capture_obstacle() const { return nullptr; }
  /// Runs the action while no other thread captures this function. Returns false, and does not run
  /// it, if it has given up waiting.
  virtual bool with_capture_lock(const std::function<void()>& action) = 0;
  /// Leaves no effect of the call behind. It should go through `with_retries`.
  virtual Captured capture() = 0;
  /// An entry that matches every call with this one's signature.
  [[nodiscard]] virtual std::shared_ptr<CacheEntry> unguarded_entry() const = 0;
  /// Runs the action without the front end's lock.
  virtual void unlocked(const std::function<void()>& action) = 0;
  [[nodiscard]] virtual passes::Options pass_options() const = 0;
  virtual void on_compiled(const CacheEntry& /*entry*/, double /*seconds*/) {}

  /// A digest of the arguments' types, so that calls which keep failing do not hold up others.
  [[nodiscard]] virtual size_t kind() const = 0;

  /// Whether the limit allows one more entry than these. A front end may count in its own way.
  [[nodiscard]] virtual bool has_room(size_t entries, size_t limit) const {
    return entries < limit;
  }
  virtual void on_entry_added() {}
  virtual void on_entry_removed() {}

 protected:
  ~FrontendCall() = default;
};

}  // namespace pliant::driver
