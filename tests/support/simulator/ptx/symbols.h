#pragma once

#include <unordered_map>

#include "support/simulator/ptx/outline.h"

namespace pliant::simulator::ptx {

/// What names stand for in one kernel. It gives the kernel its registers, variables and constants.
class Symbols {
 public:
  Symbols(const Outline& outline, Kernel& kernel) : outline_(outline), kernel_(kernel) {}

  /// A function's scope hides the caller's. Closing one frees its registers and local memory.
  void open(bool is_function);
  void close();

  /// `count` is N for `name<N>`, and zero for a single register.
  void declare_registers(const Cursor& in, Type type, std::string_view name, Operand count);
  void declare(const Cursor& in, const Declaration& declared, bool is_kernel_parameter = false);
  void alias(const Cursor& in, std::string_view name, Operand operand);

  /// A register, or the address of a variable.
  Operand find(const Cursor& in, std::string_view name);
  Operand constant(uint64_t bits);
  /// The width of a declared register, and zero for any other operand.
  [[nodiscard]] int width(Operand operand) const { return operand > kSink ? widths_[operand] : 0; }

 private:
  struct Symbol {
    Operand first;
    Operand count;
  };
  struct Scope {
    bool is_function;
    Operand registers;
    size_t thread_bytes;
    std::unordered_map<std::string_view, Symbol> names;
  };

  void add(const Cursor& in, std::string_view name, Symbol symbol);
  Operand place(const Declaration& declared, bool is_kernel_parameter);

  const Outline& outline_;
  Kernel& kernel_;
  std::vector<Scope> scopes_;
  std::vector<int> widths_;
  std::unordered_map<uint64_t, Operand> constants_;
  // By where the name is in the text, so that each call of a function finds the same variable.
  std::unordered_map<const void*, Operand> statics_;
};

}  // namespace pliant::simulator::ptx
