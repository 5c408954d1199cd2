#include "python/save.h"

#include "aten/tensors.h"
#include "python/cache_entry.h"
#include "python/saving/results.h"
#include "python/subclasses/distributed.h"
#include "python/subclasses/jagged.h"
#include "python/values/overrides.h"

namespace pliant::python {
namespace {

using saved::Unsavable;

/// An entry, and Python's state as its guards find it now.
class Candidate {
 public:
  Candidate(const CacheEntry& entry, const SaveRequest& request)
      : entry_(entry), guards_(entry.guards), bound_(request.bound.size()) {
    std::vector<PyObject*> bound;
    std::ranges::transform(request.bound, std::back_inserter(bound), address);
    for (const object& callee : request.callees) {
      const std::string why = test({callee.ptr(), bound.data(), bound.size(), nullptr});
      if (why.empty() || why_stale.empty()) why_stale = why;
      if (why.empty()) break;
    }
  }

  /// Empty if it would still serve.
  std::string why_stale;

  void add_to(saved::Draft& draft) const {
    if (entry_.lock) throw Unsavable(entry_.home, "it takes a lock");
    format::Trace trace = saved::start_trace(*entry_.executable, entry_.mode, entry_.home);
    trace.conforms = trace.conforms && !entry_.asked.of_strides;
    if (entry_.asked.of_autograd) trace.autograd = {entry_.mode.grad, entry_.mode.inference};
    refuse_python_kernels(trace.graph);
    SavedArguments arguments(guards_, values_, bound_, entry_.positional, entry_.keywords, trace);
    save_result(entry_.effects, guards_, values_, arguments, draft, trace);
    for (const InputSources::Tensor& input : entry_.inputs.tensors) {
      const Label& label = guards_.label(input.source);
      if (input.kind == &dtensor_kind()) throw Unsavable(label.where, "it uses a DTensor");
      if (arguments.has(input.source)) {
        if ((input.kind != nullptr && input.kind != &jagged_kind()) ||
            guards_.expectation(input.source).kind != Expectation::Kind::Tensor)
          throw Unsavable(label.where, label.name + " is of a tensor subclass");
        const runtime::InputKind& kind = entry_.executable->kind_of(trace.tensor_inputs.size());
        trace.tensor_inputs.push_back({false, arguments.source_for(input.source),
                                       kind.requires_grad,
                                       !kind.keys.has(c10::DispatchKey::ADInplaceOrView)});
      } else {
        draft.add_weight_input(trace, THPVariable_Unpack(values_[input.source]), label.name,
                               label.where);
      }
    }
    for (size_t i = 0; i < trace.number_inputs.size(); ++i) {
      const int source = entry_.inputs.numbers[i];
      const handle number = values_[source];
      if (arguments.has(source)) {
        trace.number_inputs[i].source = arguments.source_for(source);
      } else {
        trace.number_inputs[i].bits = PyFloat_CheckExact(number.ptr())
                                          ? std::bit_cast<int64_t>(number.cast<double>())
                                          : number.cast<int64_t>();
      }
    }
    draft.add_trace(std::move(trace));
  }

 private:
  std::string test(const Invocation& call) {
    if (entry_.positional < bound_) return entry_.home + ": it was called with other arguments";
    if (entry_.mode.function_modes > at::impl::PythonTorchFunctionTLS::stack_len())
      return entry_.home + ": it was called under a torch-function mode, such as a default device";
    if (const int failed = guards_.check_state(call, values_); failed >= 0) {
      const Label& label = guards_.label(failed);
      return label.where + ": " + label.name + " should be " + label.expected + ", and is " +
             guards_.describe_failure(failed, values_);
    }
    std::ranges::transform(values_, std::back_inserter(held_), borrow);
    return entry_.is_trace() ? test_weights() : "";
  }

  /// No guard looks into a tensor, since the plan does.
  [[nodiscard]] std::string test_weights() const {
    const ir::Graph& graph = entry_.executable->captured();
    const std::vector<ir::ValueId> ids = graph.inputs();
    for (size_t i = 0; i < ids.size(); ++i) {
      const int source = entry_.inputs.tensors[i].source;
      if (values_[source] == nullptr) continue;
      const at::Tensor& tensor = THPVariable_Unpack(values_[source]);
      const ir::Value& value = graph[ids[i]];
      const auto fits = [](ir::Expr size, int64_t found) {
        return !size.is_constant() || size == found;
      };
      if (tensor.device() != entry_.executable->kind_of(i).device ||
          tensor.scalar_type() != aten::to_torch(value.dtype) ||
          !std::ranges::equal(value.declared, tensor.sizes(), fits) ||
          (tensor.numel() > 1 && aten::is_plain(tensor) && !has_layout(tensor, value))) {
        const Label& label = guards_.label(source);
        return label.where + ": " + label.name + " has another dtype, device, shape or layout";
      }
    }
    return {};
  }

  static bool has_layout(const at::Tensor& tensor, const ir::Value& value) {
    if (!value.packing.is_dense()) return true;  // which is left to the plan
    const Dims strides = aten::dense_strides(tensor.sizes(), value.packing.order);
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      if (tensor.size(d) > 1 && tensor.stride(d) != strides[d]) return false;
    }
    return true;
  }

  static void refuse_python_kernels(const ir::Graph& graph) {
    static const handle runs_python = import_name("pliant._saving", "runs_python");
    for (const ir::Node& node : graph.nodes) {
      if (!is_custom_operator(node)) continue;
      const auto& op = *callee_of(node)->as<ir::Operator>();
      if (runs_python(op.name, op.overload).cast<bool>())
        throw Unsavable(node.where, op.name + " is an operator that is written in Python");
    }
  }

  const CacheEntry& entry_;
  const Guards& guards_;
  size_t bound_;
  Values values_;
  std::vector<object> held_;  // since Python runs while they are used
};

saved::Draft draft_of(const driver::Driver& driver, const SaveRequest& request) {
  const driver::Options& options = driver.options();
  saved::Draft draft;
  draft.model = {options.name,
                 options.home,
                 request.writer,
                 {request.named.begin(), request.named.end()},
                 options.zero_padding};
  const auto refuse_fallback = [](const std::string& reason) {
    throw Unsavable(reason, "this runs eagerly, and a saved model has no Python to fall back on");
  };
  if (const std::string* reason = driver.unrecorded_fallback()) refuse_fallback(*reason);
  driver::Cache::List entries = driver.cache().in_order_of_capture();
  // A trace of training serves only what none of inference does.
  std::ranges::stable_partition(entries, [](const auto& entry) { return !entry->mode.grad; });
  std::string why_none = options.home + ": it has no trace. Call it first, as it will be called";
  const WithoutOverrides plainly;
  std::map<std::string, std::string> by_signature;  // why none of its traces holds, if none does
  for (const driver::EntryPtr& entry : entries) {
    const auto& own = static_cast<const CacheEntry&>(*entry);
    const Candidate candidate(own, request);
    const std::string signature = c10::str(own.positional, describe(own.keywords));
    if (!candidate.why_stale.empty()) {
      why_none = candidate.why_stale + ", so no trace holds any more. Call it again first";
      if (own.is_trace()) by_signature.try_emplace(signature, candidate.why_stale);
    } else if (own.is_trace()) {
      candidate.add_to(draft);
      by_signature[signature].clear();
    } else {
      refuse_fallback(own.refusal);
    }
  }
  if (draft.model.traces.empty()) throw Unsavable(why_none);
  for (const auto& [signature, why] : by_signature) {
    if (why.empty()) continue;
    check(PyErr_WarnFormat(PyExc_UserWarning, 2,
                           "pliant.save leaves out a trace of %s that no longer holds, and has no "
                           "other for its arguments: %s",
                           options.name.c_str(), why.c_str()));
  }
  return draft;
}

}  // namespace

void save(const driver::Driver& driver, const SaveRequest& request) {
  const auto refuse = [&](const std::exception& error) {
    throw Unsavable("cannot save " + driver.options().name, error.what());
  };
  try {
    saved::Draft draft = draft_of(driver, request);
    const py::gil_scoped_release without_gil;
    draft.write(request.path);
  } catch (const Unsavable& error) {
    refuse(error);
  } catch (const format::Invalid& error) {
    refuse(error);
  }
}

}  // namespace pliant::python
