#include "runtime/autograd/stage_tape.h"

#include "aten/arguments.h"
#include "aten/operator_call.h"
#include "aten/operators.h"
#include "aten/tensors.h"
#include "runtime/autograd/answers.h"

namespace pliant::runtime {
namespace {

using torch::autograd::impl::gradient_edge;
using History = TapedOp::History;
using Histories = std::unordered_map<History, Edge>;
using Kind = TapedOp::Kind;

void require_support(bool condition) {
  TORCH_CHECK_NOT_IMPLEMENTED(condition,
                              "pliant: this backward needs torch's own autograd nodes, which "
                              "cannot be made for this compiled function. Call the original.");
}

struct Layout {
  at::IntArrayRef sizes, strides;
  int64_t offset;

  [[nodiscard]] int64_t extent() const {
    if (std::ranges::count(sizes, 0) > 0) return 0;
    int64_t last = 0;
    for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
    return last + 1;
  }

  [[nodiscard]] bool fits(const at::Tensor& tensor) const {
    for (size_t d = 0; d < sizes.size(); ++d) {
      if (sizes[d] > 1 && strides[d] != tensor.strides()[d]) return false;
    }
    return true;
  }

  [[nodiscard]] at::Tensor on(const at::Tensor& memory) const {
    return aten::alias_of(memory, sizes, strides, memory.storage_offset() + offset);
  }
};

/// New memory in which the elements of `value` lie as the layout says.
at::Tensor copy_as(const Layout& layout, const at::Tensor& value) {
  at::Tensor memory = at::empty({layout.extent()}, value.options());
  Dims distinct(layout.sizes);
  for (size_t d = 0; d < distinct.size(); ++d) {
    if (layout.strides[d] == 0) distinct[d] = std::min<int64_t>(distinct[d], 1);
  }
  aten::alias_of(memory, distinct, layout.strides, 0)
      .copy_(aten::alias_of(value, distinct, value.strides(), value.storage_offset()));
  return memory;
}

class OpPlayer {
 public:
  OpPlayer(const TapedOp& op, Dims numbers, const TapePlayer::Forward& forward,
           Histories& histories)
      : op_(op), numbers_(std::move(numbers)), forward_(forward), histories_(histories) {}

  void play() {
    for (const TapedOp::Tensor& taped : op_.tensors) tensors_.push_back(make(taped));
    const Tensors results = aten::tensors_in(call());
    require_support(results.size() == op_.results.size());
    for (size_t i = 0; i < results.size(); ++i) note_history(op_.results[i], results[i]);
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const TapedOp::Tensor& taped = op_.tensors[i];
      note_history(taped.history_after, taped.base ? at::Tensor(tensors_[i]._base()) : tensors_[i]);
      // As in eager, a node sees the new data if it has saved the tensor itself, and not a view.
      if (const auto it = forward_.swapped.find(taped.value);
          taped.is_input && it != forward_.swapped.end())
        tensors_[i].set_data(it->second);
    }
  }

 private:
  [[nodiscard]] Layout layout_of(TapedOp::Geometry geometry) const {
    const at::IntArrayRef all = at::IntArrayRef(numbers_).slice(geometry.first);
    return {all.slice(0, geometry.rank), all.slice(geometry.rank, geometry.rank),
            all[2 * geometry.rank]};
  }

  [[nodiscard]] at::Tensor memory_of(const TapedOp::Tensor& taped) const {
    const Layout layout = layout_of(taped.memory);
    const auto saved = forward_.values.find(taped.value);
    if (saved != forward_.values.end() && saved->second.defined()) {
      // A write changes no data here, but counts in the version, which may be the caller's.
      const at::Tensor& value = saved->second;
      const bool is_usable = !taped.is_written && !value.is_inference() && layout.fits(value);
      return is_usable ? value : copy_as(layout, value);
    }
    if (saved != forward_.values.end() || op_.kind == Kind::Product || op_.kind == Kind::Run)
      return at::zeros({layout.extent()}, at::dtype(taped.dtype).device(taped.device));
    return without_data(layout.extent(), taped.dtype, taped.device);
  }

  [[nodiscard]] at::Tensor make(const TapedOp::Tensor& taped) const {
    if (const auto it = forward_.originals.find(taped.value);
        taped.is_input && it != forward_.originals.end())
      return it->second;
    const at::Tensor memory = memory_of(taped);
    at::Tensor tensor = layout_of(taped.base.value_or(taped.own)).on(memory);
    if (taped.sharding) {
      require_support(!taped.base);
      const Layout global = layout_of(taped.global);
      tensor = taped.sharding->wrap(tensor, global.sizes, global.strides);
    }
    give_history(taped.history, tensor);
    if (!taped.base) return tensor;
    const Layout view = layout_of(taped.own);
    return tensor.as_strided(view.sizes, view.strides, view.offset);
  }

  /// What autograd saves depends on which operands have a history, so one that this stage does not
  /// follow still gets one.
  void give_history(History history, const at::Tensor& tensor) const {
    if (history == TapedOp::kNoHistory) return;
    const auto it = histories_.find(history);
    torch::autograd::impl::set_gradient_edge(
        tensor, it != histories_.end() && it->second.is_valid() ? it->second : dead_end(tensor));
  }

  void note_history(History history, const at::Tensor& tensor) {
    if (history != TapedOp::kNoHistory) histories_.emplace(history, gradient_edge(tensor));
  }

  Stack call() {
    std::deque<Answers::Answer> list;
    for (const auto& [op, results] : op_.answers)
      list.push_back({Answers::name_of(op), aten::fill_results(op, results, tensors_)});
    Answers answers(std::move(list), op_.kind == Kind::Product);
    if (!op_.call) {
      const auto& [function, numbers] = op_.conversion;
      return {function(tensors_[0], at::IntArrayRef(numbers_).slice(0, numbers.size()))};
    }
    const aten::OperatorCall op(*op_.call);
    Stack stack = op.arguments(tensors_, numbers_);
    op.handle().callBoxed(stack);
    return stack;
  }

  const TapedOp& op_;
  Dims numbers_;
  const TapePlayer::Forward& forward_;
  Histories& histories_;
  Tensors tensors_;
};

}  // namespace

TapePlayer::TapePlayer(std::shared_ptr<const StageTape> tape, std::span<const ir::Expr> symbols)
    : tape_(std::move(tape)) {
  require_support(tape_->is_complete);
  shape::ProgramBuilder sizes(sizes_);
  for (const ir::Expr symbol : symbols) symbols_.push_back(sizes.bind(symbol));
  for (const auto& op : tape_->ops) numbers_.push_back(sizes.add(op->numbers));
}

std::vector<Edge> TapePlayer::play(const Forward& forward, std::span<const Edge> exits) const {
  std::vector<int64_t> registers = sizes_.initial;
  for (size_t i = 0; i < symbols_.size(); ++i) registers[symbols_[i]] = forward.symbols[i];
  TORCH_CHECK(sizes_.run(registers.data(), 0, sizes_.code.size()),
              "pliant: a size does not fit 64 bits");

  Histories histories;
  for (size_t i = 0; i < exits.size(); ++i) histories.emplace(tape_->exits[i], exits[i]);
  for (size_t i = 0; i < numbers_.size(); ++i)
    OpPlayer(*tape_->ops[i], aten::values_of(numbers_[i], registers.data()), forward, histories)
        .play();
  std::vector<Edge> grad_inputs;
  for (const History history : tape_->grad_inputs) grad_inputs.push_back(histories.at(history));
  return grad_inputs;
}

}  // namespace pliant::runtime
