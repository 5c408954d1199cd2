#include "jit/codegen.h"

#include <llvm/Config/llvm-config.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Support/FormatVariadic.h>

#include "jit/cache.h"
#include "jit/jit.h"

namespace pliant::jit {
namespace {

std::atomic<int64_t> count = 0;

/// All that decides what code a module becomes, besides the module.
std::string settings_of(const llvm::TargetMachine& machine) {
  const llvm::TargetOptions& options = machine.Options;
  return llvm::formatv(
      "LLVM {0} {1} {2} {3}\ncode model {4}, relocation {5}, level {6}, fusion {7}, "
      "unsafe maths {8}{9}{10}{11}{12}\n",
      LLVM_VERSION_STRING, machine.getTargetTriple().str(), machine.getTargetCPU(),
      machine.getTargetFeatureString(), static_cast<int>(machine.getCodeModel()),
      static_cast<int>(machine.getRelocationModel()), static_cast<int>(machine.getOptLevel()),
      static_cast<int>(options.AllowFPOpFusion), +options.UnsafeFPMath, +options.NoInfsFPMath,
      +options.NoNaNsFPMath, +options.NoSignedZerosFPMath, +options.ApproxFuncFPMath);
}

std::string run_passes(llvm::TargetMachine& machine, llvm::Module& module,
                       llvm::CodeGenFileType type) {
  std::string problems;
  llvm::raw_string_ostream complaints(problems);
  if (llvm::verifyModule(module, &complaints))
    throw std::logic_error("a malformed kernel: " + problems);
  ++count;
  llvm::SmallString<0> code;
  llvm::raw_svector_ostream stream(code);
  llvm::legacy::PassManager passes;
  if (machine.addPassesToEmitFile(passes, stream, nullptr, type))
    throw std::runtime_error("LLVM cannot generate code for " + module.getTargetTriple());
  passes.run(module);
  return std::string(code);
}

}  // namespace

std::unique_ptr<llvm::Module> new_module(llvm::LLVMContext& context,
                                         const llvm::TargetMachine& machine) {
  auto module = std::make_unique<llvm::Module>("kernel", context);
  module->setDataLayout(machine.createDataLayout());
  module->setTargetTriple(machine.getTargetTriple().str());
  return module;
}

std::string generate_code(llvm::TargetMachine& machine, llvm::Module& module,
                          llvm::CodeGenFileType type, kernel::Costs* costs) {
  const std::optional<DiskCache> cache = DiskCache::from_environment();
  if (!cache) return run_passes(machine, module, type);
  // The settings and the IR are the key, so no change to pliant can make an entry stale.
  std::string key = settings_of(machine);
  llvm::raw_string_ostream(key) << module;
  if (std::optional<std::string> code = cache->load(key)) {
    if (costs != nullptr) ++costs->cache_hits;
    return std::move(*code);
  }
  std::string code = run_passes(machine, module, type);
  cache->store(key, code);
  return code;
}

int64_t compiled_count() { return count; }

}  // namespace pliant::jit
