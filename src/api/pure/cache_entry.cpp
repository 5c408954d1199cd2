#include "api/pure/cache_entry.h"

#include "api/pure/frontend.h"
#include "capture/capture.h"
#include "capture/finish.h"
#include "explain/misses.h"

namespace pliant::api {
namespace {

using capture::Refusal;
using driver::Captured;
using Outcome = Captured::Outcome;
using Phase = driver::Mismatch::Phase;

class Attempt final : public Frontend {
 public:
  Attempt(const Flat& arguments, capture::Assumptions assumptions)
      : arguments_(arguments),
        entry_(std::make_shared<CacheEntry>(arguments.numbers)),
        capture_(*this, assumptions) {}

  /// Throws Retry.
  Captured run(const PureFunction& function) {
    try {
      return {.entry = entry_, .trace = record(function)};
    } catch (const capture::Retry&) {
      throw;
    } catch (const Refusal& refusal) {
      return stop(Outcome::Refused, refusal.what(), !refusal.passing);
    } catch (const std::exception& error) {
      return stop(recorder_.eager_fails ? Outcome::EagerFails : Outcome::Failed,
                  aten::summary_of(error), !recorder_.eager_fails);
    }
  }

  [[nodiscard]] at::Tensor stand_in_for(const at::Tensor& real) const override {
    if (const auto it = reached_.find(real.unsafeGetTensorImpl()); it != reached_.end())
      return it->second;
    const std::vector<capture::DimensionSpec> fixed(real.dim(), {.is_static = true});
    const at::Tensor traced =
        capture::add_input(recorder_, real, c10::str("captured", reached_.size()), fixed);
    entry_->reached.emplace_back(real.getIntrusivePtr());
    return reached_[real.unsafeGetTensorImpl()] = traced;
  }

 private:
  Captured stop(Outcome outcome, std::string reason, bool is_repeatable) {
    if (!is_repeatable) return {outcome, std::move(reason)};
    return {outcome, std::move(reason), entry_, capture::entry_conditions(recorder_)};
  }

  Flat traced_arguments(const PureFunction& function) {
    const Tensors& tensors = arguments_.tensors;
    Flat given{.numbers = arguments_.numbers};
    for (size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& real = tensors[i];
      const auto is_same = [&](const at::Tensor& other) { return other.is_same(real); };
      const size_t first = std::ranges::find_if(tensors, is_same) - tensors.begin();
      if (first < i && !recorder_.assumptions().distinct_inputs) {
        entry_->repeats.emplace_back(i, first);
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
      entry_->arguments.push_back(i);
    }
    return given;
  }

  runtime::Trace record(const PureFunction& function) {
    const Flat given = traced_arguments(function);
    const aten::Mode mode = aten::Mode::current();
    Flat results = function.body(given);
    if (recorder_.failure) std::rethrow_exception(recorder_.failure);
    if (aten::Mode::current() != mode) throw Refusal("it leaves grad mode or autocast changed");
    for (at::Tensor& tensor : results.tensors) {
      if (capture::Traced::of(tensor) == nullptr) tensor = stand_in_for(tensor);
    }
    entry_->result_numbers = results.numbers;
    runtime::Trace trace = capture::finish(recorder_, results.tensors, {}, entry_->results);
    for (const size_t position : entry_->results) {
      const runtime::OutputSpec& spec = trace.output_specs[position];
      entry_->inputs_behind.push_back(
          spec.kind == runtime::OutputSpec::Kind::Input ? static_cast<int>(spec.index) : -1);
    }
    return trace;
  }

  const Flat& arguments_;
  std::shared_ptr<CacheEntry> entry_;
  capture::Capture capture_;
  capture::Recorder& recorder_ = capture_.recorder();
  mutable std::unordered_map<const c10::TensorImpl*, at::Tensor> reached_;
};

}  // namespace

Captured capture_call(const PureFunction& function, const Flat& arguments) {
  Captured captured = driver::with_retries({}, [&](capture::Assumptions assumptions) {
    assumptions.unread_products = false;  // a tensor that the callable keeps shows its example
    return Attempt(arguments, assumptions).run(function);
  });
  if (auto* entry = static_cast<CacheEntry*>(captured.entry.get());
      entry != nullptr && entry->is_spent()) {
    entry->reached.clear();
    captured.outcome = Outcome::Refused;
    captured.reason = "it makes a tensor from memory of its own, as `from_blob` does";
    captured.trace.reset();
  }
  return captured;
}

bool CacheEntry::is_spent() const {
  return std::ranges::any_of(reached, [](const auto& tensor) { return tensor.expired(); });
}

std::optional<driver::Mismatch> CacheEntry::run(const Flat& given, driver::Lookup& lookup,
                                                Flat& made) const {
  const auto because = [&](const char* why, Phase phase) {
    return driver::Mismatch{.phase = phase, .why = lookup.explains ? why : ""};
  };
  if (given.numbers != numbers)
    return because("a number among its arguments has another value", Phase::Signature);
  for (const auto& [later, earlier] : repeats) {
    if (!given.tensors[later].is_same(given.tensors[earlier]))
      return because("two of its arguments are no longer one tensor", Phase::Guard);
  }
  if (!executable) return std::nullopt;

  Tensors held;
  for (const auto& tensor : reached) {
    if (!held.emplace_back(tensor.lock()).defined())
      return because("a tensor that it reaches by itself has been freed", Phase::Guard);
  }
  c10::SmallVector<const at::Tensor*, 8> inputs;
  for (const size_t i : arguments) inputs.push_back(&given.tensors[i]);
  for (const at::Tensor& tensor : held) inputs.push_back(&tensor);

  runtime::Frame frame;
  runtime::Results outputs;
  if (const auto miss = executable->run(inputs, {}, frame, outputs)) {
    driver::Mismatch mismatch = lookup.missed(*this, *miss, frame);
    if (lookup.explains || miss->is_error())
      mismatch.why = explain::describe_miss(*executable, *miss, inputs, frame, "a tensor").text;
    return mismatch;
  }
  if (!is_trace()) return std::nullopt;
  made.numbers = result_numbers;
  for (size_t i = 0; i < results.size(); ++i)
    made.tensors.push_back(inputs_behind[i] >= 0 ? *inputs[inputs_behind[i]]
                                                 : outputs.tensors[results[i]]);
  return std::nullopt;
}

}  // namespace pliant::api
