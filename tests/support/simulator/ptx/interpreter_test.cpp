// The tests of the GPU's kernels are worth only as much as these checks.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <set>

#include "support/simulator/machine.h"
#include "support/simulator/ptx/fault.h"
#include "support/simulator/ptx/launch.h"
#include "support/simulator/ptx/parser.h"

namespace pliant::simulator::ptx {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// %base is the buffer. %own and %mine are this thread's word of it and of `s`.
constexpr const char* kStart = R"(.version 7.0
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 dynamic[];
.const .align 4 .u32 table[3] = {7, 8};
.func (.param .b32 result) twice(.param .b32 x) {
  .reg .b32 %r<2>;
  ld.param.u32 %r0, [x]; add.s32 %r1, %r0, %r0; st.param.b32 [result+0], %r1; ret;
}
.visible .entry k(.param .u64 buffer) {
  .reg .pred %p, %first; .reg .b16 %h; .reg .b32 %t, %r<4>; .reg .b64 %base, %own, %mine, %rd;
  .shared .align 4 .b8 s[256];
  .local .align 4 .b8 depot[8];
  ld.param.u64 %base, [buffer]; mov.u32 %t, %tid.x; setp.eq.u32 %first, %t, 0;
  mul.wide.u32 %rd, %t, 4; add.s64 %own, %base, %rd; mov.u64 %mine, s; add.s64 %mine, %mine, %rd;
)";

class Interpreter : public testing::Test {
 protected:
  Interpreter() { std::memset(buffer.backdoor, 0, buffer.bytes); }
  ~Interpreter() override { release(buffer.address); }

  /// What went wrong in blocks of 64 threads, if anything.
  std::string fault(const std::string& body, uint32_t blocks = 1, int device = 0) {
    uint64_t address = buffer.address;
    void* parameter = &address;
    try {
      run(parse(kStart + body + "\n}").at(0),
          {device, {blocks, 1, 1}, {64, 1, 1}, 16, &parameter, seed++});
    } catch (const Fault& fault) {
      return fault.what();
    }
    return "";
  }

  [[nodiscard]] uint32_t word(size_t index) const {
    uint32_t value = 0;
    std::memcpy(&value, buffer.backdoor + 4 * index, 4);
    return value;
  }

  /// What a thread has in %r0 at the end.
  uint32_t result(const std::string& body, size_t thread = 0) {
    EXPECT_EQ(fault(body + " st.global.u32 [%own], %r0;"), "");
    return word(thread);
  }

  const Allocation buffer = *allocate(0, 258);
  uint64_t seed = 0;
};

TEST_F(Interpreter, RefusesWhatItDoesNotKnow) {
  EXPECT_THAT(fault("sin.approx.f32 %r0, %r1;"), HasSubstr("line 16: unknown instruction"));
  for (const char* body :
       {"add.ftz.f32 %r0, %r1, %r1;", "add.s32 %r0, %r1;", "cvt.f32.s32 %r0, %t;", ".loc 1 2 3",
        ".reg .f64 %d; ld.f32 %d, [%own];", "mov.u32 %r4, 0;", "mov.u32 %tid.x, 0;", "bra nowhere;",
        "call.uni sinf, ();", "{", ".shared .b8 large[49152];"})
    EXPECT_THAT(fault(body), testing::StartsWith("line ")) << body;
}

TEST_F(Interpreter, ConvertsAsTheManualSays) {
  EXPECT_EQ(result("cvt.rzi.s32.f32 %r0, 0f7FC00000;"), 0U);
  EXPECT_EQ(result("cvt.rzi.s32.f64 %r0, 0d7FF8000000000000;"), 0x8000'0000U);
  EXPECT_EQ(result("cvt.rzi.s32.f32 %r0, 0f4F000000;"), 0x7FFF'FFFFU);
  EXPECT_EQ(result("cvt.rni.s32.f32 %r0, 0f40200000;"), 2U);
  EXPECT_EQ(result("cvt.sat.u8.s32 %r0, 300;"), 255U);
  EXPECT_EQ(result("cvt.rp.f32.s32 %r0, 16777217;"), 0x4B80'0001U);
  EXPECT_EQ(result("cvt.rn.f16x2.f32 %r0, 0f477FF000, 0f33000001;"), 0x7C00'0001U);
  EXPECT_EQ(result("cvt.rz.f16x2.f32 %r0, 0f477FF000, 0f33000001;"), 0x7BFF'0000U);
  EXPECT_EQ(result("add.rn.f32 %r0, 0f7F800000, 0fFF800000;"), 0x7FFF'FFFFU);
}

TEST_F(Interpreter, SurvivesAnyDivision) {
  EXPECT_EQ(fault("div.s32 %r0, %t, 0; rem.u64 %rd, %rd, 0; div.s32 %r0, -2147483648, -1;"), "");
}

TEST_F(Interpreter, CallsFunctions) {
  EXPECT_EQ(result("{ .param .b32 a; .param .b32 b; st.param.b32 [a+0], %t;"
                   "call.uni (b), twice, (a); ld.param.b32 %r0, [b+0]; }",
                   21),
            42U);
}

TEST_F(Interpreter, StartsRegistersAsJunk) {
  EXPECT_EQ(result("mov.u32 %r0, 5;"), 5U);
  EXPECT_NE(result("@%first bra skip; mov.u32 %r0, 5; skip:"), 5U);
}

TEST_F(Interpreter, ChecksGlobalAddresses) {
  EXPECT_EQ(fault("ld.global.u16 %h, [%base+256];"), "");
  EXPECT_THAT(fault("ld.global.u32 %r0, [%own+4];"),
              AllOf(HasSubstr("out of bounds"), HasSubstr("thread 63 of block (0, 0, 0)"),
                    HasSubstr("line 16: ld.global.u32")));
  EXPECT_THAT(fault("st.u32 [%own+-4], 0;"), HasSubstr("out of bounds"));
  EXPECT_THAT(fault("ld.global.v2.u32 {%r0, %r1}, [%base+4];"), HasSubstr("misaligned"));
  EXPECT_THAT(fault("ld.global.u32 %r0, [%base];", 1, 1), HasSubstr("belongs to device 0"));
}

TEST_F(Interpreter, ChecksTheAddressesOfVariables) {
  EXPECT_EQ(result("ld.const.u32 %r0, [table+4];"), 8U);
  EXPECT_EQ(result("st.local.u32 [depot], %t; cvta.local.u64 %rd, depot; ld.u32 %r0, [%rd];", 9),
            9U);
  for (const char* body :
       {"st.shared.u32 [%mine+4], 0;", "@%first st.shared.u32 [dynamic+16], 0;",
        "st.local.u32 [depot+8], 0;", "ld.const.u32 %r0, [table+12];", "st.u32 [%mine], 0;"})
    EXPECT_THAT(fault(body), HasSubstr("out of bounds")) << body;
  EXPECT_THAT(fault("st.shared.u64 [s], 0;"), HasSubstr("misaligned"));
  EXPECT_THAT(fault("st.local.u32 [%mine], 0;"), HasSubstr("another space"));
}

TEST_F(Interpreter, FindsReadsOfUnwrittenSharedMemory) {
  EXPECT_THAT(fault("st.shared.u16 [%mine], 0; ld.shared.u32 %r0, [%mine];"),
              HasSubstr("not been written"));
}

TEST_F(Interpreter, FindsRacesInSharedMemory) {
  const std::string write = "st.shared.u32 [%mine], %t;";
  const std::string read = "ld.shared.u32 %r0, [s+160];";
  const std::string wait = "bar.sync 0;";
  EXPECT_EQ(result(write + wait + read + wait + write), 40U);
  for (int order = 0; order < 8; ++order) {
    EXPECT_THAT(fault(write + wait + write + read), HasSubstr("race in shared"));
    EXPECT_THAT(fault(write + wait + read + write), HasSubstr("race in shared"));
    EXPECT_THAT(fault("st.shared.u32 [s], 0;"), HasSubstr("race in shared"));
  }
}

TEST_F(Interpreter, FindsRacesInGlobalMemory) {
  const std::string ordered = "st.global.u32 [%own], %t; bar.sync 0; ld.global.u8 %h, [%base+9];";
  EXPECT_EQ(fault(ordered), "");
  EXPECT_EQ(fault("st.global.u32 [%base], %t;", 2), "");
  EXPECT_THAT(fault(ordered, 2), HasSubstr("another block"));
  EXPECT_THAT(fault("st.global.u32 [%own], %t; ld.global.u8 %h, [%base+9];"),
              HasSubstr("race in global"));
  EXPECT_THAT(fault("@%first st.global.u32 [%base], 0; atom.global.add.u32 %r0, [%base], 1;"),
              HasSubstr("race in global"));
  EXPECT_THAT(fault("st.global.u32 [%own], %t; ld.global.nc.u32 %r0, [%own];"),
              HasSubstr("non-coherent"));
}

TEST_F(Interpreter, RunsAtomics) {
  EXPECT_EQ(
      fault("atom.global.add.u32 %r0, [%base], 1; atom.global.add.f32 %r0, [%base+4], 0f00000001;"
            "ld.global.u32 %r0, [%base+8];"
            "again: add.s32 %r1, %r0, 2; atom.global.cas.b32 %r2, [%base+8], %r0, %r1;"
            "setp.ne.s32 %p, %r2, %r0; mov.u32 %r0, %r2; @%p bra again;",
            3),
      "");
  EXPECT_EQ(word(0), 192U);
  EXPECT_EQ(word(1), 0U);  // subnormals are flushed
  EXPECT_EQ(word(2), 384U);
}

TEST_F(Interpreter, VariesTheOrder) {
  std::set<uint32_t> last_blocks;
  std::set<uint32_t> last_warps;
  for (int i = 0; i < 32; ++i) {
    EXPECT_EQ(fault("mov.u32 %r0, %ctaid.x; st.global.v2.u32 [%base], {%r0, %t};", 3), "");
    last_blocks.insert(word(0));
    last_warps.insert(word(1) / kLanes);
  }
  EXPECT_EQ(last_blocks.size(), 3U);
  EXPECT_EQ(last_warps.size(), 2U);
}

TEST_F(Interpreter, ShufflesOnceTheLanesHaveMet) {
  EXPECT_EQ(result("@%first bra far; back: shfl.sync.bfly.b32 %r0, %t, 1, 31, -1; bra end;"
                   "far: mov.u32 %t, 77; bra back; end:",
                   1),
            77U);
  EXPECT_EQ(result("shfl.sync.down.b32 %r0, %t, 4, 31, -1;", 33), 37U);
  EXPECT_EQ(result("shfl.sync.down.b32 %r0, %t, 4, 31, -1;", 30), 30U);
  EXPECT_EQ(result("shfl.sync.idx.b32 %r0, %t, 1, 0x181F, -1;", 12), 9U);
}

TEST_F(Interpreter, FindsDivergence) {
  const std::string shuffle = "shfl.sync.bfly.b32 %r0, %t, 1, 31, -1;";
  const auto apart = [](const std::string& step) {
    return "@%p bra other;" + step + "ret; other:" + step;
  };
  EXPECT_EQ(fault("@%first ret; bar.sync 0;"), "");
  EXPECT_THAT(fault("@%first ret;" + shuffle), HasSubstr("exited lane 0"));
  EXPECT_THAT(fault("setp.lt.u32 %p, %t, 8;" + apart(shuffle)), HasSubstr("divergent shuffle"));
  EXPECT_THAT(fault("setp.lt.u32 %p, %t, 8;" + apart("bar.sync 0;")),
              HasSubstr("divergent barrier"));
  EXPECT_THAT(fault("setp.lt.u32 %p, %t, 32;" + apart("bar.sync 0;")),
              HasSubstr("divergent barrier"));
}

TEST_F(Interpreter, StopsAtATrapOrARunaway) {
  EXPECT_THAT(fault("@%first trap;"), HasSubstr("a trap, in thread 0"));
  EXPECT_THAT(fault("again: bra again;"), HasSubstr("too long"));
}

}  // namespace
}  // namespace pliant::simulator::ptx
