#include "support/simulator/ptx/statement.h"

#include <algorithm>

#include "support/simulator/ptx/fault.h"

namespace pliant::simulator::ptx {

Statement::Statement(std::string_view word, std::vector<Argument> arguments,
                     Instruction& instruction)
    : word_(word),
      opcode_(word.substr(0, word.find('.'))),
      modifiers_(word.substr(opcode_.size())),
      arguments_(std::move(arguments)),
      instruction_(instruction) {}

void Statement::decode() {
  for (const auto decoder : {decode_move, decode_access, decode_conversion, decode_comparison,
                             decode_bits, decode_integer, decode_real}) {
    if (instruction_.run == nullptr) decoder(*this);
  }
  require(instruction_.run != nullptr && modifiers_.empty() && taken_ == arguments_.size());
}

void Statement::require(bool condition) const {
  if (!condition)
    refuse(instruction_.line, "unknown instruction, or bad operands: " + std::string(word_));
}

const Argument& Statement::argument(size_t index) const {
  require(index < arguments_.size());
  return arguments_[index];
}

std::string_view Statement::next_modifier() const {
  return modifiers_.empty() ? "" : modifiers_.substr(1, modifiers_.find('.', 1) - 1);
}

std::optional<Type> Statement::last_type() const {
  return find_type(word_.substr(word_.rfind('.') + 1));
}

bool Statement::take(std::string_view modifier) {
  if (modifiers_.empty() || next_modifier() != modifier) return false;
  modifiers_.remove_prefix(modifier.size() + 1);
  return true;
}

std::optional<int> Statement::take_any(std::initializer_list<std::string_view> modifiers) {
  const auto* found = std::ranges::find(modifiers, next_modifier());
  if (found == modifiers.end()) return std::nullopt;
  take(*found);
  return found - modifiers.begin();
}

int Statement::take_one(std::initializer_list<std::string_view> modifiers) {
  const auto place = take_any(modifiers);
  require(place.has_value());
  return *place;
}

Type Statement::take_type() {
  const auto type = find_type(next_modifier());
  require(type.has_value());
  take(next_modifier());
  return *type;
}

Type Statement::take_type(std::initializer_list<Type> allowed) {
  instruction_.type = take_type();
  require(std::ranges::count(allowed, instruction_.type) != 0);
  return instruction_.type;
}

const Argument& Statement::take_argument(Argument::Form form, size_t count) {
  const Argument& taken = argument(taken_++);
  require(taken.form == form && taken.operands.size() == count);
  return taken;
}

void Statement::take_output(size_t count, Argument::Form many) {
  for (const Operand operand :
       take_argument(count == 1 ? Argument::Form::Plain : many, count).operands) {
    require(operand >= kSink);
    instruction_.out.at(instruction_.outputs++) = operand;
  }
}

void Statement::take_input(size_t count) {
  for (const Operand operand :
       take_argument(count == 1 ? Argument::Form::Plain : Argument::Form::Vector, count).operands) {
    require(operand != kSink);
    instruction_.in.at(instruction_.inputs++) = operand;
  }
}

void Statement::take_address() {
  const Argument& address = take_argument(Argument::Form::Address, 1);
  instruction_.in.at(instruction_.inputs++) = address.operands[0];
  instruction_.offset = address.offset;
}

void Statement::bind(Handler handler, size_t inputs) {
  instruction_.run = handler;
  take_output();
  for (size_t i = 0; i < inputs; ++i) take_input();
}

}  // namespace pliant::simulator::ptx
