#include "kernel/body.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace pliant::kernel {
namespace {

using ir::DType;
using ir::PointOp;

template <class Action>
void with_type(DType dtype, const Action& action) {
  switch (dtype) {
    case DType::I32: action(int32_t{}); break;
    case DType::I64: action(int64_t{}); break;
    case DType::F32: action(float{}); break;
    default: action(double{}); break;
  }
}

template <class T>
T identity_of(PointOp op) {
  using Limits = std::numeric_limits<T>;
  if (op == PointOp::Add || op == PointOp::Mul) return op == PointOp::Add ? 0 : 1;
  if constexpr (Limits::has_infinity)
    return op == PointOp::Min ? Limits::infinity() : -Limits::infinity();
  return op == PointOp::Min ? Limits::max() : Limits::lowest();
}

template <class T>
T combined(PointOp op, T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  if (op == PointOp::Add)
    return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
  if (op == PointOp::Mul)
    return static_cast<T>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
  return (op == PointOp::Min ? b < a : b > a) || std::isnan(b) ? b : a;
}

}  // namespace

uint64_t identity(PointOp op, DType dtype) {
  uint64_t bits = 0;
  with_type(dtype, [&]<class T>(T) {
    const T value = identity_of<T>(op);
    std::memcpy(&bits, &value, sizeof(T));
  });
  return bits;
}

void reset(PointOp op, DType dtype, void* data, int64_t count) {
  with_type(dtype,
            [&]<class T>(T) { std::fill_n(static_cast<T*>(data), count, identity_of<T>(op)); });
}

void combine(PointOp op, DType dtype, void* into, const void* from, int64_t count) {
  with_type(dtype, [&]<class T>(T) {
    T* const total = static_cast<T*>(into);
    for (int64_t i = 0; i < count; ++i)
      total[i] = combined(op, total[i], static_cast<const T*>(from)[i]);
  });
}

int cost(const Body& body) {
  int total = 0;
  for (const Instruction& step : body) {
    if (step.code == Instruction::Code::Scalar) continue;
    total += info(step.op).signature == ir::Signature::Maths ? 12 : 1;
  }
  return total;
}

std::string to_string(const Body& body) {
  static constexpr std::array kCodes = {"scalar", "index", "load", "", "store", "accumulate "};
  std::string text;
  for (size_t i = 0; i < body.size(); ++i) {
    const Instruction& step = body[i];
    if (!step.writes()) text += "v" + std::to_string(i) + " = ";
    text += kCodes[static_cast<size_t>(step.code)];
    if (step.code == Instruction::Code::Apply || step.code == Instruction::Code::Accumulate) {
      text += info(step.op).name;
    }
    text.append(".").append(name(step.dtype));
    if (step.slot >= 0) text += " #" + std::to_string(step.slot);
    for (const int operand : step.operands) text += " v" + std::to_string(operand);
    text += "\n";
  }
  return text;
}

}  // namespace pliant::kernel
