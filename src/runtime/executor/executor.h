// A compiled graph: kernels, library calls and checks, in the order that they run.
#pragma once

#include <set>

#include "aten/operator_call.h"
#include "aten/tensors.h"
#include "backend/cpu/launch.h"
#include "passes/in_place.h"

namespace pliant::runtime {

struct CompileOptions {
  bool verify = false;     // verify the graph after every pass
  bool reference = false;  // make the plan of ATen calls alone
  CompileClock clock = std::make_shared<jit::Costs>();
};

/// Why a plan did not serve a call. Its transaction undoes what it has done.
struct Miss {
  enum class Cause : uint8_t {
    Input,     // `input` is not of the kind that was captured
    Check,     // `check` does not hold
    Result,    // a library call's result is not of the kind that was captured
    Overflow,  // a size does not fit 64 bits
    Raised,    // a library call threw
    State,     // a custom operator has changed what the trace reads after it
  };
  Cause cause;
  int input = -1;
  Arrival::Fit fit = Arrival::Fit::WrongType;
  const ir::Check* check = nullptr;
  std::exception_ptr error;
  size_t step = 0;

  /// Whether capturing again would be of no use, as when eager is expected to raise.
  [[nodiscard]] bool is_error() const {
    return cause == Cause::Raised || cause == Cause::Overflow || cause == Cause::State ||
           (check != nullptr && check->kind == ir::Check::Kind::Error);
  }
};

/// What a step of a plan means to a person.
struct Note {
  enum class Kind : uint8_t { Check, Kernel, Library, Read };
  Kind kind;
  std::string name;  // in a profile
  std::string text;
  std::string why;           // it is a library call
  std::string where;         // the user's file and line
  std::set<size_t> follows;  // the steps whose results it reads
};

class Plan {
 public:
  struct Interface {
    std::vector<ir::Expr> given;    // symbols whose values the caller passes
    std::vector<ir::Expr> reports;  // expressions whose values the caller reads afterwards
    bool conforms = false;          // copy a tensor that has another layout, and do not miss
    std::vector<passes::WrittenInput> written;
  };

  /// Runs the passes, and compiles the kernels.
  Plan(ir::Graph graph, const Interface& interface, const CompileOptions& options);

  /// Receives the inputs, which must outlive the frame, and tests the checks on their sizes.
  [[nodiscard]] std::optional<Miss> enter(Frame& frame, std::span<const at::Tensor* const> inputs,
                                          at::IntArrayRef given) const;
  [[nodiscard]] std::optional<Miss> run(Frame& frame) const;

  /// The graph's outputs and then its saved values.
  [[nodiscard]] at::Tensor output(const Frame& frame, size_t index) const {
    return materialize(outputs_[index], frame);
  }
  [[nodiscard]] int64_t report(const Frame& frame, size_t index) const {
    return frame.registers[reports_[index]];
  }

  [[nodiscard]] const ir::Graph& graph() const { return graph_; }
  [[nodiscard]] const std::vector<Note>& notes() const { return notes_; }
  /// What a step took in the last run that was timed. The first few are, and then one in 64.
  [[nodiscard]] double seconds(size_t step) const { return seconds_[step]; }
  /// The value of a symbol that a check mentions, in a run that has come to that check.
  [[nodiscard]] ir::Expr value_of(ir::Expr symbol, const Frame& frame) const {
    return ir::Expr::constant(symbol.type(), frame.registers[checked_symbols_.at(symbol)]);
  }
  [[nodiscard]] int kernels() const { return kernels_; }
  [[nodiscard]] int library_calls() const { return library_calls_; }
  /// Whether an output that is an input's last version is left in that input.
  [[nodiscard]] bool is_in_place(size_t output) const {
    return output < in_place_.size() && in_place_[output];
  }

 private:
  friend class Planner;
  using Registers = std::vector<shape::Register>;

  /// A value as a tensor: a slot's own, or a view of it.
  struct Operand {
    int slot;
    bool is_view;
    Registers sizes, strides;
    shape::Register offset;
  };
  struct Received {
    int slot;
    Arrival arrival;
    int input = -1;
  };
  struct Call {
    std::shared_ptr<const Routine> routine;
    std::vector<Operand> operands;
    Registers numbers;
    std::vector<Received> results;
    std::vector<bool> in_place;  // by operand; empty if none is
    bool sends = false;          // it is the last collective before a wait
  };
  struct Multiply {
    std::vector<Operand> operands;
    std::vector<int> results;
    std::optional<Launch> epilogue;
  };
  struct Read {
    Operand operand;
    shape::Register into;
  };
  struct Test {
    shape::Register condition;
    const ir::Check* check;
  };
  struct Wait {};  // for every collective so far
  /// The elements of an input that a kernel is about to write.
  struct Target {
    Operand view;
    // For a scatter: the loops, and for each dimension an index, or a loop, or neither.
    Registers loops;
    std::vector<std::variant<Operand, int>> indices;
  };
  struct Step {
    size_t evaluated;  // how much of the size program runs before it
    std::variant<Test, Launch, Call, Multiply, Read, Wait> work;
    std::vector<int> dead;  // slots that no later step reads
    std::optional<Target> saves;
  };

  [[nodiscard]] at::Tensor materialize(const Operand& operand, const Frame& frame) const;
  [[nodiscard]] size_t evaluated_by(size_t steps) const {
    return steps == 0 ? evaluated_before_inputs_ : steps_[steps - 1].evaluated;
  }
  [[nodiscard]] std::optional<Miss> run_step(size_t index, Frame& frame) const;
  [[nodiscard]] Region region_of(const Target& target, const Frame& frame) const;
  [[nodiscard]] std::optional<Miss> watch_step(size_t index, Frame& frame) const;
  [[nodiscard]] std::optional<Miss> call(const Step& step, Frame& frame) const;
  void multiply(const Multiply& step, Frame& frame) const;
  [[nodiscard]] Arrival::Fit receive(const Received& into, const at::Tensor& tensor,
                                     Frame& frame) const;

  ir::Graph graph_;
  bool conforms_;
  CompileClock clock_;
  shape::Program sizes_;
  Registers given_;
  Registers reports_;
  std::vector<Received> inputs_;
  size_t evaluated_before_inputs_ = 0;
  std::vector<Step> steps_;
  size_t entry_steps_ = 0;
  /// The first step that writes an input without saving it. No step from there on can miss.
  size_t point_of_no_return_ = 0;
  std::vector<Operand> outputs_;
  std::vector<bool> in_place_;  // by output
  size_t slots_ = 0;
  std::vector<Note> notes_;  // by step
  std::unordered_map<ir::Expr, shape::Register> checked_symbols_;
  mutable std::vector<std::atomic<double>> seconds_;
  mutable std::atomic<uint64_t> runs_ = 0;
  const Step* last_custom_call_ = nullptr;
  int kernels_ = 0;
  int library_calls_ = 0;
};

}  // namespace pliant::runtime
