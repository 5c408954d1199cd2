#include "support/simulator/ptx/memory.h"

#include <algorithm>
#include <cstring>
#include <sstream>

#include "support/simulator/ptx/fault.h"

namespace pliant::simulator::ptx {
namespace {

using Home = Variable::Home;

constexpr std::byte kJunk{0xCD};

[[noreturn]] void fail_at(uint64_t address, const std::string& what,
                          Fault::Kind kind = Fault::Kind::Address) {
  std::ostringstream text;
  text << "address 0x" << std::hex << address << " " << what;
  throw Fault(kind, text.str());
}

[[noreturn]] void fail_bounds(uint64_t address, size_t bytes, uint64_t offset, size_t size,
                              const std::string& name) {
  fail_at(address, "is out of bounds: " + std::to_string(bytes) + " bytes at offset " +
                       std::to_string(static_cast<int64_t>(offset)) + " of " + name +
                       ", which has " + std::to_string(size));
}

[[noreturn]] void fail_alignment(uint64_t address, size_t bytes) {
  fail_at(address, "is misaligned for " + std::to_string(bytes) + " bytes", Fault::Kind::Alignment);
}

}  // namespace

Memory::Memory(const Kernel& kernel, int device, void* const* parameters, size_t dynamic_bytes,
               uint32_t threads)
    : kernel_(kernel),
      device_(device),
      dynamic_bytes_(dynamic_bytes),
      parameters_(kernel.parameter_bytes),
      shared_(kernel.shared_bytes + dynamic_bytes),
      local_(kernel.thread_bytes * threads) {
  for (size_t i = 0; i < kernel.parameters; ++i) {
    const Variable& variable = kernel.variables[i];
    std::memcpy(&parameters_[variable.offset], parameters[i], variable.bytes);
  }
}

void Memory::start_block() {
  clock_.block_start = ++clock_.now;
  shared_shadow_.clear();
  std::ranges::fill(local_, kJunk);
}

bool Memory::is_uniform(const Instruction& i, uint64_t address) const {
  return i.space == Space::Param && (address >> Variable::kRangeBits) - 1 < kernel_.parameters;
}

void Memory::select_allocation(uint64_t address) {
  for (const Allocation& known : allocations_) {
    if (address - known.address >= known.bytes) continue;
    allocation_ = known;
    return;
  }
  const std::optional<Allocation> found = find_allocation(address);
  if (!found) fail_at(address, "is out of bounds: no live allocation holds it");
  if (found->device != device_)
    fail_at(address, "belongs to device " + std::to_string(found->device));
  allocation_ = allocations_.emplace_back(*found);
}

std::byte* Memory::reach(const Instruction& i, uint64_t address, size_t bytes, uint32_t thread) {
  if ((address & (bytes - 1)) != 0) fail_alignment(address, bytes);
  if (!is_allocated(i.space, address)) return reach_variable(i, address, bytes, thread);
  if (address - allocation_.address >= allocation_.bytes) select_allocation(address);
  const uint64_t offset = address - allocation_.address;
  if (offset + bytes > allocation_.bytes)
    fail_bounds(address, bytes, offset, allocation_.bytes, "an allocation");
  global_shadow_.touch(address, bytes, i.access, thread);
  return allocation_.backdoor + offset;
}

std::byte* Memory::reach_variable(const Instruction& i, uint64_t address, size_t bytes,
                                  uint32_t thread) {
  const uint64_t own = i.space <= Space::Global ? address - Variable::kWindow : address;
  const uint64_t index = (own >> Variable::kRangeBits) - 1;
  if (index >= kernel_.variables.size()) fail_at(address, "is out of bounds: no variable holds it");
  const Variable& variable = kernel_.variables[index];
  if (i.space != Space::Generic && i.space != variable.space)
    fail_at(address, "is in another space, that of " + variable.name);
  const uint64_t offset = own - variable.address;
  const size_t size = variable.home == Home::Dynamic ? dynamic_bytes_ : variable.bytes;
  if (offset >= size || offset + bytes > size)
    fail_bounds(address, bytes, offset, size, variable.name);

  const size_t at = variable.offset + offset;
  if (variable.space == Space::Shared) {
    // Every dynamic array starts at the same byte, so they share a shadow.
    const bool is_dynamic = variable.home == Home::Dynamic;
    if (is_dynamic && offset % bytes != 0) fail_alignment(address, bytes);
    shared_shadow_.touch(is_dynamic ? offset : own, bytes, i.access, thread);
    return &shared_[is_dynamic ? kernel_.shared_bytes + at : at];
  }
  if (i.access > (variable.home == Home::Thread ? Access::Write : Access::Guess))
    fail_at(address, "cannot be changed in this way: it is in " + variable.name);
  if (variable.home == Home::Thread) return &local_[thread * kernel_.thread_bytes + at];
  if (variable.home == Home::Parameters) return &parameters_[at];
  return const_cast<std::byte*>(&kernel_.tables[at]);
}

}  // namespace pliant::simulator::ptx
