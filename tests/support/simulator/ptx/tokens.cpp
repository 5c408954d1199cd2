#include "support/simulator/ptx/tokens.h"

#include <algorithm>
#include <charconv>

#include "support/simulator/ptx/fault.h"

namespace pliant::simulator::ptx {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_in_word(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$' ||
         c == '%' || c == '.';
}

}  // namespace

std::vector<Token> tokenize(std::string_view text) {
  std::vector<Token> tokens;
  uint32_t line = 1;
  while (!text.empty()) {
    const auto through = [&](std::string_view end) {
      const size_t at = text.find(end, end.size());
      if (at == std::string_view::npos) refuse(line, "missing " + std::string(end));
      return at + end.size();
    };
    size_t length = 1;
    if (text.starts_with("//")) {
      length = std::min(text.find('\n'), text.size());
    } else if (text.starts_with("/*")) {
      length = through("*/");
      line += std::ranges::count(text.substr(0, length), '\n');
    } else if (text[0] == '\n') {
      ++line;
    } else if (text[0] != ' ' && text[0] != '\t' && text[0] != '\r') {
      if (text[0] == '"') length = through("\"");
      if (is_in_word(text[0])) length = std::ranges::find_if_not(text, is_in_word) - text.begin();
      tokens.push_back({text.substr(0, length), line});
    }
    text.remove_prefix(length);
  }
  tokens.push_back({"", line});
  return tokens;
}

bool Cursor::is_at_number() const {
  return peek() == "-" || (!peek().empty() && is_digit(peek()[0]));
}

std::string_view Cursor::next() {
  if (peek().empty()) refuse_token();
  return at_++->text;
}

bool Cursor::take(std::string_view text) {
  if (peek() != text) return false;
  next();
  return true;
}

void Cursor::expect(std::string_view text) {
  if (!take(text))
    refuse("expected '" + std::string(text) + "', found '" + std::string(peek()) + "'");
}

std::string_view Cursor::name() {
  if (peek().empty() || !is_in_word(peek()[0]) || peek()[0] == '.' || is_at_number())
    refuse_token();
  return next();
}

uint64_t Cursor::number() {
  const bool is_negative = take("-");
  std::string_view digits = peek();
  const bool is_real = (digits.starts_with("0f") && digits.size() == 10) ||
                       (digits.starts_with("0d") && digits.size() == 18);
  const bool is_hex = (is_real && !is_negative) || digits.starts_with("0x");
  if (is_hex) digits.remove_prefix(2);
  if (digits.ends_with('U')) digits.remove_suffix(1);
  const int base = is_hex ? 16 : digits.starts_with('0') ? 8 : 10;
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, base);
  if (error != std::errc() || end != digits.end()) refuse_token();
  next();
  return is_negative ? -value : value;
}

void Cursor::refuse(const std::string& why) const { ptx::refuse(line(), why); }

void Cursor::refuse_token() const {
  refuse(peek().empty() ? "the text ends early" : "unexpected '" + std::string(peek()) + "'");
}

}  // namespace pliant::simulator::ptx
