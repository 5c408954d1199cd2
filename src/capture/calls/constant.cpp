#include "capture/calls/constant.h"

#include "capture/calls/distribution.h"

namespace pliant::capture {

at::Tensor record_constant(Recorder& recorder, const at::Tensor& real) {
  const DType dtype = dtype_of(real);
  at::Tensor example;
  at::Scalar only;
  std::shared_ptr<const ir::Bytes> bytes;
  bool is_pinned = false;
  run_for_real(recorder, [&] {
    is_pinned = real.is_pinned();
    example = real.clone();
    if (real.numel() == 1) only = real.item();
    const at::Tensor on_host = example.cpu();
    const auto* first = static_cast<const std::byte*>(on_host.const_data_ptr());
    bytes = std::make_shared<const ir::Bytes>(first, first + on_host.nbytes());
  });
  if (is_pinned) throw Refusal("it makes pinned memory");
  Builder& builder = recorder.builder();
  const Sizes sizes(real.sizes().begin(), real.sizes().end());
  const Val value = builder.on(
      recorder.use(real.device()),
      real.numel() <= 1 && !is_opaque(dtype)
          ? builder.fill(recorder.expr_of(only), dtype, sizes)
          : builder.add(ir::Constant{bytes}, {}, dtype, sizes, aten::classify(example).order));
  at::Tensor traced = recorder.make_tensor(recorder.window_on(value), example);
  recorder.distribution().add_constant(traced, std::move(bytes));
  return traced;
}

}  // namespace pliant::capture
