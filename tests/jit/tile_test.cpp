#include <gmock/gmock.h>

#include <numeric>

#include "jit/jit.h"

namespace pliant::jit {
namespace {

using ir::DType;
using kernel::Element;
using kernel::Tile;

TEST(Tile, IsCompiledOnce) {
  const kernel::Tiling tiling(registers(), DType::F32);
  for (const Tile& tile :
       {Tile{Tile::Kind::Outer, Element::F32, kernel::kMaxTileHeight, tiling.outer_width},
        Tile{Tile::Kind::Dot, Element::F32, tiling.dot_height, kernel::kDotWidth},
        Tile{Tile::Kind::Transpose, Element::F32}}) {
    EXPECT_EQ(compile(tile), compile(tile));
  }
}

TEST(Tile, AddsOnceToTheRowsThatExistAndToNoOthers) {
  constexpr int64_t kDepth = 3;
  constexpr int64_t kHeight = kernel::kMaxTileHeight;
  const int64_t lanes = kernel::Tiling(registers(), DType::F32).lanes;
  std::vector<float> a(kHeight * kDepth);
  std::vector<float> b(kDepth * lanes);
  std::iota(a.begin(), a.end(), 1);
  std::iota(b.begin(), b.end(), -5);
  for (int64_t rows = 1; rows <= kHeight; ++rows) {
    std::vector<float> c(kHeight * lanes, 0.5);
    std::vector<float> wanted = c;
    for (int64_t i = 0; i < rows * lanes; ++i) {
      for (int64_t k = 0; k < kDepth; ++k)
        wanted[i] += 2 * a[i / lanes * kDepth + k] * b[k * lanes + i % lanes];
    }
    const kernel::Strip strip{.a = a.data(),
                              .b = b.data(),
                              .c = c.data(),
                              .a_row_stride = kDepth,
                              .a_column_stride = 1,
                              .b_stride = lanes,
                              .c_stride = lanes,
                              .depth = kDepth,
                              .count = 1,
                              .rows = rows,
                              .accumulate = 1,
                              .scale = 2};
    compile({Tile::Kind::Outer, Element::F32, kHeight, 1})(&strip);
    EXPECT_EQ(c, wanted) << rows << " rows";
  }
}

#ifdef __x86_64__
/// They are not run, since this processor may lack their instructions.
void compile_every_tile_for(const char* processor) {
  setenv("_PLIANT_TEST_CPU", processor, 1);  // NOLINT(concurrency-mt-unsafe)
  for (size_t i = 0; i < kernel::kElements; ++i) {
    const auto element = static_cast<Element>(i);
    if (element == Element::BF16Pair && !registers().has_bf16_pairs) continue;
    for (const auto kind : {Tile::Kind::Outer, Tile::Kind::Dot, Tile::Kind::Transpose})
      compile({kind, element, 2, kernel::kDotWidth});
  }
  std::_Exit(registers().has_int8_quads ? 0 : 1);
}

TEST(TileDeathTest, CompilesForProcessorsWithDotProducts) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a new process, which has chosen no processor
  EXPECT_EXIT(compile_every_tile_for("znver4"), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(compile_every_tile_for("alderlake"), testing::ExitedWithCode(0), "");
}
#endif

TEST(Tiling, FillsTheRegistersOfEachProcessor) {
  const auto sizes = [](kernel::Registers registers) {
    const kernel::Tiling tiling(registers, DType::F32);
    return std::tuple(tiling.lanes, tiling.outer_width, tiling.dot_height);
  };
  EXPECT_EQ(sizes({128, 16, false}), std::tuple(4, 2, 2));
  EXPECT_EQ(sizes({256, 16, true}), std::tuple(8, 2, 3));
  EXPECT_EQ(sizes({512, 32, true}), std::tuple(16, 4, 6));
}

}  // namespace
}  // namespace pliant::jit
