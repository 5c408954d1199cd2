#include "runtime/branches.h"

namespace pliant::runtime {

Branches::Branches(const CompiledGraph& compiled) {
  for (size_t i = 0; i < compiled.graph.checks.size(); ++i) {
    const ir::Expr condition = compiled.graph.checks[i].condition;
    const plan::Check& check = compiled.executor.plan().checks[i];
    if (check.kind != ir::Check::Kind::Branch || is_known_on_entry(condition)) continue;
    Branch& branch = branches_.emplace_back(Branch{&check});
    shape::ProgramBuilder program(branch.program);
    for_each_symbol(condition, [&](ir::Expr e) {
      const plan::Check::Symbol& symbol = check.symbols[branch.operands.size()];
      branch.operands.push_back(
          {std::hash<std::string>()(symbol.name), symbol.reg, program.bind(e)});
      if (const auto* computed =
              std::get_if<shape::Computed>(&compiled.graph.scope->symbol(e).origin))
        branch.last_producer = std::max(branch.last_producer, computed->producer);
    });
    branch.condition = program.add(condition);
  }
}

bool Branches::learn(const Miss& miss, const Frame& frame, Findings& findings) const {
  const auto failed = std::ranges::find(branches_, miss.check, &Branch::check);
  if (failed == branches_.end()) return miss.cause == Miss::Cause::Result;
  for (const Branch& branch : branches_) {
    if (branch.last_producer > failed->last_producer) continue;
    for (const Operand& operand : branch.operands)
      findings[operand.name] = frame.registers[operand.in_plan];
  }
  return true;
}

bool Branches::are_ruled_out_by(const Findings& findings) const {
  c10::SmallVector<int64_t, 16> registers;
  return std::ranges::any_of(branches_, [&](const Branch& branch) {
    registers.assign(branch.program.initial.begin(), branch.program.initial.end());
    for (const Operand& operand : branch.operands) {
      const auto found = findings.find(operand.name);
      if (found == findings.end()) return false;
      registers[operand.in_branch] = found->second;
    }
    return branch.program.run(registers.data(), 0, branch.program.code.size()) &&
           registers[branch.condition] == 0;
  });
}

}  // namespace pliant::runtime
