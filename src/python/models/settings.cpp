#include "python/models/settings.h"

#include <ranges>

#include "python/observer/model.h"
#include "python/state/reads.h"

namespace pliant::python {
namespace {

thread_local ChangedSettings* innermost = nullptr;

void require_constants(const NativeCall& call) {
  if (!call.keywords.empty() || !is_constant(call.operands)) refuse(call);
}

}  // namespace

ChangedSettings::ChangedSettings() : outer_(std::exchange(innermost, this)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): each setter gets what its getter gave
ChangedSettings::~ChangedSettings() {
  const py::error_scope pending;
  for (const Change& change : std::views::reverse(changes_))
    change.setter(*change.operands, change.before);
  innermost = outer_;
}

void ChangedSettings::require_restored() const {
  for (const Change& change : changes_) {
    if (!change.is_undone())
      throw capture::Refusal("it does not put back what it changed with `" +
                             std::string(py::str(change.setter.attr("__name__"))) + "`");
  }
}

bool ChangedSettings::has_changed(handle getter, const py::tuple& operands) const {
  return std::ranges::any_of(changes_, [&](const Change& change) {
    return change.getter.is(getter) && change.operands.equal(operands);
  });
}

object ChangedSettings::read(NativeCall& call) {
  const auto starts = [&](const char* prefix) { return call.name.starts_with(prefix); };
  static constexpr std::array kGetters = {
      "_get_", "get_", "_is_", "is_", "_has_", "_are_", "_cuda_getDevice", "_cuda_is"};
  if (std::ranges::none_of(kGetters, starts)) refuse(call);
  require_constants(call);
  object value;
  {
    const capture::Recorder::Pause pause;
    value = call.run();
  }
  if (!is_constant(value)) refuse(call);
  if (innermost != nullptr && innermost->has_changed(call.callee, call.operands)) return value;
  return read_query(call.state, call.callee, call.operands);
}

object ChangedSettings::write(NativeCall& call, handle getter) {
  require_constants(call);
  if (innermost == nullptr || call.size() == 0) refuse(call);
  const py::tuple operands = steal(PyTuple_GetSlice(call.operands.ptr(), 0, std::ssize(call) - 1));
  if (!innermost->has_changed(getter, operands)) {
    read_query(call.state, getter,
               operands);  // from another value, the same call would not restore it
    innermost->changes_.push_back({getter, borrow(call.callee), operands, getter(*operands)});
  }
  return call.run();
}

}  // namespace pliant::python
