// Lists of numbers that become tensors, and tensors that become lists.
#pragma once

#include "python/cpython/python.h"

namespace pliant::python {

/// The index tensor for a flat list of integers, if some are symbolic. Else the key itself.
object index_from_list(handle key);

}  // namespace pliant::python
