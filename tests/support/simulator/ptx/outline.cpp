#include "support/simulator/ptx/outline.h"

#include <algorithm>

namespace pliant::simulator::ptx {
namespace {

// With its alignment, a variable must fit in its range of addresses.
constexpr size_t kMostBytes = size_t{1} << (Variable::kRangeBits - 1);

void read_initial(Cursor& in, size_t element_bytes, Declaration& declared) {
  const bool is_list = in.take("{");
  do {
    const uint64_t bits = in.number();
    for (size_t i = 0; i < element_bytes; ++i)
      declared.initial.push_back(static_cast<std::byte>(bits >> 8 * i));
  } while (is_list && in.take(","));
  if (is_list) in.expect("}");
  if (declared.initial.size() > declared.bytes) in.refuse("too many initial values");
}

std::vector<Declaration> read_parameters(Cursor& in) {
  std::vector<Declaration> parameters;
  if (!in.take("(") || in.take(")")) return parameters;
  do {
    if (in.peek() != ".param") in.refuse_token();
    parameters.push_back(read_declaration(in));
  } while (in.take(","));
  in.expect(")");
  return parameters;
}

Extent read_extent(Cursor& in) {
  Extent extent = {1, 1, 1};
  for (uint32_t& size : extent) {
    size = in.number();
    if (size == 0 || size > 1024) in.refuse("no block has this size");
    if (!in.take(",")) break;
  }
  return extent;
}

void read_tuning(Cursor& in, Function& entry) {
  while (in.peek().starts_with('.')) {
    if (in.take(".maxntid")) {
      const auto [x, y, z] = read_extent(in);
      entry.most_threads = std::min(entry.most_threads, uint64_t{x} * y * z);
    } else if (in.take(".reqntid")) {
      entry.required_block = read_extent(in);
    } else if (in.take(".minnctapersm") || in.take(".maxnreg")) {
      in.number();
    } else {
      in.refuse_token();
    }
  }
}

void read_function(Cursor& in, Outline& outline) {
  Function function;
  function.is_entry = in.next() == ".entry";
  if (!function.is_entry) function.results = read_parameters(in);
  const std::string_view name = in.name();
  function.parameters = read_parameters(in);
  if (function.is_entry) read_tuning(in, function);
  if (!function.is_entry) in.take(".noreturn");

  Function& known = outline.functions[name];
  if (in.take(";")) return;
  if (known.body) in.refuse(std::string(name) + " is defined twice");
  function.body = in;
  in.expect("{");
  for (int depth = 1; depth > 0;) {
    const std::string_view token = in.next();
    depth += token == "{" ? 1 : token == "}" ? -1 : 0;
  }
  known = std::move(function);
}

}  // namespace

std::optional<Space> find_space(std::string_view name) {
  if (name == "global") return Space::Global;
  if (name == "shared") return Space::Shared;
  if (name == "local") return Space::Local;
  if (name == "const") return Space::Const;
  if (name == "param") return Space::Param;
  return std::nullopt;
}

bool is_at_declaration(const Cursor& in) {
  return in.peek().starts_with('.') && find_space(in.peek().substr(1));
}

Type read_type(Cursor& in) {
  const auto type = in.peek().starts_with('.') ? find_type(in.peek().substr(1)) : std::nullopt;
  if (!type) in.refuse_token();
  in.next();
  return *type;
}

Declaration read_declaration(Cursor& in, bool is_extern) {
  if (!is_at_declaration(in)) in.refuse_token();
  Declaration declared;
  declared.space = *find_space(in.next().substr(1));
  if (in.take(".align")) declared.alignment = in.number();
  const size_t element_bytes = bits_of(read_type(in)) / 8;
  declared.name = in.name();
  declared.bytes = element_bytes;
  if (in.take("[")) {
    declared.is_dynamic = in.peek() == "]";
    declared.bytes *= declared.is_dynamic ? 0 : std::min<uint64_t>(in.number(), kMostBytes + 1);
    in.expect("]");
  }

  const std::string name(declared.name);
  if (element_bytes == 0 || declared.bytes > kMostBytes) in.refuse(name + " has a bad size");
  if (!std::has_single_bit(declared.alignment) || declared.alignment > kMostBytes)
    in.refuse(name + " has a bad alignment");
  if (is_extern != declared.is_dynamic || (is_extern && declared.space != Space::Shared))
    in.refuse(name + " is not defined");
  declared.alignment = std::max(declared.alignment, element_bytes);
  if ((declared.space == Space::Global || declared.space == Space::Const) && in.take("="))
    read_initial(in, element_bytes, declared);
  return declared;
}

Outline read_outline(Cursor in) {
  for (const char* word : {".version", "7.0", ".target", "sm_80", ".address_size", "64"})
    in.expect(word);
  Outline outline;
  while (!in.peek().empty()) {
    const bool is_extern = in.take(".extern");
    if (!is_extern && !in.take(".visible")) in.take(".weak");
    if (in.peek() == ".entry" || in.peek() == ".func") {
      read_function(in, outline);
      continue;
    }
    if (in.peek() == ".param" || in.peek() == ".local") in.refuse_token();
    const Declaration declared = read_declaration(in, is_extern);
    if (!outline.variables.emplace(declared.name, declared).second)
      in.refuse(std::string(declared.name) + " is declared twice");
    in.expect(";");
  }
  return outline;
}

}  // namespace pliant::simulator::ptx
