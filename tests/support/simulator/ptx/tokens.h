#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace pliant::simulator::ptx {

/// A word (dots included), a string or one mark. An empty one ends the text.
struct Token {
  std::string_view text;
  uint32_t line;
};

std::vector<Token> tokenize(std::string_view text);

/// A place among tokens. Whatever does not find what it needs throws a `Fault`.
class Cursor {
 public:
  explicit Cursor(const Token* at) : at_(at) {}

  [[nodiscard]] std::string_view peek() const { return at_->text; }
  [[nodiscard]] uint32_t line() const { return at_->line; }
  [[nodiscard]] bool is_at_number() const;

  std::string_view next();
  bool take(std::string_view text);
  void expect(std::string_view text);
  std::string_view name();
  /// An integer, or the bits of a real that is written in hexadecimal.
  uint64_t number();

  [[noreturn]] void refuse(const std::string& why) const;
  [[noreturn]] void refuse_token() const;

 private:
  const Token* at_;
};

}  // namespace pliant::simulator::ptx
