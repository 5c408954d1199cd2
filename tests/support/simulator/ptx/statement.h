// From the words of an instruction to its handler and operands.
#pragma once

#include <initializer_list>
#include <string_view>
#include <utility>

#include "support/simulator/ptx/warp.h"

namespace pliant::simulator::ptx {

struct Argument {
  enum class Form : uint8_t { Plain, Vector, Address, Both };  // a, {a, b}, [a+4] and a|b

  Form form = Form::Plain;
  std::vector<Operand> operands;
  uint64_t offset = 0;
  int width = 0;  // of the first operand, if that is a register
};

/// A decoder takes the modifiers and the arguments in order. If any is left, the text is refused.
class Statement {
 public:
  Statement(std::string_view word, std::vector<Argument> arguments, Instruction& instruction);

  void decode();

  [[nodiscard]] bool is(std::string_view opcode) const { return opcode_ == opcode; }
  [[nodiscard]] Instruction& instruction() const { return instruction_; }
  [[nodiscard]] const Argument& argument(size_t index) const;
  [[nodiscard]] std::string_view next_modifier() const;
  [[nodiscard]] std::optional<Type> last_type() const;

  bool take(std::string_view modifier);
  /// The place in the list of the modifier that it took.
  std::optional<int> take_any(std::initializer_list<std::string_view> modifiers);
  int take_one(std::initializer_list<std::string_view> modifiers);
  Type take_type();
  Type take_type(std::initializer_list<Type> allowed);

  void take_output(size_t count = 1, Argument::Form many = Argument::Form::Vector);
  void take_input(size_t count = 1);
  void take_address();

  /// One output and some inputs.
  void bind(Handler handler, size_t inputs);
  /// The same for a lambda without captures, which is given one lane at a time.
  template <typename F>
  void lanewise(F /*unused*/) {
    bind_call(&F::operator());
  }

  void require(bool condition) const;

 private:
  template <typename F, typename Result, typename... In>
  void bind_call(Result (F::* /*unused*/)(In...) const) {
    const auto run = [](const Instruction& i, Warp& warp, Mask mask) {
      warp.map<sizeof...(In)>(i, mask,
                              [](auto... bits) { return to_bits(F()(from_bits<In>(bits)...)); });
    };
    bind(run, sizeof...(In));
  }

  const Argument& take_argument(Argument::Form form, size_t count);

  std::string_view word_;
  std::string_view opcode_;
  std::string_view modifiers_;  // those that are left, each after its dot
  std::vector<Argument> arguments_;
  size_t taken_ = 0;
  Instruction& instruction_;
};

// Each leaves the statement as it is unless the instruction is one of its own.
void decode_move(Statement& s);
void decode_access(Statement& s);
void decode_conversion(Statement& s);
void decode_comparison(Statement& s);
void decode_bits(Statement& s);
void decode_integer(Statement& s);
void decode_real(Statement& s);

}  // namespace pliant::simulator::ptx
