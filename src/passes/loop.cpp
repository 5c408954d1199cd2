#include "passes/loop.h"

#include <algorithm>

namespace pliant::passes {

using namespace ir;  // NOLINT(google-build-using-namespace)

namespace {

constexpr size_t kMaxInstructions = 128;
constexpr size_t kMaxMergedCursors = 16;  // more would not fit the address registers

/// From the loops, which skip dimensions of size 1, to the domain.
IndexMap loops_to_domain(const Assignment& assignment) {
  std::vector<int> coordinates(assignment.domain.size(), -1);
  int rank = 0;
  for (const int d : assignment.order) {
    if (assignment.domain[d] != 1) coordinates[d] = rank++;
  }
  return IndexMap::following(rank, coordinates);
}

/// Makes maps that visit the same elements look the same.
IndexMap normalized(IndexMap map, const Sizes& sizes) {
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 1) map.dims[d] = Affine::zero(map.rank);
  }
  return map;
}

}  // namespace

Indices indices_of(const Node& node, const std::vector<int>& dims, const Affine& layout) {
  Indices indices;
  const size_t first = node.operands.size() - dims.size();
  for (size_t k = 0; k < dims.size(); ++k)
    indices.emplace_back(node.operands[first + k], layout.strides[dims[k]]);
  return indices;
}

Loop::Loop(const Analysis& analysis, const Assignment& assignment)
    : analysis_(&analysis), first_(assignment) {
  for (const int d : assignment.order) {
    if (assignment.domain[d] != 1) extents_.push_back(assignment.domain[d]);
  }
  parallel_depth_ = extents_.size();
  assign(assignment);
}

bool Loop::can_absorb(const Loop& other) const {
  if (extents_ != other.extents_ || body_.size() + other.body_.size() > kMaxInstructions ||
      accesses_.size() + other.accesses_.size() > kMaxMergedCursors) {
    return false;
  }
  // A GPU's thread keeps its totals in registers, so they must all be over the same loops.
  if (device() == Device::Gpu && reduced_ && other.reduced_ && reduced_ != other.reduced_)
    return false;
  // Whatever it reads of this loop's results must be the element that is in a register just then.
  return std::ranges::all_of(other.accesses_, [&](const Access& access) {
    const ValueId buffer = access.cursor.buffer;
    const auto produces = [&](const Access& own) {
      return own.writes && own.cursor.buffer == buffer;
    };
    if (std::ranges::none_of(accesses_, produces)) return true;
    const auto held = computed_.find(buffer);
    return !access.writes && held != computed_.end() &&
           held->second.front().first == access.coordinates;
  });
}

void Loop::assign(const Assignment& assignment) {
  const Value& buffer = analysis_->graph[assignment.buffer];
  const IndexMap map = loops_to_domain(assignment);
  const int value =
      assignment.defines ? compute(assignment.source, map) : operand(assignment.source, map);
  Access access{{assignment.buffer, compose(assignment.address, map)}, std::nullopt, true};
  if (assignment.coordinates)
    access.coordinates = normalized(compose(*assignment.coordinates, map), buffer.sizes);
  if (assignment.defines) computed_[assignment.buffer].emplace_back(map, value);
  if (assignment.combine) {
    const std::vector<Expr>& strides = access.cursor.address.strides;
    parallel_depth_ =
        std::min<size_t>(parallel_depth_, std::ranges::find(strides, Expr(0)) - strides.begin());
    std::ranges::transform(strides, std::back_inserter(reduced_.emplace()),
                           [](Expr stride) { return stride == 0; });
  }
  std::vector<int> operands = offset(assignment.indices, map);
  operands.insert(operands.begin(), value);
  cursor({.code = assignment.combine ? Code::Accumulate : Code::Store,
          .dtype = buffer.dtype,
          .op = assignment.combine.value_or(PointOp::Copy),
          .operands = std::move(operands)},
         std::move(access));
}

int Loop::operand(ValueId id, const IndexMap& map) {
  return read(id, analysis_->graph[id].sizes.empty() ? IndexMap{.rank = map.rank} : map);
}

int Loop::read(ValueId id, IndexMap map) {
  const Value& value = analysis_->graph[id];
  map = normalized(std::move(map), value.sizes);
  for (const auto& [known, position] : computed_[id]) {
    if (known == map) return position;
  }
  int position = 0;
  if (analysis_->realization.is_realized[id] || analysis_->producer(id).is<Reshape>()) {
    const Placement& place = analysis_->places[id];
    position =
        cursor({Code::Load, value.dtype}, {{place.root, compose(place.layout, map)},
                                           place.root == id ? std::optional(map) : std::nullopt});
  } else {
    position = compute(id, map);
  }
  computed_[id].emplace_back(std::move(map), position);
  return position;
}

int Loop::compute(ValueId id, const IndexMap& map) {
  const Node& node = analysis_->producer(id);
  const DType dtype = analysis_->graph[id].dtype;
  if (const auto* view = node.as<View>()) return read(node.operands[0], compose(view->map, map));
  if (const auto* fill = node.as<Fill>()) return scalar(fill->value, dtype);
  if (const auto* iota = node.as<Iota>())
    return cursor({Code::Index, dtype}, {{kNoValue, compose(iota->index, map)}});
  if (node.is<Gather>()) return gather(node, map);
  std::vector<int> operands;
  operands.reserve(node.operands.size());
  for (const ValueId input : node.operands) operands.push_back(operand(input, map));
  return apply(node.as<Map>()->op, dtype, std::move(operands));
}

int Loop::gather(const Node& node, const IndexMap& map) {
  const Gather& op = *node.as<Gather>();
  const Placement& source = analysis_->places[node.operands[0]];
  return cursor(
      {.code = Code::Load,
       .dtype = analysis_->graph[node.results[0]].dtype,
       .operands = offset(indices_of(node, op.dims, source.layout), map)},
      {.cursor = {source.root, compose(source.layout, compose(op.map, map))}, .is_indexed = true});
}

std::vector<int> Loop::offset(const Indices& indices, const IndexMap& map) {
  std::vector<int> total;
  for (const auto& [index, stride] : indices) {
    int term = operand(index, map);
    if (stride != 1) term = apply(PointOp::Mul, DType::I64, {term, scalar(stride, DType::I64)});
    total = {total.empty() ? term : apply(PointOp::Add, DType::I64, {total[0], term})};
  }
  return total;
}

int Loop::scalar(Expr value, DType dtype) {
  const DType passed = value.type() == shape::Type::Float ? DType::F64 : DType::I64;
  body_.push_back(
      {.code = Code::Scalar, .dtype = passed, .slot = static_cast<int>(scalars_.size())});
  scalars_.push_back(value);
  return apply(PointOp::Cast, dtype, {static_cast<int>(body_.size() - 1)});
}

int Loop::apply(PointOp op, DType dtype, std::vector<int> operands) {
  if ((op == PointOp::Copy || op == PointOp::Cast) && body_[operands[0]].dtype == dtype)
    return operands[0];
  body_.push_back({.code = Code::Apply, .dtype = dtype, .op = op, .operands = std::move(operands)});
  return static_cast<int>(body_.size() - 1);
}

int Loop::cursor(kernel::Instruction instruction, Access access) {
  instruction.slot = static_cast<int>(accesses_.size());
  accesses_.push_back(std::move(access));
  body_.push_back(std::move(instruction));
  return static_cast<int>(body_.size() - 1);
}

LoopNest Loop::finish(const std::function<bool(ValueId)>& is_needed,
                      const std::function<Affine(const Access&)>& address) const {
  std::vector<bool> live(body_.size());
  for (size_t i = body_.size(); i-- > 0;) {
    if (body_[i].writes()) live[i] = is_needed(accesses_[body_[i].slot].cursor.buffer);
    if (!live[i]) continue;
    for (const int input : body_[i].operands) live[input] = true;
  }
  LoopNest nest{.extents = extents_};
  std::vector<int> moved(body_.size());
  for (size_t i = 0; i < body_.size(); ++i) {
    if (!live[i]) continue;
    moved[i] = static_cast<int>(nest.body.size());
    kernel::Instruction& step = nest.body.emplace_back(body_[i]);
    for (int& input : step.operands) input = moved[input];
    if (step.has_cursor()) {
      nest.cursors.push_back({accesses_[step.slot].cursor.buffer, address(accesses_[step.slot])});
      step.slot = static_cast<int>(nest.cursors.size() - 1);
    } else if (step.code == Code::Scalar) {
      nest.scalars.push_back(scalars_[step.slot]);
      step.slot = static_cast<int>(nest.scalars.size() - 1);
    }
  }
  if (nest.cursors.size() > kernel::kMaxCursors)
    throw std::logic_error("a loop has too many cursors");
  return nest;
}

}  // namespace pliant::passes
