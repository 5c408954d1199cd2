#include "kernel/softmax.h"

#include <algorithm>
#include <bit>

namespace pliant::kernel {
namespace {

using ir::DType;
using Op = ir::PointOp;
using Code = Instruction::Code;

/// Each method adds an instruction. A stream or scalar takes the next slot, so order matters.
class Writer {
 public:
  Writer(DType dtype, bool dropout) : dtype_(dtype) {
    if (dropout) dropout_factor_ = dropout_factor();
  }

  int load() { return stream(Code::Load, dtype_); }
  void store(int value) { stream(Code::Store, dtype_, Op::Copy, {value}); }
  void accumulate(Op op, int value) { stream(Code::Accumulate, dtype_, op, {value}); }
  int apply(Op op, std::vector<int> operands) {
    return add({Code::Apply, body_[operands.back()].dtype, op, -1, std::move(operands)});
  }
  int dropped(int value) {
    return dropout_factor_ < 0 ? value : apply(Op::Mul, {value, dropout_factor_});
  }
  /// The exponential of the next stream less the one after it.
  int weight() {
    const int score = load();
    return apply(Op::Exp, {apply(Op::Sub, {score, load()})});
  }
  Body finish() { return std::move(body_); }

 private:
  int add(Instruction step) {
    body_.push_back(std::move(step));
    return static_cast<int>(body_.size()) - 1;
  }
  int stream(Code code, DType dtype, Op op = Op::Copy, std::vector<int> operands = {}) {
    return add({code, dtype, op, streams_++, std::move(operands)});
  }
  int cast(int value, DType to) { return add({Code::Apply, to, Op::Cast, -1, {value}}); }
  int scalar(DType to) {
    return cast(add({Code::Scalar, is_float(to) ? DType::F64 : DType::I64, Op::Copy, scalars_++}),
                to);
  }

  /// A hash of the key and the row's words decides, so any thread gets the same mask at any time.
  int dropout_factor() {
    const int key = cast(stream(Code::Index, DType::I64), DType::I32);
    const int half = scalar(DType::I32);
    const int low_half = scalar(DType::I32);
    const auto spread = [&](int x) { return apply(Op::Mul, {x, scalar(DType::I32)}); };
    const auto fold = [&](int x) {
      return apply(Op::Xor, {x, apply(Op::And, {apply(Op::Shr, {x, half}), low_half})});
    };
    int hash = key;
    for (const Op mix : {Op::Add, Op::Xor})
      hash = fold(spread(apply(mix, {hash, stream(Code::Load, DType::I32)})));
    hash = spread(hash);
    const int kept = add({Code::Apply, DType::Bool, Op::Le, -1, {scalar(DType::I32), hash}});
    return apply(Op::Mul, {cast(kept, dtype_), scalar(dtype_)});
  }

  DType dtype_;
  Body body_;
  int streams_ = 0;
  int scalars_ = 0;
  int dropout_factor_ = -1;
};

}  // namespace

Body softmax_peaks(DType dtype) {
  Writer w(dtype, false);
  w.accumulate(Op::Max, w.load());
  return w.finish();
}

Body softmax_weights(DType dtype, bool dropout) {
  Writer w(dtype, dropout);
  const int weight = w.weight();
  w.accumulate(Op::Add, weight);
  w.store(w.dropped(weight));
  return w.finish();
}

Body softmax_gradients(DType dtype, bool dropout) {
  Writer w(dtype, dropout);
  const int weight = w.weight();
  const int gradient = w.dropped(w.load());
  const int centred = w.apply(Op::Sub, {gradient, w.load()});
  w.store(w.dropped(weight));
  w.store(w.apply(Op::Mul, {weight, centred}));
  return w.finish();
}

DropoutScalars dropout_scalars(double probability) {
  const auto lowest_kept =
      static_cast<int64_t>(std::min(probability * 0x1p32, 0x1p32 - 1) - 0x1p31);
  const auto factor = std::bit_cast<int64_t>(probability < 1 ? 1 / (1 - probability) : 0.0);
  // The multipliers are 2^32 over the golden ratio, and the two of MurmurHash3's finaliser.
  return {16, 0xffff, 0x9e3779b9, 0x85ebca6b, 0xc2b2ae35, lowest_kept, factor};
}

}  // namespace pliant::kernel
