#include "api/pure/function.h"

namespace pliant::api {

/// Holds the account's lock, but for whatever runs a plan or the user's code, or waits.
class CompiledPure::CppCall final : public driver::FrontendCall {
 public:
  CppCall(CompiledPure& compiled, const Flat& arguments, Account::Visit& visit)
      : FrontendCall(visit.tally),
        compiled_(compiled),
        arguments_(arguments),
        visit_(visit),
        lock_(visit.account.mutex) {}

  Flat results;

  std::optional<driver::Mismatch> run(const driver::CacheEntry& entry,
                                      driver::Lookup& lookup) override {
    return without_lock(
        [&] { return static_cast<const CacheEntry&>(entry).run(arguments_, lookup, results); });
  }

  void run_eagerly(bool /*compiles_submodules*/) override {
    results = without_lock([&] { return compiled_.function_.body(arguments_); });
  }

  bool with_capture_lock(const std::function<void()>& action) override {
    const auto capturing = without_lock([&] { return std::unique_lock(compiled_.capturing_); });
    action();
    return true;
  }

  driver::Captured capture() override {
    return without_lock([&] { return capture_call(compiled_.function_, arguments_); });
  }

  [[nodiscard]] std::shared_ptr<driver::CacheEntry> unguarded_entry() const override {
    return std::make_shared<CacheEntry>(arguments_.numbers);
  }

  void unlocked(const std::function<void()>& action) override { without_lock(action); }

  [[nodiscard]] passes::Options pass_options() const override {
    // NOLINTNEXTLINE(concurrency-mt-unsafe)
    return {.verify = std::getenv("_PLIANT_TEST_VERIFY") != nullptr};
  }

  [[nodiscard]] size_t kind() const override {
    driver::KindDigest digest;
    for (const at::Tensor& tensor : arguments_.tensors) digest.add(tensor);
    return digest.value();
  }

  // The limit is on the user's calls, each of which may run several pure functions.
  [[nodiscard]] bool has_room(size_t /*entries*/, size_t /*limit*/) const override {
    return visit_.has_room();
  }
  void on_entry_added() override { visit_.note_addition(); }
  void on_entry_removed() override { visit_.note_removal(); }

 private:
  template <class Action>
  std::invoke_result_t<Action> without_lock(const Action& action) {
    lock_.unlock();
    const auto relock = c10::make_scope_exit([&] { lock_.lock(); });
    return action();
  }

  CompiledPure& compiled_;
  const Flat& arguments_;
  Account::Visit& visit_;
  std::unique_lock<std::mutex> lock_;
};

Flat CompiledPure::call(const Flat& arguments, Account::Visit& visit) {
  CppCall call(*this, arguments, visit);
  driver_.call(call);
  return std::move(call.results);
}

}  // namespace pliant::api
