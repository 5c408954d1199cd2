#include "python/subclasses/nested.h"

#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "aten/releases.h"
#include "aten/tensors.h"

namespace pliant::python {
namespace {

namespace autograd = torch::autograd;
using at::Tensor;
using Conversion = std::function<Tensor(const Tensor&)>;

/// Passes a gradient between the nested form and the dense one.
class Converts final : public autograd::Node {
 public:
  explicit Converts(Conversion convert) : convert_(std::move(convert)) {}
  [[nodiscard]] std::string name() const override { return "PliantJaggedBackward"; }

 private:
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    return {gradients[0].defined() ? convert_(gradients[0]) : Tensor()};
  }

  Conversion convert_;
};

void derive(const Tensor& result, const Tensor& from, Conversion convert_gradient) {
  const auto node = aten::make_node<Converts>(std::move(convert_gradient));
  node->set_next_edges(autograd::collect_next_edges(from));
  autograd::set_history(result, node);
}

std::optional<Tensor> optional_tensor(handle value) {
  return value.is_none() ? std::nullopt : std::optional(THPVariable_Unpack(value.ptr()));
}

/// Makes values into a nested tensor with the rows of this one.
Conversion nesting_like(handle nested) {
  static const Tensor& dummy = THPVariable_Unpack(
      import_name("torch.nested._internal.nested_tensor", "_nt_view_dummy")().release().ptr());
  const object cached = nested.attr("_metadata_cache").attr("get");
  return [offsets = THPVariable_Unpack(nested.attr("_offsets").ptr()),
          lengths = optional_tensor(nested.attr("_lengths")),
          ragged = nested.attr("_ragged_idx").cast<int64_t>(),
          shortest = optional_tensor(cached("min_seqlen")),
          longest = optional_tensor(cached("max_seqlen"))](const Tensor& values) {
    return at::_nested_view_from_jagged(values, offsets, dummy, lengths, ragged, shortest, longest);
  };
}

/// Autograd replays the view when it has been written, and on the gradient of such a write.
struct ValuesOf final : autograd::ViewFunc {
  Tensor operator()(const Tensor& nested) const override { return values_of(nested); }
  [[nodiscard]] std::unique_ptr<ViewFunc> clone_and_set(
      std::optional<std::vector<c10::SymInt>> /*sizes*/,
      std::optional<std::vector<Tensor>> /*tensors*/) const override {
    return std::make_unique<ValuesOf>();
  }
};

autograd::CreationMeta how_views_are_made() {
  using autograd::CreationMeta;
  if (c10::InferenceMode::is_enabled()) return CreationMeta::INFERENCE_MODE;
  return at::GradMode::is_enabled() ? CreationMeta::DEFAULT : CreationMeta::NO_GRAD_MODE;
}

Tensor no_inverse(const Tensor& /*values*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "pliant: this view of a jagged tensor has no inverse");
}

}  // namespace

handle nested_tensor_class() {
  static const handle type = import_name("torch.nested._internal.nested_tensor", "NestedTensor");
  return type;
}

Tensor values_of(const Tensor& nested) {
  const py::gil_scoped_acquire gil;
  static const handle name = PyUnicode_InternFromString("_values");
  const object self = steal(THPVariable_Wrap(nested));
  const Tensor inner = THPVariable_Unpack(self.attr(name).ptr());
  if (!aten::is_plain(inner)) return at::_nested_get_values(nested);
  if (inner.is_inference() || nested.is_inference()) return aten::alias_of(inner);
  const Tensor values =
      autograd::as_view(nested, aten::alias_of(inner), true, true, std::make_unique<ValuesOf>(),
                        no_inverse, how_views_are_made());
  if (autograd::compute_requires_grad(nested)) derive(values, nested, nesting_like(self));
  return values;
}

void take_history(const Tensor& nested, const Tensor& values) {
  if (values.is_inference() || nested.is_inference()) return;
  autograd::impl::set_version_counter(nested, autograd::impl::version_counter(values));
  if (values.requires_grad()) derive(nested, values, values_of);
}

}  // namespace pliant::python
