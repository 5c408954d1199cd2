#include "jit/ptx.h"

#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/TargetSelect.h>

#include <mutex>

#include "ir/dump.h"
#include "jit/codegen.h"
#include "jit/emit_grid.h"
#include "jit/libclc.h"

namespace pliant::jit {
namespace {

llvm::TargetMachine* make_gpu_machine() {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
  constexpr const char* kTriple = "nvptx64-nvidia-cuda";
  std::string error;
  const llvm::Target* target = llvm::TargetRegistry::lookupTarget(kTriple, error);
  if (target == nullptr) throw std::runtime_error("LLVM: " + error);
  llvm::TargetOptions options;
  options.AllowFPOpFusion = llvm::FPOpFusion::Strict;  // eager rounds after every operation
  return target->createTargetMachine(kTriple, "sm_80", "+ptx70", options, {}, {},
                                     llvm::CodeGenOptLevel::Less);
}

}  // namespace

std::string compile_to_ptx(const kernel::Grid& grid, const std::string& name,
                           kernel::Costs* costs) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  static llvm::TargetMachine* const machine = make_gpu_machine();  // other threads may outlive exit
  llvm::LLVMContext context;
  const std::unique_ptr<llvm::Module> module = new_module(context, *machine);
  emit(*module, name, grid);
  link_libclc(*module);
  std::string text = generate_code(*machine, *module, llvm::CodeGenFileType::AssemblyFile, costs);
  ir::dump("PTX", [&] { return text; });
  return text;
}

}  // namespace pliant::jit
