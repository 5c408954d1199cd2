// With `PLIANT_DUMP=1`, the compiler prints each form of a program to the standard error stream.
#pragma once

#include <functional>
#include <string>

namespace pliant::ir {

bool is_dumping();

/// Calls `text` only if it is needed.
void dump(const std::string& title, const std::function<std::string()>& text);

}  // namespace pliant::ir
