#include "runtime/executor/reference.h"

#include "aten/operator_call.h"
#include "aten/tensors.h"
#include "kernel/body.h"

namespace pliant::runtime {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

at::Tensor call(const std::string& name, const char* overload, const Tensors& operands) {
  torch::jit::Stack stack(operands.begin(), operands.end());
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
      x = x.sum(dim, true);
      kernel::reset(op.op, *from_torch(x.scalar_type()), x.data_ptr(), x.numel());
    } else {
      x = op.op == PointOp::Min ? x.amin(dim, true) : x.amax(dim, true);
    }
  }
  return x;
}

/// The values of an Affine, given as its offset and then its strides.
at::Tensor iota(at::IntArrayRef affine, at::IntArrayRef sizes) {
  at::Tensor result = at::full(sizes, affine[0], at::kLong);
  for (size_t d = 0; d < sizes.size(); ++d) {
    Dims shape(sizes.size(), 1);
    shape[d] = sizes[d];
    result += at::arange(sizes[d]).view(shape) * affine[d + 1];
  }
  return result;
}

at::Tensor gather(const std::vector<int>& dims, const Tensors& in, at::IntArrayRef map,
                  at::IntArrayRef sizes) {
  Tensors coordinates;
  for (size_t at = 0; at < map.size(); at += sizes.size() + 1)
    coordinates.push_back(iota(map.slice(at), sizes));
  for (size_t k = 0; k < dims.size(); ++k) coordinates[dims[k]] += in[k + 1];
  return in[0].index(c10::List<std::optional<at::Tensor>>(
      std::vector<std::optional<at::Tensor>>(coordinates.begin(), coordinates.end())));
}

void scatter(const Scatter& op, const Tensors& in, at::IntArrayRef map, at::Tensor& out) {
  const at::IntArrayRef sizes = in[1].sizes();
  at::Tensor position = at::zeros(sizes, at::kLong);
  for (int64_t d = 0; d < out.dim(); ++d)
    position += iota(map.slice(d * (sizes.size() + 1)), sizes) * out.stride(d);
  for (size_t k = 0; k < op.dims.size(); ++k) position += in[k + 2] * out.stride(op.dims[k]);
  const at::Tensor flat = alias_of(out.copy_(in[0]), {out.numel()}, {1}, 0);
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
            out.copy_(c10::scalar_to_tensor(to_scalar(fill.value.type(), numbers[0])));
          },
          [&](const Iota&) { out.copy_(iota(numbers, out.sizes())); },
          [&](const Map& m) { out.copy_(map(m.op, in)); },
          [&](const Reduce& r) { out.copy_(reduce(r, in[0])); },
          [&](const Concat& concat) { out.copy_(at::cat(in, concat.dim)); },
          [&](const Gather& g) { out.copy_(gather(g.dims, in, numbers, out.sizes())); },
          [&](const Scatter& s) { scatter(s, in, numbers, out); },
          [&](const Write&) {
            const at::Tensor base =
                at::empty_strided(in[0].sizes(), in[0].strides(), in[0].options()).copy_(in[0]);
            const int64_t offset = in[1].storage_offset() - in[0].storage_offset();
            alias_of(base, in[1].sizes(), in[1].strides(), offset).copy_(in[2]);
            out.copy_(base);
          },
          [](const auto&) {}},
      op);
}

}  // namespace

Graph lower_to_aten(const Graph& graph) {
  Graph out = graph.without_nodes();
  for (Node node : graph.nodes) {
    // A tensor cannot have a negative stride.
    const auto runs_backwards = [](const Affine& dim) {
      return !std::ranges::all_of(dim.strides, [](Expr e) { return ge(e, 0).is_true(); });
    };
    if (const auto* view = node.as<View>();
        view != nullptr && std::ranges::any_of(view->map.dims, runs_backwards))
      node.op = Gather{view->map};
    if (node.is<Fill, Iota, Map, Reduce, Concat, Gather, Scatter, Write>()) {
      Value& value = out.values[node.results[0]];
      value.declared = value.sizes;
      std::vector<Expr> numbers = value.sizes;
      for_each_expr(node.op, [&](Expr e) { numbers.push_back(e); });
      const auto run = [op = node.op, value](Tensors& in, at::IntArrayRef given) {
        at::Tensor result = allocate(given.slice(0, value.sizes.size()), value.packing.order,
                                     to_torch(value.dtype));
        compute(op, in, given.slice(value.sizes.size()), result);
        return Tensors{result};
      };
      node.op = Library{std::make_shared<FunctionCall>("reference", run), std::move(numbers)};
    }
    out.nodes.push_back(std::move(node));
  }
  return out;
}

}  // namespace pliant::runtime
