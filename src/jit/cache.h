// Machine code on disk. Whatever goes wrong there only makes an entry absent.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace pliant::jit {

class DiskCache {
 public:
  static constexpr uintmax_t kDefaultBytes = uintmax_t{256} << 20;

  /// In `PLIANT_CACHE_DIR`, or else under the user's cache folder. None if that is set to nothing.
  static std::optional<DiskCache> from_environment();

  explicit DiskCache(std::filesystem::path folder, uintmax_t most_bytes = kDefaultBytes)
      : folder_(std::move(folder)), most_bytes_(most_bytes) {}

  /// A key is all that the object depends on, and may be of any length.
  [[nodiscard]] std::optional<std::string> load(std::string_view key) const;
  void store(std::string_view key, std::string_view object) const;

 private:
  std::filesystem::path folder_;
  uintmax_t most_bytes_;
};

}  // namespace pliant::jit
