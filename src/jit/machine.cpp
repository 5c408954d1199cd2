#include "jit/machine.h"

#include <llvm/MC/MCSubtargetInfo.h>
#include <llvm/MC/TargetRegistry.h>

namespace pliant::jit {

std::unique_ptr<llvm::TargetMachine> make_machine(const std::string& triple, llvm::StringRef cpu,
                                                  llvm::StringRef features) {
  std::string error;
  const llvm::Target* backend = llvm::TargetRegistry::lookupTarget(triple, error);
  if (backend == nullptr) throw std::runtime_error("LLVM: " + error);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;  // eager rounds after every operation
  return std::unique_ptr<llvm::TargetMachine>(
      backend->createTargetMachine(triple, cpu, features, options, llvm::Reloc::PIC_,
                                   llvm::CodeModel::Small, llvm::CodeGenOptLevel::Less, true));
}

Target target_of(const llvm::TargetMachine& machine) {
  if (!machine.getTargetTriple().isX86()) return {.has_fma = true, .vector_registers = 32};
  const auto has = [&](const char* features) {
    return machine.getMCSubtargetInfo()->checkFeatures(features);
  };
  if (has("+avx512f") && has("+avx512bw") && has("+avx512dq")) {
    // The processors that have AMX take longer over a pair than over two products of floats.
    return {512,
            'e',
            true,
            32,
            false,
            true,
            has("+avx512bf16") && !has("+amx-bf16"),
            has("+avx512vnni")};
  }
  if (has("+avx2")) return {256, 'd', has("+fma"), 16, false, true, false, has("+avxvnni")};
  return {128, 'b', has("+fma"), 16, false, true};
}

}  // namespace pliant::jit
