// An entry is a checksum of its key and its object, and then the object. It is written under
// another name and renamed, so a reader sees all of it or none. Entries are spread over shelves,
// each with its share of the bound, so that keeping to the bound never takes a walk over the whole
// cache.

#include "jit/cache.h"

#include <fcntl.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/BLAKE3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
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

bool make_private_folder(const fs::path& folder) {
  const auto make = [&] { return mkdir(folder.c_str(), S_IRWXU) == 0 || errno == EEXIST; };
  return make() || (errno == ENOENT && folder.has_parent_path() &&
                    make_private_folder(folder.parent_path()) && make());
}

/// Removes the files that were used longest ago, among them what a killed writer has left.
void trim(const fs::path& shelf, uintmax_t most_bytes) {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> files;
  std::error_code error;
  for (fs::directory_iterator it(shelf, error), end; !error && it != end; it.increment(error)) {
    std::error_code gone;
    const uintmax_t bytes = it->file_size(gone);
    if (!gone) files.emplace_back(it->last_write_time(gone), bytes, it->path());
  }
  std::ranges::sort(files, std::greater());
  uintmax_t total = 0;
  for (const auto& [time, bytes, path] : files) {
    total += (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
    if (total > most_bytes) fs::remove(path, error);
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

fs::path DiskCache::path_of(std::string_view key) const {
  const std::string name = llvm::toHex(digest(key), true);
  return folder_ / "kernels" / name.substr(0, 2) / name.substr(2);
}

std::optional<std::string> DiskCache::load(std::string_view key) const {
  const int file = open(path_of(key).c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (file < 0) return std::nullopt;
  const auto closing = llvm::make_scope_exit([file] { close(file); });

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
  const fs::path path = path_of(key);
  if (!make_private_folder(path.parent_path())) return;
  std::string draft = path.string() + ".XXXXXX";
  const int file = mkostemp(draft.data(), O_CLOEXEC);
  if (file < 0) return;

  const std::string entry = digest(key, object).append(object);
  const bool is_whole = write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (close(file) != 0 || !is_whole || rename(draft.c_str(), path.c_str()) != 0)
    unlink(draft.c_str());
  trim(path.parent_path(), most_bytes_ / kShelves);
}

}  // namespace pliant::jit
