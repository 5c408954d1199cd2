#include "ir/dump.h"

#include <cstdio>
#include <cstdlib>

namespace pliant::ir {

bool is_dumping() {
  const char* setting = std::getenv("PLIANT_DUMP");
  return setting != nullptr && std::string_view(setting) == "1";
}

void dump(const std::string& title, const std::function<std::string()>& text) {
  if (is_dumping()) std::fputs(("== " + title + "\n" + text()).c_str(), stderr);
}

}  // namespace pliant::ir
