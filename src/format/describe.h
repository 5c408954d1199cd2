#pragma once

#include "format/file.h"

namespace pliant::format {

/// What `pliant inspect` shows: the size of a file, and what each trace takes and gives.
std::string describe(const File& file);

}  // namespace pliant::format
