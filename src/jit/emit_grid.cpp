#include "jit/emit_grid.h"

#include <llvm/Analysis/VectorUtils.h>

#include <algorithm>
#include <span>

#include "jit/team.h"
#include "jit/vector_ops.h"

namespace pliant::jit {
namespace {

using kernel::Grid;
using kernel::Instruction;
using kernel::Stride;
using llvm::Value;
using Code = Instruction::Code;
using Values = std::vector<Value*>;

constexpr Target kGpu = {.has_fma = true, .has_libclc = true};

Value* argument(llvm::IRBuilder<>& b, Grid::Argument which) {
  if (which < 0) return b.getInt64(which == Grid::kOne ? 1 : 0);
  return b.GetInsertBlock()->getParent()->getArg(which);
}

/// Those of the element at this position, in row-major order.
Values coordinates(llvm::IRBuilder<>& b, Value* position, std::span<const Grid::Argument> extents) {
  Values result(extents.size());
  for (size_t d = extents.size(); d-- > 1;) {
    Value* extent = argument(b, extents[d]);
    Value* rest = b.CreateUDiv(position, extent);
    result[d] = b.CreateSub(position, b.CreateMul(rest, extent));
    position = rest;
  }
  if (!result.empty()) result[0] = position;
  return result;
}

/// Adds the product of each coordinate with its stride.
Value* advance(llvm::IRBuilder<>& b, Value* offset, const Values& at,
               std::span<const Grid::Argument> strides) {
  for (size_t d = 0; d < at.size(); ++d) {
    if (strides[d] != Grid::kZero)
      offset = b.CreateAdd(offset, b.CreateMul(at[d], argument(b, strides[d])));
  }
  return offset;
}

/// Where a cursor is at the start of a row.
struct Start {
  Value* memory;  // null for an index
  Value* offset;  // in elements
};

/// What a thread does for one item of a nest: one element, or one vector of them.
class ItemEmitter {
 public:
  ItemEmitter(llvm::IRBuilder<>& builder, const Grid::Nest& nest, std::span<const Start> starts,
              unsigned lanes)
      : b_(builder),
        nest_(nest),
        starts_(starts),
        lanes_(lanes),
        ops_(builder, kGpu, lanes),
        values_(nest.body.size()),
        varies_(nest.body.size()) {}

  /// Computes what is the same for every item of the row.
  void begin_row() {
    at_.assign(nest_.extents.size(), b_.getInt64(0));
    const auto is_known = [&](int operand) { return values_[operand] != nullptr; };
    for (size_t i = 0; i < nest_.body.size(); ++i) {
      const Instruction& step = nest_.body[i];
      if (!step.writes() && !moves(step) && std::ranges::all_of(step.operands, is_known))
        values_[i] = emit(step);
    }
  }

  /// `totals` are by instruction, for those that reduce.
  void emit(Value* item, Values& totals) {
    at_ = coordinates(b_, b_.CreateMul(item, b_.getInt64(lanes_)), nest_.extents);
    for (size_t i = 0; i < nest_.body.size(); ++i) {
      const Instruction& step = nest_.body[i];
      if (values_[i] != nullptr) continue;
      varies_[i] =
          (step.has_cursor() && along(step) != Stride::Still) ||
          std::ranges::any_of(step.operands, [&](int operand) { return varies_[operand]; });
      if (step.reduces()) {
        totals[i] =
            ops_.apply(step.op, step.dtype, step.dtype, {totals[i], values_[step.operands[0]]});
      } else {
        values_[i] = emit(step);
      }
    }
  }

 private:
  [[nodiscard]] Stride along(const Instruction& step) const {
    return lanes_ == 1 ? Stride::Still : nest_.variant[step.slot];
  }
  [[nodiscard]] std::span<const Grid::Argument> inner_strides(const Instruction& step) const {
    return std::span(nest_.cursors[step.slot].strides).last(nest_.extents.size());
  }
  [[nodiscard]] bool moves(const Instruction& step) const {
    const auto is_zero = [](Grid::Argument stride) { return stride == Grid::kZero; };
    return step.has_cursor() && !std::ranges::all_of(inner_strides(step), is_zero);
  }
  Value* splat(Value* scalar) { return b_.CreateVectorSplat(lanes_, scalar); }

  Value* emit(const Instruction& step) {
    Values in;
    for (const int operand : step.operands) in.push_back(values_[operand]);
    switch (step.code) {
      case Code::Scalar:
        return splat(
            b_.CreateBitCast(argument(b_, nest_.scalars[step.slot]), ops_.memory_type(step.dtype)));
      case Code::Apply:
        return ops_.apply(step.op, nest_.body[step.operands.back()].dtype, step.dtype, in);
      case Code::Index:
        return by_lane(b_.getInt64Ty(), [&](unsigned lane) { return offset(step, lane); });
      case Code::Load: return ops_.from_memory(load(step), step.dtype);
      case Code::Store: store(step, ops_.to_memory(in[0], step.dtype)); break;
      case Code::Accumulate: accumulate(step, b_.CreateExtractElement(in[0], uint64_t{0})); break;
    }
    return nullptr;
  }

  Value* by_lane(llvm::Type* type, const std::function<Value*(unsigned)>& element) {
    Value* vector = llvm::PoisonValue::get(ops_.vector_of(type));
    for (unsigned lane = 0; lane < lanes_; ++lane)
      vector = b_.CreateInsertElement(vector, element(lane), lane);
    return vector;
  }

  Value* offset(const Instruction& step, unsigned lane) {
    const std::span<const Grid::Argument> given = inner_strides(step);
    std::vector<Grid::Argument> strides(given.begin(), given.end());
    Values at = at_;
    if (lanes_ > 1) {
      if (along(step) != Stride::Strided)
        strides.back() = along(step) == Stride::Unit ? Grid::kOne : Grid::kZero;
      at.back() = b_.CreateAdd(at.back(), b_.getInt64(lane));
    }
    Value* total = advance(b_, starts_[step.slot].offset, at, strides);
    if (step.index() < 0) return total;
    return b_.CreateAdd(total, b_.CreateExtractElement(values_[step.index()], lane));
  }

  Value* address(const Instruction& step, unsigned lane = 0) {
    return b_.CreateGEP(ops_.memory_type(step.dtype), starts_[step.slot].memory,
                        offset(step, lane));
  }

  [[nodiscard]] llvm::Align vector_alignment(const Instruction& step) const {
    return llvm::Align(kernel::vector_alignment(step.dtype, static_cast<int>(lanes_)));
  }

  Value* load(const Instruction& step) {
    llvm::Type* type = ops_.memory_type(step.dtype);
    const auto load_lane = [&](unsigned lane) { return b_.CreateLoad(type, address(step, lane)); };
    // In pieces that one instruction takes. LLVM's own way to split a load that is widened is
    // wrong.
    const auto load_vector = [&](Value* from) {
      const llvm::Align align = vector_alignment(step);
      const unsigned width = align.value() / bytes(step.dtype);
      Values pieces;
      for (unsigned lane = 0; lane < lanes_; lane += width) {
        pieces.push_back(b_.CreateAlignedLoad(llvm::FixedVectorType::get(type, width),
                                              b_.CreateConstGEP1_64(type, from, lane), align));
      }
      return pieces.size() == 1 ? pieces[0] : llvm::concatenateVectors(b_, pieces);
    };
    if (along(step) == Stride::Strided || (step.index() >= 0 && varies_[step.index()]))
      return by_lane(type, load_lane);
    if (along(step) == Stride::Still) return splat(load_lane(0));
    if (step.index() < 0) return load_vector(address(step));

    // A row of a table, whose alignment only its index tells.
    Value* from = address(step);
    Value* past =
        b_.CreateAnd(b_.CreatePtrToInt(from, b_.getInt64Ty()), vector_alignment(step).value() - 1);
    llvm::Function* function = b_.GetInsertBlock()->getParent();
    const auto block = [&] { return llvm::BasicBlock::Create(b_.getContext(), "", function); };
    const std::array ways = {block(), block()};
    llvm::BasicBlock* after = block();
    b_.CreateCondBr(b_.CreateIsNull(past), ways[0], ways[1]);
    llvm::PHINode* loaded = llvm::PHINode::Create(ops_.vector_of(type), 2, "", after);
    for (llvm::BasicBlock* way : ways) {
      b_.SetInsertPoint(way);
      loaded->addIncoming(way == ways[0] ? load_vector(from) : by_lane(type, load_lane), way);
      b_.CreateBr(after);
    }
    b_.SetInsertPoint(after);
    return loaded;
  }

  void store(const Instruction& step, Value* value) {
    if (along(step) == Stride::Unit) {
      b_.CreateAlignedStore(value, address(step), vector_alignment(step));
      return;
    }
    for (unsigned lane = 0; lane < lanes_; ++lane)
      b_.CreateStore(b_.CreateExtractElement(value, lane), address(step, lane));
  }

  /// For a scatter, which has one lane.
  void accumulate(const Instruction& step, Value* value) {
    using Atomic = llvm::AtomicRMWInst;
    constexpr auto kRelaxed = llvm::AtomicOrdering::Monotonic;
    if (!is_accumulator(step.dtype)) throw std::logic_error("a scatter's type has no atomics");
    Value* target = address(step);
    const bool is_real = is_float(step.dtype);
    if (step.op == ir::PointOp::Add || (!is_real && step.op != ir::PointOp::Mul)) {
      const Atomic::BinOp extreme = step.op == ir::PointOp::Min ? Atomic::Min : Atomic::Max;
      const Atomic::BinOp sum = is_real ? Atomic::FAdd : Atomic::Add;
      b_.CreateAtomicRMW(step.op == ir::PointOp::Add ? sum : extreme, target, value, {}, kRelaxed);
      return;
    }
    // The first exchange expects 0, and so mostly just finds what is there.
    llvm::IntegerType* bits = b_.getIntNTy(8 * bytes(step.dtype));
    llvm::BasicBlock* before = b_.GetInsertBlock();
    llvm::BasicBlock* again = llvm::BasicBlock::Create(b_.getContext(), "", before->getParent());
    llvm::BasicBlock* after = llvm::BasicBlock::Create(b_.getContext(), "", before->getParent());
    b_.CreateBr(again);
    b_.SetInsertPoint(again);
    llvm::PHINode* expected = b_.CreatePHI(bits, 2);
    Value* wanted = ops_.apply(step.op, step.dtype, step.dtype,
                               {b_.CreateBitCast(expected, value->getType()), value});
    Value* outcome = b_.CreateAtomicCmpXchg(target, expected, b_.CreateBitCast(wanted, bits), {},
                                            kRelaxed, kRelaxed);
    expected->addIncoming(llvm::ConstantInt::get(bits, 0), before);
    expected->addIncoming(b_.CreateExtractValue(outcome, 0), again);
    b_.CreateCondBr(b_.CreateExtractValue(outcome, 1), after, again);
    b_.SetInsertPoint(after);
  }

  llvm::IRBuilder<>& b_;
  const Grid::Nest& nest_;
  std::span<const Start> starts_;
  unsigned lanes_;
  VectorOps ops_;
  Values at_;  // the first lane's coordinates in the inner loops
  // By instruction.
  Values values_;
  std::vector<bool> varies_;  // from lane to lane
};

/// Most threads have one item or a few, so to unroll would only take registers and time to load.
llvm::MDNode* without_unrolling(llvm::LLVMContext& context) {
  llvm::MDString* hint = llvm::MDString::get(context, "llvm.loop.unroll.disable");
  llvm::MDNode* loop =
      llvm::MDNode::getDistinct(context, {nullptr, llvm::MDNode::get(context, hint)});
  loop->replaceOperandWith(0, loop);
  return loop;
}

class GridEmitter {
 public:
  GridEmitter(llvm::Function& function, const Grid& grid)
      : grid_(grid),
        b_(llvm::BasicBlock::Create(function.getContext(), "", &function)),
        team_(b_,
              grid.row_extents.empty() ? b_.getInt64(Grid::kLogThreads)
                                       : argument(b_, Grid::kLogTeam),
              grid.rows_are_adjacent),
        scalar_ops_(b_, kGpu, 1),
        has_row_(b_.CreateICmpULT(team_.row, argument(b_, Grid::kRows))),
        row_at_(coordinates(b_, team_.row, grid.row_extents)) {}

  void emit() {
    for (const Grid::Nest& nest : grid_.nests) {
      if (&nest != grid_.nests.data()) team_.barrier();
      emit(nest);
    }
    b_.CreateRetVoid();
  }

 private:
  Value* scratch_of_row() {
    llvm::Module& module = *b_.GetInsertBlock()->getModule();
    llvm::GlobalVariable* all = module.getNamedGlobal("scratch");
    if (all == nullptr) {
      all = new llvm::GlobalVariable(module, llvm::ArrayType::get(b_.getInt8Ty(), 0), false,
                                     llvm::GlobalValue::ExternalLinkage, nullptr, "scratch",
                                     nullptr, llvm::GlobalValue::NotThreadLocal, kSharedSpace);
      all->setAlignment(llvm::Align(Grid::kWidestAccess));
    }
    return b_.CreatePtrAdd(all, b_.CreateMul(team_.row_in_block, argument(b_, Grid::kRowBytes)));
  }

  Start start_of(const Instruction& step, const Grid::Cursor& cursor) {
    Value* start = argument(b_, cursor.start);
    Value* zero = b_.getInt64(0);
    if (step.code == Code::Index) return {nullptr, advance(b_, start, row_at_, cursor.strides)};
    if (cursor.is_scratch) return {b_.CreatePtrAdd(scratch_of_row(), start), zero};
    return {b_.CreateIntToPtr(start, b_.getPtrTy(kGlobalSpace)),
            advance(b_, zero, row_at_, cursor.strides)};
  }

  Value* combine(const Instruction& step, Value* a, Value* b) {
    return scalar_ops_.apply(step.op, step.dtype, step.dtype, {a, b});
  }

  void emit(const Grid::Nest& nest) {
    std::vector<Start> starts;
    Values totals(nest.body.size());
    for (size_t i = 0; i < nest.body.size(); ++i) {
      const Instruction& step = nest.body[i];
      if (step.has_cursor()) starts.push_back(start_of(step, nest.cursors[step.slot]));
      if (!step.reduces()) continue;
      Value* bits = b_.getIntN(8 * bytes(step.dtype), kernel::identity(step.op, step.dtype));
      totals[i] = b_.CreateVectorSplat(nest.lanes,
                                       b_.CreateBitCast(bits, scalar_ops_.memory_type(step.dtype)));
    }
    Value* vectors = argument(b_, nest.vectors);
    if (nest.lanes > 1) emit_loop(nest, starts, nest.lanes, team_.first, vectors, totals);
    for (size_t i = 0; i < totals.size(); ++i) {
      for (unsigned half = nest.lanes / 2; totals[i] != nullptr && half > 0; half /= 2) {
        const auto part = [&](unsigned first) {
          return b_.CreateShuffleVector(totals[i], llvm::createSequentialMask(first, half, 0));
        };
        Value* low = part(0);
        totals[i] = combine(nest.body[i], low, part(half));
      }
    }
    emit_loop(nest, starts, 1,
              b_.CreateAdd(b_.CreateMul(vectors, b_.getInt64(nest.lanes)), team_.first),
              argument(b_, nest.elements), totals);
    for (size_t i = 0; i < totals.size(); ++i) {
      if (totals[i] != nullptr) store_total(nest.body[i], starts[nest.body[i].slot], totals[i]);
    }
  }

  /// A thread with no row has no items either, but stays for the barriers.
  void emit_loop(const Grid::Nest& nest, std::span<const Start> starts, unsigned lanes,
                 Value* first, Value* end, Values& totals) {
    end = b_.CreateSelect(has_row_, end, b_.getInt64(0));
    llvm::BasicBlock* before = b_.GetInsertBlock();
    const auto block = [&] {
      return llvm::BasicBlock::Create(b_.getContext(), "", before->getParent());
    };
    llvm::BasicBlock* begin = block();
    llvm::BasicBlock* loop = block();
    llvm::BasicBlock* after = block();
    b_.CreateCondBr(b_.CreateICmpSLT(first, end), begin, after);
    b_.SetInsertPoint(begin);
    ItemEmitter items(b_, nest, starts, lanes);
    items.begin_row();
    begin = b_.GetInsertBlock();
    b_.CreateBr(loop);

    // Each total is chosen twice: as the loop is entered, and as it is left or passed over.
    const auto choose = [&](Value* value, llvm::BasicBlock* from) -> Value* {
      if (value == nullptr) return nullptr;
      llvm::PHINode* phi = b_.CreatePHI(value->getType(), 2);
      phi->addIncoming(value, from);
      return phi;
    };
    b_.SetInsertPoint(loop);
    Value* item = choose(first, begin);
    Values carried;
    for (Value* total : totals) carried.push_back(choose(total, begin));
    Values next = carried;
    items.emit(item, next);
    Value* next_item = b_.CreateAdd(item, team_.step);
    b_.CreateCondBr(b_.CreateICmpSLT(next_item, end), loop, after)
        ->setMetadata(llvm::LLVMContext::MD_loop, without_unrolling(b_.getContext()));

    llvm::BasicBlock* last = b_.GetInsertBlock();
    llvm::cast<llvm::PHINode>(item)->addIncoming(next_item, last);
    b_.SetInsertPoint(after);
    for (size_t i = 0; i < totals.size(); ++i) {
      if (totals[i] == nullptr) continue;
      totals[i] = choose(totals[i], before);
      for (Value* phi : {carried[i], totals[i]})
        llvm::cast<llvm::PHINode>(phi)->addIncoming(next[i], last);
    }
  }

  void store_total(const Instruction& step, Start start, Value* own) {
    Value* total = team_.reduce(b_.CreateExtractElement(own, uint64_t{0}),
                                [&](Value* a, Value* b) { return combine(step, a, b); });
    emit_if(b_, b_.CreateAnd(has_row_, b_.CreateIsNull(team_.member)), [&] {
      Value* further = b_.CreateMul(team_.split, argument(b_, Grid::kRows));
      b_.CreateStore(
          total, b_.CreateGEP(total->getType(), start.memory, b_.CreateAdd(start.offset, further)));
    });
  }

  const Grid& grid_;
  llvm::IRBuilder<> b_;
  Team team_;
  VectorOps scalar_ops_;
  Value* has_row_;
  Values row_at_;
};

}  // namespace

void emit(llvm::Module& module, const std::string& name, const Grid& grid) {
  llvm::LLVMContext& context = module.getContext();
  llvm::IRBuilder<> types(context);
  auto* signature = llvm::FunctionType::get(
      types.getVoidTy(), std::vector<llvm::Type*>(grid.arguments, types.getInt64Ty()), false);
  auto* function = llvm::Function::Create(signature, llvm::Function::ExternalLinkage, name, module);
  function->setDoesNotThrow();
  // Unless it is told that one block on a processor will do, ptxas may spill to fit more.
  for (const auto& [key, value] :
       {std::pair("kernel", 1), {"maxntidx", Grid::kThreads}, {"minctasm", 1}}) {
    module.getOrInsertNamedMetadata("nvvm.annotations")
        ->addOperand(llvm::MDNode::get(
            context, {llvm::ValueAsMetadata::get(function), llvm::MDString::get(context, key),
                      llvm::ValueAsMetadata::get(types.getInt32(value))}));
  }
  GridEmitter(*function, grid).emit();
}

}  // namespace pliant::jit
