#include "support/simulator/ptx/symbols.h"

#include <algorithm>
#include <charconv>

namespace pliant::simulator::ptx {
namespace {

std::optional<Operand> find_special(std::string_view name) {
  if (name == "_") return kSink;
  if (name == "%laneid") return kLaneId;
  for (const auto& [stem, first] : {std::pair<std::string_view, Operand>{"%tid.", kTid},
                                    {"%ntid.", kNtid},
                                    {"%ctaid.", kCtaid},
                                    {"%nctaid.", kNctaid}}) {
    if (name.substr(0, name.size() - 1) == stem && name.back() >= 'x' && name.back() <= 'z')
      return first + (name.back() - 'x');
  }
  return std::nullopt;
}

size_t append(size_t& total, const Declaration& declared) {
  const size_t offset = (total + declared.alignment - 1) & -declared.alignment;
  total = offset + declared.bytes;
  return offset;
}

}  // namespace

void Symbols::open(bool is_function) {
  const bool is_first = scopes_.empty();
  scopes_.push_back({is_function,
                     is_first ? kSink + 1 : scopes_.back().registers,
                     is_first ? 0 : scopes_.back().thread_bytes,
                     {}});
}

void Symbols::close() { scopes_.pop_back(); }

void Symbols::add(const Cursor& in, std::string_view name, Symbol symbol) {
  if (!scopes_.back().names.emplace(name, symbol).second)
    in.refuse(std::string(name) + " is declared twice");
}

void Symbols::declare_registers(const Cursor& in, Type type, std::string_view name, Operand count) {
  Operand& registers = scopes_.back().registers;
  add(in, name, {registers, count});
  widths_.resize(registers);
  registers += std::max(count, 1);
  widths_.resize(registers, bits_of(type));
  kernel_.registers = std::max(kernel_.registers, registers);
}

void Symbols::declare(const Cursor& in, const Declaration& declared, bool is_kernel_parameter) {
  alias(in, declared.name, place(declared, is_kernel_parameter));
}

void Symbols::alias(const Cursor& in, std::string_view name, Operand operand) {
  add(in, name, {operand, 0});
}

Operand Symbols::place(const Declaration& declared, bool is_kernel_parameter) {
  using Home = Variable::Home;
  const void* key = declared.name.begin();
  if (const auto found = statics_.find(key); found != statics_.end()) return found->second;

  const uint64_t range = (kernel_.variables.size() + 1) << Variable::kRangeBits;
  Variable variable{std::string(declared.name),
                    declared.space,
                    Home::Dynamic,
                    range + declared.alignment,
                    0,
                    declared.bytes};
  if (is_kernel_parameter) {
    variable.home = Home::Parameters;
    variable.offset = append(kernel_.parameter_bytes, declared);
  } else if (declared.space == Space::Param || declared.space == Space::Local) {
    variable.home = Home::Thread;
    variable.offset = append(scopes_.back().thread_bytes, declared);
    kernel_.thread_bytes = std::max(kernel_.thread_bytes, scopes_.back().thread_bytes);
  } else if (declared.space != Space::Shared) {
    variable.home = Home::Tables;
    variable.offset = kernel_.tables.size();
    kernel_.tables.insert(kernel_.tables.end(), declared.initial.begin(), declared.initial.end());
    kernel_.tables.resize(variable.offset + declared.bytes);
  } else if (!declared.is_dynamic) {
    variable.home = Home::Shared;
    variable.offset = append(kernel_.shared_bytes, declared);
  }
  kernel_.variables.push_back(variable);

  // A global address is also a generic one.
  const Operand address =
      constant(variable.address + (declared.space == Space::Global ? Variable::kWindow : 0));
  if (variable.home != Home::Thread) statics_.emplace(key, address);
  return address;
}

Operand Symbols::find(const Cursor& in, std::string_view name) {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  Operand index = INT32_MAX;
  std::from_chars(name.begin() + stem.size(), name.end(), index);
  for (size_t depth = scopes_.size(); depth-- > 0;) {
    const auto& names = scopes_[depth].names;
    if (const auto it = names.find(stem); it != names.end() && index < it->second.count)
      return it->second.first + index;
    if (const auto it = names.find(name); it != names.end() && it->second.count == 0)
      return it->second.first;
    if (scopes_[depth].is_function) break;
  }
  if (const auto special = find_special(name)) return *special;
  const auto declared = outline_.variables.find(name);
  if (declared == outline_.variables.end()) in.refuse("unknown name " + std::string(name));
  return place(declared->second, false);
}

Operand Symbols::constant(uint64_t bits) {
  const auto [it, is_new] =
      constants_.try_emplace(bits, ~static_cast<Operand>(kernel_.constants.size()));
  if (is_new) kernel_.constants.emplace_back().fill(bits);
  return it->second;
}

}  // namespace pliant::simulator::ptx
