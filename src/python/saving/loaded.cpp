#include "python/saving/loaded.h"

#include "explain/html.h"
#include "format/describe.h"
#include "python/saving/literals.h"
#include "python/subclasses/nested.h"
#include "python/values/numbers.h"
#include "saved/draft.h"
#include "saved/model.h"

namespace pliant::python {
namespace {

using format::PartKind;
using format::Route;
using saved::Found;
using saved::Handle;

handle object_at(Handle handle) { return static_cast<PyObject*>(const_cast<void*>(handle)); }

class LoadedCall final : public saved::Call {
 public:
  LoadedCall(const py::args& args, const py::kwargs& kwargs) {
    positional = args.size();
    for (const handle value : args) held_.push_back(borrow(value));
    for (const auto& [keyword, value] : kwargs) {
      keywords.push_back(py::str(keyword));
      held_.push_back(borrow(value));
    }
  }

  Handle argument(size_t index) override { return held_[index].ptr(); }

  Handle follow(const Found& parent, const format::Source& source) override {
    object found = reach(parent, source);
    return found ? held_.emplace_back(std::move(found)).ptr() : nullptr;
  }

  Found look_at(Handle given) override {
    const handle value = object_at(given);
    PyObject* const raw = value.ptr();
    Found found{given, given, signature_of(type_of(value))};
    if (THPVariable_CheckExact(raw)) {
      found.tensor = THPVariable_Unpack(raw);
    } else if (PyList_Check(raw) || PyTuple_Check(raw) || PyDict_Check(raw)) {
      found.length = length_of(raw);
    } else {
      found.is_jagged = type_of(value) == as_type(nested_tensor_class());
      found.literal = literal_of(value);
    }
    return found;
  }

  std::optional<std::vector<format::Literal>> keys_of(Handle given) override {
    if (!PyDict_Check(object_at(given).ptr())) return std::nullopt;
    std::vector<format::Literal> keys;
    for (const object& key : python::keys_of(object_at(given))) {
      const std::optional<format::Literal> literal = literal_of(key);
      if (!literal) return std::nullopt;
      keys.push_back(*literal);
    }
    return keys;
  }

  void before_long_work() override { without_gil_.emplace(); }
  void after_work() override { without_gil_.reset(); }

 private:
  static object reach(const Found& found, const format::Source& source) {
    const handle parent = object_at(found.handle);
    PyObject* const raw = parent.ptr();
    if (source.route == Route::Item)
      return PyDict_Check(raw) ? borrow(get_item(parent, from_literal(source.key))) : object();
    if (source.route == Route::Element) {
      const int64_t index = std::get<int64_t>(source.key);
      const bool is_there = (PyList_Check(raw) || PyTuple_Check(raw)) && index < Py_SIZE(raw);
      return is_there ? borrow(PySequence_Fast_ITEMS(raw)[index]) : object();
    }
    if (type_of(parent)->tp_dictoffset == 0 ||
        (source.route != Route::Attributes && !found.is_jagged))
      return {};
    object attributes = steal(PyObject_GenericGetDict(raw, nullptr));
    if (source.route == Route::Attributes) return attributes;
    constexpr std::array kKeys = {"_values",     "_offsets",   "_lengths",
                                  "_ragged_idx", "min_seqlen", "max_seqlen"};
    const object owner =
        source.route < Route::Shortest ? attributes : object(attributes["_metadata_cache"]);
    return borrow(get_item(
        owner,
        py::str(kKeys[static_cast<size_t>(source.route) - static_cast<size_t>(Route::Values)])));
  }

  c10::SmallVector<object, 8> held_;
  std::optional<py::gil_scoped_release> without_gil_;
};

py::dict paired(std::span<const format::Literal> keys, std::span<const object> values) {
  py::dict dict;
  for (size_t i = 0; i < keys.size(); ++i) dict[from_literal(keys[i])] = values[i];
  return dict;
}

object make_part(const format::Part& part, std::span<const object> in, saved::Served& served,
                 const saved::Model& model) {
  constexpr const char* kMakers = "pliant._saving";
  const auto tuple = [](std::span<const object> items) { return tuple_of(&PyTuple_Type, items); };
  const auto names = [&](const std::vector<format::Literal>& literals) {
    std::vector<object> items;
    std::ranges::transform(literals, std::back_inserter(items), from_literal);
    return tuple(items);
  };
  const auto classed = [&](const object& number) {
    static const handle make = import_name(kMakers, "make_numpy_scalar");
    return part.class_name.empty() ? number : make(part.class_name, number);
  };
  switch (part.kind) {
    case PartKind::Literal: return classed(from_literal(part.keys[0]));
    case PartKind::Tensor: return steal(THPVariable_Wrap(served.results.tensors[part.index]));
    case PartKind::Weight: return steal(THPVariable_Wrap(model.weight(part.index)));
    case PartKind::Number:
      return classed(plain_number(served.trace->numbers[part.index].type(),
                                  served.results.numbers[part.index]));
    case PartKind::Argument: {
      const Handle found = served.found[part.index].handle;
      return borrow(found != nullptr ? object_at(found) : Py_None);
    }
    case PartKind::List: return py::list(tuple(in));
    case PartKind::Tuple: {
      if (part.class_name.empty()) return tuple(in);
      static const handle make = import_name(kMakers, "make_tuple");
      return make(part.class_name, names(part.fields), tuple(in));
    }
    case PartKind::Dict: {
      if (part.fields.empty()) return paired(part.keys, in);
      static const handle make = import_name(kMakers, "make_record");
      return make(paired(part.keys, in), paired(part.fields, in.subspan(part.keys.size())));
    }
    case PartKind::Object: {
      static const handle make = import_name("types", "SimpleNamespace");
      return make(**paired(part.fields, in));
    }
    case PartKind::Jagged: {
      static const handle make = import_name(kMakers, "make_jagged");
      return make(*tuple(in));
    }
    case PartKind::Measured: break;
  }
  static const handle measure = import_name("pliant._jagged.results", "cache_extremes");
  measure(in[0], names(part.keys));
  return in[0];
}

object call_model(const saved::Model& model, const py::args& args, const py::kwargs& kwargs) {
  LoadedCall call(args, kwargs);
  saved::Served served = model.call(call);
  c10::SmallVector<object, 8> made;
  c10::SmallVector<object, 8> in;
  for (const format::Part& part : served.trace->parts) {
    in.clear();
    for (const size_t operand : part.operands) in.push_back(made[operand]);
    made.push_back(make_part(part, in, served, model));
  }
  return made[served.trace->result];
}

[[noreturn]] void raise(const char* class_name, const std::exception& error) {
  PyErr_SetObject(py::module_::import("pliant._errors").attr(class_name).ptr(),
                  decoded(error.what()).ptr());
  throw py::error_already_set();
}

}  // namespace

object with_file_errors(const std::function<object()>& action) {
  return steal(raising_in_python([&] {
    try {
      return action();
    } catch (const saved::Unserved& error) {
      raise("GuardError", error);
    } catch (const format::Invalid& error) {
      raise("LoadError", error);
    } catch (const saved::Unsavable& error) {
      raise("SaveError", error);
    } catch (const std::filesystem::filesystem_error& error) {
      const py::str name = decoded(error.path1());
      errno = error.code().value();
      return steal(PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, name.ptr()));
    }
  }));
}

void define_loading(py::module_& module, const passes::Options& options) {
  using saved::Model;
  py::class_<Model>(module, "LoadedModel", py::module_local(), "What `pliant.load` returns.")
      .def("__call__",
           [](const Model& model, const py::args& args, const py::kwargs& kwargs) {
             return with_file_errors([&] { return call_model(model, args, kwargs); });
           })
      .def("__repr__", [](const Model& model) {
        return decoded("<loaded model " + model.stored().name + ">");
      });
  module.def("load", [&options](const std::string& path) {
    return with_file_errors([&] {
      std::optional<py::gil_scoped_release> without_gil(std::in_place);
      auto model = std::make_unique<Model>(path, options);
      without_gil.reset();
      return py::cast(std::move(model));
    });
  });
  module.def("inspect", [](const std::string& path) {
    return with_file_errors([&] { return decoded(format::describe(format::read_file(path))); });
  });
  module.def("explain", [](const Model& model) { return decoded(to_text(model.report())); });
  module.def("draw", [](const Model& model) { return decoded(to_html(model.report())); });
}

}  // namespace pliant::python
