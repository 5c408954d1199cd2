// A model that has been loaded. Any thread may call it.
#pragma once

#include <deque>

#include "explain/report.h"
#include "format/file.h"
#include "saved/replay.h"

namespace pliant::saved {

/// No trace serves a call.
struct Unserved : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// All that the parts of a trace's result refer to, but for the weights.
struct Served {
  const format::Trace* trace;
  Sources found;
  runtime::Results results;
};

class Model {
 public:
  /// Compiles every trace. Throws as `format::read_file` does.
  Model(std::filesystem::path path, const passes::Options& options);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  /// Throws Unserved, or else what one of the plan's operators has thrown.
  [[nodiscard]] Served call(Call& call) const;

  [[nodiscard]] const format::Model& stored() const { return file_.model; }
  [[nodiscard]] const at::Tensor& weight(size_t index) const { return weights_[index]; }
  [[nodiscard]] explain::Report report() const;

 private:
  class Search;

  std::filesystem::path path_;
  format::File file_;
  Tensors weights_;
  std::deque<Replay> replays_;
};

}  // namespace pliant::saved
