#include "jit/team.h"

#include <llvm/IR/IntrinsicsNVPTX.h>
#include <llvm/IR/Module.h>

namespace pliant::jit {
namespace {

using kernel::Grid;
using llvm::Value;
namespace Intrinsic = llvm::Intrinsic;

constexpr int kWarp = 32;

}  // namespace

void emit_if(llvm::IRBuilder<>& b, Value* condition, const std::function<void()>& action) {
  llvm::Function* function = b.GetInsertBlock()->getParent();
  llvm::BasicBlock* taken = llvm::BasicBlock::Create(b.getContext(), "", function);
  llvm::BasicBlock* after = llvm::BasicBlock::Create(b.getContext(), "", function);
  b.CreateCondBr(condition, taken, after);
  b.SetInsertPoint(taken);
  action();
  b.CreateBr(after);
  b.SetInsertPoint(after);
}

Team::Team(llvm::IRBuilder<>& builder, Value* log_size, bool rows_are_adjacent)
    : b_(builder), thread_(special(Intrinsic::nvvm_read_ptx_sreg_tid_x)) {
  const auto mask = [&](Value* bits) {
    return b_.CreateSub(b_.CreateShl(b_.getInt64(1), bits), b_.getInt64(1));
  };
  Value* log_rows = b_.CreateSub(b_.getInt64(Grid::kLogThreads), log_size);
  member_bits_ = rows_are_adjacent ? b_.CreateShl(mask(log_size), log_rows) : mask(log_size);
  member =
      rows_are_adjacent ? b_.CreateLShr(thread_, log_rows) : b_.CreateAnd(thread_, member_bits_);
  row_in_block =
      rows_are_adjacent ? b_.CreateAnd(thread_, mask(log_rows)) : b_.CreateLShr(thread_, log_size);
  row = b_.CreateAdd(b_.CreateShl(special(Intrinsic::nvvm_read_ptx_sreg_ctaid_x), log_rows),
                     row_in_block);
  split = special(Intrinsic::nvvm_read_ptx_sreg_ctaid_y);
  first = b_.CreateAdd(b_.CreateShl(split, log_size), member);
  step = b_.CreateShl(special(Intrinsic::nvvm_read_ptx_sreg_nctaid_y), log_size);
}

Value* Team::special(Intrinsic::ID name) {
  return b_.CreateZExt(b_.CreateIntrinsic(name, {}, {}), b_.getInt64Ty());
}

void Team::barrier() { b_.CreateIntrinsic(Intrinsic::nvvm_barrier0, {}, {}); }

Value* Team::swap_in_warp(Value* value, int lane_bit) {
  const unsigned words = value->getType()->getScalarSizeInBits() / 32;
  Value* parts = b_.CreateBitCast(value, llvm::FixedVectorType::get(b_.getInt32Ty(), words));
  for (unsigned i = 0; i < words; ++i) {
    Value* other = b_.CreateIntrinsic(Intrinsic::nvvm_shfl_sync_bfly_i32, {},
                                      {b_.getInt32(-1), b_.CreateExtractElement(parts, i),
                                       b_.getInt32(lane_bit), b_.getInt32(kWarp - 1)});
    parts = b_.CreateInsertElement(parts, other, i);
  }
  return b_.CreateBitCast(parts, value->getType());
}

Value* Team::exchange_slot(Value* thread) {
  llvm::Module& module = *b_.GetInsertBlock()->getModule();
  llvm::GlobalVariable* slots = module.getNamedGlobal("exchange");
  if (slots == nullptr) {
    llvm::Type* type = llvm::ArrayType::get(b_.getInt64Ty(), Grid::kThreads);
    slots = new llvm::GlobalVariable(module, type, false, llvm::GlobalValue::InternalLinkage,
                                     llvm::UndefValue::get(type), "exchange", nullptr,
                                     llvm::GlobalValue::NotThreadLocal, kSharedSpace);
    slots->setAlignment(llvm::Align(Grid::kWidestAccess));
  }
  return b_.CreateGEP(b_.getInt64Ty(), slots, thread);
}

Value* Team::reduce(Value* value, const std::function<Value*(Value*, Value*)>& combine) {
  const auto is_member = [&](int distance) {
    return b_.CreateICmpEQ(b_.CreateAnd(member_bits_, distance), b_.getInt64(distance));
  };
  for (int bit = 1; bit < kWarp; bit *= 2)
    value = b_.CreateSelect(is_member(bit), combine(value, swap_in_warp(value, bit)), value);

  // The condition is the same for the whole block.
  llvm::BasicBlock* before = b_.GetInsertBlock();
  llvm::BasicBlock* inside = nullptr;
  Value* total = value;
  emit_if(b_, b_.CreateICmpUGE(member_bits_, b_.getInt64(kWarp)), [&] {
    b_.CreateStore(value, exchange_slot(thread_));
    barrier();
    for (int distance = kWarp; distance < Grid::kThreads; distance += kWarp) {
      Value* other =
          b_.CreateLoad(value->getType(), exchange_slot(b_.CreateXor(thread_, distance)));
      total = b_.CreateSelect(is_member(distance), combine(total, other), total);
    }
    barrier();  // before the next reduction writes there
    inside = b_.GetInsertBlock();
  });
  llvm::PHINode* result = b_.CreatePHI(value->getType(), 2);
  result->addIncoming(value, before);
  result->addIncoming(total, inside);
  return result;
}

}  // namespace pliant::jit
