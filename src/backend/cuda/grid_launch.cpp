#include "backend/cuda/grid_launch.h"

#include <bit>

#include "aten/keys.h"
#include "aten/tensors.h"

namespace pliant::cuda {
namespace {

using kernel::Grid;
using kernel::Instruction;
using kernel::Stride;
using Cursor = plan::Launch::Cursor;
using Code = Instruction::Code;

// Bounds of the hardware.
constexpr int kMostArguments = 4096 / 8;
constexpr int64_t kMostScratch = (48 << 10) - Grid::kExchangeBytes;
constexpr int kLogWarp = 5;
// No GPU has run these yet, so they are guesses.
constexpr int64_t kItemsPerThread = 4;
constexpr int64_t kItemsPerSplitThread = 16;
constexpr int64_t kBlocksToFillProcessor = 4;
constexpr int64_t kMostBlocksPerProcessor = 32;
constexpr int64_t kLongRow = int64_t{32} * Grid::kThreads;  // items

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
int ceil_log2(int64_t n) { return n > 1 ? std::bit_width(static_cast<uint64_t>(n - 1)) : 0; }
int64_t blocks_for(int64_t rows, int log_team) {
  return ceil_div(rows, Grid::kThreads >> log_team);
}

int64_t value_of(Grid::Argument argument, std::span<const int64_t> arguments) {
  return argument >= 0 ? arguments[argument] : static_cast<int64_t>(argument == Grid::kOne);
}

int64_t product_of(std::span<const Grid::Argument> list, std::span<const int64_t> arguments) {
  int64_t product = 1;
  for (const Grid::Argument argument : list) product *= value_of(argument, arguments);
  return product;
}

/// Whether these arguments meet what the nest's vector loop takes for granted.
bool suits_vectors(const Grid& grid, const Grid::Nest& nest, std::span<const int64_t> arguments) {
  const auto value = [&](Grid::Argument argument) { return value_of(argument, arguments); };
  if (nest.extents.size() > 1 && value(nest.extents.back()) % nest.lanes != 0) return false;
  const size_t rows = grid.row_extents.size();
  return std::ranges::all_of(nest.body, [&](const Instruction& step) {
    if (!step.has_cursor() || nest.variant[step.slot] == Stride::Strided) return true;
    const auto& [start, is_scratch, strides] = nest.cursors[step.slot];
    const bool moves = nest.variant[step.slot] == Stride::Unit;
    if (value(strides.back()) != (moves ? 1 : 0)) return false;
    if (!moves || step.code == Code::Index || step.index() >= 0) return true;
    int64_t bits = value(start);
    for (size_t d = is_scratch ? rows : 0; d + 1 < strides.size(); ++d) {
      if (value(d < rows ? grid.row_extents[d] : nest.extents[d - rows]) > 1)
        bits |= value(strides[d]) * bytes(step.dtype);
    }
    return bits % kernel::vector_alignment(step.dtype, nest.lanes) == 0;
  });
}

}  // namespace

at::Tensor allocate(c10::Device device, at::IntArrayRef sizes, const ir::Order& order,
                    at::ScalarType type) {
  const aten::BelowAutograd below;
  return at::empty_strided(sizes, aten::dense_strides(sizes, order),
                           at::dtype(type).device(device));
}

/// The second kernel of a reduction that several blocks have shared. Unlike atomics, it gives the
/// same total on every run.
struct GridLaunch::Combiner {
  enum : uint8_t { kZero, kOne, kRows, kSplits };

  Combiner(const Instruction& total, Grid::Argument target) : dtype(total.dtype), target(target) {
    step.shared = 1;
    step.rows_are_adjacent = true;
    step.zero = kZero;
    step.one = kOne;
    step.nests = {{.body = {{.code = Code::Load, .dtype = dtype, .slot = 0},
                            {Code::Accumulate, dtype, total.op, 1, {0}}},
                   .extents = {kRows, kSplits},
                   .cursors = {{.slot = 0, .offset = kZero, .strides = {kOne, kRows}},
                               {.slot = 1, .offset = kZero, .strides = {kOne, kZero}}}}};
  }

  ir::DType dtype;
  Grid::Argument target;
  plan::Launch step;
  std::once_flag once;
  std::unique_ptr<GridLaunch> launch;
};

std::unique_ptr<GridLaunch> GridLaunch::make(Gpu& gpu, const plan::Launch& step, Nests nests,
                                             const kernel::SharedCosts& costs) {
  std::unique_ptr<GridLaunch> launch(new GridLaunch(gpu, step, nests, costs));
  if (launch->grid_.arguments > kMostArguments) return nullptr;
  launch->function_ = gpu.load(launch->grid_, *costs);
  return launch;
}

GridLaunch::GridLaunch(Gpu& gpu, const plan::Launch& step, Nests nests, kernel::SharedCosts costs)
    : gpu_(gpu), step_(step), costs_(std::move(costs)), is_whole_(nests.size() > 1) {
  const bool has_rows = is_whole_ || std::ranges::any_of(nests[0].body, &Instruction::reduces);
  const size_t row_loops = has_rows ? step.shared : 0;
  grid_.rows_are_adjacent = step.rows_are_adjacent;
  grid_.row_extents = arguments_for(std::span(nests[0].extents).first(row_loops));
  for (const plan::Launch::LoopNest& nest : nests) describe(nest, row_loops);
}

GridLaunch::~GridLaunch() = default;

Grid::Argument GridLaunch::argument_for(plan::Register reg) {
  if (reg == step_.zero || reg == step_.one) return reg == step_.one ? Grid::kOne : Grid::kZero;
  for (const Source& source : sources_) {
    if (source.cursor == nullptr && source.reg == reg) return source.argument;
  }
  return sources_.emplace_back(Source{grid_.arguments++, reg}).argument;
}

std::vector<Grid::Argument> GridLaunch::arguments_for(std::span<const plan::Register> list) {
  std::vector<Grid::Argument> arguments;
  for (const plan::Register reg : list) arguments.push_back(argument_for(reg));
  return arguments;
}

Grid::Cursor GridLaunch::describe(const Cursor& cursor, const Instruction& user) {
  Grid::Cursor described{.is_scratch = is_whole_ && cursor.scratch != plan::kNone};
  const auto is_same = [&](const Source& source) {
    return source.cursor != nullptr && source.cursor->slot == cursor.slot &&
           source.cursor->scratch == cursor.scratch && source.reg == cursor.offset;
  };
  if (user.code == Code::Index) {
    described.start = argument_for(cursor.offset);
  } else if (const auto it = std::ranges::find_if(sources_, is_same); it != sources_.end()) {
    described.start = it->argument;
  } else {
    described.start = grid_.arguments++;
    sources_.push_back({described.start, cursor.offset, &cursor, bytes(user.dtype)});
  }
  for (size_t d = 0; d < cursor.strides.size(); ++d) {
    const bool is_unused = described.is_scratch && d < step_.shared;
    described.strides.push_back(is_unused ? Grid::kZero : argument_for(cursor.strides[d]));
  }
  return described;
}

void GridLaunch::describe(const plan::Launch::LoopNest& from, size_t row_loops) {
  Grid::Nest nest{.body = from.body,
                  .extents = arguments_for(std::span(from.extents).subspan(row_loops)),
                  .elements = grid_.arguments++,
                  .scalars = arguments_for(from.scalars)};
  if (!nest.extents.empty() && !grid_.rows_are_adjacent) nest.lanes = kernel::lanes_for(nest.body);
  if (nest.lanes > 1) {
    nest.vectors = grid_.arguments++;
    nest.variant = from.expected;
  }
  for (const Instruction& user : nest.body) {
    if (!user.has_cursor()) continue;
    const Grid::Cursor& cursor = nest.cursors.emplace_back(describe(from.cursors[user.slot], user));
    if (user.reduces() && !is_whole_)
      combiners_.push_back(std::make_unique<Combiner>(user, cursor.start));
  }
  grid_.nests.push_back(std::move(nest));
}

int GridLaunch::choose_team(int64_t rows, int64_t items, int64_t row_bytes) const {
  if (grid_.row_extents.empty()) return Grid::kLogThreads;
  // Where rows are adjacent, a warp should read across them.
  const int most =
      Grid::kLogThreads - (grid_.rows_are_adjacent ? std::min(kLogWarp, ceil_log2(rows)) : 0);
  int log_team = std::min(most, ceil_log2(ceil_div(items, kItemsPerThread)));
  const auto should_grow = [&] {
    return (Grid::kThreads >> log_team) * row_bytes > kMostScratch ||
           (log_team < ceil_log2(items) && blocks_for(rows, log_team) < gpu_.processors());
  };
  while (log_team < most && should_grow()) ++log_team;
  return log_team;
}

bool GridLaunch::run(const int64_t* r, Addresses address_of) const {
  Dims scratch_at = {0};
  for (size_t i = 0; is_whole_ && i < step_.scratch.size(); ++i) {
    const int64_t size = r[step_.scratch[i].row_elements] * bytes(step_.scratch[i].dtype);
    scratch_at.push_back(scratch_at.back() +
                         ceil_div(size, Grid::kWidestAccess) * Grid::kWidestAccess);
  }
  const int64_t row_bytes = scratch_at.back();
  if (row_bytes > kMostScratch) return false;

  Arguments arguments(grid_.arguments);
  for (const auto& [argument, reg, cursor, bytes] : sources_) {
    if (cursor == nullptr) {
      arguments[argument] = r[reg];
    } else {
      const bool is_scratch = is_whole_ && cursor->scratch != plan::kNone;
      arguments[argument] =
          (is_scratch ? scratch_at[cursor->scratch] : address_of(*cursor)) + r[reg] * bytes;
    }
  }
  const int64_t rows = product_of(grid_.row_extents, arguments);
  int64_t items = 0;
  for (const Grid::Nest& nest : grid_.nests) {
    const int64_t elements = arguments[nest.elements] = product_of(nest.extents, arguments);
    const bool has_vectors = nest.lanes > 1 && suits_vectors(grid_, nest, arguments);
    if (has_vectors) arguments[nest.vectors] = elements / nest.lanes;
    items = std::max(items, has_vectors ? ceil_div(elements, nest.lanes) : elements);
  }
  // A reduction over nothing still has its total to store.
  if (rows == 0 || (items == 0 && !is_whole_ && combiners_.empty())) return true;

  const int log_team = choose_team(rows, items, row_bytes);
  arguments[Grid::kRows] = rows;
  arguments[Grid::kLogTeam] = log_team;
  arguments[Grid::kRowBytes] = row_bytes;
  Gpu::Shape shape{blocks_for(rows, log_team), 1, (Grid::kThreads >> log_team) * row_bytes};
  if (is_whole_) {
    if (items > kLongRow && shape.x < gpu_.processors()) return false;
  } else if (combiners_.empty()) {
    shape.y =
        std::min(ceil_div(items, Grid::kThreads), kMostBlocksPerProcessor * gpu_.processors());
  } else if (may_split_) {
    shape.y = std::max<int64_t>(1, std::min(kBlocksToFillProcessor * gpu_.processors() / shape.x,
                                            (items >> log_team) / kItemsPerSplitThread));
  }
  if (shape.y > 1 && !combiners_.empty()) {
    launch_split(shape, arguments);
  } else {
    gpu_.launch(function_, shape, arguments);
  }
  return true;
}

void GridLaunch::launch_split(Gpu::Shape shape, Arguments& arguments) const {
  const int64_t rows = arguments[Grid::kRows];
  Tensors partials;
  Dims targets;
  for (const auto& combiner : combiners_) {
    std::call_once(combiner->once, [&] {
      combiner->launch = make(gpu_, combiner->step, combiner->step.nests, costs_);
      combiner->launch->may_split_ = false;
    });
    partials.push_back(
        allocate(gpu_.device(), {shape.y * rows}, {0}, aten::to_torch(combiner->dtype)));
    targets.push_back(std::exchange(arguments[combiner->target],
                                    reinterpret_cast<intptr_t>(partials.back().const_data_ptr())));
  }
  gpu_.launch(function_, shape, arguments);
  const std::array<int64_t, 4> registers = {0, 1, rows, shape.y};
  for (size_t i = 0; i < combiners_.size(); ++i) {
    combiners_[i]->launch->run(registers.data(), [&](const Cursor& cursor) {
      return cursor.slot == 0 ? arguments[combiners_[i]->target] : targets[i];
    });
  }
}

}  // namespace pliant::cuda
