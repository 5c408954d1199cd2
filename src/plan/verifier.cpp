#include "plan/verifier.h"

namespace pliant::plan {
namespace {

using Role = shape::Program::Role;

struct Fault {
  const char* message;
};

void expect(bool condition, const char* message) {
  if (!condition) throw Fault{message};
}

template <class List>
bool is_within(const List& list, std::integral auto position) {
  return std::cmp_greater_equal(position, 0) && std::cmp_less(position, list.size());
}

/// Goes through a plan as a run would, noting only which registers and slots have values.
class Verifier {
 public:
  explicit Verifier(const Plan& plan) : plan_(plan), slots_(plan.slots, Slot::Empty) {
    for (const Role role : plan.sizes.roles)
      is_known_.push_back(role == Role::Integer || role == Role::Real);
  }

  void enter() {
    expect(plan_.sizes.initial.size() == is_known_.size() &&
               plan_.sizes.is_read.size() == is_known_.size(),
           "the tables of registers differ in length");
    expect(plan_.notes.size() == plan_.steps.size(), "each step needs a note");
    expect(plan_.entry_steps <= plan_.point_of_no_return &&
               plan_.point_of_no_return <= plan_.steps.size(),
           "the point of no return is not among the steps");
    for (const Register given : plan_.given) set(given, Role::Symbol);
    evaluate(plan_.evaluated_before_inputs);
    for (const Constant& constant : plan_.constants) {
      int64_t size = bytes(constant.dtype);
      for (const int64_t extent : constant.sizes) size *= extent;
      expect(constant.bytes && std::cmp_equal(constant.bytes->size(), size),
             "a constant's bytes do not fit its sizes");
      ordered(constant.order, constant.sizes.size());
      fill(constant.slot, Slot::Constant);
    }
    for (const Input& input : plan_.inputs) bind(input.binding, Slot::Input);
  }

  void step(size_t index) {
    const Step& step = plan_.steps[index];
    is_undone_ = step.saves.has_value();
    is_certain_ = index >= plan_.point_of_no_return;
    evaluate(step.evaluated);
    expect(index >= plan_.entry_steps || std::holds_alternative<Test>(step.work),
           "an entry step is no test");
    expect(!is_certain_ || (step.evaluated == plan_.sizes.code.size() &&
                            (std::holds_alternative<Launch>(step.work) ||
                             std::holds_alternative<Product>(step.work))),
           "it can miss after the point of no return");
    if (step.saves) read(*step.saves);
    std::visit([&](const auto& work) { run(work); }, step.work);
    for (const int slot : step.dead) {
      read_slot(slot);
      slots_[slot] = Slot::Freed;
    }
  }

  void finish() {
    evaluate(plan_.sizes.code.size());
    for (const Operand& output : plan_.outputs) {
      read(output);
      expect(slots_[output.slot] != Slot::Constant, "a constant is handed out");
    }
    read(plan_.reports);
  }

 private:
  enum class Slot : uint8_t { Empty, Input, Constant, Own, Freed };

  void read(Register reg) const {
    expect(is_within(is_known_, reg) && is_known_[reg], "a register is read before it has a value");
  }
  void read(const Registers& list) const {
    for (const Register reg : list) read(reg);
  }
  void set(Register reg, Role role) {
    expect(is_within(is_known_, reg) && plan_.sizes.roles[reg] == role && !is_known_[reg],
           "a register cannot be given a value here");
    is_known_[reg] = true;
  }

  void evaluate(size_t end) {
    expect(evaluated_ <= end && end <= plan_.sizes.code.size(), "the size program is out of step");
    for (; evaluated_ < end; ++evaluated_) {
      const auto& [kind, out, a, b, c] = plan_.sizes.code[evaluated_];
      read({a, b, c});
      set(out, Role::Result);
    }
  }

  void read_slot(int slot) const {
    expect(is_within(slots_, slot) && slots_[slot] != Slot::Empty, "a slot is read while empty");
    expect(slots_[slot] != Slot::Freed, "a slot is read after it is freed");
  }
  void fill(int slot, Slot contents = Slot::Own) {
    expect(is_within(slots_, slot) && slots_[slot] == Slot::Empty, "a slot is filled twice");
    slots_[slot] = contents;
  }
  void write_slot(int slot) const {
    expect(slots_[slot] != Slot::Constant, "a constant is written");
    expect(slots_[slot] != Slot::Input || is_undone_ || is_certain_,
           "an input is written with no way to undo it");
  }

  static void ordered(const ir::Order& order, size_t rank) {
    expect(std::ranges::is_permutation(order, ir::contiguous_order(rank)),
           "an order is not a permutation");
  }

  void read(const Operand& operand) const {
    read_slot(operand.slot);
    if (!operand.is_view) return;
    expect(operand.sizes.size() == operand.strides.size(), "a view's strides do not fit its sizes");
    read(operand.sizes);
    read(operand.strides);
    read(operand.offset);
  }

  void read(const Target& target) const {
    read(target.view);
    read(target.loops);
    for (const auto& index : target.indices) {
      if (const auto* operand = std::get_if<Operand>(&index)) read(*operand);
    }
  }

  void bind(const Binding& binding, Slot contents) {
    const size_t rank = binding.sizes.size();
    ordered(binding.order, rank);
    expect(binding.spacing.size() == binding.gaps.size() &&
               (binding.gaps.empty() || binding.gaps.size() == rank),
           "a binding's gaps do not fit its sizes");
    for (const auto* list : {&binding.sizes, &binding.gaps}) {
      for (const auto& [reg, binds] : *list) binds ? set(reg, Role::Symbol) : read(reg);
    }
    if (binding.unit_strides != kNone) set(binding.unit_strides, Role::Symbol);
    fill(binding.slot, contents);
  }

  void run(const Wait& /*wait*/) const {}

  void run(const Test& test) const {
    read(test.condition);
    expect(is_within(plan_.checks, test.check), "there is no such check");
    for (const Check::Symbol& symbol : plan_.checks[test.check].symbols) read(symbol.reg);
  }

  void run(const Read& step) {
    read(step.operand);
    set(step.into, Role::Symbol);
  }

  void run(const LibraryCall& call) {
    expect(call.callee != nullptr, "no callee");
    expect(call.in_place.empty() || call.in_place.size() == call.operands.size(),
           "wrong number of operands");
    for (size_t i = 0; i < call.operands.size(); ++i) {
      read(call.operands[i]);
      expect(call.in_place.empty() || !call.in_place[i] ||
                 slots_[call.operands[i].slot] != Slot::Constant,
             "a constant is written");
    }
    read(call.numbers);
    for (const Binding& result : call.results) bind(result, Slot::Own);
  }

  void run(const Product& product) {
    const bool pools = product.convolution && product.convolution->pools;
    expect(product.operands.size() == product.results.size() + (pools ? 0 : 1),
           "wrong number of operands");
    read(product.sizes);
    for (const Operand& operand : product.operands) read(operand);
    for (const int slot : product.results) fill(slot);
    if (!product.epilogue) return;
    expect(product.epilogue->nests.size() == 1, "an epilogue is one loop");
    run(*product.epilogue);
  }

  void run(const Launch& launch) {
    expect(launch.nests.size() == 1 || (launch.nests.size() > 1 && launch.shared > 0),
           "its loop nests share no loop");
    for (const Launch::Result& result : launch.results) {
      read(result.sizes);
      ordered(result.order, result.sizes.size());
      if (result.takes_over != kNone) {
        read_slot(result.takes_over);
        write_slot(result.takes_over);
      }
      fill(result.slot);
    }
    for (const Launch::Scratch& scratch : launch.scratch) read(scratch.row_elements);
    for (const Launch::LoopNest& nest : launch.nests) run(nest, launch);
  }

  void run(const Launch::LoopNest& nest, const Launch& launch) const {
    using Code = kernel::Instruction::Code;
    expect(nest.extents.size() >= launch.shared && nest.cursors.size() <= kernel::kMaxCursors,
           "a loop nest has too few loops or too many cursors");
    read(nest.extents);
    read(nest.elements);
    read(nest.scalars);
    for (const Launch::Cursor& cursor : nest.cursors) {
      expect(cursor.strides.size() == nest.extents.size(), "a cursor does not fit its loops");
      read(cursor.offset);
      read(cursor.strides);
    }
    for (int position = 0; const kernel::Instruction& instruction : nest.body) {
      for (const int operand : instruction.operands)
        expect(operand >= 0 && operand < position, "an instruction reads a later one");
      ++position;
      if (instruction.code == Code::Scalar)
        expect(is_within(nest.scalars, instruction.slot), "there is no such scalar");
      if (!instruction.has_cursor()) continue;
      expect(is_within(nest.cursors, instruction.slot), "there is no such cursor");
      const Launch::Cursor& cursor = nest.cursors[instruction.slot];
      if (instruction.code == Code::Index || is_within(launch.scratch, cursor.scratch)) continue;
      read_slot(cursor.slot);
      if (instruction.writes()) write_slot(cursor.slot);
    }
  }

  const Plan& plan_;
  std::vector<bool> is_known_;  // by register
  std::vector<Slot> slots_;
  size_t evaluated_ = 0;
  // Of the step at hand.
  bool is_undone_ = false;
  bool is_certain_ = false;
};

}  // namespace

void verify(const Plan& plan) {
  std::string place = "on entry";
  try {
    Verifier verifier(plan);
    verifier.enter();
    for (size_t i = 0; i < plan.steps.size(); ++i) {
      place = "step " + std::to_string(i);
      verifier.step(i);
    }
    place = "at the end";
    verifier.finish();
  } catch (const Fault& fault) {
    throw std::logic_error("a malformed plan, " + place + ": " + fault.message);
  }
}

}  // namespace pliant::plan
