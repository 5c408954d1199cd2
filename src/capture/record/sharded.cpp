#include "capture/record/sharded.h"

#include "capture/autograd/taping.h"

namespace pliant::capture {

const Traced* find_sharded(at::ArrayRef<c10::IValue> arguments) {
  const Traced* found = nullptr;
  for (const c10::IValue& argument : arguments) {
    aten::for_each_tensor(argument, [&](const at::Tensor& tensor) {
      const Traced* traced = Traced::of(tensor);
      if (found == nullptr && traced != nullptr && traced->is_sharded()) found = traced;
    });
  }
  return found;
}

at::Tensor make_sharded(Recorder& recorder, Shard shard, Sizes sizes, Sizes strides) {
  const at::Tensor& local = Traced::of(shard.local)->example();
  Window window = recorder.window_on(recorder.builder().fill(0, dtype_of(local)));
  const at::Tensor shape = aten::alias_of(local, hints_of(sizes), hints_of(strides), 0);
  window.sizes = std::move(sizes);
  window.layout = {0, std::move(strides)};
  at::Tensor global = recorder.make_tensor(std::move(window), shape);
  Traced::make_sharded(global, std::move(shard));
  recorder.facts().is_distributed = true;
  return global;
}

at::Tensor convert(Recorder& recorder, const at::Tensor& x, const Conversion& conversion) {
  if (Traced::of(x) == nullptr)
    throw Refusal("it uses a tensor that came by a route that cannot be followed");
  return recorder.taping().record(x, conversion.on_tape, recorder.facts().in_backward(), [&] {
    at::Tensor result = conversion.forward(x);
    if (!result.is_floating_point()) return result;
    differentiate({x}, {result}, {},
                  [backward = conversion.backward](const Tensors& gradients, auto&&, auto&&) {
                    if (at::GradMode::is_enabled())
                      throw Refusal("it takes a second derivative through a DTensor");
                    return Tensors{backward(gradients[0])};
                  });
    return result;
  });
}

}  // namespace pliant::capture
