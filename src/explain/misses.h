// Why a plan did not serve a call, in words.
#pragma once

#include "runtime/executable.h"

namespace pliant::explain {

struct Complaint {
  std::string where;  // the user's line, if the plan knows it
  std::string text;   // what was expected, and what came
};

/// `name` is that of the input at fault.
Complaint describe_miss(const runtime::Executable& executable, const runtime::Miss& miss,
                        runtime::Inputs inputs, const runtime::Frame& frame,
                        const std::string& name);

}  // namespace pliant::explain
