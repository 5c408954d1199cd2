// An entry is a checksum of its key and its object, and then the object. It is written under
// another name and renamed, so a reader sees all of it or none. Entries are spread over shelves,
// each with its share of the bound, so that keeping to the bound never takes a walk over the whole
// cache.
//
// Others may be able to write in the cache's folder. So no link below it is followed, and each file
// is named relative to its open shelf, which cannot be swapped for another folder meanwhile.

#include "jit/cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/BLAKE3.h>
#include <llvm/Support/FileSystem.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <vector>

namespace pliant::jit {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestBytes = 32;
constexpr uintmax_t kShelves = 256;
constexpr uintmax_t kBlockBytes = 4096;  // the least that a file takes

std::string digest(std::string_view key, std::string_view object = {}) {
  llvm::BLAKE3 hash;
  hash.update(llvm::StringRef(key));
  hash.update(llvm::StringRef(object));
  return llvm::toStringRef(hash.final<kDigestBytes>()).str();
}

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  /// Negative if it could not be opened, so that every call that is given it fails.
  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

/// Where an entry is: two digits of its key's digest name the shelf, and the rest the file.
class Place {
 public:
  Place(const fs::path& folder, std::string_view key, bool makes_shelf)
      : digits_(llvm::toHex(digest(key), true)), shelf_(open_shelf(folder, makes_shelf)) {}

  [[nodiscard]] int shelf() const { return shelf_.get(); }
  [[nodiscard]] const char* name() const { return digits_.c_str() + kShelfDigits; }

  /// Whether a file is named as an entry is, or as the draft of one.
  static bool is_name(llvm::StringRef name) {
    const auto [digits, suffix] = name.split('.');
    return digits.size() == 2 * kDigestBytes - kShelfDigits && is_hex(digits) &&
           (name == digits || (suffix.size() == kDraftDigits && is_hex(suffix)));
  }

  [[nodiscard]] std::string draft_name() const {
    const uint32_t chance = std::random_device()();
    return name() + ("." + llvm::utohexstr(chance, true, kDraftDigits));
  }

 private:
  static constexpr size_t kShelfDigits = 2;
  static constexpr size_t kDraftDigits = 8;

  static bool is_hex(llvm::StringRef text) { return std::ranges::all_of(text, llvm::isHexDigit); }

  [[nodiscard]] int open_shelf(const fs::path& folder, bool makes) const {
    constexpr int kFolder = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    const auto open_in = [&](const Descriptor& parent, const std::string& name) {
      if (makes) mkdirat(parent.get(), name.c_str(), S_IRWXU);
      return openat(parent.get(), name.c_str(), kFolder | O_NOFOLLOW);
    };
    if (makes)
      std::ignore =
          llvm::sys::fs::create_directories(folder.native(), true, llvm::sys::fs::owner_all);
    const Descriptor root(open(folder.c_str(), kFolder));
    const Descriptor shelves(open_in(root, "kernels"));
    return open_in(shelves, digits_.substr(0, kShelfDigits));
  }

  std::string digits_;
  Descriptor shelf_;
};

/// Removes this user's entries that were used longest ago, and what a killed writer has left.
void trim(int shelf, uintmax_t most_bytes) {
  dirent** listing = nullptr;
  const auto is_named = [](const dirent* item) { return Place::is_name(item->d_name) ? 1 : 0; };
  const int count = scandirat(shelf, ".", &listing, is_named, nullptr);
  std::vector<std::tuple<time_t, int64_t, uintmax_t, std::string>> files;
  for (int i = 0; i < count; ++i) {
    struct stat status{};
    if (fstatat(shelf, listing[i]->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
        S_ISREG(status.st_mode) && status.st_uid == geteuid()) {
      files.emplace_back(status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_size,
                         listing[i]->d_name);
    }
    std::free(listing[i]);
  }
  std::free(listing);
  std::ranges::sort(files, std::greater());
  uintmax_t total = 0;
  for (const auto& [seconds, nanoseconds, bytes, name] : files) {
    total += llvm::alignTo(bytes, kBlockBytes);
    if (total > most_bytes) unlinkat(shelf, name.c_str(), 0);
  }
}

}  // namespace

std::optional<DiskCache> DiskCache::from_environment() {
  const auto variable = [](const char* name) {
    return std::getenv(name);
  };  // NOLINT(concurrency-mt-unsafe)
  const auto is_absolute = [](const char* path) { return path != nullptr && path[0] == '/'; };
  if (const char* chosen = variable("PLIANT_CACHE_DIR"))
    return chosen[0] != '\0' ? std::optional(DiskCache(chosen)) : std::nullopt;
  if (const char* caches = variable("XDG_CACHE_HOME"); is_absolute(caches))
    return DiskCache(fs::path(caches) / "pliant");
  if (const char* home = variable("HOME"); is_absolute(home))
    return DiskCache(fs::path(home) / ".cache" / "pliant");
  return std::nullopt;
}

std::optional<std::string> DiskCache::load(std::string_view key) const {
  const Place place(folder_, key, false);
  const Descriptor opened(
      openat(place.shelf(), place.name(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  const int file = opened.get();

  // It is code, so nobody else may have been able to write it.
  struct stat status{};
  if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode) ||
      (status.st_uid != geteuid() && status.st_uid != 0) ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0)
    return std::nullopt;
  const auto bytes = static_cast<size_t>(status.st_size);
  if (bytes <= kDigestBytes || bytes > most_bytes_ / kShelves) return std::nullopt;

  std::string entry(bytes, '\0');
  if (read(file, entry.data(), bytes) != status.st_size) return std::nullopt;
  std::string object = entry.substr(kDigestBytes);
  if (!entry.starts_with(digest(key, object))) return std::nullopt;
  futimens(file, nullptr);
  return object;
}

void DiskCache::store(std::string_view key, std::string_view object) const {
  const Place place(folder_, key, true);
  const int shelf = place.shelf();
  const std::string draft = place.draft_name();
  const int file =
      openat(shelf, draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (file < 0) return;

  const std::string entry = digest(key, object).append(object);
  const bool is_whole = write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (close(file) != 0 || !is_whole || renameat(shelf, draft.c_str(), shelf, place.name()) != 0)
    unlinkat(shelf, draft.c_str(), 0);
  trim(shelf, most_bytes_ / kShelves);
}

}  // namespace pliant::jit
