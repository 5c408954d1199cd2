#include "capture/record/recorder.h"

#include "capture/autograd/stages.h"
#include "capture/dispatch_hook.h"
#include "transaction/communicator.h"

namespace pliant::capture {
namespace {

using c10::DispatchKey;

thread_local Recorder* current_recorder = nullptr;

constexpr c10::DispatchKeySet kHookedKeys({aten::kAboveAutograd, aten::kBelowAutograd});
constexpr c10::DispatchKeySet kPython(DispatchKey::Python);

c10::impl::LocalDispatchKeySet local_keys() { return c10::impl::tls_local_dispatch_key_set(); }

int autocast_depth() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

}  // namespace

Dims hints_of(const Sizes& list) {
  Dims hints;
  for (const Expr e : list) hints.push_back(e.hint());
  return hints;
}

DType dtype_of(const at::Tensor& example) {
  if (backend::Backend::find(example.device()) == nullptr)
    throw Refusal(
        c10::str("a tensor is on ", example.device(), ", and pliant compiles for the CPU"));
  if (!aten::is_plain(example))
    throw Refusal(c10::str("a tensor is not a plain dense one: it has ", example.key_set()));
  if (std::cmp_greater(example.dim(), ir::kMaxRank))
    throw Refusal(c10::str("a tensor has more than ", ir::kMaxRank, " dimensions"));
  const auto dtype = aten::from_torch(example.scalar_type());
  if (!dtype) throw Refusal(c10::str("a tensor has the dtype ", example.scalar_type()));
  return *dtype;
}

Recorder* Recorder::current() { return current_recorder; }

Recorder::Pause::Pause()
    : paused_(std::exchange(current_recorder, nullptr)),
      keys_(local_keys().included_ - kHookedKeys, local_keys().excluded_ - kPython) {}

Recorder::Pause::~Pause() { current_recorder = paused_; }

Recorder::Recorder(const Frontend& frontend, Assumptions assumptions)
    : frontend_(frontend),
      assumptions_(assumptions),
      builder_([&frontend] { return frontend.where(); }),
      owner_(std::make_shared<Owner>(Owner{builder_.graph().scope})),
      taping_(std::make_unique<Taping>()),
      stages_(std::make_unique<Stages>(*this)),
      keys_(local_keys().included_ | kHookedKeys, local_keys().excluded_ | kPython),
      autograd_(c10::AutogradState::get_tls_state()),
      autocast_dtype_(at::autocast::get_autocast_dtype(at::kCPU)),
      autocast_caches_(at::autocast::is_autocast_cache_enabled()),
      autocast_depth_(autocast_depth()),
      outer_(std::exchange(current_recorder, this)) {
  add_capture();
  backend_.journal_draws();
  transaction::communicator->begin_attempt();
  // Otherwise the backward of a write to a view is written with as_strided.
  c10::AutogradState::get_tls_state().set_view_replay_enabled(true);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the CPU has autocast
Recorder::~Recorder() {
  while (!inference_modes_.empty()) leave_inference_mode();
  {
    const Pause pause;
    transaction_.roll_back();
    at::autocast::clear_cache();  // it may hold traced tensors
  }
  at::autocast::set_autocast_dtype(at::kCPU, autocast_dtype_);
  at::autocast::set_autocast_cache_enabled(autocast_caches_);
  while (autocast_depth() > autocast_depth_) at::autocast::decrement_nesting();
  c10::AutogradState::set_tls_state(autograd_);
  current_recorder = outer_;
  drop_capture();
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
  auto storage = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), 0,
                                                       c10::DataPtr(nullptr, backend_.device()),
                                                       nullptr, false);
  storage->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "the memory of a tensor is read directly, which cannot be captured");
  return {std::make_shared<Memory>(Memory{.contents = root, .storage = std::move(storage)}),
          {},
          root.sizes(),
          builder_.layout(root)};
}

at::Tensor Recorder::make_tensor(Window window, at::Tensor example) {
  if (window.steps.empty() && window.memory->input < 0) examples_.count(example);
  if (in_checkpoint() && window.memory->input < 0 && !window.memory->aliases &&
      window.memory->first >= open_checkpoints_.front().first_value)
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
  ir::Value value{.dtype = dtype_of(example), .packing = aten::classify(example)};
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

at::Tensor Recorder::add_input(const at::Tensor& real, const std::string& name,
                               std::span<const DimensionSpec> dims) {
  dtype_of(real);
  return add_input(real, aten::alias_of(real), name, dims);
}

at::Tensor Recorder::add_wrapper(const at::Tensor& real, const at::Tensor& local,
                                 const std::string& name, std::span<const DimensionSpec> dims) {
  facts().is_distributed = true;
  return add_input(real, aten::alias_of(local, real.sizes(), real.strides(), 0), name, dims);
}

at::Tensor Recorder::add_input(const at::Tensor& real, const at::Tensor& example,
                               const std::string& name, std::span<const DimensionSpec> dims) {
  if (aten::has_tangent(real)) throw Refusal(name + " has a forward-mode gradient", true);
  const int index = static_cast<int>(inputs_.size());
  std::vector<std::optional<Expr>> fixed(real.dim());
  for (size_t d = 0; d < fixed.size(); ++d) {
    if (dims[d].is_static) fixed[d] = real.sizes()[d];
  }
  ir::Value value = describe(example, name, fixed, [&](shape::Field field, int dim) {
    return shape::InputField{index, field, dim};
  });
  const Val root = builder_.add_external(ir::Input{index}, {}, {value})[0];
  Window window = window_on(root);
  window.memory->input = index;
  const at::Tensor traced = make_tensor(std::move(window), example);
  if (real.requires_grad()) {
    const c10::InferenceMode mode(real.is_inference());
    traced.set_requires_grad(true);
    if (!real.is_inference()) {
      // One with a history of its own may be written, unlike a leaf.
      const Edge leaf = torch::autograd::impl::gradient_edge(traced);
      if (!real.is_leaf()) torch::autograd::impl::set_gradient_edge(traced, runtime::passage(leaf));
      stages_->add_input(traced, index);
    }
  }
  taping_->add_input(traced, index);
  inputs_.push_back({real, traced, root, root});
  for (size_t d = 0; d < fixed.size(); ++d) {
    // Not learnt, so that a marked tensor and an unmarked one give the same graph.
    if (const auto& range = dims[d].range) {
      const Expr inside = ge(value.sizes[d], range->low) && le(value.sizes[d], range->high);
      if (!inside.is_true())
        builder_.graph().checks.push_back({inside, ir::Check::Kind::Range, builder_.where()});
    }
  }
  return traced;
}

bool Recorder::is_input(const at::Tensor& traced) const {
  const int index = Traced::of(traced)->window().memory->input;
  return index >= 0 && inputs_[index].traced.is_same(traced);
}

c10::SymNode Recorder::add_number(Expr value, const std::string& name) {
  const shape::InputNumber origin{static_cast<int>(numbers_.size())};
  return node_of(
      numbers_.emplace_back(owner_->scope->declare(origin, name, value.type(), value.hint())));
}

void Recorder::begin_checkpoint() {
  open_checkpoints_.push_back(
      {builder_.graph().nodes.size(), static_cast<ir::ValueId>(builder_.graph().values.size())});
}

void Recorder::end_checkpoint(bool repeats_draws) {
  const std::vector<ir::Node>& nodes = builder_.graph().nodes;
  const size_t first =
      checkpoints_
          .emplace_back(passes::JointGraph::Span{open_checkpoints_.back().first_node, nodes.size()})
          .begin;
  open_checkpoints_.pop_back();
  if (!repeats_draws && builder_.draws_since(first))
    throw Refusal("a checkpoint draws random numbers, and does not preserve the generator");
}

void Recorder::release_examples(const Tensors& results) {
  if (in_checkpoint() || !assumptions_.unread_checkpoints || facts().is_distributed) return;
  Tensors kept;
  for (const at::Tensor& result : results) {
    if (const Traced* traced = Traced::of(result)) kept.push_back(traced->example());
  }
  examples_.release(kept);
}

void Recorder::enter_inference_mode(bool enabled) {
  if (!enabled && autograd_.get_inference_mode())
    throw Refusal("it leaves the inference_mode that it was called in");
  inference_modes_.push_back(std::make_unique<c10::InferenceMode>(enabled));
  c10::AutogradState::get_tls_state().set_view_replay_enabled(true);
}

void Recorder::leave_inference_mode() {
  if (!inference_modes_.empty()) inference_modes_.pop_back();
}

void Recorder::settle(const Memory& memory) {
  for (const PendingCopy& copy : std::exchange(*memory.pending, {})) {
    if (copy.eager_aliases) throw Retry(&Assumptions::reshapes_copy);
    for (const Expr reason : copy.reasons) facts().guard(reason);
  }
}

void Recorder::prepare_write(const Traced& target) {
  Memory& memory = *target.window().memory;
  if (memory.aliases || memory.has_opaque_alias) {
    throw Refusal("it writes to memory that is also seen through as_strided or a broadcast");
  }
  if (!open_checkpoints_.empty() &&
      (memory.input >= 0 || memory.first < open_checkpoints_.back().first_value))
    throw Refusal(
        "a checkpoint writes to an older tensor, which eager would do again in the backward");
  settle(memory);
  memory.written = true;
}

void Recorder::write(Traced& target, Val value) {
  const Window& window = target.window();
  Memory& memory = *window.memory;
  Val& contents = memory.contents;
  std::vector<ir::Node>& nodes = builder_.graph().nodes;
  const bool scatters = nodes.back().is<ir::Scatter>() && nodes.back().results[0] == value.id;
  if (memory.input >= 0) {
    if (std::ranges::any_of(builder_.graph()[inputs_[memory.input].first.id].packing.spacing,
                            [](ir::Spacing s) {
                              return s == ir::Spacing::Repeated || s == ir::Spacing::Overlapping;
                            })) {
      throw Refusal("it writes to an input whose elements share memory");
    }
    if (scatters) {  // its indices are tested first, so that a bad one writes nothing
      const size_t position = nodes.size() - 1;
      builder_.test_failures();
      std::rotate(nodes.begin() + position, nodes.begin() + position + 1, nodes.end());
    }
  }
  if (window.steps.empty()) {
    const ir::Order order = builder_.graph()[contents.id].packing.order;
    contents = builder_.copy(builder_.expand(value, window.sizes), contents.dtype(), order);
    return;
  }
  if (std::ranges::any_of(window.steps, &ViewStep::overlaps))
    throw Refusal("it writes through expand or unfold");
  contents = builder_.write(contents, target.read(),
                            builder_.expand(value.to(contents.dtype()), window.sizes));
}

void Recorder::write_back(Memory& memory) {
  if (memory.input < 0) return;
  Val& resident = inputs_[memory.input].resident;
  if (resident.id != memory.contents.id)
    resident = memory.contents = builder_.write(resident, resident, memory.contents);
}

void Recorder::write_back_inputs() {
  for (const Input& input : inputs_) write_back(*Traced::of(input.traced)->window().memory);
}

void Recorder::touch(const Memory& memory) {
  if (memory.input >= 0) inputs_[memory.input].is_touched = true;
}

bool Recorder::needs_undo(const Tensors& targets) const {
  return std::ranges::any_of(targets, [&](const at::Tensor& target) {
    const int index = Traced::of(target)->window().memory->input;
    return index >= 0 && std::ranges::any_of(inputs_, [&](const Input& input) {
             return input.is_touched && !aten::is_subclass(input.real) &&
                    input.real.is_alias_of(inputs_[index].real);
           });
  });
}

}  // namespace pliant::capture
