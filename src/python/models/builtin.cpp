// Python's own functions and classes.
#include "python/models/models.h"
#include "python/observer/locks.h"
#include "python/state/exposure.h"
#include "python/state/identity.h"
#include "python/state/reads.h"
#include "python/state/tensor_kind.h"
#include "python/state/texts.h"
#include "python/values/numbers.h"
#include "python/values/overrides.h"

namespace pliant::python {
namespace {

using capture::Refusal;

void add(Models& models, const std::string& owner, std::initializer_list<const char*> names,
         const Model& model) {
  for (const char* name : names) models[owner + "." + name] = model;
}

object name_in(handle name) {
  fix_text(name);
  return characters_of(name);
}

object get_attribute(NativeCall& call) {
  if (!PyUnicode_Check(call[1].ptr())) return call.run();
  call.operands = py::make_tuple(specialize(call[0]), name_in(call[1])) + call.from(2);
  const Swap swap =
      before_attribute_read(call.state, call[0], call[1], call.name == "__getattribute__");
  if (swap.detour) {
    call.operands = py::make_tuple(with_detour(call[0], swap.detour)) + call.from(1);
    if (call.name == "__getattribute__") return swap.detour();
  }
  return call.name == "hasattr" || swap.detour ? call.run() : swap.apply(call.run());
}

object set_attribute(NativeCall& call) {
  const bool deletes = call.name.find("del") != std::string::npos;
  if (!PyUnicode_Check(call[1].ptr())) return call.run();
  call.operands = py::make_tuple(call[0], name_in(call[1])) + call.from(2);
  const bool is_written =
      call.size() == (deletes ? 2 : 3) && call.keywords.empty() &&
      write_attribute(call.state, call[0], call[1], deletes ? handle() : call[2],
                      call.name.starts_with("__"));
  return is_written ? py::none() : call.run();
}

/// The object whose class a value seems to have.
object representative(NativeCall& call, handle value) {
  if (is_symbolic(value)) return example_of(value);
  if (is_text(value)) return py::str();
  if (is_address(value)) return py::int_(0);
  guard_class(call.state, value);
  const handle real = call.state.inputs.real_tensor(value);
  return borrow(real ? real : value);
}

object is_instance(NativeCall& call) {
  if (call.size() != 2) return call.run();
  const handle classes = call[1];
  static const handle union_type = import_name("types", "UnionType");
  if (PyTuple_Check(classes.ptr()) || is_a(classes, as_type(union_type))) {
    const std::vector<object> options =
        keys_of(PyTuple_Check(classes.ptr()) ? borrow(classes) : classes.attr("__args__"));
    return py::bool_(std::ranges::any_of(options, [&](const object& type) {
      return follow_call(call.observer, call.callee, py::make_tuple(call[0], type), {})
          .cast<bool>();
    }));
  }
  if (is_symbolic(call[0])) call.operands = py::make_tuple(representative(call, call[0]), classes);
  if (is_tensor_proxy(call[0]) && PyType_Check(classes.ptr()) &&
      PyType_IsSubtype(as_type(call[0].attr("stands_for")), as_type(classes)) != 0)
    return py::bool_(true);
  // The classes such as torch.FloatTensor look at dispatch keys, of which a traced tensor has more.
  const capture::Traced* traced =
      is_tensor(call[0]) ? capture::Traced::of(THPVariable_Unpack(call[0].ptr())) : nullptr;
  if (traced != nullptr && traced->wrapping() == nullptr &&
      std::string_view(type_of(classes)->tp_name) == "torch.tensortype") {
    call.operands = py::make_tuple(steal(THPVariable_Wrap(traced->example())), classes);
  }
  // Only Parameter tells one input from another.
  if (classes.is(handle(ParameterClass)) && is_a(representative(call, call[0]), as_type(classes)))
    return py::bool_(true);
  return call.run();
}

object type_of_value(NativeCall& call) {
  static const handle single_level = import_name("torch.autograd.function", "_SingleLevelFunction");
  if (call.size() == 3 && call.observer.is_inside_torch() && PyTuple_Check(call[1].ptr()) &&
      py::len(call[1]) == 1 &&
      PyType_IsSubtype(as_type(keys_of(call[1])[0]), as_type(single_level)) != 0) {
    static const handle shim = import_name("pliant._shims.transforms", "make_function_class");
    return follow_call(call.observer, shim, call.operands, {});
  }
  if (call.size() != 1 || !call.callee.is(as_object(&PyType_Type)))
    throw Refusal("it makes a class");
  if (is_tensor_proxy(call[0]) && !call.observer.is_inside_torch())
    return call[0].attr("stands_for");
  return borrow(as_object(type_of(representative(call, call[0]))));
}

/// Whether it is a tensor for which something other than torch decides what this method does.
bool has_own(handle value, const char* method) {
  return is_tensor(value) && (is_watched(value) || replaces_method(type_of(value), method));
}

object length(NativeCall& call) {
  if (is_tensor_proxy(call[0]) || has_own(call[0], "__len__"))
    return follow_call(call.observer, call[0].attr("__len__"), py::tuple(), {});
  if (is_tensor(call[0]) && THPVariable_Unpack(call[0].ptr()).dim() > 0)
    return to_python(call.observer.recorder().sizes_of(THPVariable_Unpack(call[0].ptr()))[0]);
  is_container(categorize(call[0])) ? guard_length(call.state, call[0], false)
                                    : call.expose(Depth::Top);
  return call.run();
}

object identity(NativeCall& call) {
  PythonState& state = call.state;
  const handle value = call[0];
  if (call.size() != 1) return call.run();
  // Torch hashes a tensor by its id, for which it is enough to know which tensors are distinct.
  if (is_tensor(value)) guard_distinct(state, value);
  if (is_tensor(value) && call.observer.is_inside_torch()) return call.run();
  if (const handle real = state.inputs.real_tensor(value); real || state.objects.knows(value)) {
    identify(state, value);
    return call.callee(real ? real : state.objects.original(value));
  }
  if (state.sources.source_behind(value) >= 0) return call.callee(identify_behind(state, value));
  return is_constant(value) ? call.run() : make_address(state, value);
}

/// Has a function that C code is to call go through the observer.
object with_callback(NativeCall& call, std::optional<size_t> position, Depth depth) {
  const auto wrap = [](handle function) {
    return function.is_none() ? borrow(function) : intercept(function, true);
  };
  py::list operands(call.operands);
  if (position && *position < call.size()) operands[*position] = wrap(call[*position]);
  call.operands = py::tuple(operands);
  call.keywords = steal(PyDict_Copy(call.keywords.ptr()));
  for (const char* name : {"key", "func"}) {
    if (call.keywords.contains(name)) call.keywords[name] = wrap(call.keywords[name]);
  }
  call.expose(depth);
  return call.run();
}

Model calling(std::optional<size_t> position, Depth depth) {
  return [=](NativeCall& call) { return with_callback(call, position, depth); };
}

object numeric(NativeCall& call) {
  for (const handle operand : call.operands) {  // a ragged size computes row by row
    if (is_tensor_proxy(operand) && lookup(type_of(operand), "through") && call.keywords.empty())
      return follow_call(call.observer, operand.attr("through"),
                         py::make_tuple(call.name) + call.operands, {});
  }
  const bool converts = call.owner == "class" && call.size() == 1;
  if (converts && !PyType_HasFeature(as_type(call.callee), Py_TPFLAGS_IMMUTABLETYPE))
    return exposing(Depth::All)(call);
  if (converts && (is_tensor(call[0]) || is_tensor_proxy(call[0])) &&
      lookup(type_of(call[0]), "item") && !has_own(call[0], ("__" + call.name + "__").c_str()))
    call.operands =
        py::make_tuple(follow_call(call.observer, call[0].attr("item"), py::tuple(), py::dict()));
  const bool picks = call.name == "min" || call.name == "max";
  if (picks && call.size() == 1 && (PyTuple_Check(call[0].ptr()) || PyList_Check(call[0].ptr())))
    call.expose(Depth::Top);
  const bool from_list = picks && call.size() == 1 &&
                         (PyTuple_Check(call[0].ptr()) || PyList_CheckExact(call[0].ptr()));
  if (const object result =
          call.keywords.empty()
              ? symbolic_call(call.name, from_list ? py::tuple(borrow(call[0])) : call.operands)
              : object())
    return result;
  return with_callback(call, std::nullopt, Depth::Equal);
}

/// `dict(x)` and `d.update(x)`: a mapping's values are only stored, but pairs are taken apart.
object merge(NativeCall& call) {
  for (const handle operand : call.operands)
    expose(call.state, operand,
           PyDict_Check(operand.ptr()) || categorize(operand) == Category::Plain ? Depth::Top
                                                                                 : Depth::Equal);
  return call.run();
}

object keyed(NativeCall& call) {
  // Unlike `__getitem__`, these two never call a subclass's `__missing__`.
  if ((call.name == "get" || call.name == "__contains__") && PyDict_Check(call[0].ptr()) &&
      is_simple_key(call[1])) {
    const object stand_in = read_item(call.state, call[0], call[1]);
    const Swap swap{borrow(get_item(call[0], call[1])), stand_in};
    return call.name == "__contains__" ? call.run() : swap.apply(call.run());
  }
  open_container(call.state, call[0]);
  expose(call.state, call[1], Depth::Equal);
  return call.run();
}

object on_receiver(NativeCall& call) {
  expose(call.state, call[0], Depth::Top);
  return call.run();
}

/// A method of a list whose first argument is an index.
object indexed(NativeCall& call) {
  expose(call.state, call[1], Depth::Equal);
  return on_receiver(call);
}

object context_variable(NativeCall& call) {
  if (call.name != "get") {
    if (call.name == "reset") call.expose(Depth::Top, 1);
    call.state.writes.write_context(call[0], call.name == "reset");
    return call.run();
  }
  const object value = read_context(call.state, call[0], call.size() > 1);
  return value ? value : call.run();
}

object variables(NativeCall& call) {
  if (call.size() != 1 || PyType_Check(call[0].ptr())) refuse(call);
  const Swap swap = before_attribute_read(call.state, call[0], py::str("__dict__"));
  return swap.apply(call.run());
}

object size_numel(NativeCall& call) {
  if (std::ranges::any_of(keys_of(call[0]), is_tensor_proxy)) refuse(call);
  Expr total = 1;
  for (const object& size : keys_of(call[0])) total = total * expression_of(size).value_or(0);
  return to_python(total);
}

object follow_weak_reference(NativeCall& call) {
  return call.state.objects.knows(call[0])
             ? read_query(call.state, call.callee, py::tuple(), call[0])
             : call.run();
}

/// For a method of `object` that reads all of an instance's state, which must be its `__dict__`.
Model in_python(const char* name) {
  return [shim = by_shim("pliant._shims", name)](NativeCall& call) {
    if (is_constant(call[0]) && !is_symbolic(call[0])) return call.run();  // such as a dtype
    const auto is_native = [](const object& base) {
      return native_base(as_type(base)) != &PyBaseObject_Type;
    };
    PyTypeObject* type = type_of(call[0]);
    if (!PyAnySet_CheckExact(call[0].ptr()) &&
        (declares_slots(type) || std::ranges::any_of(keys_of(type->tp_mro), is_native)))
      refuse(call);
    return shim(call);
  };
}

void add_containers(Models& models) {
  const Model all = exposing(Depth::All);
  const Model equal = exposing(Depth::Equal);
  const Model top = exposing(Depth::Top);
  for (const char* owner :
       {"str", "bytes", "int", "float", "complex", "range", "slice", "set", "frozenset", "tuple",
        "list", "dict", "collections.OrderedDict", "torch.Size", "re.Pattern", "re.Match",
        "dict_keys", "generator", "BaseException"}) {
    models[std::string(owner) + ".*"] = all;
  }
  for (const char* owner : {"dict", "collections.OrderedDict"}) {
    add(models, owner,
        {"get", "pop", "setdefault", "move_to_end", "__getitem__", "__setitem__", "__delitem__",
         "__contains__"},
        keyed);
    add(models, owner,
        {"keys", "values", "items", "copy", "clear", "popitem", "__iter__", "__len__",
         "__reversed__"},
        on_receiver);
    add(models, owner, {"update", "__init__"}, merge);
  }
  for (const char* owner : {"list", "tuple"}) {
    add(models, owner, {"copy", "clear", "reverse", "__iter__", "__len__"}, on_receiver);
    add(models, owner, {"insert", "pop", "__getitem__"}, indexed);
    add(models, owner, {"index", "count", "remove", "__contains__", "__eq__"}, equal);
    add(models, owner, {"extend", "__init__", "__new__"}, top);
  }
  add(models, "set",
      {"add", "discard", "remove", "update", "union", "intersection", "difference", "issubset",
       "issuperset", "isdisjoint", "copy", "__contains__"},
      equal);
  add(models, "class", {"set", "frozenset"}, equal);
  models["list.append"] = [](NativeCall& call) {
    if (PyList_Check(call[0].ptr())) call.state.writes.append(call[0]);
    return call.run();
  };
  models["collections.deque.*"] = equal;
  add(models, "collections.deque",
      {"appendleft", "pop", "popleft", "clear", "copy", "reverse", "__len__", "__iter__"},
      on_receiver);
  add(models, "collections.deque", {"extend", "extendleft", "__init__"}, top);
  models["collections.deque.append"] = [](NativeCall& call) {
    const bool is_taken = call.size() == 2 && call.state.writes.append_to_deque(call[0], call[1]);
    return is_taken ? py::none() : on_receiver(call);
  };
  models["list.sort"] = calling(std::nullopt, Depth::Equal);
  models["torch.Size.numel"] = size_numel;
  add(models, "generator", {"send", "throw", "close", "__next__"}, on_receiver);
  add(models, "re.Pattern", {"sub", "subn"}, [](NativeCall& call) {
    return with_callback(
        call, PyCallable_Check(call[1].ptr()) != 0 ? std::optional<size_t>(1) : std::nullopt,
        Depth::All);
  });
  add(models, "mappingproxy", {"keys", "values", "items", "get", "copy"}, all);
  add(models, "class",
      {"mappingproxy", "collections.deque", "list", "tuple", "enumerate", "zip", "reversed",
       "itertools.chain", "itertools.islice", "itertools.product", "itertools.zip_longest",
       "itertools.pairwise", "itertools.combinations", "itertools.permutations", "itertools.cycle"},
      top);
  add(models, "class", {"dict", "collections.OrderedDict"}, merge);
  add(models, "class", {"bytes", "range", "complex", "itertools.count", "operator.itemgetter"},
      all);
  add(models, "class",
      {"object", "slice", "super", "functools.partial", "types.SimpleNamespace", "method",
       "property", "staticmethod", "classmethod"},
      just_run);
  add(models, "class", {"map", "itertools.takewhile"}, calling(0, Depth::Top));
  models["class.itertools.starmap"] = calling(0, Depth::Equal);
  models["class.filter"] = [](NativeCall& call) {
    return with_callback(call, 0, call[0].is_none() ? Depth::Equal : Depth::Top);
  };
  // Which element it gives depends on the set's history, which no guard holds.
  models["set.pop"] = [](NativeCall& call) {
    if (call.state.objects.knows(call[0])) refuse(call);
    return call.run();
  };
  models["class.itertools.accumulate"] = calling(1, Depth::Equal);
  models["itertools.chain.from_iterable"] = equal;
  models["class.itertools.repeat"] = [](NativeCall& call) {
    call.expose(Depth::Top, 1);
    return call.run();
  };
  models["operator.itemgetter.__call__"] = top;
  models["class.collections.defaultdict"] = [](NativeCall& call) {
    if (!PyType_Check(call[0].ptr()) && !PyFunction_Check(call[0].ptr()) && !call[0].is_none())
      refuse(call);
    return merge(call);
  };
}

}  // namespace

void add_builtin_models(Models& models) {
  models["pliant._C.leave_lock"] = [](NativeCall& call) -> object {
    leave_lock(call.state, call[0].cast<int>());
    return py::none();
  };
  const Model all = exposing(Depth::All);
  add_containers(models);
  add(models, "builtins", {"getattr", "hasattr"}, get_attribute);
  add(models, "builtins", {"setattr", "delattr"}, set_attribute);
  for (const char* owner :
       {"object", "type", "module", "types.SimpleNamespace", "dict", "list", "tuple"}) {
    models[std::string(owner) + ".__getattribute__"] = get_attribute;
    add(models, owner, {"__setattr__", "__delattr__"}, set_attribute);
  }
  add(models, "object", {"__new__", "__init__"}, just_run);
  add(models, "object", {"__eq__", "__ne__", "__hash__", "__repr__", "__str__", "__format__"}, all);
  add(models, "type", {"__instancecheck__", "__subclasscheck__"}, just_run);
  add(models, "builtins", {"callable", "issubclass"}, just_run);
  models["object.__reduce_ex__"] = in_python("reduce_object");
  models["object.__getstate__"] = in_python("state_of_object");
  models["function.__get__"] = models["types.GenericAlias.__new__"] = just_run;
  models["types.GenericAlias.__call__"] = [](NativeCall& call) {
    return follow_call(call.observer, call[0].attr("__origin__"), call.from(1), call.keywords);
  };
  // What a tensor's `__torch_function__` is given for one of its properties.
  models["getset_descriptor.__get__"] = [](NativeCall& call) {
    if (!is_tensor(call[1])) refuse(call);
    return before_attribute_read(call.state, call[1], call[0].attr("__name__"), true)
        .apply(call.run());
  };
  models["getset_descriptor.__set__"] = [](NativeCall& call) {
    if (!is_tensor(call[1])) refuse(call);
    const bool is_written =
        write_attribute(call.state, call[1], call[0].attr("__name__"), call[2], true);
    return is_written ? py::none() : call.run();
  };
  models["property.__init__"] = [](NativeCall& call) {
    if (call.state.objects.knows(call[0])) refuse(call);
    return call.run();
  };
  add(models, "builtins", {"sum", "any", "all"}, exposing(Depth::Equal));
  add(models, "builtins",
      {"abs", "round", "divmod", "pow", "hash", "ascii", "chr", "ord", "bin", "hex", "oct"}, all);
  add(models, "builtins", {"min", "max"}, numeric);
  add(models, "class", {"int", "float"}, numeric);
  models["class.bool"] = exposing(Depth::Top);
  models["class.type"] = type_of_value;
  models["builtins.isinstance"] = is_instance;
  models["builtins.len"] = length;
  models["builtins.id"] = identity;
  models["builtins.vars"] = variables;
  models["sys.getrecursionlimit"] = models["_thread.get_ident"] = [](NativeCall& call) {
    return read_query(call.state, call.callee, call.operands);
  };
  models["builtins.next"] = on_receiver;
  models["builtins.iter"] = [](NativeCall& call) {
    return with_callback(call, call.size() == 2 ? std::optional<size_t>(0) : std::nullopt,
                         Depth::Top);
  };
  models["builtins.sorted"] = calling(std::nullopt, Depth::Equal);
  models["_functools.reduce"] = calling(0, Depth::Top);
  models["math.*"] = models["_operator.index"] = numeric;
  add(models, "_operator",
      {"add",  "sub",   "mul",     "truediv",  "floordiv", "mod",  "pow",  "neg", "matmul",
       "eq",   "ne",    "lt",      "le",       "gt",       "ge",   "and_", "or_", "xor",
       "not_", "truth", "getitem", "contains", "iadd",     "isub", "imul"},
      all);
  add(models, "_contextvars.ContextVar", {"get", "set", "reset"}, context_variable);
  models["weakref.ReferenceType.__call__"] = follow_weak_reference;
  // These give the same answers until a class is registered, which changes the token.
  add(models, "_abc", {"_abc_instancecheck", "_abc_subclasscheck"}, [](NativeCall& call) {
    static const handle token = import_name("abc", "get_cache_token");
    read_query(call.state, token, py::tuple());
    const Untraced untraced;
    return call.run();
  });
}

}  // namespace pliant::python
