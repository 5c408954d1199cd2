#include "jit/libclc.h"

#include <llvm/ADT/StringSet.h>
#include <llvm/Bitcode/BitcodeReader.h>
#include <llvm/IR/Module.h>
#include <llvm/Linker/Linker.h>

#include <algorithm>

namespace pliant::jit {
namespace {

using llvm::Value;

alignas(4) constexpr unsigned char kBitcode[] = {
#include <libclc.inc>
};

/// The float64 sine reads the bits of pi 16 bytes at a time, and past their end.
void pad_bits_of_pi(llvm::Module& module) {
  constexpr size_t kStep = 16;
  llvm::GlobalVariable* table = module.getNamedGlobal("PIBITS_TBL");
  if (table == nullptr) return;
  std::string bytes =
      llvm::cast<llvm::ConstantDataArray>(table->getInitializer())->getRawDataValues().str();
  bytes.resize(llvm::alignTo(bytes.size() + kStep, kStep));
  llvm::Constant* contents = llvm::ConstantDataArray::getString(module.getContext(), bytes, false);
  auto* padded = new llvm::GlobalVariable(
      module, contents->getType(), true, table->getLinkage(), contents, "bits_of_pi", nullptr,
      llvm::GlobalValue::NotThreadLocal, table->getAddressSpace());
  padded->setAlignment(llvm::Align(kStep));
  table->replaceAllUsesWith(padded);
  table->eraseFromParent();
}

}  // namespace

// The tests hold every function to torch's, and these are the places where libclc 19 needs help.
Value* call_libclc(llvm::IRBuilder<>& b, const std::string& function,
                   llvm::ArrayRef<Value*> operands) {
  const auto is_one_of = [&](std::initializer_list<const char*> names) {
    return std::ranges::count(names, function) > 0;
  };
  Value* const x = operands[0];
  std::vector<Value*> arguments = operands;
  // In float32 these lose subnormal results, or digits.
  if (is_one_of({"exp2", "erfc", "fmod"})) {
    for (Value*& argument : arguments) argument = b.CreateFPExt(argument, b.getDoubleTy());
  }
  llvm::Type* type = arguments[0]->getType();
  // These lose the sign of a zero, or look up a NaN in a table.
  Value* stays = nullptr;
  if (type->isDoubleTy() && is_one_of({"sin", "tan", "atan", "expm1", "erf", "sinh", "cosh"})) {
    Value* zero = llvm::ConstantFP::get(type, 0);
    stays = function == "cosh" ? b.CreateFCmpUNO(x, x) : b.CreateFCmpUEQ(x, zero);
    arguments[0] = b.CreateSelect(stays, zero, x);
  }

  const std::string mangled = "_Z" + std::to_string(function.size()) + function +
                              std::string(arguments.size(), type->isFloatTy() ? 'f' : 'd');
  auto* signature = llvm::FunctionType::get(type, std::vector(arguments.size(), type), false);
  Value* result = b.CreateCall(
      b.GetInsertBlock()->getModule()->getOrInsertFunction(mangled, signature), arguments);
  return stays != nullptr ? b.CreateSelect(stays, x, result)
                          : b.CreateFPTrunc(result, x->getType());
}

void link_libclc(llvm::Module& module) {
  const auto is_missing = [](const llvm::Function& f) {
    return f.isDeclaration() && !f.isIntrinsic();
  };
  if (std::ranges::none_of(module, is_missing)) return;
  const llvm::StringRef bitcode(reinterpret_cast<const char*>(kBitcode), sizeof(kBitcode));
  std::unique_ptr<llvm::Module> library =
      llvm::cantFail(llvm::getLazyBitcodeModule({bitcode, "libclc"}, module.getContext()));
  library->setTargetTriple(module.getTargetTriple());
  library->setDataLayout(module.getDataLayout());
  const auto hide = [](llvm::Module& linked, const llvm::StringSet<>& names) {
    for (const llvm::StringRef name : names.keys())
      linked.getNamedValue(name)->setLinkage(llvm::GlobalValue::InternalLinkage);
  };
  if (llvm::Linker::linkModules(module, std::move(library), llvm::Linker::LinkOnlyNeeded, hide) ||
      std::ranges::any_of(module, is_missing))
    throw std::logic_error("a kernel calls a function that libclc lacks");
  pad_bits_of_pi(module);
}

}  // namespace pliant::jit
