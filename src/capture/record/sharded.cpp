#include "capture/record/sharded.h"

#include "aten/operators.h"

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
  at::Tensor sharded = recorder.make_tensor(std::move(window), shape);
  Traced::make_sharded(sharded, std::move(shard));
  recorder.facts().is_distributed = true;
  return sharded;
}

}  // namespace pliant::capture
