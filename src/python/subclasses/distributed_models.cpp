// The C functions of torch.distributed, and those that the distributed layer's shims call.

#include "python/observer/model.h"
#include "python/subclasses/dtensor.h"
#include "python/values/numbers.h"

namespace pliant::python {
namespace {

object fixed(NativeCall& call, handle value) {
  object plain = specialize(value);
  if (!is_constant(plain)) refuse(call);
  return plain;
}

/// `ask(function, arguments, keywords)`, for a function whose answer depends on nothing else.
object ask(NativeCall& call) {
  py::list arguments;
  py::dict keywords;
  for (const handle argument : call[1]) arguments.append(fixed(call, argument));
  for (const auto& [name, argument] : py::dict(borrow(call[2])))
    keywords[name] = fixed(call, argument);
  const Untraced untraced;
  const capture::Recorder::Pause pause;
  const object answer = call[0](*arguments, **keywords);
  return PyList_CheckExact(answer.ptr()) ? steal(PySequence_List(answer.ptr()))
                                         : fixed(call, answer);
}

object convert(NativeCall& call) {
  call.outside.guard_dtensor_settings();
  return convert_tensor(call.operands);
}

}  // namespace

void add_distributed_models(Models& models) {
  models["pliant._C.ask"] = ask;
  models["pliant._C.convert"] = convert;
  models["torch._C._distributed.*"] = exposing(Depth::Data);  // placements
  for (const char* name : {"size", "rank", "name"})
    models[std::string("torch._C._distributed_c10d.") + name] = exposing(Depth::Data);
}

}  // namespace pliant::python
