// PTX after decoding. Calls are inlined, so a kernel is one list of instructions.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "support/simulator/ptx/types.h"

namespace pliant::simulator::ptx {

constexpr int kLanes = 32;
constexpr size_t kMostParameterBytes = 4096;
constexpr size_t kMostSharedBytes = size_t{48} << 10;

/// One bit for each lane of a warp.
using Mask = uint32_t;
/// A register in each lane. The bits above its width mean nothing, so a reader must drop them.
using Lanes = std::array<uint64_t, kLanes>;
/// The number of a register, or the complement of the number of a constant.
using Operand = int32_t;

// The registers that every kernel has. The first four are three each, for x, y and z.
constexpr Operand kTid = 0;
constexpr Operand kNtid = 3;
constexpr Operand kCtaid = 6;
constexpr Operand kNctaid = 9;
constexpr Operand kLaneId = 12;
constexpr Operand kSink = 13;  // the first that can be written

enum class Space : uint8_t { Generic, Global, Shared, Local, Const, Param };
enum class Flow : uint8_t { Next, Branch, Barrier, Shuffle, Exit };
/// `Cached` is ld.global.nc. `Guess` is the load whose value a loop around atom.cas tries first.
enum class Access : uint8_t { None, Read, Cached, Guess, Write, Atomic, Swap };

class Warp;
struct Instruction;
using Handler = void (*)(const Instruction&, Warp&, Mask);

struct Instruction {
  Handler run = nullptr;
  Flow flow = Flow::Next;
  bool is_guarded = false;
  bool is_guard_negated = false;
  uint8_t outputs = 0;
  uint8_t inputs = 0;
  uint8_t variant = 0;  // means what the handler takes it to
  Type type = Type::B32;
  Type source_type = Type::B32;
  Rounding rounding = Rounding::Nearest;
  Space space = Space::Generic;
  Access access = Access::None;
  Operand guard = 0;
  std::array<Operand, 4> out{};
  std::array<Operand, 5> in{};  // an address comes first
  uint32_t target = 0;
  uint32_t line = 0;
  uint64_t offset = 0;
};

/// Each variable has a range of addresses to itself, so an overrun cannot reach its neighbour, and
/// is no better aligned than it asked to be. Its generic address is that plus `kWindow`.
struct Variable {
  static constexpr int kRangeBits = 20;
  static constexpr uint64_t kWindow = 0xFFFF'0000'0000'0000;
  enum class Home : uint8_t { Parameters, Tables, Shared, Dynamic, Thread };

  std::string name;
  Space space;
  Home home;
  uint64_t address;
  size_t offset;  // in its home
  size_t bytes;
};

using Extent = std::array<uint32_t, 3>;

struct Kernel {
  std::string name;
  std::shared_ptr<const std::string> text;  // of the module
  std::vector<Instruction> code;
  std::vector<Lanes> constants;
  std::vector<Variable> variables;  // the parameters come first
  std::vector<std::byte> tables;
  std::vector<Operand> unset;  // the registers that might be read before they are written
  Operand registers = kSink + 1;
  size_t parameters = 0;
  size_t parameter_bytes = 0;
  size_t shared_bytes = 0;
  size_t thread_bytes = 0;
  uint64_t most_threads = 1024;
  Extent required_block{};  // zeros if any will do
  bool has_barrier = false;
};

}  // namespace pliant::simulator::ptx
