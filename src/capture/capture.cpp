#include "capture/capture.h"

namespace pliant::capture {
namespace {

at::Tensor add_with_history(Recorder& recorder, const at::Tensor& real, const at::Tensor& example,
                            const std::string& name, std::span<const DimensionSpec> dims) {
  at::Tensor traced = recorder.inputs().add(real, example, name, dims);
  recorder.distribution().add_input(traced);
  if (!real.requires_grad()) return traced;
  const c10::InferenceMode mode(real.is_inference());
  traced.set_requires_grad(true);
  if (real.is_inference()) return traced;
  // One with a history of its own may be written, unlike a leaf.
  const Edge leaf = torch::autograd::impl::gradient_edge(traced);
  if (!real.is_leaf()) torch::autograd::impl::set_gradient_edge(traced, runtime::passage(leaf));
  recorder.autograd().stages.add_input(traced, recorder.inputs().tensors().size() - 1);
  return traced;
}

}  // namespace

Capture::Capture(const Frontend& frontend, Assumptions assumptions)
    : distribution_(Distribution::make()),
      autograd_{Taping(*distribution_), Stages(recorder_)},
      recorder_(frontend, assumptions, autograd_, *distribution_) {}

at::Tensor add_input(Recorder& recorder, const at::Tensor& real, const std::string& name,
                     std::span<const DimensionSpec> dims) {
  dtype_of(real);
  return add_with_history(recorder, real, aten::alias_of(real), name, dims);
}

at::Tensor add_wrapper_input(Recorder& recorder, const at::Tensor& real, const std::string& name,
                             std::span<const DimensionSpec> dims,
                             std::shared_ptr<const Wrapping> wrapping) {
  at::Tensor like;
  run_for_real(recorder, [&] {
    const c10::InferenceMode mode(real.is_inference());
    like = at::empty({0}, real.options());
  });
  at::Tensor traced = add_with_history(
      recorder, real, aten::alias_of(like, real.sizes(), real.strides(), 0), name, dims);
  Traced::of(traced)->set_wrapping(std::move(wrapping));
  return traced;
}

at::Tensor add_sharded_input(Recorder& recorder, const at::Tensor& real, const at::Tensor& local,
                             const std::string& name, std::span<const DimensionSpec> dims) {
  recorder.facts().is_distributed = true;
  return add_with_history(recorder, real, aten::alias_of(local, real.sizes(), real.strides(), 0),
                          name, dims);
}

}  // namespace pliant::capture
