#pragma once

#include "explain/report.h"

namespace pliant::explain {

/// One page that needs no other file, and has no script.
std::string to_html(const Report& report);

}  // namespace pliant::explain
