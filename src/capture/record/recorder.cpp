#include "capture/record/recorder.h"

#include "aten/devices.h"
#include "transaction/communicator.h"

namespace pliant::capture {
namespace {

thread_local Recorder* current_recorder = nullptr;

/// Of one that is not plain.
const char* kind_of(const at::Tensor& tensor) {
  if (tensor.is_nested()) return "nested, and not jagged";
  if (tensor.is_quantized()) return "quantized";
  if (tensor.layout() != at::kStrided) return tensor.is_mkldnn() ? "oneDNN's" : "sparse";
  if (tensor.is_conj() || tensor.is_neg()) return "a lazy conjugate or negation";
  return aten::is_transformed(tensor) ? "inside a torch.func transform" : "not a plain dense one";
}

const backend::Backend& backend_of(c10::Device device) {
  if (const backend::Backend* backend = backend::Backend::find(device)) return *backend;
  throw Refusal(c10::str("a tensor is on ", device, ", and pliant compiles for the CPU",
                         device.type() == aten::gpu_type() ? " unless PLIANT_CUDA=1 is set" : ""));
}

}  // namespace

void run_for_real(Recorder& recorder, const std::function<void()>& action) {
  try {
    const Recorder::Pause pause;
    const aten::BelowAutograd below;
    action();
  } catch (...) {
    recorder.eager_fails = !recorder.failure && !recorder.facts().in_backward();
    throw;
  }
}

Dims hints_of(const Sizes& list) {
  Dims hints;
  for (const Expr e : list) hints.push_back(e.hint());
  return hints;
}

DType dtype_of(const at::Tensor& example) {
  backend_of(example.device());
  if (!aten::is_plain(example)) throw Refusal(c10::str("a tensor is ", kind_of(example)));
  if (std::cmp_greater(example.dim(), ir::kMaxRank))
    throw Refusal(c10::str("a tensor has more than ", ir::kMaxRank, " dimensions"));
  const auto dtype = aten::from_torch(example.scalar_type());
  if (!dtype) throw Refusal(c10::str("a tensor has the dtype ", example.scalar_type()));
  return *dtype;
}

Recorder* Recorder::current() { return current_recorder; }

Recorder::Pause::Pause()
    : paused_(std::exchange(current_recorder, nullptr)), keys_(ThreadState::keys(false)) {}

Recorder::Pause::~Pause() { current_recorder = paused_; }

Recorder::Recorder(const Frontend& frontend, Assumptions assumptions, Autograd& autograd,
                   Distribution& distribution)
    : frontend_(frontend),
      assumptions_(assumptions),
      autograd_(autograd),
      distribution_(distribution),
      builder_([&frontend] { return frontend.where(); }),
      owner_(std::make_shared<Owner>(Owner{builder_.graph().scope})),
      outer_(std::exchange(current_recorder, this)) {
  backends_.cpu->journal_draws();
  transaction::communicator->begin_attempt();
}

// NOLINTNEXTLINE(bugprone-exception-escape): each snapshot goes back where it was taken
Recorder::~Recorder() {
  thread_state_.unwind();
  {
    const Pause pause;
    transaction_.roll_back();
    at::autocast::clear_cache();  // it may hold traced tensors
  }
  current_recorder = outer_;
}

ir::Device Recorder::use(c10::Device device) {
  if (device.is_cpu()) return ir::Device::Cpu;
  if (!device.has_index() && backend::Backend::find({device.type(), 0}) != nullptr)
    device = aten::current_gpu();
  const backend::Backend& gpu = backend_of(device);
  if (backends_.gpu == nullptr) {
    bool may_pass = false;
    try {
      gpu.require_usable();
      may_pass = true;
      gpu.require_ready();
    } catch (const c10::Error& error) {
      throw Refusal(error.msg(), may_pass);
    }
    gpu.journal_draws();
    backends_.gpu = &gpu;
  }
  if (backends_.gpu != &gpu)
    throw Refusal(c10::str("it uses both ", backends_.gpu->device(), " and ", device));
  return ir::Device::Gpu;
}

Expr Recorder::expr_of(const c10::SymNode& node) {
  if (const auto constant = node->constant_int()) return *constant;
  const c10::SymNode ours =
      dynamic_cast<SizeNode*>(node.get()) != nullptr ? node : frontend_.unwrap(node);
  if (!ours) throw Refusal("it uses a symbolic number from another tracer");
  return static_cast<SizeNode&>(*ours).expr();
}

Expr Recorder::expr_of(const c10::SymInt& number) {
  return number.is_heap_allocated() ? expr_of(number.toSymNode()) : Expr(number.as_int_unchecked());
}

Expr Recorder::expr_of(const at::Scalar& number) {
  if (number.isSymInt()) return expr_of(number.toSymInt());
  if (number.isSymFloat()) return expr_of(number.toSymFloat().toSymNodeImpl());
  if (number.isSymBool()) return expr_of(number.toSymBool().toSymNodeImpl());
  if (number.isComplex()) throw Decline();
  if (number.isBoolean()) return Expr::boolean(number.toBool());
  return number.isFloatingPoint() ? Expr::real(number.toDouble()) : Expr(number.toLong());
}

Sizes Recorder::sizes_of(const at::Tensor& tensor) {
  Sizes sizes;
  for (const c10::SymInt& size : tensor.sym_sizes()) sizes.push_back(expr_of(size));
  return sizes;
}

std::vector<c10::SymInt> Recorder::sym_ints(const Sizes& sizes) const {
  std::vector<c10::SymInt> list;
  for (const Expr e : sizes)
    list.push_back(e.is_constant() ? c10::SymInt(e.hint()) : c10::SymInt(node_of(e)));
  return list;
}

Window Recorder::window_on(Val root) {
  auto storage = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(), 0,
      c10::DataPtr(nullptr, backends_[root.device()]->device()), nullptr, false);
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "the memory of a tensor is read directly, which cannot be captured");
  return {std::make_shared<Memory>(Memory{.contents = root, .storage = std::move(storage)}),
          {},
          root.sizes(),
          builder_.layout(root)};
}

at::Tensor Recorder::make_tensor(Window window, at::Tensor example) {
  if (window.memory->contents.device() != use(example.device()))
    throw Refusal("a value would be on another device than eager's");
  if (window.steps.empty() && window.memory->input < 0) examples_.count(example);
  if (checkpoints_.is_in_outermost(*window.memory) && !window.memory->aliases)
    examples_.add_releasable(example);
  // Some derivatives compute their examples without an op that could pass this on.
  if (facts().in_inner_backward && examples_.has_made_up() && window.steps.empty() &&
      window.memory->input < 0)
    examples_.add_made_up(example);
  return at::detail::make_tensor<Traced>(owner_, std::move(window), std::move(example));
}

ir::Value Recorder::describe(const at::Tensor& example, const std::string& name,
                             const std::vector<std::optional<Expr>>& sizes,
                             const std::function<shape::Origin(shape::Field, int)>& origin) {
  ir::Value value{.dtype = dtype_of(example),
                  .packing = aten::classify(example),
                  .device = use(example.device())};
  const auto declare = [&](shape::Field field, const char* what, int dim, int64_t hint,
                           int64_t least) {
    return owner_->scope->declare(origin(field, dim), name + what + std::to_string(dim) + ")",
                                  shape::Type::Int, hint, {.low = least});
  };
  for (int d = 0; d < example.dim(); ++d) {
    value.sizes.push_back(sizes[d].has_value()
                              ? sizes[d].value()
                              : declare(shape::Field::Size, ".size(", d, example.size(d), 0));
  }
  for (int d = 0; d < static_cast<int>(value.packing.gaps.size()); ++d) {
    const ir::Spacing spacing = value.packing.spacing[d];
    if (spacing != ir::Spacing::Gapped && spacing != ir::Spacing::Overlapping) continue;
    value.packing.gaps[d] = declare(shape::Field::Gap, ".gap(", d, value.packing.gaps[d].hint(),
                                    spacing == ir::Spacing::Gapped ? 1 : 0);
  }
  value.declared = value.sizes;
  return value;
}

}  // namespace pliant::capture
