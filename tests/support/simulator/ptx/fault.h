#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace pliant::simulator::ptx {

/// Why a text was refused or a launch failed.
struct Fault : std::runtime_error {
  enum class Kind : uint8_t { Text, Address, Alignment, Undefined, Trap, Runaway };

  Fault(Kind kind, const std::string& what) : std::runtime_error(what), kind(kind) {}

  Kind kind;
};

[[noreturn]] inline void refuse(uint32_t line, const std::string& why) {
  throw Fault(Fault::Kind::Text, "line " + std::to_string(line) + ": " + why);
}

}  // namespace pliant::simulator::ptx
