// Moves between registers and between lanes, and the trap.
#include "support/simulator/ptx/fault.h"
#include "support/simulator/ptx/statement.h"

namespace pliant::simulator::ptx {
namespace {

using enum Type;

enum class Shuffle : uint8_t { Up, Down, Butterfly, Index };

void pack(const Instruction& i, Warp& warp, Mask mask) {
  const int width = bits_of(i.type) / i.inputs;
  warp.for_each(mask, [&](int lane) {
    uint64_t bits = 0;
    for (int k = 0; k < i.inputs; ++k)
      bits |= (warp.in(i.in[k])[lane] & low_bits(width)) << k * width;
    warp.out(i.out[0])[lane] = bits;
  });
}

void unpack(const Instruction& i, Warp& warp, Mask mask) {
  const int width = bits_of(i.type) / i.outputs;
  warp.for_each(mask, [&](int lane) {
    const uint64_t bits = warp.in(i.in[0])[lane];
    for (int k = 0; k < i.outputs; ++k) warp.out(i.out[k])[lane] = bits >> k * width;
  });
}

void shuffle(const Instruction& i, Warp& warp, Mask mask) {
  const Lanes values = warp.in(i.in[0]);
  const auto mode = static_cast<Shuffle>(i.variant);
  warp.for_each(mask, [&](int lane) {
    const int b = static_cast<int>(warp.in(i.in[1])[lane] & 31);
    const uint64_t c = warp.in(i.in[2])[lane];
    const auto members = static_cast<Mask>(warp.in(i.in[3])[lane]);
    const int segment = static_cast<int>(c >> 8 & 31);
    const int bound = (lane & segment) | (static_cast<int>(c & 31) & ~segment);
    const int wanted = mode == Shuffle::Up          ? lane - b
                       : mode == Shuffle::Down      ? lane + b
                       : mode == Shuffle::Butterfly ? lane ^ b
                                                    : (lane & segment) | (b & ~segment);
    const bool is_in_range = mode == Shuffle::Up ? wanted >= bound : wanted <= bound;
    const int source = is_in_range ? wanted : lane;
    if ((warp.live() >> source & 1) == 0)
      throw Fault(Fault::Kind::Undefined, "a shuffle reads exited lane " + std::to_string(source));
    if ((members >> lane & members >> source & 1) == 0)
      throw Fault(Fault::Kind::Undefined, "a shuffle involves a lane outside its mask");
    warp.out(i.out[0])[lane] = values[source];
    if (i.outputs == 2) warp.out(i.out[1])[lane] = is_in_range;
  });
}

void trap(const Instruction& /*unused*/, Warp& warp, Mask mask) {
  warp.for_each(mask, [](int /*unused*/) { throw Fault(Fault::Kind::Trap, "a trap"); });
}

void decode_mov(Statement& s) {
  const size_t outputs = s.argument(0).operands.size();
  const size_t inputs = s.argument(1).operands.size();
  const size_t pieces = outputs * inputs;
  if (pieces == 1) {
    s.take_type({Pred, B16, B32, B64, U16, U32, U64, S16, S32, S64, F32, F64});
    return s.lanewise([](uint64_t a) { return a; });
  }
  s.take_type({B32, B64});
  s.require((pieces == 2 || pieces == 4) && (outputs == 1 || inputs == 1));
  s.instruction().run = outputs == 1 ? pack : unpack;
  s.take_output(outputs);
  s.take_input(inputs);
}

void decode_shuffle(Statement& s) {
  Instruction& i = s.instruction();
  s.require(s.take("sync") && !i.is_guarded);
  i.variant = s.take_one({"up", "down", "bfly", "idx"});
  s.take_type({B32});
  i.run = shuffle;
  i.flow = Flow::Shuffle;
  s.take_output(s.argument(0).operands.size(), Argument::Form::Both);
  for (int k = 0; k < 4; ++k) s.take_input();
}

}  // namespace

void decode_move(Statement& s) {
  if (s.is("mov")) decode_mov(s);
  if (s.is("shfl")) decode_shuffle(s);
  if (s.is("trap")) s.instruction().run = trap;
  if (s.is("selp")) {
    s.take_type({B16, B32, B64, U16, U32, U64, S16, S32, S64, F32, F64});
    s.lanewise([](uint64_t a, uint64_t b, uint64_t c) { return b ^ ((a ^ b) & -(c & 1)); });
  }
}

}  // namespace pliant::simulator::ptx
