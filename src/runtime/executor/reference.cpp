#include "runtime/executor/reference.h"

#include "aten/tensors.h"
#include "kernel/body.h"

namespace pliant::runtime {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

at::Tensor call(const std::string& name, const char* overload, const Tensors& operands) {
  Stack stack(operands.begin(), operands.end());
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(("aten::" + name).c_str(), overload)
      .callBoxed(stack);
  return stack[0].toTensor();
}

at::Tensor map(PointOp op, const Tensors& in) {
  const at::Tensor& a = in.front();
  const at::Tensor& b = in.back();
  const auto divisor = [&] {
    return a.is_floating_point() ? b : at::where(b == 0, at::ones_like(b), b);
  };
  switch (op) {
    case PointOp::Copy:
    case PointOp::Cast: return a;
    case PointOp::Select: return at::where(in[0], in[1], in[2]);
    case PointOp::Add: return a + b;
    case PointOp::Sub: return a - b;
    case PointOp::Div: return a.is_floating_point() ? a / b : at::div(a, divisor(), "trunc");
    case PointOp::Rem: return at::fmod(a, divisor());
    case PointOp::Min: return at::minimum(a, b);
    case PointOp::Max: return at::maximum(a, b);
    case PointOp::Not: return at::bitwise_not(a);
    case PointOp::Shl: return at::bitwise_left_shift(a, b);
    case PointOp::Shr: return at::bitwise_right_shift(a, b);
    case PointOp::Fma: return in[0].to(at::kDouble) * in[1].to(at::kDouble) + in[2].to(at::kDouble);
    case PointOp::Pow: return at::pow(a, b);
    case PointOp::Atan2: return at::atan2(a, b);
    case PointOp::Hypot: return at::hypot(a, b);
    default: break;
  }
  const PointOpInfo about = info(op);
  return call((about.signature == Signature::Bitwise ? "bitwise_" : "") + std::string(about.name),
              about.arity == 2 ? "Tensor" : "", in);
}

at::Tensor reduce(const Reduce& op, at::Tensor x) {
  for (const int dim : op.dims) {
    if (op.op == PointOp::Add || op.op == PointOp::Mul) {
      x = op.op == PointOp::Add ? x.sum(dim, true) : x.prod(dim, true);
    } else if (x.size(dim) == 0) {
      uint64_t identity = kernel::identity(op.op, *aten::from_torch(x.scalar_type()));
      x = x.sum(dim, true).copy_(at::from_blob(&identity, {}, x.scalar_type()));
    } else {
      x = op.op == PointOp::Min ? x.amin(dim, true) : x.amax(dim, true);
    }
  }
  return x;
}

/// The values of an Affine, given as its offset and then its strides.
at::Tensor iota(at::IntArrayRef affine, at::IntArrayRef sizes, c10::Device device) {
  at::Tensor result = at::full(sizes, affine[0], at::kLong);
  for (size_t d = 0; d < sizes.size(); ++d) {
    Dims shape(sizes.size(), 1);
    shape[d] = sizes[d];
    result += at::arange(sizes[d]).view(shape) * affine[d + 1];
  }
  return result.to(device);
}

at::Tensor gather(const std::vector<int>& dims, const Tensors& in, at::IntArrayRef map,
                  at::IntArrayRef sizes) {
  Tensors coordinates;
  for (size_t at = 0; at < map.size(); at += sizes.size() + 1)
    coordinates.push_back(iota(map.slice(at), sizes, in[0].device()));
  for (size_t k = 0; k < dims.size(); ++k) coordinates[dims[k]] += in[k + 1];
  return in[0].index(c10::List<std::optional<at::Tensor>>(
      std::vector<std::optional<at::Tensor>>(coordinates.begin(), coordinates.end())));
}

void scatter(const Scatter& op, const Tensors& in, at::IntArrayRef map, at::Tensor& out) {
  const at::IntArrayRef sizes = in[1].sizes();
  at::Tensor position = at::zeros(sizes, out.options().dtype(at::kLong));
  for (int64_t d = 0; d < out.dim(); ++d)
    position += iota(map.slice(d * (sizes.size() + 1)), sizes, out.device()) * out.stride(d);
  for (size_t k = 0; k < op.dims.size(); ++k) position += in[k + 2] * out.stride(op.dims[k]);
  const at::Tensor flat = aten::alias_of(out.copy_(in[0]), {out.numel()}, {1}, 0);
  static const std::unordered_map<PointOp, const char*> names = {{PointOp::Add, "sum"},
                                                                 {PointOp::Mul, "prod"},
                                                                 {PointOp::Min, "amin"},
                                                                 {PointOp::Max, "amax"}};
  op.op == PointOp::Copy
      ? flat.scatter_(0, position.flatten(), in[1].flatten())
      : flat.scatter_reduce_(0, position.flatten(), in[1].flatten(), names.at(op.op));
}

/// Writes into `out`. A write's target says where it lies by its own place in the base.
void compute(const Op& op, const Tensors& in, at::IntArrayRef numbers, at::Tensor& out) {
  if (out.numel() == 0) return;
  std::visit(
      Overloaded{
          [&](const Fill& fill) {
            out.copy_(c10::scalar_to_tensor(aten::to_scalar(fill.value.type(), numbers[0])));
          },
          [&](const Iota&) { out.copy_(iota(numbers, out.sizes(), out.device())); },
          [&](const Map& m) { out.copy_(map(m.op, in)); },
          [&](const Reduce& r) { out.copy_(reduce(r, in[0])); },
          [&](const Concat& concat) { out.copy_(at::cat(in, concat.dim)); },
          [&](const Gather& g) { out.copy_(gather(g.dims, in, numbers, out.sizes())); },
          [&](const Scatter& s) { scatter(s, in, numbers, out); },
          [&](const Write&) {
            const at::Tensor base =
                at::empty_strided(in[0].sizes(), in[0].strides(), in[0].options()).copy_(in[0]);
            const int64_t offset = in[1].storage_offset() - in[0].storage_offset();
            aten::alias_of(base, in[1].sizes(), in[1].strides(), offset).copy_(in[2]);
            out.copy_(base);
          },
          [](const auto&) {}},
      op);
}

}  // namespace

at::Tensor run_reference(const Reference& call, const backend::Backend& backend,
                         const Tensors& operands, at::IntArrayRef numbers) {
  const size_t rank = call.order.size();
  at::Tensor result =
      backend.allocate(numbers.slice(0, rank), call.order, aten::to_torch(call.dtype));
  compute(call.node->op, operands, numbers.slice(rank), result);
  return result;
}

}  // namespace pliant::runtime
