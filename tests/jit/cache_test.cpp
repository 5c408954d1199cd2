#include "jit/cache.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>
#include <fstream>

namespace pliant::jit {
namespace {

namespace fs = std::filesystem;

class Cache : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root_.data()), nullptr); }
  void TearDown() override { fs::remove_all(root_); }

  [[nodiscard]] fs::path folder() const { return fs::path(root_) / "not" / "there"; }

  [[nodiscard]] std::vector<fs::path> files() const {
    std::vector<fs::path> found;
    for (const auto& entry : fs::recursive_directory_iterator(root_)) {
      if (entry.is_regular_file()) found.push_back(entry);
    }
    return found;
  }

 private:
  std::string root_ = fs::temp_directory_path() / "pliant-XXXXXX";
};

TEST_F(Cache, KeepsEntriesByKeyForTheUserAlone) {
  const DiskCache cache(folder());
  cache.store("one", "first");
  cache.store("two", "second");
  EXPECT_EQ(cache.load("one"), "first");
  EXPECT_EQ(cache.load("three"), std::nullopt);
  EXPECT_EQ(fs::status(folder()).permissions(), fs::perms::owner_all);

  for (const fs::path& file : files())
    fs::permissions(file, fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(cache.load("one"), std::nullopt);
}

TEST_F(Cache, IgnoresAnyDamageAndAnotherKeysEntry) {
  const DiskCache cache(folder());
  cache.store("key", "object");
  const fs::path file = files().at(0);
  const std::string whole(std::istreambuf_iterator<char>(std::ifstream(file).rdbuf()), {});
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string flipped = whole;
    flipped[i] ^= 1;
    for (const std::string& damaged : {flipped, whole.substr(0, i), whole + "x"}) {
      std::ofstream(file) << damaged;
      EXPECT_EQ(cache.load("key"), std::nullopt);
    }
  }
  fs::remove(file);
  cache.store("other", "object");
  fs::copy_file(files().at(0), file);
  EXPECT_EQ(cache.load("key"), std::nullopt);
  cache.store("key", "mended");
  EXPECT_EQ(cache.load("key"), "mended");
}

TEST_F(Cache, StaysWithinItsBound) {
  constexpr size_t kFiles = 512;
  const DiskCache cache(folder(), kFiles * 4096);
  for (size_t i = 0; i < 3 * kFiles; ++i) cache.store(std::to_string(i), std::string(3000, 'x'));
  EXPECT_THAT(files().size(), testing::AllOf(testing::Le(kFiles), testing::Gt(kFiles / 2)));
}

TEST_F(Cache, MakingRoomRemovesOnlyItsOwnEntries) {
  const DiskCache cache(folder(), uintmax_t{256} * 4096);  // one entry on each shelf
  cache.store("key", "object");
  const fs::path entry = files().at(0);
  const fs::path notes = entry.parent_path() / "notes.txt";
  const fs::path link = entry.parent_path() / std::string(62, 'a');
  const fs::path older = entry.parent_path() / std::string(62, 'b');
  for (const fs::path& file : {notes, older}) std::ofstream(file) << std::string(9000, 'x');
  fs::last_write_time(notes, fs::file_time_type::clock::now() - std::chrono::hours(1));
  fs::last_write_time(older, fs::last_write_time(notes));
  fs::create_symlink(notes, link);
  cache.store("key", "object");
  EXPECT_THAT(files(), testing::UnorderedElementsAre(entry, notes, link));
}

TEST_F(Cache, FollowsNoLinkBelowItsFolder) {
  const DiskCache cache(folder());
  cache.store("key", "object");
  const fs::path shelf = files().at(0).parent_path();
  const fs::path elsewhere = folder().parent_path() / "elsewhere";
  for (const fs::path& linked : {shelf, shelf.parent_path(), folder()}) {
    fs::rename(linked, elsewhere);
    fs::create_directory_symlink(elsewhere, linked);
    const bool is_chosen = linked == folder();  // the user may name a link
    EXPECT_EQ(cache.load("key").has_value(), is_chosen);
    cache.store("key", "changed");
    fs::remove(linked);
    fs::rename(elsewhere, linked);
    EXPECT_EQ(cache.load("key"), is_chosen ? "changed" : "object");
  }
}

TEST_F(Cache, AWriteThatIsCutShortLeavesTheOldEntry) {
  const DiskCache cache(folder());
  cache.store("key", "old");
  const auto store_on_full_disk = [&](rlim_t room, void (*on_overflow)(int)) {
    const rlimit limit{room, room};
    setrlimit(RLIMIT_FSIZE, &limit);
    std::ignore = std::signal(SIGXFSZ, on_overflow);
    cache.store("key", std::string(5000, 'x'));
    std::_Exit(0);
  };
  EXPECT_EXIT(store_on_full_disk(100, SIG_IGN), testing::ExitedWithCode(0), "");
  EXPECT_EQ(files().size(), 1);
  EXPECT_EXIT(store_on_full_disk(0, [](int) { std::ignore = std::raise(SIGKILL); }),
              testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(cache.load("key"), "old");
}

TEST_F(Cache, AFolderThatCannotBeMadeIsNoError) {
  fs::create_directories(folder().parent_path());
  std::ofstream(folder()) << "a file";
  const DiskCache cache(folder());
  cache.store("key", "object");
  EXPECT_EQ(cache.load("key"), std::nullopt);
}

}  // namespace
}  // namespace pliant::jit
