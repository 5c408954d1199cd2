// For libFuzzer. It makes programs and not files, since hardly any would get past the checksum.

#include "format/exercise.h"

namespace format = pliant::format;

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

/// From an empty input it starts with one trace of the file of version 1.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  constexpr size_t kWindow = 8;
  if (size > 8 * kWindow) {
    if (seed % 8 == 0) return LLVMFuzzerMutate(data, size, most);
    // Mostly in place, as a FlatBuffer seldom survives a shift.
    LLVMFuzzerMutate(data + seed / 8 % (size - kWindow), kWindow, kWindow);
    return size;
  }
  format::Model model = format::read_file(format::kVersion1File).model;
  model.traces = {model.traces[seed % model.traces.size()]};
  const pliant::ir::Bytes program = format::encode(model);
  std::memcpy(data, program.data(), std::min(most, program.size()));
  return std::min(most, program.size());
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto bytes = std::as_bytes(std::span(data, size));
  format::exercise({bytes.begin(), bytes.end()});
  return 0;
}
