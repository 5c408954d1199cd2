// The part of Outside that makes tensors of each kind the inputs of a capture.

#include "capture/capture.h"
#include "python/state/state.h"
#include "python/subclasses/jagged.h"

namespace pliant::python {
namespace {

using capture::Refusal;
using Route = Source::Route;
using Kind = Expectation::Kind;

Py_ssize_t slot_offset(handle owner, const char* name) {
  return reinterpret_cast<PyMemberDescrObject*>(lookup(type_of(owner), name).ptr())
      ->d_member->offset;
}

bool is_plain_input(handle value) {
  return (THPVariable_CheckExact(value.ptr()) || type_of(value) == distributed.awaited) &&
         capture::Traced::of(THPVariable_Unpack(value.ptr())) == nullptr;
}

/// For Python that is no part of the program.
template <class Action>
auto for_real(const Action& action) {
  const Untraced untraced;
  const capture::Recorder::Pause pause;
  return action();
}

void require_compilable(const at::Tensor& real, const std::string& name) {
  try {
    capture::dtype_of(real);
  } catch (const Refusal& refusal) {
    throw Refusal(name + ": " + refusal.what(), true);  // no guard tells it from a good one
  }
}

}  // namespace

std::vector<capture::DimensionSpec> Outside::dimensions_of(handle tensor, const std::string& name,
                                                           const Place& place) {
  const at::Tensor& real = THPVariable_Unpack(tensor.ptr());
  std::vector<capture::DimensionSpec> dims(real.dim());
  for (int64_t d = 0; d < real.dim(); ++d) {
    dims[d].is_static = !settings_.dynamic ||
                        (place.region == Region::Parameters &&
                         !settings_.history.has_varied(c10::get_hash(place.path, d), real.size(d)));
  }
  if (!has_marks(tensor.ptr())) return dims;
  for (const handle mark : for_real([&] { return settings_.read_marks(tensor, name); })) {
    const auto [dim, is_static, low, high] =
        mark.cast<std::tuple<size_t, bool, int64_t, std::optional<int64_t>>>();
    dims.at(dim) = {is_static, is_static ? std::nullopt
                                         : std::optional(shape::Range{
                                               low, high.value_or(shape::Range::kHighest)})};
  }
  return dims;
}

std::optional<int> Outside::follow_again(const Source& source, handle tensor,
                                         const std::string& name) {
  for (const int earlier :
       !recorder_.assumptions().distinct_inputs ? tensor_sources : std::vector<int>()) {
    if (!places_[earlier].value.is(tensor)) continue;
    const int index = record(source, {Kind::Same, earlier}, tensor, name,
                             "the same tensor as " + name_of(earlier));
    places_[index].stand_in = places_[earlier].stand_in;
    return index;
  }
  return std::nullopt;
}

void Outside::add_input(int source, const at::Tensor& traced) {
  tensor_sources.push_back(source);
  places_[source].stand_in = steal(THPVariable_Wrap(traced));
  traced_sources_[places_[source].stand_in.ptr()] = source;
}

int Outside::follow_tensor(Source source, handle value, const std::string& name,
                           const Place& place) {
  if (!is_plain_input(value)) {
    record(std::move(source), instance_of(value), value, name, describe(value));
    throw Refusal(name + " is " + describe(value) + ", a kind of tensor that is not compiled",
                  THPVariable_CheckExact(value.ptr()));
  }
  if (const std::optional<int> index = follow_again(source, value, name)) return *index;

  const int index = record(std::move(source), {Kind::Tensor}, value, name, "a tensor");
  const at::Tensor real = type_of(value) == distributed.awaited
                              ? for_real([&] { return arrived(value); })
                              : THPVariable_Unpack(value.ptr());
  require_compilable(real, name);
  add_input(index, capture::add_input(recorder_, real, name, dimensions_of(value, name, place)));
  return index;
}

int Outside::follow_dtensor(Source source, handle value, const std::string& name,
                            const Place& place) {
  const at::Tensor& real = THPVariable_Unpack(value.ptr());
  if (capture::Traced::of(real) != nullptr)
    throw Refusal(name + " is a DTensor that is left over from another capture", true);
  if (const std::optional<int> index = follow_again(source, value, name)) return *index;
  guard_dtensor_settings();

  const object type = borrow(as_object(distributed.dtensor));
  const int index = record(std::move(source), {Kind::Exactly, 0, type}, value, name, "a DTensor");
  const object spec = value.attr("_spec");
  const object dict = steal(PyObject_GenericGetDict(spec.ptr(), nullptr));
  const int of_spec = record({Route::Field, index, slot_offset(value, "_spec")}, instance_of(spec),
                             spec, name + "._spec", describe(spec));
  const int attributes = record({Route::Attributes, of_spec}, instance_of(dict), dict,
                                name + "._spec.__dict__", "a dict");
  for (const char* key : {"mesh", "placements", "shard_order"}) {
    const object field = dict[key];
    record({Route::Item, attributes, 0, py::str(key)}, {Kind::Constant, 0, field}, field,
           name + "._spec." + key, describe(field));
  }
  if (!is_constant(dict["placements"]) || !is_constant(dict["mesh"]))
    throw Refusal(name + " has a placement with state of its own", true);

  const object part = value.attr("_local_tensor");
  const std::string local_name = name + ".to_local()";
  if (!is_plain_input(part)) throw Refusal(local_name + " is " + describe(part), true);
  const int of_local = record({Route::Field, index, slot_offset(value, "_local_tensor")},
                              {Kind::Tensor}, part, local_name, "a tensor");
  const at::Tensor real_local = for_real([&] { return local_input(real, part); });
  require_compilable(real_local, name);

  const at::Tensor global = capture::add_sharded_input(recorder_, real, real_local, name,
                                                       dimensions_of(value, name, place));
  const at::Tensor local = capture::add_input(
      recorder_, real_local, local_name, std::vector<capture::DimensionSpec>(real_local.dim()));
  const auto sharding = DTensors::sharding_of(value);
  const capture::Sizes expected = sharding->local_sizes(recorder_.sizes_of(global));
  const capture::Sizes found = recorder_.sizes_of(local);
  if (!std::ranges::equal(expected, found, {}, &capture::Expr::hint, &capture::Expr::hint))
    throw Refusal(local_name + " has other sizes than its placements give this rank", true);
  for (size_t d = 0; d < found.size(); ++d)
    recorder_.facts().require(eq(found[d], expected[d]), ir::Check::Kind::Branch);

  capture::Traced::make_sharded(global, {local, sharding});
  dtensor_inputs.push_back(tensor_sources.size());
  add_input(index, global);
  add_input(of_local, local);
  return index;
}

void Outside::guard_dtensor_settings() {
  static const handle replicates =
      import_name("torch._C", "_get_dtensor_allow_implicit_replication");
  static const handle handlers = import_name("pliant._distributed.internals", "HANDLERS");
  if (knows(handlers)) return;
  query(replicates, py::tuple());
  pin(handlers);
  guard_length(handlers, false);
}

int Outside::follow_nested(Source source, handle value, const std::string& name) {
  static const handle stand_in_for = import_name("pliant._jagged.tensor", "stand_in_for_input");
  for (const auto& [earlier, values] : nested_sources) {
    if (!places_[earlier].value.is(value)) continue;
    const int index = record(std::move(source), {Kind::Same, earlier}, value, name,
                             "the same tensor as " + name_of(earlier));
    places_[index].stand_in = places_[earlier].stand_in;
    return index;
  }
  const int index = record(std::move(source), {Kind::Exactly, 0, borrow(nested_tensor_class())},
                           value, name, "a jagged tensor");
  const object dict = steal(PyObject_GenericGetDict(value.ptr(), nullptr));
  const int attributes = follow({Route::Attributes, index}, dict, name + ".__dict__");
  const object programs_dict = places_[attributes].stand_in;
  const auto part = [&](const char* key) {
    return Source{Route::Item, attributes, 0, py::str(key)};
  };
  const auto read = [&](const char* key, const char* shown) {
    return adopt(part(key), dict[key], name + shown);
  };

  static const handle own_names = import_name("pliant._jagged.tensor", "OWN_NAMES");
  for (const handle key : own_names) {
    if (item(programs_dict, key))
      throw Refusal(name + " has an attribute `" + key.cast<std::string>() + "`, a reserved name");
  }

  const Untraced untraced;
  const object values = for_real([&] { return values_with_history(value); });
  const int of_values = follow(part("_values"), values, name + ".values()");
  nested_sources.emplace_back(index, of_values);
  const object dense = places_[of_values].stand_in;
  const object stand_in =
      stand_in_for(programs_dict, dense, read("_offsets", ".offsets()"),
                   read("_lengths", ".lengths()"), read("_ragged_idx", "._ragged_idx"),
                   read("_metadata_cache", "._metadata_cache"), "`" + name + "`");
  places_[index].stand_in = stand_in;
  stand_in_sources_[stand_in.ptr()] = index;
  return index;
}

}  // namespace pliant::python
