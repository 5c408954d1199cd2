#include "backend/cpu/arena.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

namespace pliant::cpu {
namespace {

constexpr size_t kMegabyte = size_t{1} << 20;

size_t resident_bytes(char* start, size_t bytes) {
  const auto page = static_cast<size_t>(getpagesize());
  std::vector<unsigned char> pages(bytes / page);
  EXPECT_EQ(mincore(start, bytes, pages.data()), 0);
  return page * std::ranges::count_if(pages, [](unsigned char flags) { return (flags & 1) != 0; });
}

TEST(Arena, FreedBlocksServeALargerOne) {
  Arena arena;
  char* const first = arena.take(kMegabyte);
  char* const second = arena.take(kMegabyte);
  char* const third = arena.take(kMegabyte);
  for (char* block : {first, third, second}) arena.give(block, kMegabyte);
  EXPECT_EQ(arena.kept(), 3 * kMegabyte);
  EXPECT_EQ(arena.take(4 * kMegabyte), first);
  EXPECT_EQ(arena.kept(), 0U);
}

TEST(Arena, TrimmingReleasesPages) {
  Arena arena;
  char* const block = arena.take(4 * kMegabyte);
  std::memset(block, 1, 4 * kMegabyte);
  arena.give(block, 4 * kMegabyte);
  EXPECT_EQ(resident_bytes(block, 4 * kMegabyte), 4 * kMegabyte);
  arena.trim(kMegabyte);
  EXPECT_EQ(resident_bytes(block, 4 * kMegabyte), kMegabyte);
}

TEST(Arena, GrowsPastOneStretchButRefusesAHugeBlock) {
  Arena arena;
  const size_t bytes = 600 * kMegabyte;
  char* const first = arena.take(bytes);
  char* const second = arena.take(bytes);
  ASSERT_TRUE(first != nullptr && second != nullptr);
  EXPECT_TRUE(first + bytes <= second || second + bytes <= first);
  EXPECT_EQ(arena.take(2 * bytes), nullptr);
}

TEST(Arena, LiveBlocksKeepTheirContents) {
  struct Block {
    char* start;
    size_t bytes;
    char fill;
  };
  Arena arena;
  std::vector<Block> live;
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the test repeats itself
  for (int step = 0; step < 5000; ++step) {
    if (live.empty() || (live.size() < 40 && random() % 2 == 0)) {
      const size_t bytes = 64 * (1 + random() % 500);
      live.push_back({arena.take(bytes), bytes, static_cast<char>(1 + step % 100)});
      std::memset(live.back().start, live.back().fill, bytes);
      continue;
    }
    std::swap(live[random() % live.size()], live.back());
    const auto [start, bytes, fill] = live.back();
    live.pop_back();
    ASSERT_EQ(std::count(start, start + bytes, fill), static_cast<ptrdiff_t>(bytes));
    arena.give(start, bytes);
    const size_t limit = random() % 200'000;
    arena.trim(limit);
    ASSERT_LE(arena.kept(), limit);
  }
}

}  // namespace
}  // namespace pliant::cpu
