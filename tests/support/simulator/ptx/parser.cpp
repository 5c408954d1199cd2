#include "support/simulator/ptx/parser.h"

#include <algorithm>
#include <set>

#include "support/simulator/ptx/fault.h"
#include "support/simulator/ptx/statement.h"
#include "support/simulator/ptx/symbols.h"

namespace pliant::simulator::ptx {
namespace {

constexpr uint64_t kMostRegisters = 1 << 20;

/// Reads the body of a kernel, and that of a function at each call of it.
class Reader {
 public:
  Reader(const Outline& outline, Kernel& kernel, std::set<const Function*>& seen)
      : outline_(outline), kernel_(kernel), seen_(seen), symbols_(outline, kernel) {}

  void read_root(const Function& function) {
    symbols_.open(true);
    for (const Declaration& declared : function.parameters)
      symbols_.declare(*function.body, declared, function.is_entry);
    for (const Declaration& declared : function.results) symbols_.declare(*function.body, declared);
    read_function(function);
    kernel_.code.push_back({.flow = Flow::Exit, .line = function.body->line()});
  }

 private:
  /// Where a function's labels are, and its branches. A return goes to the label with no name.
  struct Jumps {
    std::unordered_map<std::string_view, uint32_t> labels;
    std::vector<std::pair<size_t, std::string_view>> branches;
  };

  void read_function(const Function& function) {
    Cursor in = *function.body;
    if (std::ranges::count(callers_, &function) != 0) in.refuse("recursion is not simulated");
    callers_.push_back(&function);
    seen_.insert(&function);
    Jumps jumps;
    read_block(in, jumps);
    jumps.labels[""] = kernel_.code.size();
    for (const auto& [at, label] : jumps.branches) {
      const auto found = jumps.labels.find(label);
      if (found == jumps.labels.end())
        refuse(kernel_.code[at].line, "unknown label " + std::string(label));
      kernel_.code[at].target = found->second;
    }
    callers_.pop_back();
  }

  void read_block(Cursor& in, Jumps& jumps) {
    in.expect("{");
    symbols_.open(false);
    while (!in.take("}")) {
      if (in.peek() == "{") {
        read_block(in, jumps);
      } else if (Cursor after = in; after.next(), after.take(":")) {
        if (!jumps.labels.emplace(in.name(), kernel_.code.size()).second)
          in.refuse("the label is defined twice");
        in = after;
      } else {
        read_statement(in, jumps);
        in.expect(";");
      }
    }
    symbols_.close();
  }

  void read_statement(Cursor& in, Jumps& jumps) {
    if (in.take(".reg")) {
      read_registers(in);
    } else if (in.take(".pragma")) {
      in.expect("\"nounroll\"");
    } else if (is_at_declaration(in)) {
      symbols_.declare(in, read_declaration(in));
    } else if (in.take("call.uni") || in.take("call")) {
      read_call(in);
    } else {
      kernel_.code.push_back(read_instruction(in, jumps));
    }
  }

  void read_registers(Cursor& in) {
    const Type type = read_type(in);
    do {
      const std::string_view name = in.name();
      uint64_t count = 0;
      if (in.take("<")) {
        count = in.number();
        if (count == 0 || count > kMostRegisters) in.refuse("a bad number of registers");
        in.expect(">");
      }
      symbols_.declare_registers(in, type, name, static_cast<Operand>(count));
    } while (in.take(","));
  }

  // The callee's parameters become other names for the caller's.
  void read_call(Cursor& in) {
    const auto read_list = [&] {
      std::vector<Operand> list;
      in.expect("(");
      while (!in.take(")")) {
        if (!list.empty()) in.expect(",");
        list.push_back(symbols_.find(in, in.name()));
      }
      return list;
    };
    std::vector<Operand> results;
    if (in.peek() == "(") {
      results = read_list();
      in.expect(",");
    }
    const std::string_view name = in.name();
    const std::vector<Operand> arguments = in.take(",") ? read_list() : std::vector<Operand>();

    const auto found = outline_.functions.find(name);
    if (found == outline_.functions.end() || !found->second.body || found->second.is_entry)
      in.refuse("unresolved function " + std::string(name));
    const Function& callee = found->second;
    if (results.size() != callee.results.size() || arguments.size() != callee.parameters.size())
      in.refuse("the call does not match " + std::string(name));
    symbols_.open(true);
    for (size_t i = 0; i < results.size(); ++i)
      symbols_.alias(in, callee.results[i].name, results[i]);
    for (size_t i = 0; i < arguments.size(); ++i)
      symbols_.alias(in, callee.parameters[i].name, arguments[i]);
    read_function(callee);
    symbols_.close();
  }

  Instruction read_instruction(Cursor& in, Jumps& jumps) {
    Instruction instruction{.line = in.line()};
    if (in.take("@")) {
      instruction.is_guarded = true;
      instruction.is_guard_negated = in.take("!");
      instruction.guard = symbols_.find(in, in.name());
    }
    const std::string_view word = in.name();
    if (word == "bra" || word == "bra.uni" || word == "ret") {
      instruction.flow = Flow::Branch;
      jumps.branches.emplace_back(kernel_.code.size(), word == "ret" ? "" : in.name());
    } else if (word == "exit") {
      instruction.flow = Flow::Exit;
    } else if ((word == "bar.sync" || word == "barrier.sync") && !instruction.is_guarded) {
      in.expect("0");
      instruction.flow = Flow::Barrier;
      kernel_.has_barrier = true;
    } else {
      std::vector<Argument> arguments;
      while (in.peek() != ";") {
        if (!arguments.empty()) in.expect(",");
        arguments.push_back(read_argument(in));
      }
      Statement(word, std::move(arguments), instruction).decode();
    }
    return instruction;
  }

  Operand read_operand(Cursor& in) {
    return in.is_at_number() ? symbols_.constant(in.number()) : symbols_.find(in, in.name());
  }

  Argument read_argument(Cursor& in) {
    Argument argument;
    if (in.take("{")) {
      argument.form = Argument::Form::Vector;
      do argument.operands.push_back(read_operand(in));
      while (in.take(","));
      in.expect("}");
    } else if (in.take("[")) {
      argument.form = Argument::Form::Address;
      argument.operands = {read_operand(in)};
      if (in.take("+")) argument.offset = in.number();
      in.expect("]");
    } else {
      argument.operands = {read_operand(in)};
      if (in.take("|")) {
        argument.form = Argument::Form::Both;
        argument.operands.push_back(read_operand(in));
      }
    }
    argument.width = symbols_.width(argument.operands[0]);
    return argument;
  }

  const Outline& outline_;
  Kernel& kernel_;
  std::set<const Function*>& seen_;
  Symbols symbols_;
  std::vector<const Function*> callers_;
};

/// A register that has been written since the last label cannot show its first value.
std::vector<Operand> find_unset(const Kernel& kernel) {
  std::vector<bool> is_target(kernel.code.size());
  for (const Instruction& instruction : kernel.code)
    if (instruction.flow == Flow::Branch) is_target[instruction.target] = true;

  std::set<Operand> unset;
  std::vector<int> written_in(kernel.registers, -1);
  int stretch = 0;
  const auto read = [&](Operand operand) {
    if (operand >= kSink && written_in[operand] != stretch) unset.insert(operand);
  };
  for (size_t at = 0; at < kernel.code.size(); ++at) {
    const Instruction& instruction = kernel.code[at];
    if (is_target[at]) ++stretch;
    std::for_each_n(instruction.in.begin(), instruction.inputs, read);
    if (instruction.is_guarded) {
      read(instruction.guard);
    } else {
      for (int i = 0; i < instruction.outputs; ++i) written_in[instruction.out[i]] = stretch;
    }
  }
  return {unset.begin(), unset.end()};
}

/// LLVM starts a loop around atom.cas with a plain load, which is no race: a stale value only costs
/// another turn.
void mark_guesses(std::vector<Instruction>& code) {
  for (auto swap = code.rbegin(); swap != code.rend(); ++swap) {
    if (swap->access != Access::Swap) continue;
    const auto load = std::find_if(swap + 1, code.rend(), [&](const Instruction& other) {
      return other.access != Access::None && other.in[0] == swap->in[0] &&
             other.offset == swap->offset;
    });
    if (load != code.rend() && load->access == Access::Read) load->access = Access::Guess;
  }
}

}  // namespace

std::vector<Kernel> parse(std::string_view text) {
  const auto kept = std::make_shared<const std::string>(text);
  const std::vector<Token> tokens = tokenize(*kept);
  const Outline outline = read_outline(Cursor(tokens.data()));

  std::vector<Kernel> kernels;
  std::set<const Function*> seen;
  for (const auto& [name, function] : outline.functions) {
    if (!function.is_entry) continue;
    Kernel& kernel = kernels.emplace_back();
    kernel.name = name;
    kernel.text = kept;
    kernel.parameters = function.parameters.size();
    kernel.most_threads = function.most_threads;
    kernel.required_block = function.required_block;
    Reader(outline, kernel, seen).read_root(function);
    if (kernel.parameter_bytes > kMostParameterBytes)
      function.body->refuse("the parameters take over 4096 bytes");
    if (kernel.shared_bytes > kMostSharedBytes)
      function.body->refuse("shared memory takes over 48 KiB");
    kernel.unset = find_unset(kernel);
    mark_guesses(kernel.code);
  }
  for (const auto& [name, function] : outline.functions) {
    Kernel unused;
    if (function.body && !seen.contains(&function))
      Reader(outline, unused, seen).read_root(function);
  }
  return kernels;
}

}  // namespace pliant::simulator::ptx
