// A run of ops that a C++ function has issued, as a program of its own. A script reads no state but
// its inputs, so it can be traced, and run again, without the function.
#pragma once

#include <deque>
#include <shared_mutex>
#include <variant>

#include "api/pure/function.h"

namespace pliant::api {

using shape::Expr;

/// Values are numbered in the order that a script's steps make them.
using ValueId = int;

/// What a function may learn about a tensor before it is computed.
struct Forecast {
  c10::DispatchKeySet keys;  // empty if the tensor is undefined
  caffe2::TypeMeta dtype;
  c10::Device device = c10::kCPU;
  int64_t rank = 0;
};

struct Step {
  struct Input {
    size_t index;
    bool has_fixed_sizes;
  };
  struct Constant {
    Expr value;
  };
  struct Size {
    ValueId tensor;
    int64_t dim;
  };
  struct Arithmetic {
    Expr (*function)(Expr, Expr);
    ValueId left, right;
  };
  struct Op {
    /// Where a value goes among the arguments. `item` is its position in a list, or -1.
    struct Hole {
      size_t argument;
      int item;
      ValueId value;
    };
    c10::OperatorHandle op;
    Stack arguments;  // with None in each hole
    std::vector<Hole> holes;
    bool grad_mode;

    // What a probe has found.
    std::vector<Forecast> results;
    bool draws = false;
    bool chooses_rank = false;  // by the sizes of its operands
    bool is_deferred = true;
    std::string refusal;  // why it is not, if that is worth a warning
  };
  /// The last step of a script, which makes no value.
  struct Return {
    std::unique_ptr<CompiledPure> compiled;
  };

  std::variant<Input, Constant, Size, Arithmetic, Op, Return> action;
};

using Script = std::vector<const Step*>;
using Value = std::variant<at::Tensor, Expr>;

/// Applies `change` to an argument, or to each item if it is a list. A list is copied.
template <class Change>
c10::IValue map_items(const c10::IValue& argument, const Change& change) {
  if (!argument.isList()) return change(argument);
  c10::impl::GenericList list(argument.toList().elementType());
  list.reserve(argument.toListRef().size());
  for (const c10::IValue& item : argument.toListRef()) list.push_back(change(item));
  return list;
}

/// Calls an op on a stack, and leaves its results there.
using Caller = std::function<void(const c10::OperatorHandle&, Stack&)>;

/// Runs steps on real or traced tensors, and appends what they make to `values`. An op's result is
/// dropped after its last use, unless it is among the `kept`.
void play(std::span<const Step* const> steps, const Tensors& inputs, std::vector<Value>& values,
          std::span<const ValueId> kept, const Caller& call);

/// The arguments of an op, with its holes filled.
Stack arguments_of(const Step::Op& op, const std::vector<Value>& values);

PureFunction function_of(Script script, std::vector<ValueId> results);

/// Tells a step from all others: it is made of the step before, and of all that this one does.
class StepKey {
 public:
  StepKey& start(const void* before) {
    bytes_.clear();
    return *this << before;
  }

  template <class T>
    requires std::is_scalar_v<T>
  StepKey& operator<<(T value) {
    bytes_.append(reinterpret_cast<const char*>(&value),
                  sizeof(T));  // NOLINT(bugprone-sizeof-expression)
    return *this;
  }

  /// Adds an argument, but for what goes in its holes. Returns false if a script cannot hold
  /// it, as with a generator.
  [[nodiscard]] bool add(const c10::IValue& argument);

  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

/// Every script that a function has issued, as a tree of steps. Thread-safe.
class Scripts {
 public:
  /// What stands before the first step of each script that runs in this mode.
  const void* root(const aten::Mode& mode);
  [[nodiscard]] const Step* find(const StepKey& key) const;
  const Step* add(const StepKey& key, Step step);

 private:
  mutable std::shared_mutex mutex_;
  std::deque<aten::Mode> modes_;
  std::unordered_map<std::string, Step> steps_;
};

}  // namespace pliant::api
