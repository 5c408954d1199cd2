// The one interface to tensor subclasses and NumPy's arrays. python/subclasses implements it.
#pragma once

#include "python/state/state.h"

namespace pliant::python {

class TensorKind {
 public:
  /// Set when the module is loaded.
  static inline std::span<const TensorKind* const> all;
  /// The first that matches, or null.
  static const TensorKind* of(PyTypeObject* type) {
    const auto it = std::ranges::find_if(all, [&](auto* kind) { return kind->matches(type); });
    return it != all.end() ? *it : nullptr;
  }

  /// Is called before each capture, and after an import inside one.
  virtual void load() const {}
  [[nodiscard]] virtual bool matches(PyTypeObject* type) const = 0;

  /// If not, then this value of such a class is an object like any other.
  [[nodiscard]] virtual bool admits(handle /*value*/) const { return true; }
  /// Guards such a tensor, makes inputs of the plain ones inside it, and returns its source.
  virtual int adopt(PythonState& state, Source source, handle value,
                    const std::string& name) const = 0;

  /// One of the two is set.
  struct Unwrapped {
    object remade;      // takes the inner tensor's place, for the plan and for the results
    at::Tensor tensor;  // takes it for the plan alone
  };
  /// On each call: what the plan is to get for a tensor inside one of this kind.
  [[nodiscard]] virtual Unwrapped unwrap(handle /*wrapper*/, handle /*inner*/) const { return {}; }

  /// Whether this is no tensor, but an object that the program gets in place of one of this kind.
  [[nodiscard]] virtual bool is_proxy(handle /*value*/) const { return false; }
  /// An object to take the owner's place in `owner.name` or `owner[key]`, or null.
  [[nodiscard]] virtual object redirect_attribute(PythonState& /*state*/, handle /*owner*/,
                                                  handle /*name*/) const {
    return {};
  }
  /// Likewise for a callable.
  [[nodiscard]] virtual object redirect_call(PythonState& /*state*/, handle /*callee*/) const {
    return {};
  }
  [[nodiscard]] virtual object redirect_item(handle /*owner*/) const { return {}; }

  /// Gives the reason once a trace has gone out of date, and null until then.
  using Expiry = std::function<const char*()>;
  struct Scope {
    virtual ~Scope() = default;
    /// Of the trace that the capture has made, if it can expire.
    [[nodiscard]] virtual Expiry expiry() const { return nullptr; }
  };
  using Scopes = c10::SmallVector<std::unique_ptr<Scope>, 3>;
  // What it needs for as long as a capture or an eager run lasts, if anything.
  [[nodiscard]] virtual std::unique_ptr<Scope> enter_capture(History& /*history*/) const {
    return nullptr;
  }
  [[nodiscard]] virtual std::unique_ptr<Scope> enter_fallback(
      const Invocation& /*call*/, const std::vector<std::string>& /*names*/) const {
    return nullptr;
  }

 protected:
  ~TensorKind() = default;
};

inline bool is_tensor_proxy(handle value) {
  return std::ranges::any_of(TensorKind::all, [&](auto* kind) { return kind->is_proxy(value); });
}

inline void load_tensor_kinds() {
  for (const TensorKind* kind : TensorKind::all) kind->load();
}

}  // namespace pliant::python
