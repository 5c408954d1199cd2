#include "python/observer/indexing.h"

#include "python/cpython/releases.h"
#include "python/state/exposure.h"
#include "python/values/numbers.h"
#include "python/values/overrides.h"

namespace pliant::python {
namespace {

/// Whether a tensor's class would be given the key, or the ops that torch makes of it.
bool has_own_indexing(handle x) {
  return capture::is_unsharded_wrapper(THPVariable_Unpack(x.ptr())) ||
         replaces_method(type_of(x), "__getitem__") || replaces_method(type_of(x), "__setitem__");
}

/// The index tensor for a flat list of integers, if some are symbolic. Else the key itself.
object index_from_list(handle key) {
  if (!PyList_CheckExact(key.ptr()) || PyList_GET_SIZE(key.ptr()) > kMostStacked)
    return borrow(key);
  const std::vector<object> items = keys_of(key);
  const auto is_integer = [](const object& item) {
    const std::optional<Expr> e = expression_of(item);
    return e && e->type() == shape::Type::Int;
  };
  return std::ranges::all_of(items, is_integer) && std::ranges::any_of(items, is_symbolic)
             ? stack_numbers(key, at::kLong)
             : borrow(key);
}

/// Has `select` take the integers that are in tensors, if it is plain which dimension each is for.
void select_by_items(Frame frame) {
  static const handle selected = import_name("pliant._releases", "Selected");
  const handle key = frame.peek(0);
  int items = 0;
  int ellipses = 0;
  for (const object& index :
       PyTuple_CheckExact(key.ptr()) ? keys_of(key) : std::vector{borrow(key)}) {
    if (is_tensor(index)) {
      const at::Tensor& tensor = THPVariable_Unpack(index.ptr());
      if (tensor.scalar_type() != at::kLong && tensor.scalar_type() != at::kInt) return;
      items += tensor.dim() == 0 ? 1 : 0;
    } else if (index.ptr() == Py_Ellipsis) {
      ++ellipses;
    } else if (!index.is_none() && !PyLong_CheckExact(index.ptr()) && !PySlice_Check(index.ptr())) {
      return;
    }
  }
  if (items > 0 && ellipses <= 1) frame.replace(1, selected(frame.peek(1)));
}

}  // namespace

object stack_numbers(handle data, at::ScalarType dtype) {
  static const handle full = import_name("torch", "full");
  static const handle stack = import_name("torch", "stack");
  if (!PyList_Check(data.ptr()) && !PyTuple_Check(data.ptr()))
    return full(py::tuple(), data, py::arg("dtype") = dtype);
  py::list parts;
  for (const object& item : keys_of(data)) parts.append(stack_numbers(item, dtype));
  return stack(parts);
}

void keep_index_symbolic(PythonState& state, Frame frame) {
  static const handle scalar_tensor = import_name("torch", "scalar_tensor");
  const handle key = frame.peek(0);
  const bool is_tuple = PyTuple_CheckExact(key.ptr());
  if (!is_tensor(frame.peek(1))) return;
  expose(state, key, Depth::Data);
  if (is_watched(frame.peek(1)) || has_own_indexing(frame.peek(1))) return;
  const WithoutOverrides plainly;
  if (const object index = index_from_list(key); !index.is(key)) {
    frame.replace(0, index);
    return;
  }
  if (kIndexingFixesItems && is_tensor(key)) select_by_items(frame);
  if (!is_tuple && !is_symbolic(key) && !PySlice_Check(key.ptr())) return;
  std::vector<object> indices = is_tuple ? keys_of(key) : std::vector{borrow(key)};
  for (object& index : indices) {
    index = index_from_list(index);
    if (is_symbolic(index) && PyIndex_Check(index.ptr()) != 0)
      index = scalar_tensor(index, py::arg("dtype") = at::kLong);
    if (!PySlice_Check(index.ptr())) continue;
    std::vector<object> bounds = keys_of(index);
    for (object& bound : bounds) {
      if (is_tensor(bound) &&
          at::isIntegralType(THPVariable_Unpack(bound.ptr()).scalar_type(), false))
        bound = to_python(state.recorder.expr_of(THPVariable_Unpack(bound.ptr()).item()));
    }
    index = tuple_of(&PySlice_Type, bounds);
  }
  frame.replace(0, tuple_of(&PyTuple_Type, indices));
  if (kIndexingFixesItems) select_by_items(frame);
}

bool is_plain_index_put(handle x, handle key, handle value) {
  if (!is_tensor(x) || !is_tensor(value) || is_watched(x) || is_watched(value) ||
      has_own_indexing(x))
    return false;
  int64_t left = THPVariable_Unpack(x.ptr()).dim();
  int64_t block = 0;
  for (const object& item :
       PyTuple_CheckExact(key.ptr()) ? keys_of(key) : std::vector{borrow(key)}) {
    if (!is_tensor(item) || is_watched(item)) return false;
    const at::Tensor& index = THPVariable_Unpack(item.ptr());
    const bool is_mask = index.scalar_type() == at::kBool;
    if (index.dim() == 0 || (!is_mask && index.scalar_type() != at::kLong)) return false;
    left -= is_mask ? index.dim() : 1;
    block = std::max(block, is_mask ? 1 : index.dim());
  }
  return block > 0 && left >= 0 && THPVariable_Unpack(value.ptr()).dim() <= left + block;
}

}  // namespace pliant::python
