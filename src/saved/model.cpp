#include "saved/model.h"

#include "aten/devices.h"
#include "aten/operators.h"
#include "aten/tensors.h"
#include "ir/printer.h"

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

/// Tries the traces in turn. If none serves, the error has the reason of each whose guards hold, or
/// else that of the one whose guards have come furthest.
class Model::Search {
 public:
  Search(const Model& model, Call& call) : model_(model), stored_(model.stored()), call_(call) {}

  Served run() {
    for (const Replay& replay : model_.replays_) {
      if (serves(replay, false)) return std::move(served_);
    }
    for (const Replay* replay : may_convert_) {
      if (serves(*replay, true)) return std::move(served_);
    }
    fail(misses_.empty() ? describe_guard() : describe_misses());
  }

 private:
  static constexpr int kWrongMode = -2;  // which comes before all that `match` returns

  [[noreturn]] void fail(const std::string& why) const {
    throw Unserved("no trace in " + model_.path_.string() + " serves this call: " + why);
  }

  std::string describe_guard() {
    if (furthest_guard_ == kWrongMode) {
      const auto autograd = nearest_->autograd ? std::optional(autograd_) : std::nullopt;
      return "the mode should be (" + mode_of(*nearest_) + "), and is (" +
             format::mode_of(autocast_, default_dtype_, autograd) + ")";
    }
    std::ignore = match(stored_, *nearest_, call_, served_.found);
    return describe_mismatch(stored_, *nearest_, call_, served_.found, furthest_guard_);
  }

  std::string describe_misses() {
    constexpr size_t kMostShown = 4;
    std::vector<std::string> reasons;
    for (auto& [has_worked, why] : misses_) {
      if (std::ranges::count(reasons, why) == 0)
        reasons.insert(has_worked ? reasons.begin() : reasons.end(), std::move(why));
    }
    reasons.resize(std::min(reasons.size(), kMostShown));
    return ir::join(reasons, "\nFor another trace, ");
  }

  bool serves(const Replay& replay, bool converts) {
    const format::Trace& trace = replay.trace;
    const bool has_mode = trace.autocast == autocast_ && trace.default_dtype == default_dtype_ &&
                          trace.autograd.value_or(autograd_) == autograd_;
    if (const auto failed = has_mode ? match(stored_, trace, call_, served_.found) : kWrongMode) {
      if (nearest_ == nullptr || *failed > furthest_guard_) {
        nearest_ = &trace;
        furthest_guard_ = *failed;
      }
      return false;
    }
    require_no_gradient(trace);
    if (trace.autograd && !have_kinds_of(trace)) return false;
    if (!findings_.empty() && replay.branches.are_ruled_out_by(findings_)) return false;

    Replay::Attempt attempt{converts};
    served_.trace = &trace;
    const std::optional<Miss> miss = replay.run(served_.found, call_, attempt, served_.results);
    if (!miss) return true;
    if (miss->cause == Miss::Cause::Raised) std::rethrow_exception(miss->error);
    if (miss->is_error()) fail(replay.describe(*miss, attempt, stored_));
    const bool has_worked = replay.branches.learn(*miss, attempt.frame, findings_);
    if (converts || miss->cause != Miss::Cause::Input || miss->fit != runtime::Fit::WrongType) {
      misses_.emplace_back(has_worked, replay.describe(*miss, attempt, stored_));
    } else {
      may_convert_.push_back(&replay);
    }
    return false;
  }

  bool have_kinds_of(const format::Trace& trace) {
    return std::ranges::all_of(trace.tensor_inputs, [&](const format::TensorInput& input) {
      if (input.is_weight) return true;
      const at::Tensor& given = served_.found[input.index].tensor;
      if (given.requires_grad() == input.requires_grad &&
          given.is_inference() == input.is_inference)
        return true;
      misses_.emplace_back(
          false,
          c10::str(stored_.home, ": it asks about autograd, so ", trace.sources[input.index].name,
                   " should have requires_grad=", format::to_string(input.requires_grad),
                   " and is_inference()=", format::to_string(input.is_inference)));
      return false;
    });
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
  format::Autograd autograd_{at::GradMode::is_enabled(), c10::InferenceMode::is_enabled()};
  transaction::JournalScope journal_;
  Served served_{};
  runtime::Findings findings_;
  std::vector<const Replay*> may_convert_;
  std::vector<std::pair<bool, std::string>> misses_;  // whether the plan had done work, and why
  const format::Trace* nearest_ = nullptr;
  int furthest_guard_ = kWrongMode;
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
    report.traces.push_back(
        {c10::str("trace ", report.traces.size() + 1, " (", mode_of(trace), ")"),
         std::move(sections)});
  }
  return report;
}

}  // namespace pliant::saved
