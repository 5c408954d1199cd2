#pragma once

#include "explain/report.h"
#include "python/cache_entry.h"

namespace pliant::python {

/// What `explain` shows of one trace.
explain::Report::Trace describe_trace(const CacheEntry& entry, std::string title);

}  // namespace pliant::python
