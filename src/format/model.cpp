#include "format/model.h"

#include "ir/printer.h"

namespace pliant::format {

bool is_same(const Literal& a, const Literal& b) {
  const auto* x = std::get_if<double>(&a);
  const auto* y = std::get_if<double>(&b);
  return x != nullptr && y != nullptr ? ir::Expr::real(*x) == ir::Expr::real(*y) : a == b;
}

std::string to_string(const Literal& literal) {
  return std::visit(
      ir::Overloaded{[](std::monostate) -> std::string { return "None"; },
                     [](bool flag) -> std::string { return flag ? "True" : "False"; },
                     [](int64_t number) { return std::to_string(number); },
                     [](double number) { return shape::to_string(ir::Expr::real(number)); },
                     [](const std::string& text) { return "'" + text + "'"; }},
      literal);
}

std::string expected_by(const Guard& guard, const Trace& trace) {
  std::vector<std::string> values;
  for (const Literal& value : guard.values) values.push_back(to_string(value));
  switch (guard.expects) {
    case Expectation::Absent: return "absent";
    case Expectation::Equal: return values[0];
    case Expectation::Tensor: return "a tensor";
    case Expectation::Int: return "an int";
    case Expectation::Float: return "a float";
    case Expectation::Jagged: return "a jagged tensor";
    case Expectation::Class: return "a " + std::get<std::string>(guard.values[0]);
    case Expectation::Length: return "of length " + std::to_string(guard.number);
    case Expectation::Filled: return "not empty";
    case Expectation::Keys: return values.empty() ? "empty" : "keyed by " + ir::join(values);
    case Expectation::Same: return "the same object as " + trace.sources[guard.number].name;
    case Expectation::Other: return "another object than " + trace.sources[guard.number].name;
    case Expectation::Occurrences: break;
  }
  return "distinct from every other object that is read";
}

std::string mode_of(ir::Autocast autocast, ir::DType default_dtype) {
  const bool is_usual = autocast == ir::Autocast();
  return "default dtype " + std::string(name(default_dtype)) +
         (autocast.is_on ? ", autocast to " : (is_usual ? ", no autocast" : ", autocast off at ")) +
         std::string(is_usual ? "" : name(autocast.dtype));
}

}  // namespace pliant::format
