#include "python/saving/results.h"

#include "aten/tensors.h"

namespace pliant::python {
namespace {

using format::Part;
using format::PartKind;
using Step = Effects::Step;
using Kind = Step::Kind;

class ResultWriter {
 public:
  ResultWriter(const Effects& effects, const Guards& guards, const Values& values,
               SavedArguments& arguments, saved::Draft& draft, format::Trace& trace)
      : steps_(effects.steps()),
        guards_(guards),
        values_(values),
        arguments_(arguments),
        draft_(draft),
        trace_(trace) {
    for (const Step& step : steps_) {
      if (step.kind >= Kind::Attributes && step.kind <= Kind::SetField)
        changes_.emplace(step.operands[0], &step);
    }
  }

  size_t part_for(int step) {
    if (const auto it = parts_.find(step); it != parts_.end()) return it->second;
    const Deeper deeper(*this);
    const size_t part = translate(step);
    return parts_[step] = part;
  }

  /// It lets three kinds pass: a warning of torch's, a write that changes nothing, and a jagged
  /// argument's note of its lengths.
  void carry(const Effects::Lasting& effect) {
    static const handle measure = import_name("pliant._jagged.results", "cache_extremes");
    static const handle retain = object(handle(THPVariableClass).attr("retain_grad")).release();
    const Step& step = steps_[effect.step];
    const Step& target = steps_[step.operands[0]];
    if (step.kind == Kind::CallIf || is_idle(step)) return;
    if (step.kind == Kind::Call && state_at(step.operands[0]).is(measure)) {
      std::ignore = measured(part_for(step.operands[1]), step.operands[2]);
      return;
    }
    std::string what = "it has an effect in Python, such as printing or a warning";
    if (step.kind == Kind::Bind || state_at(step.operands[0]).is(retain) || is_hook(target)) {
      what = "it adds a hook";
    } else if (step.kind != Kind::Call && target.kind == Kind::Source) {
      what = "it changes " + name_of_target(step);
    }
    throw saved::Unsavable(effect.where, what);
  }

 private:
  struct Deeper {
    explicit Deeper(ResultWriter& writer) : depth(++writer.depth_) {
      if (depth > format::kMaxNesting) writer.refuse("something that contains itself");
    }
    Deeper(const Deeper&) = delete;
    Deeper& operator=(const Deeper&) = delete;
    ~Deeper() { --depth; }

    size_t& depth;
  };

  [[noreturn]] void refuse(const std::string& what) const {
    throw saved::Unsavable(draft_.model.home,
                           "it returns " + what + (inside_.empty() ? "" : ", inside a " + inside_));
  }

  size_t add(Part part) {
    trace_.parts.push_back(std::move(part));
    return trace_.parts.size() - 1;
  }

  /// Null unless the step yields a constant, or a piece of Python's state.
  [[nodiscard]] handle state_at(int index) const {
    const Step& step = steps_[index];
    if (step.kind == Kind::Constant) return step.constant;
    return step.kind == Kind::Source ? values_[step.index] : nullptr;
  }

  /// Whether it stores what is there already, as code that sets something and puts it back does.
  [[nodiscard]] bool is_idle(const Step& change) const {
    const std::vector<int>& in = change.operands;
    const handle target = state_at(in[0]);
    const auto is_there = [&](handle present, int step) {
      return present && state_at(step) && same_constant(present.ptr(), state_at(step).ptr());
    };
    if (target && change.kind == Kind::SetField)
      return in.size() == 2 && is_there(field_at(target, change.index), in[1]);
    if (!target || change.kind != Kind::Extend || !PyDict_Check(target.ptr())) return false;
    for (size_t i = 1; i < in.size(); i += 2) {
      if (!state_at(in[i]) || !is_there(get_item(target, state_at(in[i])), in[i + 1])) return false;
    }
    return true;
  }

  [[nodiscard]] std::string name_of_target(const Step& change) const {
    std::string name = guards_.label(static_cast<int>(steps_[change.operands[0]].index)).name;
    if (name == "<dict>" || name.ends_with(".__globals__")) return "a global variable";
    constexpr std::string_view kAttributes = ".__dict__";
    if (!name.ends_with(kAttributes)) return name;
    return "an attribute of " + name.erase(name.size() - kAttributes.size());
  }

  [[nodiscard]] bool is_hook(const Step& callee) const {
    static const handle add_hooks = import_name("pliant._shims.autograd", "add_tensor_hooks");
    return callee.kind == Kind::Method && state_at(callee.operands[0]).is(add_hooks);
  }

  [[nodiscard]] format::Literal key_of(handle value) const {
    const std::optional<format::Literal> literal = value ? literal_of(value) : std::nullopt;
    if (!literal) refuse("a dict whose keys are not plain constants");
    return *literal;
  }

  static void name_tuple(Part& part, PyTypeObject* type) {
    if (type == &PyTuple_Type) return;
    part.class_name = type->tp_name;
    for (const handle field : py::getattr(as_object(type), "__match_args__", py::tuple()))
      part.fields.emplace_back(std::string(py::str(field)));
    if (part.fields.size() != part.operands.size()) part.fields.clear();
  }

  size_t classed(Part number, PyTypeObject* type) {
    if (is_numpy_scalar(type)) number.class_name = type->tp_name;
    return add(std::move(number));
  }

  size_t fixed(handle value, const std::string& name) {
    const Deeper deeper(*this);
    if (const auto literal = literal_of(value))
      return classed({.kind = PartKind::Literal, .keys = {*literal}}, type_of(value));
    if (THPVariable_CheckExact(value.ptr())) {
      const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
      if (!tensor.is_cpu() || !aten::is_plain(tensor) || !aten::from_torch(tensor.scalar_type()))
        refuse(name + ", which is no plain dense tensor");
      return add({PartKind::Weight, draft_.add_weight(tensor, name)});
    }
    const bool is_dict = PyDict_CheckExact(value.ptr());
    const bool is_tuple = PyTuple_Check(value.ptr());
    if (!is_dict && !is_tuple && !PyList_CheckExact(value.ptr())) refuse(describe(value));
    Part part{is_dict ? PartKind::Dict : (is_tuple ? PartKind::Tuple : PartKind::List)};
    for (const object& item : keys_of(value)) {
      if (is_dict) part.keys.push_back(key_of(item));
      part.operands.push_back(fixed(is_dict ? get_item(value, item) : handle(item), name));
    }
    if (is_tuple) name_tuple(part, type_of(value));
    return add(std::move(part));
  }

  /// The steps of what a new object is filled with. Those of a dict are keys and values in turn.
  [[nodiscard]] std::vector<int> contents_of(int step) const {
    for (auto [it, end] = changes_.equal_range(step); it != end; ++it) {
      const std::vector<int>& operands = it->second->operands;
      if (it->second->kind == Kind::Extend) return {operands.begin() + 1, operands.end()};
    }
    return {};
  }

  /// Likewise for its `__dict__`.
  [[nodiscard]] std::vector<int> attributes_of(int step) const {
    std::vector<int> attributes;
    for (auto [it, end] = changes_.equal_range(step); it != end; ++it) {
      if (it->second->kind == Kind::SetField) refuse("an object that has slots");
      if (it->second->kind == Kind::Attributes)
        attributes = contents_of(static_cast<int>(it->second - steps_.data()));
    }
    return attributes;
  }

  void add_entries(const std::vector<int>& entries, Part& part,
                   std::vector<format::Literal>& keys) {
    for (size_t i = 0; i < entries.size(); i += 2) {
      keys.push_back(key_of(state_at(entries[i])));
      part.operands.push_back(part_for(entries[i + 1]));
    }
  }

  size_t filled(int step) {
    PyTypeObject* const type = as_type(steps_[step].constant);
    const auto is = [&](PyTypeObject& base) { return PyType_IsSubtype(type, &base) != 0; };
    static const handle name_space = import_name("types", "SimpleNamespace");
    Part part{is(PyDict_Type) ? PartKind::Dict : PartKind::Object};
    if (type == &PyList_Type) {
      part.kind = PartKind::List;
      for (const int item : contents_of(step)) part.operands.push_back(part_for(item));
      return add(std::move(part));
    }
    if (!is(PyDict_Type) && !is(*as_type(name_space)) && native_base(type) != &PyBaseObject_Type)
      refuse(c10::str("a ", type->tp_name));
    if (type != &PyDict_Type) part.class_name = type->tp_name;
    const std::string outer = std::exchange(inside_, type->tp_name);
    add_entries(contents_of(step), part, part.keys);
    add_entries(attributes_of(step), part, part.fields);
    inside_ = outer;
    return add(std::move(part));
  }

  size_t measured(size_t jagged, int keys) {
    Part part{.kind = PartKind::Measured, .operands = {jagged}};
    for (const object& key : keys_of(state_at(keys))) part.keys.push_back(key_of(key));
    return part.keys.empty() ? jagged : add(std::move(part));
  }

  size_t extreme(int cache, format::Route which, const char* key) {
    const Step& step = steps_[cache];
    if (step.kind == Kind::Source && arguments_.has(static_cast<int>(step.index)))
      return add(
          {PartKind::Argument, arguments_.extreme_in(static_cast<int>(step.index), which).value()});
    if (step.kind == Kind::Source) return fixed(state_at(cache).attr("get")(key), key);
    const std::vector<int> entries = contents_of(cache);
    for (size_t i = 0; i < entries.size(); i += 2) {
      if (key_of(state_at(entries[i])) == format::Literal(key)) return part_for(entries[i + 1]);
    }
    return fixed(py::none(), key);
  }

  /// The operands are `to_nested` and its arguments.
  size_t jagged(const std::vector<int>& in) {
    if (!contents_of(in[7]).empty()) refuse("a jagged tensor with attributes of its own");
    Part part{PartKind::Jagged};
    for (const int operand : std::span(in).subspan(1, 4))
      part.operands.push_back(part_for(operand));
    part.operands.push_back(extreme(in[5], format::Route::Shortest, "min_seqlen"));
    part.operands.push_back(extreme(in[5], format::Route::Longest, "max_seqlen"));
    return measured(add(std::move(part)), in[6]);
  }

  size_t called(const Step& step) {
    static const handle to_nested = import_name("pliant._jagged.results", "to_nested");
    const handle callee = state_at(step.operands[0]);
    if (callee.is(to_nested)) return jagged(step.operands);
    const bool is_class = callee && PyType_Check(callee.ptr());
    if (is_class && is_numpy_scalar(as_type(callee))) {
      const size_t number = part_for(step.operands[1]);
      return classed(trace_.parts[number], as_type(callee));
    }
    refuse(is_class
               ? c10::str("a ", as_type(callee)->tp_name)
               : "something that only Python can make, such as an array or a formatted string");
  }

  size_t translate(int index) {
    const Step& step = steps_[index];
    const auto position = static_cast<size_t>(step.index);
    const auto guard = static_cast<int>(step.index);
    switch (step.kind) {
      case Kind::Constant: return fixed(step.constant, "a constant");
      case Kind::Source:
        return arguments_.has(guard) ? add({PartKind::Argument, arguments_.source_for(guard)})
                                     : fixed(values_[guard], guards_.label(guard).name);
      case Kind::Tensor:
        if (step.constant) refuse(c10::str("a ", as_type(step.constant)->tp_name));
        if (!attributes_of(index).empty()) refuse("a tensor with attributes of its own");
        return add({PartKind::Tensor, position});
      case Kind::Number: return add({PartKind::Number, position});
      case Kind::Tuple: {
        if (!attributes_of(index).empty()) refuse("a tuple with attributes");
        Part part{PartKind::Tuple};
        for (const int item : step.operands) part.operands.push_back(part_for(item));
        name_tuple(part, as_type(step.constant));
        return add(std::move(part));
      }
      case Kind::Blank: return filled(index);
      case Kind::Call: return called(step);
      case Kind::Set:
      case Kind::FrozenSet: refuse("a set");
      default: refuse("a function, or the like");
    }
  }

  const std::vector<Step>& steps_;
  const Guards& guards_;
  const Values& values_;
  SavedArguments& arguments_;
  saved::Draft& draft_;
  format::Trace& trace_;
  std::unordered_multimap<int, const Step*> changes_;  // by the step of the object that they change
  std::unordered_map<int, size_t> parts_;
  size_t depth_ = 0;
  std::string inside_;  // the class of the object whose contents are being saved
};

}  // namespace

void save_result(const Effects& effects, const Guards& guards, const Values& values,
                 SavedArguments& arguments, saved::Draft& draft, format::Trace& trace) {
  ResultWriter writer(effects, guards, values, arguments, draft, trace);
  for (const Effects::Lasting& effect : effects.lasting()) writer.carry(effect);
  trace.result = writer.part_for(effects.result());
}

}  // namespace pliant::python
