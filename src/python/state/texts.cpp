#include "python/state/texts.h"

#include "python/state/adopt.h"
#include "python/state/exposure.h"
#include "python/state/state.h"
#include "python/state/tensor_kind.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

using capture::Recorder;

handle define_class(const char* name, PyTypeObject* base, const py::dict& methods) {
  methods["__slots__"] = py::make_tuple("_made_by");
  methods["__module__"] = "pliant";
  return as_object(&PyType_Type)(name, py::make_tuple(as_object(base)), methods).release();
}

handle text_class() {
  static const handle type = [] {
    // An exception, for one, shows its arguments through these with no model to see it.
    const py::dict methods;
    for (const char* name : {"__str__", "__repr__"}) {
      methods[name] = steal(PyInstanceMethod_New(py::cpp_function([name](handle self) {
                                                   fix_text(self);
                                                   return characters_of(self).attr(name)();
                                                 }).ptr()));
    }
    return define_class("str", &PyUnicode_Type, methods);
  }();
  return type;
}

/// Stands for a tensor inside a snapshot.
handle printed_class() {
  static const handle type = define_class("printed", &PyBaseObject_Type, {});
  return type;
}

/// A subclass of int can have no slots, so this one has a dict.
handle address_class() {
  static const handle type = as_object(&PyType_Type)("int", py::make_tuple(as_object(&PyLong_Type)),
                                                     py::dict(py::arg("__module__") = "pliant"))
                                 .release();
  return type;
}

object made_by(object value, const py::tuple& maker) {
  value.attr("_made_by") = maker;
  return value;
}

struct Copy {
  object frozen;
  object example;  // what that is rebuilt into in this call
};

class Copier {
 public:
  explicit Copier(PythonState& state) : state_(state) {}

  bool varies = false;

  std::optional<Copy> copy(handle value, int depth = 0) {
    constexpr int kMaxDepth = 20;  // it may be cyclic
    const Category category = categorize(value);
    if (category == Category::Constant) return Copy{borrow(value), borrow(value)};
    if (is_container(category) || category == Category::Tuple)
      return depth < kMaxDepth ? copy_container(value, depth) : std::nullopt;
    std::optional<Copy> result;
    if (is_text(value)) result = {borrow(value), characters_of(value)};
    if (is_symbolic(value)) result = {borrow(value), example_of(value)};
    if (category == Category::Tensor) result = copy_tensor(value);
    if (is_tensor_proxy(value) && lookup(type_of(value), "__array__")) result = copy_array(value);
    // The call can do nothing to it without being refused.
    if (category == Category::Opaque && state_.objects.knows(value))
      result = {borrow(value), borrow(value)};
    varies = varies || result;
    return result;
  }

 private:
  std::optional<Copy> copy_container(handle value, int depth) {
    PyTypeObject* type = type_of(value);
    if (native_base(type) != type || PyAnySet_Check(value.ptr()) || is_deque(value) ||
        (PyDict_Check(value.ptr()) && type != &PyDict_Type && type != &PyODict_Type))
      return std::nullopt;
    open_container(state_, value);
    std::vector<object> frozen;
    std::vector<object> examples;
    for (const object& item : contents_of(value)) {
      const bool is_key = PyDict_Check(value.ptr()) && frozen.size() % 2 == 0;
      const std::optional<Copy> part =
          is_key && !is_constant(item) ? std::nullopt : copy(item, depth + 1);
      if (!part) return std::nullopt;
      frozen.push_back(part->frozen);
      examples.push_back(part->example);
    }
    const auto build = [&](const std::vector<object>& contents) {
      if (categorize(value) == Category::Tuple) return tuple_of(type, contents);
      object container = as_object(type)();
      extend(container, contents);
      return container;
    };
    return Copy{build(frozen), build(examples)};
  }

  std::optional<Copy> copy_array(handle proxy) {
    static const handle as_array = import_name("pliant._numpy.calls", "as_array");
    const Untraced untraced;
    const at::Tensor values = THPVariable_Unpack(object(proxy.attr("_tensor")).ptr()).clone();
    pin(state_, as_array);
    const object frozen =
        made_by(printed_class()(), py::make_tuple(as_array, steal(THPVariable_Wrap(values))));
    const at::Tensor& example = capture::Traced::of(values)->example();
    return Copy{frozen, for_real([&] { return as_array(steal(THPVariable_Wrap(example))); })};
  }

  std::optional<Copy> copy_tensor(handle value) {
    static const handle as_printed = import_name("pliant._shims.output", "as_printed");
    const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
    const capture::Traced* traced = capture::Traced::of(tensor);
    if (traced == nullptr || traced->wrapping() != nullptr ||
        !THPVariable_CheckExact(value.ptr()) || has_watching_mode())
      return std::nullopt;
    const WithoutOverrides plainly;
    // An input shows its own class and history, which no guard holds.
    object history = py::bool_(tensor.requires_grad());
    if (tensor.grad_fn()) history = py::str(tensor.grad_fn()->name());
    const handle real = state_.inputs.real_tensor(value);
    const object values = steal(THPVariable_Wrap(tensor.detach().clone()));
    pin(state_, as_printed);
    const object frozen =
        made_by(printed_class()(), py::make_tuple(as_printed, values, real ? value : history));
    const Untraced untraced;
    const Recorder::Pause pause;
    return Copy{frozen, as_printed(steal(THPVariable_Wrap(aten::alias_of(traced->example()))),
                                   real ? real : history)};
  }

  PythonState& state_;
};

}  // namespace

bool is_text(handle value) { return type_of(value) == as_type(text_class()); }

bool is_address(handle value) { return type_of(value) == as_type(address_class()); }

object make_address(PythonState& state, handle value) {
  static const handle id = import_name("builtins", "id");
  pin(state, id);
  return made_by(address_class()(id(value)), py::make_tuple(id, value));
}

handle maker_of(handle value) {
  if (is_address(value)) return get_item(existing_dict(value.ptr()), py::str("_made_by"));
  if (!is_text(value) && type_of(value) != as_type(printed_class())) return {};
  const handle maker = field_at(value, type_of(value)->tp_members[0].offset);
  return maker && !maker.is_none() ? maker : handle();
}

object characters_of(handle text) { return steal(PyUnicode_FromObject(text.ptr())); }

void fix_text(handle value) {
  if (!is_text(value) || !maker_of(value)) return;
  std::vector<object> pending = {borrow(value)};
  while (!pending.empty()) {
    const object next = std::move(pending.back());
    pending.pop_back();
    const Category category = categorize(next);
    if (category == Category::Tensor || category == Category::Opaque)
      throw capture::Refusal("it looks into a string that was made from " + describe(next));
    if (category == Category::Number) specialize(next);
    if (is_container(category) || category == Category::Tuple)
      std::ranges::copy(contents_of(next), std::back_inserter(pending));
    if (const handle maker = maker_of(next)) pending.push_back(borrow(maker));
    if (is_text(next)) next.attr("_made_by") = py::none();
  }
}

object snapshot(PythonState& state, handle value) {
  const std::optional<Copy> copy = Copier(state).copy(value);
  return copy ? copy->frozen : object();
}

object make_text(PythonState& state, handle function, const py::tuple& operands) {
  if (is_constant(operands)) return {};
  Copier copier(state);
  const std::optional<Copy> copy = copier.copy(operands);
  if (!copy || !copier.varies) return {};
  pin(state, function);
  const Untraced untraced;
  const Recorder::Pause pause;
  return made_by(text_class()(function(*copy->example)), py::make_tuple(function) + copy->frozen);
}

}  // namespace pliant::python
