// Torch's functions with an `int` or `float` parameter that a program often varies. Torch's parser
// would fix a symbolic number there, and so cost a compile for each value.

#include "capture/calls/op_call.h"
#include "python/models/models.h"
#include "python/state/tensor_kind.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

struct Parameter {
  const char* owner;
  const char* function;
  const char* name;
  size_t position;  // the same in the op's schema
};

constexpr std::array<Parameter, 8> kParameters = {{
    {"torch._C._nn", "one_hot", "num_classes", 1},
    {"torch._C._nn", "pad", "value", 3},
    {"torch._C._nn", "scaled_dot_product_attention", "scale", 6},
    {"torch._C._VariableFunctionsClass", "_pad_packed_sequence", "total_length", 4},
    {"torch._C._VariableFunctionsClass", "batch_norm", "momentum", 6},
    {"torch._C._VariableFunctionsClass", "istft", "length", 8},
    {"torch._C._VariableFunctionsClass", "dropout", "p", 1},
    {"torch._C._VariableFunctionsClass", "dropout_", "p", 1},
}};

object run_with_symbolic(NativeCall& call, const Parameter& parameter, const Model& run) {
  const bool is_keyword = call.keywords.contains(parameter.name);
  const object number =
      is_keyword ? object(call.keywords[parameter.name]) : borrow(call[parameter.position]);
  // The layer for jagged tensors takes the call before the dispatcher does.
  if (!is_symbolic(number) || !is_tensor(call[0]) || is_tensor_proxy(call[0])) return run(call);
  const Expr e = *expression_of(number);
  const object plain = plain_number(e.type(), e.hint());
  if (is_keyword) {
    call.keywords = steal(PyDict_Copy(call.keywords.ptr()));
    call.keywords[parameter.name] = plain;
  } else {
    std::vector<object> operands = keys_of(call.operands);
    operands[parameter.position] = plain;
    call.operands = tuple_of(&PyTuple_Type, operands);
  }
  const capture::SymbolicArgument argument("aten::" + call.name, parameter.position, e);
  object result = run(call);
  if (!argument.was_taken()) specialize(number);
  return result;
}

}  // namespace

void add_parameter_models(Models& models) {
  for (const Parameter& parameter : kParameters) {
    const std::string owner = parameter.owner;
    models[owner + "." + parameter.function] = [&parameter,
                                                run = models.at(owner + ".*")](NativeCall& call) {
      return run_with_symbolic(call, parameter, run);
    };
  }
}

}  // namespace pliant::python
