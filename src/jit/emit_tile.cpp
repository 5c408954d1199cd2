#include "jit/emit_tile.h"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/IntrinsicsX86.h>
#include <llvm/IR/Module.h>

#include <cstddef>

namespace pliant::jit {
namespace {

using kernel::Element;
using kernel::Strip;
using kernel::Tile;
using llvm::Value;
using Values = std::vector<Value*>;

class TileEmitter {
 public:
  TileEmitter(llvm::Function& function, const Tile& tile, const Target& target)
      : function_(function),
        tile_(tile),
        target_(target),
        dtype_(sums_of(tile.element)),
        b_(function.getContext()),
        lanes_(static_cast<int>(target.vector_bits) / 8 / bytes(dtype_)),
        chunk_(kernel::kChunkBytes / bytes(dtype_)),
        ops_(b_, target, lanes_),
        element_(ops_.memory_type(dtype_)),
        stored_(ops_.memory_type(dtype_of(tile.element))) {}

  void emit() {
    b_.SetInsertPoint(block());
    if (tile_.kind == Tile::Kind::Transpose) {
      emit_transpose();
    } else {
      // The loop over the depth fills the registers, so what it needs is worked out for each tile.
      loop(integer(offsetof(Strip, count)), 1, {}, [&](Value* index, Values&) {
        Value* b = along_b(pointer(offsetof(Strip, b)),
                           b_.CreateMul(index, integer(offsetof(Strip, b_step))));
        pace_ = integer(offsetof(Strip, ahead_pace));
        ahead_ = b_.CreatePtrAdd(pointer(offsetof(Strip, ahead)),
                                 b_.CreateMul(index, integer(offsetof(Strip, ahead_step))));
        tile_.kind == Tile::Kind::Outer ? finish(outer_sums(b), lanes_, index)
                                        : finish(dot_sums(b), chunk_, index);
      });
    }
    b_.CreateRetVoid();
  }

 private:
  llvm::BasicBlock* block() { return llvm::BasicBlock::Create(b_.getContext(), "", &function_); }

  Value* field(size_t offset, llvm::Type* type) {
    return b_.CreateLoad(type, b_.CreatePtrAdd(function_.getArg(0), b_.getInt64(offset)));
  }
  Value* integer(size_t offset) { return field(offset, b_.getInt64Ty()); }
  Value* pointer(size_t offset) { return field(offset, b_.getPtrTy()); }

  Value* advance(Value* start, Value* count) { return b_.CreateGEP(element_, start, count); }
  Value* advance(Value* start, int64_t count) { return advance(start, b_.getInt64(count)); }
  Value* advance(Value* start, Value* count, Value* stride) {
    return advance(start, b_.CreateMul(count, stride));
  }

  Value* along_b(Value* start, Value* count) { return b_.CreateGEP(stored_, start, count); }

  /// The starts of `count` rows or columns. Those past the field `existing` repeat the last.
  Values lines(llvm::Type* type, Value* first, size_t stride, size_t existing, int count) {
    Value* limit = integer(existing);
    Value* step = integer(stride);
    Values starts = {first};
    for (int i = 1; i < count; ++i) {
      starts.push_back(b_.CreateSelect(b_.CreateICmpSGT(limit, b_.getInt64(i)),
                                       b_.CreateGEP(type, starts.back(), step), starts.back()));
    }
    // Where LLVM sees a common base it gives each line an index of its own to advance.
    for (Value*& start : starts) start = b_.CreateFreeze(start);
    return starts;
  }

  Value* load(llvm::Type* type, Value* address, int count, Value* mask = nullptr) {
    llvm::Type* vector = llvm::FixedVectorType::get(type, count);
    if (mask == nullptr) return b_.CreateAlignedLoad(vector, address, align_);
    return b_.CreateMaskedLoad(vector, address, align_, mask, llvm::Constant::getNullValue(vector));
  }
  Value* as_vector(Value* value, llvm::Type* type) {
    const auto count = value->getType()->getPrimitiveSizeInBits() / type->getPrimitiveSizeInBits();
    return b_.CreateBitCast(value, llvm::FixedVectorType::get(type, count));
  }

  /// A vector of B's elements, as A has them.
  Value* widen(Value* stored) {
    if (tile_.element == Element::I8) return b_.CreateSIToFP(stored, ops_.vector_of(element_));
    if (tile_.element != Element::I8Pair) return ops_.from_memory(stored, dtype_of(tile_.element));
    Value* singles = as_vector(stored, b_.getInt8Ty());
    return as_vector(b_.CreateSExt(singles, singles->getType()->getWithNewBitWidth(16)), element_);
  }

  Value* add_bf16_pairs(Value* x, Value* y, Value* sum) {
    if (target_.is_x86) {
      return b_.CreateIntrinsic(
          llvm::Intrinsic::x86_avx512bf16_dpbf16ps_512, {},
          {sum, as_vector(x, b_.getBFloatTy()), as_vector(y, b_.getBFloatTy())});
    }
    for (const bool is_upper : {true, false}) {
      const auto part = [&](Value* pairs) {
        Value* bits = as_vector(pairs, b_.getInt32Ty());
        return as_vector(is_upper ? b_.CreateAnd(bits, 0xffff0000) : b_.CreateShl(bits, 16),
                         element_);
      };
      sum = ops_.apply(ir::PointOp::Fma, dtype_, dtype_, {part(x), part(y), sum});
    }
    return sum;
  }

  /// Neither instruction saturates, as the one for pairs of bytes would.
  Value* add_integers(Value* x, Value* y, Value* sum) {
    namespace x86 = llvm::Intrinsic;
    const bool is_quad = tile_.element == Element::I8Quad;
    if (target_.is_x86 && is_quad) {
      return b_.CreateIntrinsic(
          lanes_ == 16 ? x86::x86_avx512_vpdpbusd_512 : x86::x86_avx512_vpdpbusd_256, {},
          {sum, x, y});
    }
    if (target_.is_x86) {
      const auto narrower = lanes_ == 8 ? x86::x86_avx2_pmadd_wd : x86::x86_sse2_pmadd_wd;
      return b_.CreateAdd(
          sum, b_.CreateIntrinsic(lanes_ == 16 ? x86::x86_avx512_pmaddw_d_512 : narrower, {},
                                  {as_vector(x, b_.getInt16Ty()), as_vector(y, b_.getInt16Ty())}));
    }
    const int bits = is_quad ? 8 : 16;
    for (int above = 0; above < 32; above += bits) {
      Value* top = b_.CreateShl(x, above);
      Value* left = is_quad ? b_.CreateLShr(top, 32 - bits) : b_.CreateAShr(top, 32 - bits);
      sum = b_.CreateAdd(sum, b_.CreateMul(left, b_.CreateAShr(b_.CreateShl(y, above), 32 - bits)));
    }
    return sum;
  }

  /// `x` is from A, and `y` from B.
  Value* fma(Value* x, Value* y, Value* sum) {
    if (tile_.element == Element::BF16Pair) return add_bf16_pairs(x, y, sum);
    return is_float(dtype_) ? ops_.apply(ir::PointOp::Fma, dtype_, dtype_, {x, y, sum})
                            : add_integers(x, y, sum);
  }
  Value* add(Value* x, Value* y) { return ops_.apply(ir::PointOp::Add, dtype_, dtype_, {x, y}); }

  void fetch_ahead(Value* k, const Values& offsets) {
    Value* start = b_.CreatePtrAdd(ahead_, b_.CreateMul(k, pace_));
    for (Value* offset : offsets) {
      // For reading, into every level of cache, as data.
      b_.CreateIntrinsic(
          llvm::Intrinsic::prefetch, {b_.getPtrTy()},
          {b_.CreatePtrAdd(start, offset), b_.getInt32(0), b_.getInt32(3), b_.getInt32(1)});
    }
  }
  [[nodiscard]] Values zero_sums() const {
    return {static_cast<size_t>(tile_.height) * tile_.width,
            llvm::Constant::getNullValue(ops_.vector_of(element_))};
  }

  /// Interleaves the first or the second halves of each chunk.
  Value* zip(Value* x, Value* y, int half) {
    llvm::SmallVector<int, 16> picks;
    for (int lane = 0; lane < lanes_; ++lane) {
      const int within = lane % chunk_;
      picks.push_back(lane - within + half * chunk_ / 2 + within / 2 + within % 2 * lanes_);
    }
    return b_.CreateShuffleVector(x, y, picks);
  }

  /// Moves to `next`, and gives phi nodes there that take these values from `from`.
  Values enter(llvm::BasicBlock* next, llvm::BasicBlock* from, const Values& values) {
    b_.SetInsertPoint(next);
    Values phis;
    for (Value* value : values) phis.push_back(b_.CreatePHI(value->getType(), 2));
    arrive(phis, from, values);
    return phis;
  }
  static void arrive(const Values& phis, llvm::BasicBlock* from, const Values& values) {
    for (size_t i = 0; i < phis.size(); ++i)
      llvm::cast<llvm::PHINode>(phis[i])->addIncoming(values[i], from);
  }

  /// Runs at least once, and returns what `body` made of the carried values.
  Values loop(Value* end, int step, Values carried,
              const std::function<void(Value*, Values&)>& body) {
    llvm::BasicBlock* head = block();
    b_.CreateBr(head);
    carried.push_back(b_.getInt64(0));
    const Values phis = enter(head, b_.GetInsertBlock(), carried);
    carried.assign(phis.begin(), phis.end() - 1);
    body(phis.back(), carried);
    carried.push_back(b_.CreateAdd(phis.back(), b_.getInt64(step)));
    arrive(phis, b_.GetInsertBlock(), carried);
    llvm::BasicBlock* after = block();
    b_.CreateCondBr(b_.CreateICmpNE(carried.back(), end), head, after);
    b_.SetInsertPoint(after);
    carried.pop_back();
    return carried;
  }

  void update_if(Value* condition, Values& values, const std::function<void()>& update) {
    llvm::BasicBlock* before = b_.GetInsertBlock();
    llvm::BasicBlock* taken = block();
    llvm::BasicBlock* after = block();
    b_.CreateCondBr(condition, taken, after);
    const Values old = values;
    b_.SetInsertPoint(taken);
    update();
    b_.CreateBr(after);
    values = enter(after, b_.GetInsertBlock(), values);
    arrive(values, before, old);
  }

  Values rows_from(Value* first, size_t stride) {
    return lines(element_, first, stride, offsetof(Strip, rows), tile_.height);
  }
  Values rows_of_a() {
    return rows_from(pointer(offsetof(Strip, a)), offsetof(Strip, a_row_stride));
  }
  Values columns_from(Value* first, int count) {
    return lines(stored_, first, offsetof(Strip, b_stride), offsetof(Strip, columns), count);
  }

  Values outer_sums(Value* b) {
    const Values rows = rows_of_a();
    Value* a_stride = integer(offsetof(Strip, a_column_stride));
    Value* b_stride = integer(offsetof(Strip, b_stride));
    // The sums are followed by where the next step reads A and B.
    const auto step = [&](Values& carried) {
      Value*& along = carried.end()[-2];
      Value*& row_of_b = carried.back();
      Values vectors;
      for (int64_t j = 0; j < tile_.width; ++j)
        vectors.push_back(widen(load(stored_, along_b(row_of_b, b_.getInt64(j * lanes_)), lanes_)));
      auto sum = carried.begin();
      for (Value* row : rows) {
        Value* x = b_.CreateVectorSplat(
            lanes_, b_.CreateAlignedLoad(element_, advance(row, along), align_));
        for (Value* y : vectors) {
          *sum = fma(x, y, *sum);
          ++sum;
        }
      }
      // Frozen, or LLVM would keep a multiple of each stride in a register that it does not have.
      along = b_.CreateFreeze(b_.CreateAdd(along, a_stride));
      row_of_b = b_.CreateFreeze(along_b(row_of_b, b_stride));
    };
    Values state = zero_sums();
    state.insert(state.end(), {b_.getInt64(0), b});
    const Values streams = {b_.getInt64(0), integer(offsetof(Strip, ahead_gap))};
    const auto run = [&](Value* count, int unrolled, bool fetches) {
      update_if(b_.CreateIsNotNull(count), state, [&] {
        state = loop(count, unrolled, state, [&](Value* k, Values& carried) {
          if (fetches) fetch_ahead(k, streams);
          for (int i = 0; i < unrolled; ++i) step(carried);
        });
      });
    };
    // The tiles at the edges are not worth the time that it takes to compile them unrolled.
    const int unrolled = tile_.height == kernel::kMaxTileHeight && tile_.width > 1 ? 4 : 1;
    run(b_.CreateAnd(integer(offsetof(Strip, depth)), -static_cast<uint64_t>(unrolled)), unrolled,
        true);
    if (unrolled > 1) run(b_.CreateAnd(integer(offsetof(Strip, depth)), unrolled - 1), 1, false);
    state.resize(state.size() - 2);
    return state;
  }

  Values dot_sums(Value* b) {
    const Values rows = rows_of_a();
    const Values columns = columns_from(b, tile_.width);
    const auto add_products = [&](Value* k, Value* mask, Values& sums) {
      Values vectors;
      for (Value* row : rows) vectors.push_back(load(element_, advance(row, k), lanes_, mask));
      for (size_t j = 0; j < columns.size(); ++j) {
        Value* y = widen(load(stored_, along_b(columns[j], k), lanes_, mask));
        for (size_t i = 0; i < rows.size(); ++i) {
          Value*& sum = sums[i * columns.size() + j];
          sum = fma(vectors[i], y, sum);
        }
      }
    };
    // The depth is at least one vector.
    Value* depth = integer(offsetof(Strip, depth));
    Value* whole = b_.CreateAnd(depth, -static_cast<uint64_t>(lanes_));
    Values sums = loop(whole, lanes_, zero_sums(), [&](Value* k, Values& carried) {
      Values lines;
      for (int at = 0; at < tile_.width * lanes_ * bytes(dtype_of(tile_.element)); at += 64)
        lines.push_back(b_.getInt64(at));
      fetch_ahead(k, lines);
      add_products(k, nullptr, carried);
    });
    update_if(b_.CreateICmpNE(whole, depth), sums, [&] {
      llvm::Type* index = b_.getIntNTy(8 * bytes(dtype_));
      Value* left = b_.CreateVectorSplat(lanes_, b_.CreateTrunc(b_.CreateSub(depth, whole), index));
      add_products(whole, b_.CreateICmpSLT(b_.CreateStepVector(ops_.vector_of(index)), left), sums);
    });
    Values totals;
    for (auto first = sums.begin(); first != sums.end(); first += chunk_)
      totals.push_back(add_lanes({first, first + chunk_}));
    return totals;
  }

  /// One chunk that holds the total of each vector.
  Value* add_lanes(Values vectors) {
    for (int half = chunk_ / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) {
        vectors[i] =
            add(zip(vectors[i], vectors[i + half], 0), zip(vectors[i], vectors[i + half], 1));
      }
    }
    Value* total = vectors[0];
    for (int half = lanes_ / 2; half >= chunk_; half /= 2) {
      total = add(b_.CreateShuffleVector(total, llvm::createSequentialMask(0, half, 0)),
                  b_.CreateShuffleVector(total, llvm::createSequentialMask(half, half, 0)));
    }
    return total;
  }

  /// Writes tile `index` of C from its sums, row by row, each of which holds `span` columns.
  void finish(Values sums, int span, Value* index) {
    const int64_t per_row = std::ssize(sums) / tile_.height;
    Value* first = advance(pointer(offsetof(Strip, c)), index, b_.getInt64(per_row * span));
    Values places;
    for (Value* row : rows_from(first, offsetof(Strip, c_stride))) {
      for (int64_t j = 0; j < per_row; ++j) places.push_back(advance(row, j * span));
    }
    Value* scale = field(offsetof(Strip, scale), b_.getDoubleTy());
    if (is_float(dtype_)) {
      update_if(b_.CreateFCmpUNE(scale, llvm::ConstantFP::get(scale->getType(), 1)), sums, [&] {
        Value* factor = b_.CreateVectorSplat(span, b_.CreateFPCast(scale, element_));
        for (Value*& sum : sums) sum = b_.CreateFMul(sum, factor);
      });
    }
    // All loads come before the stores, so a repeated row is added to once.
    update_if(b_.CreateIsNotNull(integer(offsetof(Strip, accumulate))), sums, [&] {
      for (size_t i = 0; i < sums.size(); ++i)
        sums[i] = add(sums[i], load(element_, places[i], span));
    });
    for (size_t i = 0; i < sums.size(); ++i) b_.CreateAlignedStore(sums[i], places[i], align_);
  }

  void emit_transpose() {
    const Values columns = columns_from(pointer(offsetof(Strip, b)), lanes_);
    Value* c = pointer(offsetof(Strip, c));
    Value* c_stride = integer(offsetof(Strip, c_stride));
    Value* depth = integer(offsetof(Strip, depth));
    Value* last = b_.CreateSub(depth, b_.getInt64(chunk_));
    Value* end =
        b_.CreateAnd(b_.CreateAdd(depth, b_.getInt64(chunk_ - 1)), -static_cast<uint64_t>(chunk_));
    loop(end, chunk_, {}, [&](Value* k, Values&) {
      // The last step overlaps the one before it, in place of a mask.
      k = b_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, k, last);
      // Loads put each chunk in its place, so that no shuffle has to cross chunks.
      Values vectors;
      for (int i = 0; i < chunk_; ++i) {
        Values chunks;
        for (int j = i; j < lanes_; j += chunk_)
          chunks.push_back(load(stored_, along_b(columns[j], k), chunk_));
        vectors.push_back(
            widen(chunks.size() == 1 ? chunks[0] : llvm::concatenateVectors(b_, chunks)));
      }
      for (int done = 1; done < chunk_; done *= 2) {
        const Values old = vectors;
        for (int i = 0; i < chunk_; ++i) vectors[i] = zip(old[i / 2], old[(i + chunk_) / 2], i % 2);
      }
      Value* row = advance(c, k, c_stride);
      for (Value* vector : vectors) {
        b_.CreateAlignedStore(vector, row, align_);
        row = advance(row, c_stride);
      }
    });
  }

  llvm::Function& function_;
  Tile tile_;
  Target target_;
  ir::DType dtype_;  // of the sums
  llvm::IRBuilder<> b_;
  int lanes_;
  int chunk_;  // in elements
  VectorOps ops_;
  llvm::Type* element_;  // of A and C
  llvm::Type* stored_;   // of B
  llvm::Align align_;    // none, since a weight may lie anywhere in a mapped file
  // Of the tile being emitted.
  Value* ahead_ = nullptr;
  Value* pace_ = nullptr;
};

}  // namespace

void emit(llvm::Module& module, const std::string& name, const Tile& tile, const Target& target) {
  llvm::IRBuilder<> types(module.getContext());
  auto* signature = llvm::FunctionType::get(types.getVoidTy(), {types.getPtrTy()}, false);
  auto* function = llvm::Function::Create(signature, llvm::Function::ExternalLinkage, name, module);
  function->setDoesNotThrow();
  function->addFnAttr("min-legal-vector-width", std::to_string(target.vector_bits));
  TileEmitter(*function, tile, target).emit();
}

}  // namespace pliant::jit
