#include "jit/emit.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/Module.h>

#include <algorithm>

namespace pliant::jit {
namespace {

using kernel::Instruction;
using kernel::Stride;
using llvm::Value;
using Code = Instruction::Code;

/// How often an instruction's value changes, and so where it is computed.
enum class Level : uint8_t { Call, Row, Element };

/// A short reduction waits on its accumulator, and a polynomial on its last term. Two vectors at a
/// time keep two chains going.
unsigned choose_lanes(const kernel::Body& body, const Target& target) {
  constexpr int kShortReduction = 8;
  constexpr size_t kShortBody = 24;
  const auto is_polynomial = [](const Instruction& step) {
    using enum ir::PointOp;
    return step.dtype == ir::DType::F32 && (step.op == Exp || step.op == Erf || step.op == Tanh);
  };
  const bool waits =
      (std::ranges::any_of(body, &Instruction::reduces) && kernel::cost(body) <= kShortReduction) ||
      (std::ranges::any_of(body, is_polynomial) && body.size() <= kShortBody);
  return target.vector_bits / 32 * (waits ? 2 : 1);
}

class Emitter {
 public:
  Emitter(llvm::Function& function, const kernel::Body& body, kernel::Variant variant,
          const Target& target)
      : function_(function),
        body_(body),
        variant_(variant),
        b_(function.getContext()),
        lanes_(choose_lanes(body, target)),
        ops_(b_, target, lanes_),
        values_(body.size()),
        cursors_(body.size()) {
    for (const Instruction& step : body) levels_.push_back(level_of(step));
  }

  void emit() {
    b_.SetInsertPoint(block("entry"));
    emit_level(Level::Call);
    llvm::BasicBlock* entry = b_.GetInsertBlock();
    llvm::BasicBlock* rows = block("row");
    b_.CreateBr(rows);
    b_.SetInsertPoint(rows);
    llvm::PHINode* row = b_.CreatePHI(b_.getInt64Ty(), 2);
    row->addIncoming(b_.getInt64(0), entry);
    emit_row(row);
    Value* next = b_.CreateAdd(row, b_.getInt64(1));
    row->addIncoming(next, b_.GetInsertBlock());
    llvm::BasicBlock* done = block("done");
    b_.CreateCondBr(b_.CreateICmpSLT(next, argument(kRows)), rows, done);
    b_.SetInsertPoint(done);
    b_.CreateRetVoid();
  }

 private:
  enum Argument : uint8_t { kCursors, kRowSteps, kColumnSteps, kScalars, kRows, kColumns };

  [[nodiscard]] Value* argument(Argument which) const { return function_.getArg(which); }
  llvm::BasicBlock* block(const char* name) {
    return llvm::BasicBlock::Create(b_.getContext(), name, &function_);
  }
  Value* splat(Value* scalar) { return b_.CreateVectorSplat(lanes_, scalar); }
  Value* lane_numbers(llvm::Type* type) { return b_.CreateStepVector(ops_.vector_of(type)); }

  Value* element(Argument array, int slot, llvm::Type* type) {
    return b_.CreateLoad(type, b_.CreateConstGEP1_64(b_.getInt64Ty(), argument(array), slot));
  }

  [[nodiscard]] Level level_of(const Instruction& step) const {
    if (step.writes()) return Level::Element;
    Level level = Level::Call;
    if (step.has_cursor())
      level = variant_[step.slot] == Stride::Still ? Level::Row : Level::Element;
    for (const int operand : step.operands) level = std::max(level, levels_[operand]);
    return level;
  }

  /// Whether an instruction reduces along the row, in a register.
  [[nodiscard]] bool reduces_row(size_t i) const {
    return body_[i].reduces() && variant_[body_[i].slot] == Stride::Still;
  }

  void emit_row(Value* row) {
    std::vector<size_t> totals;
    for (size_t i = 0; i < body_.size(); ++i) {
      const Instruction& step = body_[i];
      if (!step.has_cursor()) continue;
      Value* advance = b_.CreateMul(row, element(kRowSteps, step.slot, b_.getInt64Ty()));
      cursors_[i] = b_.CreatePtrAdd(element(kCursors, step.slot, b_.getPtrTy()), advance);
      if (!reduces_row(i)) continue;
      totals.push_back(i);
      values_[i] = identity(step);
    }
    column_ = b_.getInt64(0);
    mask_ = nullptr;
    emit_level(Level::Row);

    Value* whole = b_.CreateAnd(argument(kColumns), -static_cast<uint64_t>(lanes_));
    optionally(b_.CreateIsNotNull(whole), totals, [&] { emit_vector_loop(whole, totals); });
    optionally(b_.CreateICmpNE(whole, argument(kColumns)), totals, [&] {
      column_ = whole;
      Value* left = b_.CreateTrunc(b_.CreateSub(argument(kColumns), whole), b_.getInt32Ty());
      mask_ = b_.CreateICmpSLT(lane_numbers(b_.getInt32Ty()), splat(left));
      emit_level(Level::Element);
    });
    for (const size_t i : totals) finish_reduction(i);
  }

  /// Emits `action` under a condition, carrying the running totals around it.
  void optionally(Value* condition, const std::vector<size_t>& totals,
                  const std::function<void()>& action) {
    llvm::BasicBlock* before = b_.GetInsertBlock();
    llvm::BasicBlock* taken = block("taken");
    llvm::BasicBlock* after = block("after");
    b_.CreateCondBr(condition, taken, after);
    const std::vector<Value*> old = values_;
    b_.SetInsertPoint(taken);
    action();
    taken = b_.GetInsertBlock();
    b_.CreateBr(after);
    b_.SetInsertPoint(after);
    for (const size_t i : totals) {
      llvm::PHINode* total = b_.CreatePHI(old[i]->getType(), 2);
      total->addIncoming(old[i], before);
      total->addIncoming(values_[i], taken);
      values_[i] = total;
    }
  }

  void emit_vector_loop(Value* end, const std::vector<size_t>& totals) {
    llvm::BasicBlock* before = b_.GetInsertBlock();
    llvm::BasicBlock* loop = block("columns");
    b_.CreateBr(loop);
    b_.SetInsertPoint(loop);
    const auto carry = [&](Value*& value) {
      llvm::PHINode* phi = b_.CreatePHI(value->getType(), 2);
      phi->addIncoming(std::exchange(value, phi), before);
      return phi;
    };
    llvm::PHINode* column = carry(column_);
    std::vector<llvm::PHINode*> carried;
    carried.reserve(totals.size());
    for (const size_t i : totals) carried.push_back(carry(values_[i]));
    emit_level(Level::Element);
    llvm::BasicBlock* last = b_.GetInsertBlock();
    for (size_t k = 0; k < totals.size(); ++k) carried[k]->addIncoming(values_[totals[k]], last);
    Value* next = b_.CreateAdd(column, b_.getInt64(lanes_));
    column->addIncoming(next, last);
    llvm::BasicBlock* after = block("after");
    b_.CreateCondBr(b_.CreateICmpNE(next, end), loop, after);
    b_.SetInsertPoint(after);
  }

  Value* identity(const Instruction& step) {
    Value* bits = b_.getIntN(8 * bytes(step.dtype), kernel::identity(step.op, step.dtype));
    return splat(b_.CreateBitCast(bits, ops_.memory_type(step.dtype)));
  }

  Value* combine(const Instruction& step, Value* a, Value* b) {
    return ops_.apply(step.op, step.dtype, step.dtype, {a, b});
  }

  void finish_reduction(size_t i) {
    const Instruction& step = body_[i];
    Value* total = values_[i];
    for (unsigned half = lanes_ / 2; half > 0; half /= 2) {
      total = combine(step, b_.CreateShuffleVector(total, llvm::createSequentialMask(0, half, 0)),
                      b_.CreateShuffleVector(total, llvm::createSequentialMask(half, half, 0)));
    }
    Value* before = b_.CreateLoad(ops_.memory_type(step.dtype), cursors_[i]);
    b_.CreateStore(combine(step, before, b_.CreateExtractElement(total, uint64_t{0})), cursors_[i]);
  }

  void emit_level(Level level) {
    for (size_t i = 0; i < body_.size(); ++i) {
      if (levels_[i] == level) values_[i] = emit_instruction(i);
    }
  }

  Value* emit_instruction(size_t i) {
    const Instruction& step = body_[i];
    std::vector<Value*> in;
    in.reserve(step.operands.size());
    for (const int operand : step.operands) in.push_back(values_[operand]);
    switch (step.code) {
      case Code::Scalar: return splat(element(kScalars, step.slot, ops_.memory_type(step.dtype)));
      case Code::Apply:
        return ops_.apply(step.op, body_[step.operands.back()].dtype, step.dtype, in);
      case Code::Index:
        return b_.CreateAdd(splat(b_.CreatePtrToInt(cursors_[i], b_.getInt64Ty())),
                            offsets(step, 1));
      case Code::Load: return load(i);
      case Code::Store: return store(i, in[0]);
      case Code::Accumulate:
        if (step.index() >= 0 && lanes_may_collide(step)) return accumulate_by_lane(i, in[0]);
        if (!reduces_row(i)) return store(i, combine(step, load(i), in[0]));
        return combine(step, values_[i],
                       mask_ != nullptr ? b_.CreateSelect(mask_, in[0], identity(step)) : in[0]);
    }
    return nullptr;
  }

  /// The distance of each lane from the start of the row.
  Value* offsets(const Instruction& step, int64_t unit) {
    const Stride kind = variant_[step.slot];
    if (kind == Stride::Still) return splat(b_.getInt64(0));
    Value* stride = kind == Stride::Unit ? b_.getInt64(unit)
                                         : element(kColumnSteps, step.slot, b_.getInt64Ty());
    return b_.CreateAdd(splat(b_.CreateMul(column_, stride)),
                        b_.CreateMul(lane_numbers(b_.getInt64Ty()), splat(stride)));
  }

  [[nodiscard]] bool index_varies(const Instruction& step) const {
    return step.index() >= 0 && levels_[step.index()] == Level::Element;
  }

  [[nodiscard]] bool lanes_may_collide(const Instruction& step) const {
    return index_varies(step) || variant_[step.slot] == Stride::Still;
  }

  [[nodiscard]] Stride step_of(const Instruction& step) const {
    return index_varies(step) ? Stride::Strided : variant_[step.slot];
  }

  /// Where the row starts. An index that is the same all along the row only moves that.
  Value* start_of(size_t i) {
    const Instruction& step = body_[i];
    if (step.index() < 0) return cursors_[i];
    Value* index = values_[step.index()];
    return b_.CreateGEP(ops_.memory_type(step.dtype), cursors_[i],
                        index_varies(step) ? index : b_.CreateExtractElement(index, uint64_t{0}));
  }

  Value* addresses(size_t i) {
    return b_.CreatePtrAdd(start_of(i), offsets(body_[i], bytes(body_[i].dtype)));
  }

  /// Whether all lanes are in the row, and evenly spaced. Moving them one by one is then quicker
  /// than a gather or a scatter, whose addresses must be worked out in vectors.
  [[nodiscard]] bool goes_by_lane(const Instruction& step) const {
    return mask_ == nullptr && variant_[step.slot] == Stride::Strided && !index_varies(step);
  }

  void for_each_lane(size_t i, const std::function<void(unsigned, Value*)>& visit) {
    Value* stride = element(kColumnSteps, body_[i].slot, b_.getInt64Ty());
    Value* address = b_.CreatePtrAdd(start_of(i), b_.CreateMul(column_, stride));
    for (unsigned lane = 0; lane < lanes_; ++lane) {
      // Frozen, or LLVM would keep each multiple of the stride in a register of its own.
      visit(lane, std::exchange(address, b_.CreateFreeze(b_.CreatePtrAdd(address, stride))));
    }
  }

  Value* load(size_t i) {
    const Instruction& step = body_[i];
    llvm::Type* scalar = ops_.memory_type(step.dtype);
    llvm::VectorType* vector = ops_.vector_of(scalar);
    const llvm::Align align(bytes(step.dtype));
    Value* zeros = llvm::Constant::getNullValue(vector);
    Value* loaded = nullptr;
    if (step_of(step) == Stride::Still) {
      loaded = splat(b_.CreateLoad(scalar, start_of(i)));
    } else if (goes_by_lane(step)) {
      loaded = zeros;
      for_each_lane(i, [&](unsigned lane, Value* address) {
        loaded = b_.CreateInsertElement(loaded, b_.CreateLoad(scalar, address), lane);
      });
    } else if (step_of(step) == Stride::Strided) {
      loaded = b_.CreateMaskedGather(vector, addresses(i), align, mask_, zeros);
    } else if (mask_ != nullptr) {
      loaded = b_.CreateMaskedLoad(vector, b_.CreateGEP(scalar, start_of(i), column_), align, mask_,
                                   zeros);
    } else {
      loaded = b_.CreateAlignedLoad(vector, b_.CreateGEP(scalar, start_of(i), column_), align);
    }
    return ops_.from_memory(loaded, step.dtype);
  }

  Value* store(size_t i, Value* value) {
    const Instruction& step = body_[i];
    const llvm::Align align(bytes(step.dtype));
    value = ops_.to_memory(value, step.dtype);
    if (goes_by_lane(step)) {
      for_each_lane(i, [&](unsigned lane, Value* address) {
        b_.CreateStore(b_.CreateExtractElement(value, lane), address);
      });
      return nullptr;
    }
    if (step_of(step) != Stride::Unit)
      return b_.CreateMaskedScatter(value, addresses(i), align, mask_);
    Value* address = b_.CreateGEP(ops_.memory_type(step.dtype), start_of(i), column_);
    if (mask_ != nullptr) return b_.CreateMaskedStore(value, address, align, mask_);
    return b_.CreateAlignedStore(value, address, align);
  }

  Value* accumulate_by_lane(size_t i, Value* value) {
    const Instruction& step = body_[i];
    llvm::Type* scalar = ops_.memory_type(step.dtype);
    Value* targets = addresses(i);
    if (mask_ != nullptr) {
      llvm::BasicBlock& entry = function_.getEntryBlock();
      Value* nowhere = llvm::IRBuilder<>(&entry, entry.begin()).CreateAlloca(scalar);
      targets = b_.CreateSelect(mask_, targets, splat(nowhere));
    }
    for (unsigned lane = 0; lane < lanes_; ++lane) {
      Value* target = b_.CreateExtractElement(targets, lane);
      Value* before = ops_.from_memory(b_.CreateLoad(scalar, target), step.dtype);
      b_.CreateStore(
          ops_.to_memory(combine(step, before, b_.CreateExtractElement(value, lane)), step.dtype),
          target);
    }
    return nullptr;
  }

  llvm::Function& function_;
  const kernel::Body& body_;
  kernel::Variant variant_;
  llvm::IRBuilder<> b_;
  unsigned lanes_;
  VectorOps ops_;
  // By instruction.
  std::vector<Level> levels_;
  std::vector<Value*> values_;
  std::vector<Value*> cursors_;  // at the start of the current row
  // Of the code being emitted.
  Value* column_ = nullptr;
  Value* mask_ = nullptr;  // null where all lanes are in the row
};

}  // namespace

void emit(llvm::Module& module, const std::string& name, const kernel::Body& body,
          kernel::Variant variant, const Target& target) {
  llvm::IRBuilder<> types(module.getContext());
  llvm::Type* pointer = types.getPtrTy();
  auto* signature = llvm::FunctionType::get(
      types.getVoidTy(),
      {pointer, pointer, pointer, pointer, types.getInt64Ty(), types.getInt64Ty()}, false);
  auto* function = llvm::Function::Create(signature, llvm::Function::ExternalLinkage, name, module);
  function->setDoesNotThrow();
  for (const char* attribute : {"prefer-vector-width", "min-legal-vector-width"}) {
    function->addFnAttr(attribute, std::to_string(target.vector_bits));
  }
  Emitter(*function, body, variant, target).emit();
}

}  // namespace pliant::jit
