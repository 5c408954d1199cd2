#pragma once

#include <map>

#include "passes/partition.h"
#include "runtime/plan.h"

namespace pliant::runtime {

/// The backward of a trace. It has a plan for each pattern of present tangents and wanted
/// gradients.
class Backward {
 public:
  Backward(passes::Partition parts, std::vector<ir::Expr> forward_symbols, CompileOptions options);

  /// A gradient that is not wanted, or that no tangent reaches, is undefined.
  [[nodiscard]] Tensors run(Tensors tangents, const Tensors& saved, at::IntArrayRef symbols,
                            const std::vector<bool>& wanted) const;
  /// The plan for all tangents and all gradients.
  [[nodiscard]] const Plan& whole() const { return whole_->plan; }

 private:
  struct Variant {
    std::vector<bool> yields;
    Plan plan;
  };
  const Variant& variant(const std::vector<bool>& present, const std::vector<bool>& wanted) const;

  passes::Partition parts_;
  Plan::Interface interface_;
  CompileOptions options_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<std::vector<bool>, std::vector<bool>>, std::unique_ptr<Variant>>
      variants_;
  const Variant* whole_;
};

/// Makes `outputs` the results of one autograd node that runs `backward` and leads to `inputs`.
void attach_backward(std::shared_ptr<const Backward> backward, const Tensors& inputs,
                     const Tensors& outputs, const Tensors& saved, std::vector<int64_t> symbols);

}  // namespace pliant::runtime
