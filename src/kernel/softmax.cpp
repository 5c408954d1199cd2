#include "kernel/softmax.h"

namespace pliant::kernel {
namespace {

using ir::DType;
using Op = ir::PointOp;
using Code = Instruction::Code;

/// Each method adds an instruction. A cursor takes the next slot, so order matters.
class Writer {
 public:
  explicit Writer(DType dtype) : dtype_(dtype) {}

  int load() { return cursor(Code::Load); }
  void store(int value) { cursor(Code::Store, Op::Copy, {value}); }
  void accumulate(Op op, int value) { cursor(Code::Accumulate, op, {value}); }
  int apply(Op op, std::vector<int> operands) {
    return add({Code::Apply, body_[operands.back()].dtype, op, -1, std::move(operands)});
  }
  /// The exponential of the next cursor less the one after it.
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
  int cursor(Code code, Op op = Op::Copy, std::vector<int> operands = {}) {
    return add({code, dtype_, op, cursors_++, std::move(operands)});
  }

  DType dtype_;
  Body body_;
  int cursors_ = 0;
};

}  // namespace

Body softmax_peaks(DType dtype) {
  Writer w(dtype);
  w.accumulate(Op::Max, w.load());
  return w.finish();
}

Body softmax_weights(DType dtype) {
  Writer w(dtype);
  const int weight = w.weight();
  w.accumulate(Op::Add, weight);
  w.store(weight);
  return w.finish();
}

Body softmax_gradients(DType dtype) {
  Writer w(dtype);
  const int weight = w.weight();
  const int gradient = w.load();
  const int centred = w.apply(Op::Sub, {gradient, w.load()});
  w.store(weight);
  w.store(w.apply(Op::Mul, {weight, centred}));
  return w.finish();
}

}  // namespace pliant::kernel
