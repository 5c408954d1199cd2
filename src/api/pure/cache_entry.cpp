#include "api/pure/cache_entry.h"

#include "api/pure/frontend.h"
#include "capture/capture.h"
#include "capture/finish.h"
#include "explain/misses.h"

namespace pliant::api {

using capture::Refusal;
using Verdict = Trace::Outcome::Verdict;

class Trace::Attempt final : public Frontend {
 public:
  Attempt(Trace& trace, capture::Assumptions assumptions)
      : trace_(trace), capture_(*this, assumptions) {
    trace.repeats_.clear();
    trace.arguments_.clear();
    trace.outside_.clear();
  }

  /// Throws Retry.
  runtime::Trace run(const PureFunction& function, const Flat& arguments) {
    try {
      return record(function, arguments);
    } catch (const capture::Retry&) {
      throw;
    } catch (const Refusal& refusal) {
      trace_.refusal = refusal.what();
      trace_.is_lasting = !refusal.passing;
    } catch (const std::exception& error) {
      trace_.refusal = summary_of(error);
      trace_.threw = true;
      trace_.is_lasting = !recorder_.eager_fails;
    }
    return capture::entry_conditions(recorder_);
  }

  [[nodiscard]] at::Tensor stand_in_for(const at::Tensor& real) const override {
    if (const auto it = adopted_.find(real.unsafeGetTensorImpl()); it != adopted_.end())
      return it->second;
    trace_.outside_.emplace_back(real.getIntrusivePtr());
    const std::vector<capture::DimensionSpec> fixed(real.dim(), {.is_static = true});
    const at::Tensor traced =
        capture::add_input(recorder_, real, c10::str("captured", adopted_.size()), fixed);
    return adopted_[real.unsafeGetTensorImpl()] = traced;
  }

 private:
  runtime::Trace record(const PureFunction& function, const Flat& arguments) {
    Flat given{.numbers = arguments.numbers};
    for (size_t i = 0; i < arguments.tensors.size(); ++i) {
      const at::Tensor& real = arguments.tensors[i];
      const auto is_same = [&](const at::Tensor& other) { return other.is_same(real); };
      const size_t first =
          std::ranges::find_if(arguments.tensors, is_same) - arguments.tensors.begin();
      if (first < i && !recorder_.assumptions().distinct_inputs) {
        trace_.repeats_.emplace_back(i, first);
        given.tensors.push_back(given.tensors[first]);
        continue;
      }
      try {
        capture::dtype_of(real);
      } catch (const Refusal& refusal) {
        throw Refusal(refusal.what(), true);  // no guard would tell such a tensor from others
      }
      const bool is_fixed = i < function.has_fixed_sizes.size() && function.has_fixed_sizes[i];
      const std::vector<capture::DimensionSpec> dims(real.dim(), {.is_static = is_fixed});
      given.tensors.push_back(capture::add_input(recorder_, real, c10::str("argument", i), dims));
      trace_.arguments_.push_back(i);
    }

    const aten::Mode mode = aten::Mode::current();
    Flat results = function.body(given);
    if (recorder_.failure) std::rethrow_exception(recorder_.failure);
    if (aten::Mode::current() != mode) throw Refusal("it leaves grad mode or autocast changed");
    for (at::Tensor& tensor : results.tensors) {
      if (capture::Traced::of(tensor) == nullptr) tensor = stand_in_for(tensor);
    }
    trace_.result_numbers_ = results.numbers;
    runtime::Trace recorded = capture::finish(recorder_, results.tensors, {}, trace_.results_);
    for (const size_t position : trace_.results_) {
      const runtime::OutputSpec& spec = recorded.output_specs[position];
      trace_.inputs_behind_.push_back(
          spec.kind == runtime::OutputSpec::Kind::Input ? static_cast<int>(spec.index) : -1);
    }
    return recorded;
  }

  Trace& trace_;
  capture::Capture capture_;
  capture::Recorder& recorder_ = capture_.recorder();
  mutable std::unordered_map<const c10::TensorImpl*, at::Tensor> adopted_;
};

Trace::Trace(const PureFunction& function, const Flat& arguments) : numbers_(arguments.numbers) {
  if (const char* obstacle = mode_.obstacle()) {
    refusal = obstacle;
    return;
  }
  std::optional<runtime::Trace> recorded;
  for (capture::Assumptions assumptions; !recorded;) {
    ++attempts;
    try {
      recorded = Attempt(*this, assumptions).run(function, arguments);
    } catch (const capture::Retry& retry) {
      if (std::exchange(assumptions.*retry.refuted, false)) continue;
      refusal = "its aliasing cannot be followed";
      is_lasting = false;
      return;
    }
  }
  if (is_spent()) {
    outside_.clear();
    refusal = "it makes a tensor from memory of its own, as `from_blob` does";
    return;
  }
  graph = recorded->canonical_text;
  try {
    // NOLINTNEXTLINE(concurrency-mt-unsafe)
    const bool verifies = std::getenv("_PLIANT_TEST_VERIFY") != nullptr;
    executable_.emplace(std::move(*recorded), runtime::CompileOptions{{.verify = verifies}});
  } catch (const std::exception& error) {
    if (refusal.empty()) refusal = "its graph cannot be compiled: " + summary_of(error);
  }
}

bool Trace::is_spent() const {
  return std::ranges::any_of(outside_, [](const auto& tensor) { return tensor.expired(); });
}

Trace::Outcome Trace::run(const Flat& arguments, Flat& results) const {
  const auto repeats = [&](const auto& pair) {
    return arguments.tensors[pair.first].is_same(arguments.tensors[pair.second]);
  };
  if (aten::Mode::current() != mode_ || arguments.numbers != numbers_ ||
      !std::ranges::all_of(repeats_, repeats))
    return {};
  if (!executable_) return {Verdict::Refused, refusal};

  Tensors held;
  for (const auto& tensor : outside_) {
    if (!held.emplace_back(tensor.lock()).defined()) return {};
  }
  c10::SmallVector<const at::Tensor*, 8> inputs;
  for (const size_t i : arguments_) inputs.push_back(&arguments.tensors[i]);
  for (const at::Tensor& tensor : held) inputs.push_back(&tensor);

  runtime::Frame frame;
  runtime::Results made;
  if (const auto miss = executable_->run(inputs, {}, frame, made)) {
    if (!miss->is_error()) return {};
    return {Verdict::Failed,
            explain::describe_miss(*executable_, *miss, inputs, frame, "a tensor").text};
  }
  if (!refusal.empty()) return {Verdict::Refused, refusal};
  results.numbers = result_numbers_;
  for (size_t i = 0; i < results_.size(); ++i)
    results.tensors.push_back(inputs_behind_[i] >= 0 ? *inputs[inputs_behind_[i]]
                                                     : made.tensors[results_[i]]);
  return {Verdict::Served};
}

}  // namespace pliant::api
