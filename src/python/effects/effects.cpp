#include "python/effects/effects.h"

#include "python/state/adopt.h"
#include "python/state/tensor_kind.h"
#include "python/state/texts.h"
#include "python/values/numbers.h"

namespace pliant::python {

using capture::Refusal;

namespace {

/// Stores `written` where the call has read `read`. If another thread has changed that number while
/// the plan ran, adds the difference to it instead.
void increment(handle target, Py_ssize_t offset, std::span<const object> operands) {
  const object& read = operands[0];
  const auto sum = [&](handle now) {
    const bool has_changed =
        now && type_of(now) == type_of(read) && !same_constant(now.ptr(), read.ptr());
    return has_changed ? now + (operands[1] - read) : operands[1];
  };
  if (operands.size() == 2) {
    PyObject*& field = field_at(target, offset);
    Py_XDECREF(std::exchange(field, sum(field).release().ptr()));
  } else if (PyDict_Check(target.ptr())) {
    set_item(target, operands[2], sum(get_item(target, operands[2])));
  } else if (const auto i = operands[2].cast<Py_ssize_t>(); i < PyList_GET_SIZE(target.ptr())) {
    check(PyList_SetItem(target.ptr(), i, sum(PyList_GET_ITEM(target.ptr(), i)).release().ptr()));
  }
}

}  // namespace

class Effects::Writer {
 public:
  using Kind = Step::Kind;

  Writer(Effects& effects, PythonState& state) : effects_(effects), state_(state) {}

  int write(handle value) {
    if (const auto it = written_.find(value.ptr()); it != written_.end()) return it->second.first;
    if (++depth_ > kMaxDepth)
      throw Refusal("a result is nested more than " + std::to_string(kMaxDepth) + " deep");
    const int step = write_new(value);
    --depth_;
    return step;
  }

  void change(Kind kind, int target, const std::vector<object>& contents, Py_ssize_t offset = 0,
              object constant = {}) {
    std::vector<int> operands = write_all(contents);
    operands.insert(operands.begin(), target);
    effects_.steps_.push_back({kind, offset, std::move(constant), std::move(operands)});
  }

 private:
  static constexpr int kMaxDepth = 500;

  std::vector<int> write_all(const std::vector<object>& values) {
    std::vector<int> steps;
    steps.reserve(values.size());
    for (const object& value : values) steps.push_back(write(value));
    return steps;
  }

  int add(handle value, Step step) {
    effects_.steps_.push_back(std::move(step));
    return written_.try_emplace(value.ptr(), effects_.steps_.size() - 1, borrow(value))
        .first->second.first;
  }

  int write_new(handle value) {
    PyObject* const raw = value.ptr();
    const Category category = categorize(value);
    const object type = borrow(as_object(type_of(value)));
    if (is_born_class(category == Category::Class ? as_type(value) : type_of(value)))
      throw Refusal("it makes a class that outlives the call");
    if (category == Category::Constant || category == Category::Class)
      return add(value, {Kind::Constant, 0, borrow(value)});
    if (category == Category::Tensor) return write_tensor(value);
    if (const handle maker = maker_of(value))
      return add(value, {Kind::Call, 0, {}, write_all(keys_of(maker))});
    if (is_text(value)) return add(value, {Kind::Constant, 0, characters_of(value)});
    if (const int source = state_.objects.knows(value) ? state_.objects.source_of(value)
                                                       : state_.sources.source_behind(value);
        source >= 0) {
      return add(value, {Kind::Source, effects_.sources_.emplace_back(source)});
    }
    if (category == Category::Number && is_numpy_scalar(type_of(example_of(value)))) {
      const object numpy_type = borrow(as_object(type_of(example_of(value))));
      return add(value,
                 {Kind::Call, 0, {}, write_all({numpy_type, to_python(*expression_of(value))})});
    }
    if (category == Category::Number) {
      effects_.number_types_.push_back(
          effects_.numbers_.emplace_back(expression_of(value).value_or(0)).type());
      return add(value, {Kind::Number, std::ssize(effects_.numbers_) - 1});
    }
    if (category == Category::Tuple)
      return with_state(value, add(value, {Kind::Tuple, 0, type, write_all(keys_of(value))}));
    // The order of a set depends on all that it has ever held.
    if (PyAnySet_CheckExact(raw) &&
        std::ranges::all_of(keys_of(value), [](const object& item) { return is_constant(item); })) {
      return add(value, PySet_Check(raw) ? Step{Kind::Set, 0, copy_of(value)}
                                         : Step{Kind::Constant, 0, borrow(value)});
    }
    if (PyFrozenSet_CheckExact(raw))
      return add(value, {Kind::FrozenSet, 0, {}, write_all(keys_of(value))});
    if (PyMethod_Check(raw))
      return add(value, {Kind::Method,
                         0,
                         {},
                         {write(PyMethod_GET_FUNCTION(raw)), write(PyMethod_GET_SELF(raw))}});
    if (is_tensor_proxy(value)) {
      std::vector<object> call = keys_of(value.attr("rebuilt_by")());
      pin(state_, call[0]);
      return add(value, {Kind::Call, 0, {}, write_all(call)});
    }
    if (PyCFunction_Check(raw) && PyCFunction_GET_SELF(raw) != nullptr) {  // such as `log.append`
      static const handle get_attribute = import_name("builtins", "getattr");
      pin(state_, get_attribute);
      return add(value, {Kind::Call,
                         0,
                         {},
                         write_all({borrow(get_attribute), borrow(PyCFunction_GET_SELF(raw)),
                                    value.attr("__name__")})});
    }
    if (PyFunction_Check(raw)) return write_function(value);
    if (category == Category::Deque) {
      if (type_of(value) != deque_class())
        throw Refusal("it makes " + describe(value) + " that outlives the call");
      const object items = tuple_of(&PyTuple_Type, keys_of(value));
      return add(value, {Kind::Call, 0, {}, write_all({type, items, deque_limit_query()(value)})});
    }
    if (PyCell_Check(raw))
      return with_fields(value, add(value, {Kind::Cell}), {offsetof(PyCellObject, ob_ref)});
    static const handle name_space = import_name("types", "SimpleNamespace");
    PyTypeObject* base = native_base(type_of(value));
    if ((!is_container(category) || PyFrozenSet_Check(raw)) && base != &PyBaseObject_Type &&
        base != as_type(name_space)) {
      throw Refusal("it makes " + describe(value) +
                    " that outlives the call, and cannot be rebuilt");
    }
    // Made empty and filled afterwards, so that it may contain itself.
    const int step = add(value, {Kind::Blank, 0, type});
    if (is_container(category)) change(Kind::Extend, step, contents_of(value));
    return with_state(value, step);
  }

  int write_function(handle value) {
    const int step = add(value, {Kind::Function,
                                 0,
                                 borrow(PyFunction_GET_CODE(value.ptr())),
                                 {write(PyFunction_GET_GLOBALS(value.ptr()))}});
    return with_fields(
        value, step,
        {offsetof(PyFunctionObject, func_closure), offsetof(PyFunctionObject, func_defaults),
         offsetof(PyFunctionObject, func_kwdefaults), offsetof(PyFunctionObject, func_name),
         offsetof(PyFunctionObject, func_qualname), offsetof(PyFunctionObject, func_doc),
         offsetof(PyFunctionObject, func_module), offsetof(PyFunctionObject, func_dict),
         offsetof(PyFunctionObject, func_annotations)});
  }

  int with_fields(handle value, int step, const std::vector<Py_ssize_t>& offsets) {
    for (const Py_ssize_t offset : offsets) {
      if (const handle field = field_at(value, offset))
        change(Kind::SetField, step, {borrow(field)}, offset);
    }
    return step;
  }

  int write_tensor(handle value) {
    const capture::Traced* traced = capture::Traced::of(THPVariable_Unpack(value.ptr()));
    if (traced == nullptr || traced->recorder() == nullptr)
      throw Refusal("it keeps a tensor that came by a route that cannot be followed");
    if (!state_.inputs.real_tensor(value) && THPVariable_Unpack(value.ptr()).is_leaf() &&
        THPVariable_Unpack(value.ptr()).grad().defined())
      throw Refusal("it keeps a tensor that it made and gave a `.grad`");
    const bool is_of_subclass =
        type_of(value) != as_type(THPVariableClass) && !traced->is_sharded();
    if (traced->wrapping() != nullptr && is_of_subclass && traced->input < 0)
      return write_wrapper(value, *traced);
    effects_.tensors_.push_back(THPVariable_Unpack(value.ptr()));
    const int step = add(value, {Kind::Tensor, std::ssize(effects_.tensors_) - 1,
                                 is_of_subclass ? borrow(as_object(type_of(value))) : object()});
    return state_.inputs.real_tensor(value)
               ? step
               : with_attributes(value, step, existing_dict(value.ptr()));
  }

  /// The plan gives only the tensors that are among its attributes.
  int write_wrapper(handle value, const capture::Traced& traced) {
    static const handle make = import_name("pliant._shims.subclasses", "blank_wrapper");
    const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
    const capture::Window& window = traced.window();
    pin(state_, make);
    const std::vector<int> operands =
        write_all({borrow(make), borrow(as_object(type_of(value))), to_python(window.sizes),
                   to_python(window.layout.strides), to_python(window.layout.offset),
                   py::cast(tensor.scalar_type()), py::cast(tensor.device())});
    return with_attributes(value, add(value, {Kind::Call, 0, {}, operands}),
                           existing_dict(value.ptr()));
  }

  int with_attributes(handle value, int step, handle dict) {
    if (!dict || (PyDict_GET_SIZE(dict.ptr()) == 0 && is_tensor(value))) return step;
    effects_.steps_.push_back({Kind::Attributes, 0, {}, {step}});
    const int attributes = static_cast<int>(effects_.steps_.size() - 1);
    if (!written_.try_emplace(dict.ptr(), attributes, borrow(dict)).second)
      throw Refusal("it keeps the __dict__ of " + describe(value) + " apart from it");
    change(Kind::Extend, attributes, contents_of(dict));
    return step;
  }

  int with_state(handle value, int step) {
    with_fields(value, step, slots_of(type_of(value)));
    return with_attributes(value, step, existing_dict(value.ptr()));
  }

  Effects& effects_;
  PythonState& state_;
  std::unordered_map<PyObject*, std::pair<int, object>> written_;
  int depth_ = 0;
};

Effects::Effects(PythonState& state, handle result,
                 const std::vector<UserBackwards::State>& user_backwards) {
  using enum Step::Kind;
  static constexpr std::array kSteps = {Extend,    Remove,     Splice, SetField,
                                        Increment, SetContext, Call,   CallIf};
  Writer writer(*this, state);
  result_ = writer.write(result);
  const auto note_last_step = [&](const std::string& where) {
    lasting_.push_back({static_cast<int>(steps_.size() - 1), where});
  };
  for (const auto& [index, description, hooked_at] : user_backwards) {
    writer.change(Step::Kind::Bind, writer.write(description), {}, static_cast<Py_ssize_t>(index));
    if (!hooked_at.empty()) note_last_step(hooked_at);
  }
  for (const Change& effect : state.writes.changes()) {
    writer.change(kSteps[static_cast<size_t>(effect.kind)], writer.write(effect.target),
                  effect.contents, effect.offset, py::int_(effect.count));
    note_last_step(effect.where);
  }
}

void Effects::locate_tensors(const std::vector<size_t>& positions,
                             const std::vector<runtime::OutputSpec>& output_specs,
                             const InputSources& inputs) {
  for (Step& step : steps_) {
    if (step.kind != Step::Kind::Tensor) continue;
    step.index = static_cast<Py_ssize_t>(positions[step.index]);
    const runtime::OutputSpec& spec = output_specs[step.index];
    if (spec.kind == runtime::OutputSpec::Kind::Input)
      step = {Step::Kind::Source, inputs.tensors[spec.index].source};
  }
}

bool Effects::removes_items() const {
  return std::ranges::any_of(steps_, [](const Step& step) {
    return step.kind == Step::Kind::Remove ||
           (step.kind == Step::Kind::Splice &&
            step.constant.cast<Py_ssize_t>() >= std::ssize(step.operands));
  });
}

object Effects::replay(const Values& values, runtime::Results& results) const {
  using Kind = Step::Kind;
  c10::SmallVector<object, 8> made;
  c10::SmallVector<object, 8> in;
  std::vector<object> displaced;  // released at the end, since that may run any code
  const auto from = [&](size_t first) { return std::span<const object>(in).subspan(first); };
  const auto call = [](handle function, std::span<const object> arguments) {
    return steal(PyObject_Call(function.ptr(), tuple_of(&PyTuple_Type, arguments).ptr(), nullptr));
  };
  for (const Step& step : steps_) {
    in.clear();
    for (const int operand : step.operands) in.push_back(made[operand]);
    object& out = made.emplace_back();
    switch (step.kind) {
      case Kind::Constant: out = step.constant; break;
      case Kind::Source: out = borrow(values[step.index]); break;
      case Kind::Tensor:
        out = steal(THPVariable_Wrap(std::move(results.tensors[step.index])));
        if (step.constant) out.attr("__class__") = step.constant;
        break;
      case Kind::Number:
        out = plain_number(number_types_[step.index], results.numbers[step.index]);
        break;
      case Kind::Tuple: out = tuple_of(as_type(step.constant), in); break;
      case Kind::FrozenSet: out = steal(PyFrozenSet_New(tuple_of(&PyTuple_Type, in).ptr())); break;
      case Kind::Method: out = steal(PyMethod_New(in[0].ptr(), in[1].ptr())); break;
      case Kind::Set:
        out = steal(PySet_New(nullptr));
        copy_table(step.constant, out);
        break;
      case Kind::Blank: out = blank_instance(as_type(step.constant)); break;
      case Kind::Function: out = steal(PyFunction_New(step.constant.ptr(), in[0].ptr())); break;
      case Kind::Cell: out = steal(PyCell_New(nullptr)); break;
      case Kind::Call: out = call(in[0], from(1)); break;
      case Kind::CallIf:
        if (PyLong_AsLong(in[1].ptr()) != 0) call(in[0], from(2));
        break;
      case Kind::Bind:
        if (step.index < std::ssize(results.user_backwards) && results.user_backwards[step.index])
          UserBackwards::bind(*results.user_backwards[step.index], in[0]);
        break;
      case Kind::Attributes: out = steal(PyObject_GenericGetDict(in[0].ptr(), nullptr)); break;
      case Kind::Extend: extend(in[0], from(1)); break;
      case Kind::Remove: remove(in[0], from(1)); break;
      case Kind::Splice:
        if (is_deque(in[0])) {
          overwrite(in[0], from(1));
          break;
        }
        check(PyList_SetSlice(in[0].ptr(), step.index,
                              step.index + step.constant.cast<Py_ssize_t>(),
                              tuple_of(&PyTuple_Type, from(1)).ptr()));
        break;
      case Kind::Increment: increment(in[0], step.index, from(1)); break;
      case Kind::SetField:
        displaced.push_back(py::reinterpret_steal<object>(std::exchange(
            field_at(in[0], step.index), in.size() > 1 ? in[1].inc_ref().ptr() : nullptr)));
        break;
      case Kind::SetContext: out = steal(PyContextVar_Set(in[0].ptr(), in[1].ptr())); break;
    }
  }
  return std::move(made[result_]);
}

}  // namespace pliant::python
