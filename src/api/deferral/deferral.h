// One call of a C++ function that may read and change any state.
//
// Nothing can watch what C++ reads. So the function runs on every call, once, but its ops are only
// written down, and give stand-ins. The script runs when the function returns or needs a value, and
// a script that was seen before has its plan. The function is never told a guess, so it takes
// eager's branches and has eager's side effects.
#pragma once

#include "api/deferral/draft.h"

namespace pliant::api {

class Deferral {
 public:
  Deferral(Scripts& scripts, Account::Visit& visit) : scripts_(scripts), visit_(visit) {}
  Deferral(const Deferral&) = delete;
  Deferral& operator=(const Deferral&) = delete;
  ~Deferral();

  Flat run(const detail::Function::Body& body, const Flat& arguments);

  /// The one that takes this thread's ops now.
  static Deferral* active();

  /// While it lives, this thread's ops run for real.
  class Pause {
   public:
    Pause();
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause();

   private:
    Deferral* paused_;
    c10::impl::ForceDispatchKeyGuard keys_;
  };

  /// The dispatcher's way in.
  static void intercept(const c10::OperatorHandle& op, Stack* stack);

  /// Runs the ops that wait.
  void flush();
  void show_histories();
  /// The function may keep this tensor's address, so no op on its memory can wait from now on.
  void note_exposed(const at::Tensor& real);
  /// Brings a stand-in up to date with a real tensor that may have been changed in place.
  void follow_shape(StandIn& stand_in);

 private:
  /// What an op's tensors say about how long it may wait.
  struct Operands {
    c10::SmallVector<at::Tensor, 4> tensors;
    bool is_first_shared = false;
    bool is_any_exposed = false;
    bool know_ranks = true;
  };

  [[nodiscard]] StandIn* own(const at::Tensor& tensor) const;
  std::shared_ptr<Cell> make_cell();
  at::Tensor stand_in_for(const at::Tensor& real, bool is_shared);
  void for_each_stand_in(const std::function<void(StandIn&)>& visit);

  void take(const c10::OperatorHandle& op, Stack& stack);
  Operands prepare(std::span<const c10::IValue> arguments);
  const Step::Op* write_down(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
  void give_stand_ins(const Step::Op& step, Stack& stack, const Operands& operands);
  void run_now(const c10::OperatorHandle& op, Stack& stack, const Operands& operands);

  Scripts& scripts_;
  Account::Visit& visit_;
  int graph_task_ = torch::autograd::get_current_graph_task_id();
  std::recursive_mutex mutex_;  // the function may hand a stand-in to another thread
  std::unique_ptr<Draft> draft_;
  bool is_past_limit_ = false;
  std::vector<std::weak_ptr<Cell>> cells_;
  // Held weakly, so that no other storage gets the same address.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> exposed_;
};

}  // namespace pliant::api
