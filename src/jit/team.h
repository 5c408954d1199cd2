// The threads of a GPU's block that share one row. See kernel/grid.h.
#pragma once

#include <llvm/IR/IRBuilder.h>

#include <functional>

#include "kernel/grid.h"

namespace pliant::jit {

constexpr unsigned kGlobalSpace = 1;
constexpr unsigned kSharedSpace = 3;

/// Emits code that runs only if the condition holds.
void emit_if(llvm::IRBuilder<>& b, llvm::Value* condition, const std::function<void()>& action);

/// All its numbers are int64.
class Team {
 public:
  /// Emits what tells the thread its place. The team has `1 << log_size` threads.
  Team(llvm::IRBuilder<>& builder, llvm::Value* log_size, bool rows_are_adjacent);

  llvm::Value* row;  // which may be past the last
  llvm::Value* row_in_block;
  llvm::Value* member;  // this thread's number in the team
  llvm::Value* split;   // its block's y
  // Its first item of the inner loops, and the distance to the next.
  llvm::Value* first;
  llvm::Value* step;

  // Every thread of the block must come to these.
  void barrier();
  /// Combines one scalar of each member, in a fixed order. Member 0 has the result.
  llvm::Value* reduce(llvm::Value* value,
                      const std::function<llvm::Value*(llvm::Value*, llvm::Value*)>& combine);

 private:
  llvm::Value* special(llvm::Intrinsic::ID name);
  llvm::Value* swap_in_warp(llvm::Value* value, int lane_bit);
  llvm::Value* exchange_slot(llvm::Value* thread);

  llvm::IRBuilder<>& b_;
  llvm::Value* thread_;
  llvm::Value* member_bits_;  // of a thread's number, those in which the members differ
};

}  // namespace pliant::jit
