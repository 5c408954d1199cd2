#include "runtime/branches.h"

namespace pliant::runtime {

Branches::Branches(const Plan& plan) : plan_(&plan) {
  for (const ir::Check& check : plan.graph().checks) {
    if (check.kind != ir::Check::Kind::Branch || is_known_on_entry(check.condition)) continue;
    Branch& branch = branches_.emplace_back(Branch{&check});
    for_each_symbol(check.condition, [&](ir::Expr e) {
      const shape::Symbol& symbol = plan.graph().scope->symbol(e);
      branch.operands.push_back({e, std::hash<std::string>()(symbol.name), branch.program.bind(e)});
      if (const auto* computed = std::get_if<shape::Computed>(&symbol.origin))
        branch.last_producer = std::max(branch.last_producer, computed->producer);
    });
    branch.condition = branch.program.add(check.condition);
  }
}

bool Branches::learn(const Miss& miss, const Frame& frame, Findings& findings) const {
  const auto failed = std::ranges::find(branches_, miss.check, &Branch::check);
  if (failed == branches_.end()) return miss.cause == Miss::Cause::Result;
  for (const Branch& branch : branches_) {
    if (branch.last_producer > failed->last_producer) continue;
    for (const Operand& operand : branch.operands)
      findings[operand.name] = plan_->value_of(operand.symbol, frame).hint();
  }
  return true;
}

bool Branches::are_ruled_out_by(const Findings& findings) const {
  c10::SmallVector<int64_t, 16> registers;
  return std::ranges::any_of(branches_, [&](const Branch& branch) {
    registers.assign(branch.program.initial().begin(), branch.program.initial().end());
    for (const Operand& operand : branch.operands) {
      const auto found = findings.find(operand.name);
      if (found == findings.end()) return false;
      registers[operand.place] = found->second;
    }
    return branch.program.run(registers.data(), 0, branch.program.size()) &&
           registers[branch.condition] == 0;
  });
}

}  // namespace pliant::runtime
