// Kernels for AArch64, cross-compiled and run under qemu.

#include <gmock/gmock.h>
#include <llvm/Support/Program.h>
#include <llvm/Support/TargetSelect.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <random>

#include "jit/codegen.h"
#include "jit/emit.h"
#include "jit/emit_tile.h"
#include "jit/jit.h"
#include "jit/machine.h"

namespace pliant::jit {
namespace {

namespace fs = std::filesystem;
using ir::DType;
using ir::PointOp;
using kernel::Element;
using kernel::Stride;
using kernel::Tile;
using Opcode = kernel::Instruction::Code;

constexpr const char* kTriple = "aarch64-linux-gnu";
constexpr int64_t kRows = 2;
constexpr int64_t kColumns = 37;  // whole vectors and a tail, for every type
constexpr int64_t kRoom = 2 * kRows * kColumns;
constexpr auto kTypes =
    std::to_array({DType::Bool, DType::U8, DType::I8, DType::I16, DType::I32, DType::I64,
                   DType::F16, DType::BF16, DType::F32, DType::F64});

template <class T>
T read_as(const char* place) {
  T value;
  std::memcpy(&value, place, sizeof value);
  return value;
}

double number_at(const char* place, DType dtype) {
  switch (dtype) {
    case DType::F64: return read_as<double>(place);
    case DType::F32: return read_as<float>(place);
    case DType::F16: return read_as<_Float16>(place);
    case DType::BF16: return std::bit_cast<float>(uint32_t{read_as<uint16_t>(place)} << 16);
    case DType::I64: return static_cast<double>(read_as<int64_t>(place));
    case DType::I32: return read_as<int32_t>(place);
    case DType::I16: return read_as<int16_t>(place);
    case DType::I8: return read_as<int8_t>(place);
    default: return read_as<uint8_t>(place);
  }
}

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string bytes_of(double value, DType dtype) {
  if (dtype == DType::F64) return bytes_of(value);
  if (dtype == DType::F16) return bytes_of(static_cast<_Float16>(value));
  if (is_float(dtype)) return bytes_of(static_cast<float>(value)).substr(4 - bytes(dtype));
  const auto whole = static_cast<int64_t>(value);
  return bytes_of(dtype == DType::Bool ? whole & 1 : whole).substr(0, bytes(dtype));
}

/// Collects kernels, their memory and their calls, and runs all in one process at the end.
class Aarch64 : public testing::Test {
 protected:
  static constexpr int64_t kBase = int64_t{1} << 32;

  Aarch64() {
    LLVMInitializeAArch64TargetInfo();
    LLVMInitializeAArch64Target();
    LLVMInitializeAArch64TargetMC();
    LLVMInitializeAArch64AsmPrinter();
    machine_ = make_machine(kTriple, "neoverse-n1", "");
    module_ = new_module(context_, *machine_);
    fs::create_directory(folder_);
  }
  ~Aarch64() override { fs::remove_all(folder_); }

  [[nodiscard]] Target target() const { return target_of(*machine_); }

  /// Returns the address that the bytes will have.
  int64_t place(const std::string& bytes) {
    memory_.resize((memory_.size() + 63) / 64 * 64);
    memory_ += bytes;
    return kBase + std::ssize(memory_) - std::ssize(bytes);
  }

  /// Quarters, with `least` as the smallest.
  std::string random(DType dtype, int64_t count, int least = -6) {
    std::string all;
    while (std::ssize(all) < count * bytes(dtype))
      all += bytes_of(least + static_cast<int>(random_() % 49) / 4.0, dtype);
    return all;
  }

  void call(const std::array<int64_t, 6>& arguments, const auto&... description) {
    const std::string name = "kernel" + std::to_string(kernels_.size());
    emit(*module_, name, description..., target());
    calls_ += bytes_of(std::ssize(kernels_)) + bytes_of(arguments);
    kernels_.push_back(module_->getFunction(name));
  }

  void expect(std::string name, int64_t address, DType dtype, std::string wanted,
              double tolerance = 0) {
    expected_.push_back({std::move(name), address, dtype, std::move(wanted), tolerance});
  }

  /// What this processor's kernel gives is expected, as other tests hold that to eager.
  void compare(const kernel::Body& body, const std::vector<Stride>& strides, double tolerance = 0,
               int least = -6) {
    kernel::Variant variant;
    std::vector<std::string> buffers;
    std::vector<char*> here;
    std::string there;
    std::vector<int64_t> row_steps, steps;
    buffers.reserve(strides.size());
    for (const kernel::Instruction& instruction : body) {
      if (!instruction.has_cursor()) continue;
      const bool is_index = std::ranges::any_of(
          body, [&](const auto& other) { return other.index() == &instruction - body.data(); });
      variant.set(instruction.slot, strides[instruction.slot]);
      here.push_back(
          buffers.emplace_back(random(instruction.dtype, kRoom, is_index ? 0 : least)).data());
      there += bytes_of(place(buffers.back()));
      steps.push_back(static_cast<int64_t>(strides[instruction.slot]) * bytes(instruction.dtype));
      row_steps.push_back(2 * kColumns * bytes(instruction.dtype));
    }
    compile(body, variant)
        ->function(here.data(), row_steps.data(), steps.data(), nullptr, kRows, kColumns);
    const auto list = [&](const std::vector<int64_t>& x) {
      return place({reinterpret_cast<const char*>(x.data()), 8 * x.size()});
    };
    call({place(there), list(row_steps), list(steps), 0, kRows, kColumns}, body, variant);
    expect(kernel::to_string(body), read_as<int64_t>(&there[there.size() - 8]), body.back().dtype,
           buffers.back(), tolerance);
  }

  void apply(PointOp op, DType from, DType to, double tolerance = 0, int least = -6) {
    kernel::Body body;
    std::vector<int> operands;
    const auto arity = static_cast<int>(info(op).arity);
    for (int i = 0; i < arity; ++i) {
      body.push_back(
          {Opcode::Load, op == PointOp::Select && i == 0 ? DType::Bool : from, PointOp::Copy, i});
      operands.push_back(i);
    }
    body.push_back({Opcode::Apply, to, op, -1, operands});
    body.push_back({Opcode::Store, to, PointOp::Copy, arity, {arity}});
    compare(body, std::vector(arity + 1, Stride::Unit), tolerance, least);
  }

  void run() {
    auto* type = llvm::ArrayType::get(kernels_[0]->getType(), kernels_.size());
    auto* table = llvm::cast<llvm::GlobalVariable>(module_->getOrInsertGlobal("kernels", type));
    table->setInitializer(llvm::ConstantArray::get(type, kernels_));
    const std::string object = folder_ / "kernels.o";
    const std::string runner = folder_ / "runner";
    const std::string in = folder_ / "in";
    const std::string out = folder_ / "out";
    std::ofstream(object) << generate_code(*machine_, *module_, llvm::CodeGenFileType::ObjectFile,
                                           nullptr);
    std::ofstream(in) << bytes_of(kBase) << bytes_of(memory_.size()) << memory_ << calls_;
    const std::string source = fs::path(PLIANT_TESTS) / "jit/aarch64_runner.c";
    ASSERT_EQ(execute({"clang-19", "-target", kTriple, "-static", "-fuse-ld=lld", source, object,
                       "-lm", "-o", runner}),
              0);
    ASSERT_EQ(execute({"qemu-aarch64", "-cpu", "neoverse-n1", runner}, {in, out, std::nullopt}), 0);
    std::ifstream(out).read(memory_.data(), std::ssize(memory_));
    for (const auto& [name, address, dtype, wanted, tolerance] : expected_) {
      for (size_t at = 0; at < wanted.size(); at += bytes(dtype)) {
        const double want = number_at(&wanted[at], dtype);
        const double got = number_at(&memory_[address - kBase + at], dtype);
        if (got == want || (std::isnan(got) && std::isnan(want))) continue;
        ASSERT_NEAR(got, want, tolerance * std::abs(want))
            << name << "element " << at / bytes(dtype);
      }
    }
  }

 private:
  struct Expected {
    std::string name;
    int64_t address;
    DType dtype;
    std::string wanted;
    double tolerance;
  };

  static int execute(llvm::ArrayRef<llvm::StringRef> command,
                     llvm::ArrayRef<std::optional<llvm::StringRef>> files = {}) {
    const auto program = llvm::sys::findProgramByName(command[0]);
    EXPECT_TRUE(program) << command[0].str() << " is missing. scripts/setup installs it.";
    return program ? llvm::sys::ExecuteAndWait(*program, command, std::nullopt, files) : -1;
  }

  const fs::path folder_ =
      fs::temp_directory_path() / ("pliant-aarch64-" + std::to_string(getpid()));
  std::mt19937 random_{0};  // NOLINT(bugprone-random-generator-seed): so that a failure repeats
  llvm::LLVMContext context_;
  std::unique_ptr<llvm::TargetMachine> machine_;
  std::unique_ptr<llvm::Module> module_;
  std::vector<llvm::Constant*> kernels_;
  std::string memory_, calls_;
  std::vector<Expected> expected_;
};

TEST_F(Aarch64, EveryPointOpAndCast) {
  using enum ir::Signature;
  for (const DType dtype : kTypes) {
    // A negative float has no value as an unsigned integer.
    for (const DType to : kTypes) apply(PointOp::Cast, dtype, to, 0, to == DType::U8 ? 0 : -6);
    apply(PointOp::Select, dtype, dtype);
    if (is_half(dtype)) continue;
    for (auto i = static_cast<int>(PointOp::Neg); i <= static_cast<int>(PointOp::Hypot); ++i) {
      const auto op = static_cast<PointOp>(i);
      const ir::Signature signature = info(op).signature;
      const bool needs_float = signature == Rounding || signature == Maths;
      if (is_float(dtype) ? signature == Bitwise : needs_float) continue;
      if (dtype == DType::Bool &&
          (signature == Arithmetic || op == PointOp::Shl || op == PointOp::Shr))
        continue;
      // The C libraries of the two are each within 4 ulp.
      const double ulp = dtype == DType::F32 ? 0x1p-23 : 0x1p-52;
      apply(op, dtype, signature == Compare ? DType::Bool : dtype,
            signature == Maths ? 8 * ulp : 0);
    }
  }
  run();
}

TEST_F(Aarch64, StridesReductionsGathersAndScatters) {
  using enum Stride;
  for (const DType dtype : kTypes) {
    const kernel::Instruction load{Opcode::Load, dtype, PointOp::Copy, 0};
    for (const Stride in : {Still, Strided})
      compare({load, {Opcode::Store, dtype, PointOp::Copy, 1, {0}}}, {in, Strided});
    compare({{Opcode::Load, DType::I64, PointOp::Copy, 0},
             {Opcode::Load, dtype, PointOp::Copy, 1, {0}},
             {Opcode::Store, dtype, PointOp::Copy, 2, {1}}},
            {Unit, Still, Unit});
    if (!is_accumulator(dtype)) continue;
    for (const PointOp op : {PointOp::Add, PointOp::Min, PointOp::Max}) {
      for (const Stride out : {Still, Unit})
        compare({load, {Opcode::Accumulate, dtype, op, 1, {0}}}, {Unit, out});
      compare({load,
               {Opcode::Load, DType::I64, PointOp::Copy, 1},
               {Opcode::Accumulate, dtype, op, 2, {0, 1}}},
              {Unit, Unit, Still});
    }
  }
  run();
}

TEST_F(Aarch64, TilesOfProducts) {
  const kernel::Registers registers{128, target().vector_registers, target().has_fma};
  for (const Element element :
       {Element::F32, Element::F64, Element::F16, Element::BF16, Element::I8}) {
    const DType stored = dtype_of(element);
    const DType sums = sums_of(element);
    const kernel::Tiling tiling(registers, sums);
    for (const Tile tile :
         {Tile{Tile::Kind::Outer, element, kernel::kMaxTileHeight, tiling.outer_width},
          Tile{Tile::Kind::Dot, element, tiling.dot_height, kernel::kDotWidth}}) {
      constexpr int64_t kDepth = 19;
      const bool is_outer = tile.kind == Tile::Kind::Outer;
      const int64_t columns = is_outer ? tile.width * tiling.lanes : tile.width;
      const std::string a = random(sums, tile.height * kDepth);
      const std::string b = random(stored, kDepth * columns);
      const std::string c = random(sums, tile.height * columns);
      std::string wanted;
      for (int64_t i = 0; i < tile.height * columns; ++i) {
        double sum = 0;
        for (int64_t k = 0, j = i % columns; k < kDepth; ++k) {
          sum +=
              number_at(&a[(i / columns * kDepth + k) * bytes(sums)], sums) *
              number_at(&b[(is_outer ? k * columns + j : j * kDepth + k) * bytes(stored)], stored);
        }
        wanted += bytes_of(2 * sum + number_at(&c[i * bytes(sums)], sums), sums);
      }
      const int64_t result = place(c);
      const kernel::Strip strip{.a = std::bit_cast<void*>(place(a)),
                                .b = std::bit_cast<void*>(place(b)),
                                .c = std::bit_cast<void*>(result),
                                .a_row_stride = kDepth,
                                .a_column_stride = 1,
                                .b_stride = is_outer ? columns : kDepth,
                                .c_stride = columns,
                                .depth = kDepth,
                                .count = 1,
                                .rows = tile.height,
                                .columns = columns,
                                .accumulate = 1,
                                .scale = 2};
      call({place(bytes_of(strip))}, tile);
      expect(std::string(name(stored)) + (is_outer ? " outer, " : " dot, "), result, sums, wanted);
    }
  }
  run();
}

}  // namespace
}  // namespace pliant::jit
