#pragma once

#include "driver/driver.h"
#include "python/cpython/python.h"

namespace pliant::python {

struct SaveRequest {
  std::vector<object> callees;     // the traces of these are saved
  std::vector<object> bound;       // the first arguments, if they are always the same
  std::vector<std::string> named;  // as in format::Model
  std::string writer;
  std::string path;
};

/// Writes the traces of a Python function that hold for its state as it is now.
void save(const driver::Driver& driver, const SaveRequest& request);

}  // namespace pliant::python
