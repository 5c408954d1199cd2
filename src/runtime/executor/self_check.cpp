#include "runtime/executor/self_check.h"

#include <map>

#include "aten/operators.h"
#include "runtime/autograd/answers.h"
#include "runtime/executor/compile.h"

namespace pliant::runtime {
namespace {

using namespace ir;  // NOLINT(google-build-using-namespace)

// Rows that take several warps, and end in part of a vector.
constexpr int64_t kRows = 37;
constexpr int64_t kColumns = 1028;

/// A softmax, a sum over columns and a scatter. Between them they have vectors, shuffles, barriers,
/// shared memory and atomics.
Graph trial_graph() {
  Graph graph;
  const Sizes sizes = {kRows, kColumns};
  const auto input = [&](int index, DType dtype) {
    const ValueId id = graph.add(Input{index}, {}, dtype, sizes);
    graph.values[id].declared = sizes;
    graph.values[id].device = Device::Gpu;
    return id;
  };
  const ValueId x = input(0, DType::F32);
  const ValueId indices = input(1, DType::I64);
  const ValueId weights = graph.add(Map{PointOp::Exp}, {x}, DType::F32, sizes);
  const ValueId totals = graph.add(Reduce{PointOp::Add, {1}}, {weights}, DType::F32, {kRows, 1});
  const ValueId spread =
      graph.add(View{broadcast_map({kRows, 1}, sizes)}, {totals}, DType::F32, sizes);
  graph.outputs = {graph.add(Map{PointOp::Div}, {weights, spread}, DType::F32, sizes),
                   graph.add(Reduce{PointOp::Max, {0}}, {x}, DType::F32, {1, kColumns}),
                   graph.add(Scatter{PointOp::Add, IndexMap::following(2, {-1, 1}), {0}},
                             {x, x, indices}, DType::F32, sizes)};
  return graph;
}

/// What ATen gives comes from the CPU, where it costs no start of a library.
void compare_with_aten(const backend::Backend& gpu) {
  const transaction::OutsideCall outside;
  const DefaultState state;
  const at::Tensor places = at::arange(kRows * kColumns, at::kLong).view({kRows, kColumns});
  const at::Tensor x = places.to(at::kFloat).sin() + 2;
  const at::Tensor indices = places * places % kRows;
  const Tensors wanted = {x.softmax(1), x.amax(0, true), x.scatter_add(0, indices, x)};

  backend::Backends backends;
  backends.gpu = &gpu;
  const CompiledGraph compiled(trial_graph(), {}, backends, {});
  const Tensors inputs = {x.to(gpu.device()), indices.to(gpu.device())};
  Frame frame;
  std::optional<Miss> miss = compiled.executor.enter(frame, std::array{&inputs[0], &inputs[1]}, {});
  if (!miss) miss = compiled.executor.run(frame, nullptr);
  if (miss && miss->error) std::rethrow_exception(miss->error);
  for (size_t i = 0; i < wanted.size(); ++i) {
    TORCH_CHECK(!miss && compiled.executor.output(frame, i).cpu().allclose(wanted[i], 1e-4),
                "a result differs from ATen's");
  }
}

}  // namespace

void require_sound_kernels(const backend::Backend& gpu) {
  static std::mutex mutex;
  static auto* const faults = new std::map<const backend::Backend*, std::string>;
  const std::lock_guard lock(mutex);
  if (!faults->contains(&gpu)) {
    try {
      gpu.require_usable();
      compare_with_aten(gpu);
      (*faults)[&gpu];
    } catch (const c10::OutOfMemoryError&) {
      throw;  // which says nothing of the next time
    } catch (const std::exception& error) {
      (*faults)[&gpu] = aten::summary_of(error);
    }
  }
  TORCH_CHECK((*faults)[&gpu].empty(), "pliant's kernels failed their trial on ", gpu.device(),
              ": ", (*faults)[&gpu]);
}

}  // namespace pliant::runtime
