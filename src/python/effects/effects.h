// How to rebuild, after each call, the objects that the captured one made and the changes it left.
#pragma once

#include "python/effects/user_backwards.h"
#include "runtime/executable.h"

namespace pliant::python {

class Effects {
 public:
  struct Step {
    enum class Kind : uint8_t {
      // These yield an object.
      Constant,
      Source,
      Tensor,  // of the class in the constant, if there is one
      Number,
      Tuple,
      FrozenSet,
      Set,  // a copy of the constant
      Method,
      Blank,     // an instance of a class, made without running its code
      Function,  // of the code and the globals
      Cell,
      Attributes,
      // These change their first operand.
      Extend,
      Remove,
      Splice,  // from `index` on, as many as the constant says
      SetField,
      Increment,
      SetContext,
      Call,
      CallIf,
      Bind,  // to user backward `index`
    };
    Kind kind;
    Py_ssize_t index = 0;
    object constant;
    std::vector<int> operands;  // earlier steps
  };
  /// Something that a call leaves behind, besides its result.
  struct Lasting {
    int step;
    std::string where;
  };

  Effects() = default;
  /// Reads the objects as they are now, so the capture must not have been rolled back yet.
  Effects(PythonState& state, handle result,
          const std::vector<UserBackwards::State>& user_backwards);

  /// What the plan must produce. It lets go of them.
  Tensors take_tensors() { return std::move(tensors_); }
  std::vector<capture::Expr> take_numbers() { return std::move(numbers_); }
  /// Says where each of those tensors will be: among the plan's results, or at a source.
  void locate_tensors(const std::vector<size_t>& positions,
                      const std::vector<runtime::OutputSpec>& output_specs,
                      const InputSources& inputs);

  /// The sources that `replay` reads, which the caller must keep alive while the plan runs.
  [[nodiscard]] const std::vector<int>& sources() const { return sources_; }
  /// Whether it takes anything out of a container from outside.
  [[nodiscard]] bool removes_items() const;
  [[nodiscard]] object replay(const Values& values, runtime::Results& results) const;

  [[nodiscard]] const std::vector<Step>& steps() const { return steps_; }
  [[nodiscard]] int result() const { return result_; }
  [[nodiscard]] const std::vector<Lasting>& lasting() const { return lasting_; }

 private:
  class Writer;

  std::vector<Step> steps_;
  int result_ = 0;
  std::vector<Lasting> lasting_;
  std::vector<int> sources_;
  Tensors tensors_;
  std::vector<capture::Expr> numbers_;
  std::vector<shape::Type> number_types_;
};

}  // namespace pliant::python
