#include "capture/record/sharded.h"

#include "aten/operators.h"

namespace pliant::capture {

const Traced* find_wrapper(at::ArrayRef<c10::IValue> arguments) {
  const Traced* found = nullptr;
  for (const c10::IValue& argument : arguments) {
    aten::for_each_tensor(argument, [&](const at::Tensor& tensor) {
      const Traced* traced = Traced::of(tensor);
      if (found == nullptr && traced != nullptr && traced->wrapping() != nullptr) found = traced;
    });
  }
  return found;
}

at::Tensor make_wrapper(Recorder& recorder, const at::Tensor& like, Sizes sizes,
                        ir::Affine layout) {
  Builder& builder = recorder.builder();
  Window window =
      recorder.window_on(builder.on(recorder.use(like.device()), builder.fill(0, dtype_of(like))));
  const at::Tensor shape = aten::alias_of(like, hints_of(sizes), hints_of(layout.strides), 0);
  window.sizes = std::move(sizes);
  window.layout = std::move(layout);
  return recorder.make_tensor(std::move(window), shape);
}

at::Tensor make_sharded(Recorder& recorder, Shard shard, Sizes sizes, Sizes strides) {
  at::Tensor sharded = make_wrapper(recorder, Traced::of(shard.local)->example(), std::move(sizes),
                                    {0, std::move(strides)});
  Traced::make_sharded(sharded, std::move(shard));
  recorder.facts().is_distributed = true;
  return sharded;
}

}  // namespace pliant::capture
