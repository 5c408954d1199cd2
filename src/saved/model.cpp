#include "saved/model.h"

#include "aten/devices.h"
#include "aten/operators.h"
#include "aten/tensors.h"

namespace pliant::saved {
namespace {

using runtime::Miss;

/// Each storage keeps the mapping alive, as a result may be a view of a weight.
Tensors map_weights(const format::File& file) {
  using Mapping = std::shared_ptr<std::byte>;
  std::vector<c10::Storage> storages;
  for (const auto [offset, bytes] : file.model.storages) {
    c10::DataPtr data(
        file.data.get() + offset, new Mapping(file.data),
        [](void* mapping) { delete static_cast<Mapping*>(mapping); }, c10::kCPU);
    storages.emplace_back(c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
                          std::move(data));
  }
  Tensors weights;
  for (const format::Weight& x : file.model.weights) {
    weights.push_back(ordinary_tensor(storages[x.storage], aten::to_torch(x.dtype), x.sizes,
                                      x.strides, x.offset));
  }
  return weights;
}

}  // namespace

/// Tries the traces in turn. If none serves, the one that came furthest gives the reason.
class Model::Search {
 public:
  Search(const Model& model, Call& call) : model_(model), stored_(model.stored()), call_(call) {}

  Served run() {
    for (const Replay& replay : model_.replays_) {
      if (serves(replay, false)) return std::move(served_);
    }
    for (const Replay* replay : may_conform_) {
      if (serves(*replay, true)) return std::move(served_);
    }
    fail(why_());
  }

 private:
  enum class Phase : uint8_t { Mode, Guard, Layout, Input, Check, Work };

  [[noreturn]] void fail(const std::string& why) const {
    throw Unserved("no trace in " + model_.path_.string() + " serves this call: " + why);
  }

  /// The words are made only if they are needed.
  bool note(Phase phase, int64_t position, std::function<std::string()> why) {
    if (!why_ || std::pair(phase, position) > furthest_) {
      furthest_ = {phase, position};
      why_ = std::move(why);
    }
    return false;
  }

  bool serves(const Replay& replay, bool conforms) {
    const format::Trace& trace = replay.trace;
    if (trace.autocast != autocast_ || trace.default_dtype != default_dtype_) {
      return note(Phase::Mode, 0, [&] {
        return "the mode should be (" + format::mode_of(trace.autocast, trace.default_dtype) +
               "), and is (" + format::mode_of(autocast_, default_dtype_) + ")";
      });
    }
    if (const std::optional<int> failed = match(stored_, trace, call_, served_.found)) {
      return note(Phase::Guard, *failed, [&] {
        const int guard = match(stored_, trace, call_, served_.found).value();
        return describe_mismatch(stored_, trace, call_, served_.found, guard);
      });
    }
    require_no_gradient(trace);
    if (!findings_.empty() && replay.branches.are_ruled_out_by(findings_)) return false;

    Replay::Attempt attempt{conforms};
    served_.trace = &trace;
    const std::optional<Miss> miss = replay.run(served_.found, call_, attempt, served_.results);
    if (!miss) return true;
    if (miss->cause == Miss::Cause::Raised) std::rethrow_exception(miss->error);
    std::string why = replay.describe(*miss, attempt, stored_);
    if (miss->is_error()) fail(why);

    Phase phase = miss->cause == Miss::Cause::Input ? Phase::Input : Phase::Check;
    if (replay.branches.learn(*miss, attempt.frame, findings_)) {
      phase = Phase::Work;
    } else if (!conforms) {
      may_conform_.push_back(&replay);
      phase = Phase::Layout;
    }
    return note(phase, miss->input, [why = std::move(why)] { return why; });
  }

  void require_no_gradient(const format::Trace& trace) const {
    for (size_t i = 0; at::GradMode::is_enabled() && i < served_.found.size(); ++i) {
      const at::Tensor& tensor = served_.found[i].tensor;
      if (tensor.defined() && tensor.requires_grad()) {
        fail(trace.sources[i].name +
             " requires a gradient, and a loaded model has no backward. Call it under no_grad");
      }
    }
  }

  const Model& model_;
  const format::Model& stored_;
  Call& call_;
  ir::Autocast autocast_ = aten::autocast_of(ir::Device::Cpu);
  ir::DType default_dtype_ = aten::from_torch(c10::get_default_dtype_as_scalartype()).value();
  transaction::JournalScope journal_;
  Served served_{};
  runtime::Findings findings_;
  std::vector<const Replay*> may_conform_;
  std::pair<Phase, int64_t> furthest_;
  std::function<std::string()> why_;
};

Model::Model(std::filesystem::path path, const passes::Options& options)
    : path_(std::move(path)), file_(format::read_file(path_)) {
  runtime::CompileOptions compiling{options};
  compiling.passes.zero_padding = stored().zero_padding;
  try {
    weights_ = map_weights(file_);
    for (const format::Trace& trace : stored().traces)
      replays_.emplace_back(trace, weights_, compiling);
  } catch (const std::exception& error) {
    throw format::Invalid(format::cannot_load(path_, aten::summary_of(error)));
  }
}

Served Model::call(Call& call) const { return Search(*this, call).run(); }

explain::Report Model::report() const {
  explain::Report report{stored().name, "loaded from " + path_.string()};
  for (const Replay& replay : replays_) {
    const format::Trace& trace = replay.trace;
    std::string guards;
    for (const format::Guard& guard : trace.guards) {
      guards += trace.sources[guard.source].name + " is " + expected_by(guard, trace) + "  # " +
                guard.where + "\n";
    }
    std::vector<explain::Report::Section> sections = explain::sections_of(replay.executable);
    sections.insert(sections.begin(), {"guards", guards});
    report.traces.push_back({c10::str("trace ", report.traces.size() + 1, " (",
                                      format::mode_of(trace.autocast, trace.default_dtype), ")"),
                             std::move(sections)});
  }
  return report;
}

}  // namespace pliant::saved
