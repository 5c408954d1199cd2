#include "format/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <random>

#include "format/reader.h"

namespace pliant::format {
namespace {

namespace fs = std::filesystem;
using Span = std::span<const std::byte>;

constexpr std::array<char, 8> kMagic = {'\x89', 'P', 'L', 'I', 'A', 'N', 'T', '\n'};
constexpr size_t kChunkBytes = 256 << 10;

static_assert(std::endian::native == std::endian::little);
struct Header {
  std::array<char, 8> magic = kMagic;
  uint64_t checksum = 0;  // of all that follows it
  uint32_t version = kVersion;
  uint32_t program_bytes = 0;
  uint64_t file_bytes = 0;

  [[nodiscard]] uint64_t data_offset() const { return aligned(sizeof(Header) + program_bytes); }
  [[nodiscard]] Span checked_part() const {
    return std::as_bytes(std::span(this, 1)).subspan(offsetof(Header, version));
  }
};

class Checksum {
 public:
  Checksum() { XXH3_64bits_reset(&state_); }
  void add(Span bytes) { XXH3_64bits_update(&state_, bytes.data(), bytes.size()); }
  [[nodiscard]] uint64_t value() const { return XXH3_64bits_digest(&state_); }

 private:
  XXH3_state_t state_{};
};

/// An open file. Its errors show the name that the user gave.
class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags, mode_t mode, fs::path shown)
      : shown_(std::move(shown)), number_(checked(open(path.c_str(), flags | O_CLOEXEC, mode))) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  [[nodiscard]] int number() const { return number_; }

  template <class Result>
  Result checked(Result result) const {
    if (result >= 0) return result;
    const std::error_code code(errno, std::generic_category());
    throw fs::filesystem_error("pliant", shown_, code);
  }

  void read(std::span<std::byte> into, uint64_t offset) const {
    for (size_t done = 0; done < into.size();) {
      const ssize_t count = checked(
          TEMP_FAILURE_RETRY(pread(number_, &into[done], into.size() - done, offset + done)));
      require(count > 0, "it was cut short while it was read");
      done += count;
    }
  }

  void write(Span bytes, uint64_t offset) const {
    for (size_t done = 0; done < bytes.size();) {
      done += checked(
          TEMP_FAILURE_RETRY(pwrite(number_, &bytes[done], bytes.size() - done, offset + done)));
    }
  }

 private:
  fs::path shown_;
  int number_;
};

void write_contents(const Descriptor& file, Span program, const Model& model,
                    std::span<const std::byte* const> contents) {
  Header header{.program_bytes = static_cast<uint32_t>(program.size())};
  const Storage last = model.storages.empty() ? Storage() : model.storages.back();
  header.file_bytes = header.data_offset() + last.offset + last.bytes;
  Checksum checksum;
  checksum.add(header.checked_part());
  uint64_t end = sizeof header;
  ir::Bytes chunk;  // a copy, so that the sum is of what is written, whatever other threads do
  const auto append = [&](Span bytes) {
    for (; !bytes.empty(); bytes = bytes.subspan(chunk.size())) {
      chunk.assign(bytes.begin(), bytes.begin() + std::min(bytes.size(), kChunkBytes));
      checksum.add(chunk);
      file.write(chunk, std::exchange(end, end + chunk.size()));
    }
  };
  const auto pad_to = [&](uint64_t offset) {
    append(ir::Bytes(header.data_offset() + offset - end));
  };
  append(program);
  pad_to(0);
  for (size_t i = 0; i < contents.size(); ++i) {
    pad_to(model.storages[i].offset);
    append({contents[i], model.storages[i].bytes});
  }
  header.checksum = checksum.value();
  file.write(std::as_bytes(std::span(&header, 1)), 0);
}

Header read_header(const Descriptor& file) {
  struct stat status{};
  file.checked(fstat(file.number(), &status));
  require(S_ISREG(status.st_mode), "it is not a regular file");
  require(status.st_size > 0, "it is empty");
  const auto size = static_cast<uint64_t>(status.st_size);
  Header header;
  file.read(std::as_writable_bytes(std::span(&header, 1)).first(std::min(size, sizeof header)), 0);
  require(header.magic == kMagic, "it is not a saved model");
  require(size >= sizeof header, "it is cut short");
  if (header.version > kVersion) {
    throw Invalid("it is of format version " + std::to_string(header.version) +
                  ", and this pliant reads those up to " + std::to_string(kVersion) +
                  ". Upgrade pliant");
  }
  if (size != header.file_bytes) {
    throw Invalid((size < header.file_bytes ? "it is cut short" : "it is damaged") +
                  (": it has " + std::to_string(size)) + " bytes, and should have " +
                  std::to_string(header.file_bytes));
  }
  require(header.version > 0 && header.program_bytes <= kMaxProgramBytes &&
              header.data_offset() <= size,
          "its header is damaged");
  return header;
}

/// It does not read through the mapping, so weights that no call touches are not resident. And it
/// reads ahead by itself: the kernel would do so in blocks of 2 MiB, and later map a whole block
/// for one row of an embedding.
void test_checksum(const Descriptor& file, const Header& header) {
  Checksum checksum;
  checksum.add(header.checked_part());
  constexpr off_t kAhead = 16 * kChunkBytes;
  posix_fadvise(file.number(), 0, kAhead, POSIX_FADV_WILLNEED);
  ir::Bytes chunk;
  for (uint64_t at = sizeof header; at < header.file_bytes; at += chunk.size()) {
    chunk.resize(std::min<uint64_t>(kChunkBytes, header.file_bytes - at));
    posix_fadvise(file.number(), static_cast<off_t>(at) + kAhead, kChunkBytes, POSIX_FADV_WILLNEED);
    file.read(chunk, at);
    checksum.add(chunk);
  }
  require(checksum.value() == header.checksum, "it is damaged: its checksum is wrong");
}

std::shared_ptr<std::byte> map_data(const Descriptor& file, const Header& header) {
  const size_t bytes = header.file_bytes;
  void* start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.number(), 0);
  file.checked(start == MAP_FAILED ? -1 : 0);
  return {static_cast<std::byte*>(start) + header.data_offset(),
          [start, bytes](std::byte* /*data*/) { munmap(start, bytes); }};
}

}  // namespace

void write_file(const fs::path& path, const Model& model,
                std::span<const std::byte* const> contents) {
  const ir::Bytes program = encode(model);
  std::ignore = decode(program, UINT64_MAX);  // what would not load is never written

  const fs::file_status old = fs::status(path);
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    const auto code = fs::is_directory(old) ? std::errc::is_a_directory : std::errc::not_supported;
    throw fs::filesystem_error("pliant", path, std::make_error_code(code));
  }
  const fs::path target = fs::weakly_canonical(fs::absolute(path));  // a link stays a link
  const fs::path draft =
      target.parent_path() / (".pliant-" + std::to_string(std::random_device()()) + ".part");
  const auto mode = fs::exists(old) ? static_cast<mode_t>(old.permissions()) : 0666;
  const Descriptor file(draft, O_WRONLY | O_CREAT | O_EXCL, mode, path);
  try {
    if (fs::exists(old)) file.checked(fchmod(file.number(), mode));
    write_contents(file, program, model, contents);
    file.checked(fsync(file.number()));
    file.checked(rename(draft.c_str(), target.c_str()));
  } catch (...) {
    unlink(draft.c_str());
    throw;
  }
}

File read_file(const fs::path& path) {
  const Descriptor file(path, O_RDONLY | O_NONBLOCK, 0, path);  // a pipe would wait for a writer
  posix_fadvise(file.number(), 0, 0, POSIX_FADV_RANDOM);        // see test_checksum
  try {
    const Header header = read_header(file);
    test_checksum(file, header);
    ir::Bytes program(header.program_bytes);
    file.read(program, sizeof header);
    return {header.version, header.file_bytes,
            decode(program, header.file_bytes - header.data_offset()), map_data(file, header)};
  } catch (const Invalid& error) {
    throw Invalid(cannot_load(path, error.what()));
  }
}

std::string cannot_load(const fs::path& path, const std::string& why) {
  return "cannot load " + path.string() + ": " + why;
}

}  // namespace pliant::format
