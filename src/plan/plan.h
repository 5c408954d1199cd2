// A compiled graph as plain data: kernels, library calls and checks, in the order that they run.
//
// Tensors are in numbered slots, and numbers in the registers of a size program. A plan holds no
// code, no tensor and no address, so it is the same for every back end with the same capabilities.
#pragma once

#include <set>

#include "ir/graph.h"
#include "kernel/body.h"
#include "shape/program.h"

namespace pliant::plan {

using shape::Register;
using Registers = std::vector<Register>;
constexpr int kNone = -1;  // as a slot, a register or a position

/// A value as a tensor: a slot's own, or a view of it.
struct Operand {
  int slot;
  bool is_view = false;
  Registers sizes, strides;
  Register offset = kNone;
};

/// How a tensor from outside the plan takes a slot: an input, or a library call's result.
struct Binding {
  /// A size or a gap, which gives a symbol its value or else must equal the register.
  struct Number {
    Register reg;
    bool binds;
  };
  int slot;
  ir::DType dtype;
  bool is_contiguous;
  ir::Order order;
  std::vector<ir::Spacing> spacing;  // empty if it is dense
  std::vector<Number> sizes, gaps;
  Register unit_strides = kNone;  // if it binds that symbol of its ir::Packing
  ir::Device device = ir::Device::Cpu;
};

struct Input {
  int index;
  Binding binding;
};

struct Constant {
  int slot;
  ir::DType dtype;
  std::vector<int64_t> sizes;
  ir::Order order;
  std::shared_ptr<const ir::Bytes> bytes;
  ir::Device device = ir::Device::Cpu;
};

/// A condition that the graph relies on, as a message or a search needs it.
struct Check {
  struct Symbol {
    std::string name;
    shape::Type type;
    Register reg;
  };
  ir::Check::Kind kind;
  std::string text;
  std::string where;
  std::vector<Symbol> symbols;
};

/// Misses unless the condition is true.
struct Test {
  Register condition;
  size_t check;
};

/// A fused kernel. See passes/schedule.h.
struct Launch {
  /// In elements, within a slot or a scratch buffer. With neither, it only counts.
  struct Cursor {
    int slot = kNone;
    int scratch = kNone;
    Register offset;
    Registers strides;
  };
  struct LoopNest {
    kernel::Body body;
    kernel::Variant expected;  // how the cursors moved in the call that was captured
    Registers extents;
    Register elements;
    std::vector<Cursor> cursors;
    Registers scalars;
  };
  struct Buffer {
    ir::DType dtype;
    std::optional<ir::PointOp> accumulates;
  };
  struct Result : Buffer {
    int slot;
    int takes_over;  // the slot whose memory it gets, or kNone for new memory
    Registers sizes;
    ir::Order order;
  };
  struct Scratch : Buffer {
    Register row_elements;
  };

  size_t shared = 0;      // how many of the outer loops all nests have in common
  bool in_place = false;  // it writes some elements of an input
  std::vector<LoopNest> nests;
  std::vector<Result> results;
  std::vector<Scratch> scratch;

  ir::Device device = ir::Device::Cpu;
  // On a GPU. See passes/arrange.h.
  bool rows_are_adjacent = false;
  Register zero = kNone, one = kNone;  // its code needs no argument for these numbers
};

/// The products of the first operand with each of the others, or else one convolution, in new
/// contiguous tensors.
struct Product {
  std::vector<Operand> operands;
  std::vector<int> results;
  std::optional<Launch> epilogue;  // one loop that goes over the results element by element
  ir::Device device = ir::Device::Cpu;
  ir::DType dtype = ir::DType::F32;  // of the results
  std::optional<ir::Convolution> convolution;
  Registers sizes;  // of its result
};

struct LibraryCall {
  std::shared_ptr<const ir::Callee> callee;
  std::vector<Operand> operands;
  Registers numbers;
  std::vector<Binding> results;
  std::vector<bool> in_place;   // by operand: whether it is written where it is. Empty if none is.
  bool sends = false;           // it is the last collective before a wait
  bool is_last_custom = false;  // no custom operator comes after this one
};

/// Gives a register the one element of a tensor. On a GPU, that waits for all earlier steps.
struct Read {
  Operand operand;
  Register into;
};

/// For every collective so far.
struct Wait {};

/// The elements of an input that a kernel is about to write.
struct Target {
  Operand view;
  // For a scatter: its loops, and for each dimension an index, or a loop, or kNone.
  Registers loops;
  std::vector<std::variant<Operand, int>> indices;
};

struct Step {
  size_t evaluated;  // how many instructions of the size program run before it
  std::variant<Test, Launch, Product, LibraryCall, Read, Wait> work;
  std::vector<int> dead;  // slots that no later step reads
  std::optional<Target> saves;
};

/// What a step means to a person.
struct Note {
  enum class Kind : uint8_t { Check, Kernel, Library, Read };
  Kind kind;
  std::string name;  // in a profile
  std::string text;
  std::string why;           // it is a library call
  std::string where;         // the user's file and line
  std::set<size_t> follows;  // the steps whose results it reads
};

struct Plan {
  shape::Program sizes;
  size_t slots = 0;

  // A run begins with these, in this order.
  Registers given;
  size_t evaluated_before_inputs = 0;
  std::vector<Constant> constants;
  std::vector<Input> inputs;
  bool conforms = false;  // a tensor with another layout is copied, and is no miss

  std::vector<Step> steps;
  size_t entry_steps = 0;  // these first ones test the inputs' sizes
  /// The first step that writes an input without saving it. No step after it can miss.
  size_t point_of_no_return = 0;

  std::vector<Operand> outputs;  // the graph's, and then its saved values
  std::vector<bool> in_place;    // by output: whether it is left in the input it is a version of
  Registers reports;

  std::vector<Check> checks;  // in the graph's order
  std::vector<Note> notes;    // by step
  int kernels = 0;
  int library_calls = 0;  // products included, and collectives not

  [[nodiscard]] size_t evaluated_by(size_t count) const {
    return count == 0 ? evaluated_before_inputs : steps[count - 1].evaluated;
  }
  [[nodiscard]] bool is_in_place(size_t output) const {
    return output < in_place.size() && in_place[output];
  }
};

}  // namespace pliant::plan
