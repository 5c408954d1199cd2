// The file of a saved model: a header, the program, and the data of the weights.
#pragma once

#include <filesystem>

#include "format/model.h"

namespace pliant::format {

constexpr uint32_t kVersion = 1;

/// Replaces the file whole, or leaves it as it was. `contents` has the start of each storage.
/// Like the next, it throws std::filesystem::filesystem_error for what the system refuses.
void write_file(const std::filesystem::path& path, const Model& model,
                std::span<const std::byte* const> contents);

struct File {
  uint32_t version;
  uint64_t bytes;
  Model model;
  /// Where the storages' offsets count from. It is mapped privately, and keeps the mapping alive.
  std::shared_ptr<std::byte> data;
};

/// Throws Invalid, with a message that names the file.
File read_file(const std::filesystem::path& path);

/// That message.
std::string cannot_load(const std::filesystem::path& path, const std::string& why);

}  // namespace pliant::format
