// Lists of numbers that become tensors, and tensors that become lists.
#include "python/models/models.h"
#include "python/observer/indexing.h"
#include "python/state/tensor_kind.h"
#include "python/values/numbers.h"
#include "python/values/overrides.h"

namespace pliant::python {
namespace {

using capture::Recorder;

constexpr int64_t kMostListed = 4096;

bool is_sequence(handle value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

/// Nested tuples, with each item that is no sequence changed.
object map_items(handle data, const std::function<object(handle)>& change, size_t depth = 0) {
  if (!is_sequence(data) || depth > ir::kMaxRank) return change(data);
  std::vector<object> items = keys_of(data);
  for (object& item : items) item = map_items(item, change, depth + 1);
  return tuple_of(&PyTuple_Type, items);
}

/// What `torch.tensor` gives for numbers of which some are symbolic, if they can stay so.
object with_symbolic_numbers(NativeCall& call) {
  bool varies = false;
  bool has_others = false;
  const object plain = map_items(call[0], [&](handle item) {
    varies |= is_symbolic(item);
    has_others |= !PyBool_Check(item.ptr()) && !variable_expression_of(item);
    return example_of(item);
  });
  if (!varies || has_others) return {};
  const WithoutOverrides plainly;
  at::Tensor example;  // tells the dtype, and raises what eager raises
  {
    const Recorder::Pause pause;
    example = THPVariable_Unpack(call.callee(plain, **call.keywords).ptr());
  }
  // `full` does not check the range of the narrow integers as `torch.tensor` does.
  const at::ScalarType dtype = example.scalar_type();
  const bool is_narrow =
      at::isIntegralType(dtype, false) && dtype != at::kLong && dtype != at::kInt;
  if (is_narrow || example.numel() > kMostStacked) return {};
  object tensor = stack_numbers(call[0], dtype);
  if (!example.is_cpu()) tensor = tensor.attr("to")(example.device());
  return example.requires_grad() ? tensor.attr("requires_grad_")() : tensor;
}

/// `torch.tensor` and `torch.as_tensor`.
object make_tensor(NativeCall& call, const Model& run_op) {
  call.expose(Depth::Data);
  if (call.size() == 0 && call.keywords.contains("data")) {
    call.keywords = steal(PyDict_Copy(call.keywords.ptr()));
    call.operands = py::make_tuple(call.keywords.attr("pop")("data"));
  }
  bool has_proxy = false;
  map_items(call[0], [&](handle item) {
    has_proxy |= is_tensor_proxy(item) && lookup(type_of(item), "__array__");
    return borrow(item);
  });
  if (has_proxy) {
    static const handle shim = import_name("pliant._numpy.array", "make_tensor");
    return follow_call(call.observer, shim, py::make_tuple(call.callee) + call.operands,
                       call.keywords);
  }
  if (object tensor = call.size() == 1 ? with_symbolic_numbers(call) : object()) return tensor;
  // Torch's own conversion of a symbolic number ignores the dtype that is asked for.
  if (call.size() > 0)
    call.operands = py::make_tuple(map_items(call[0], specialize)) + call.from(1);
  return run_op(call);
}

object to_list(Observer& observer, handle tensor) {
  if (THPVariable_Unpack(tensor.ptr()).dim() == 0)
    return follow_call(observer, tensor.attr("item"), py::tuple(), py::dict());
  py::list items;
  for (const handle row : follow_call(observer, tensor.attr("unbind"), py::tuple(), py::dict()))
    items.append(to_list(observer, row));
  return std::move(items);
}

object list_numbers(NativeCall& call) {
  if (!is_tensor(call[0])) refuse(call);
  Recorder& recorder = call.observer.recorder();
  const Expr count = product(recorder.sizes_of(THPVariable_Unpack(call[0].ptr())));
  if (recorder.facts().guard(gt(count, kMostListed)))
    throw capture::Refusal("it calls tolist() on a large tensor");
  const bool is_on_host = THPVariable_Unpack(call[0].ptr()).is_cpu();
  return to_list(call.observer, is_on_host ? borrow(call[0]) : call[0].attr("cpu")());
}

}  // namespace

void add_tensor_data_models(Models& models) {
  const std::string functions = "torch._C._VariableFunctionsClass.";
  models[functions + "tensor"] = models[functions + "as_tensor"] =
      [run_op = models.at(functions + "*")](NativeCall& call) { return make_tensor(call, run_op); };
  models["torch._C.TensorBase.tolist"] = list_numbers;
}

}  // namespace pliant::python
