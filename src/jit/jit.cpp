#include "jit/jit.h"

#include <llvm/Config/llvm-config.h>
#include <llvm/Support/FormatVariadic.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/TargetParser/SubtargetFeature.h>
#include <pthread.h>

#include <chrono>
#include <map>
#include <mutex>
#include <unordered_map>

#include "ir/dump.h"
#include "jit/codegen.h"
#include "jit/emit.h"
#include "jit/emit_tile.h"
#include "jit/machine.h"

namespace pliant::jit {
namespace {

constexpr const char* kEntryName = "pliant_kernel";

class Compiler {
 public:
  static Compiler& instance() {
    static auto* const compiler = new Compiler;  // never destroyed: other threads may outlive exit
    return *compiler;
  }

  std::shared_ptr<const Code> compile(const kernel::Body& body, kernel::Variant variant,
                                      kernel::Costs* costs) {
    const std::string key = kernel::to_string(body) + std::to_string(variant.bits());
    const std::lock_guard lock(mutex_);
    if (auto code = loaded_[key].lock()) return code;
    std::shared_ptr<const Code> code = generate(costs, body, variant);
    loaded_[key] = code;
    if (loaded_.size() % 64 == 0)
      std::erase_if(loaded_, [](const auto& entry) { return entry.second.expired(); });
    return code;
  }

  kernel::TileFunction compile(const kernel::Tile& tile) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<const Code>& code = tiles_[tile];
    if (code == nullptr) code = generate(&tile_costs, tile);
    return reinterpret_cast<kernel::TileFunction>(reinterpret_cast<void*>(code->function));
  }

  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] const llvm::TargetMachine& machine() const { return *machine_; }

  static inline kernel::Costs tile_costs;

 private:
  Compiler() {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
    // Tests name an older processor here, to run the code that it would get.
    const char* chosen = std::getenv("_PLIANT_TEST_CPU");  // NOLINT(concurrency-mt-unsafe)
    llvm::SubtargetFeatures features;
    if (chosen == nullptr) {
      for (const auto& feature : llvm::sys::getHostCPUFeatures())
        features.AddFeature(feature.first(), feature.second);
    }
    machine_ = make_machine(llvm::sys::getProcessTriple(),
                            chosen != nullptr ? chosen : llvm::sys::getHostCPUName(),
                            features.getString());
    target_ = target_of(*machine_);
    // Tests ask here for the vectors and tiles of AVX-512, which LLVM splits to fit this processor.
    if (std::getenv("_PLIANT_TEST_WIDE") != nullptr)  // NOLINT(concurrency-mt-unsafe)
      target_ = {512, 0, target_.has_fma, 32, false, false, true, true};
    // A child of fork must not inherit the lock from a thread that it does not have.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  std::shared_ptr<const Code> generate(kernel::Costs* costs, const auto&... description) {
    require_loading();  // first, so that a call which must fall back does so cheaply
    const auto start = std::chrono::steady_clock::now();
    llvm::LLVMContext context;
    context.setDiscardValueNames(true);
    const std::unique_ptr<llvm::Module> module = new_module(context, *machine_);
    emit(*module, kEntryName, description..., target_);
    ir::dump("LLVM", [&] {
      std::string text;
      llvm::raw_string_ostream(text) << *module->getFunction(kEntryName);
      return text;
    });
    std::shared_ptr<const Code> code = load(
        generate_code(*machine_, *module, llvm::CodeGenFileType::ObjectFile, costs), kEntryName);
    if (costs != nullptr)
      costs->seconds +=
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return code;
  }

  std::mutex mutex_;
  std::unique_ptr<llvm::TargetMachine> machine_;
  Target target_;
  std::unordered_map<std::string, std::weak_ptr<const Code>> loaded_;
  std::map<kernel::Tile, std::shared_ptr<const Code>> tiles_;
};

}  // namespace

std::shared_ptr<const Code> compile(const kernel::Body& body, kernel::Variant variant,
                                    kernel::Costs* costs) {
  return Compiler::instance().compile(body, variant, costs);
}

kernel::TileFunction compile(const kernel::Tile& tile) {
  return Compiler::instance().compile(tile);
}

kernel::Registers registers() {
  const Target& target = Compiler::instance().target();
  return {static_cast<int>(target.vector_bits), target.vector_registers, target.has_fma,
          target.has_bf16_pairs, target.has_int8_quads};
}

std::string describe_target() {
  const Compiler& compiler = Compiler::instance();
  const Target& target = compiler.target();
  return llvm::formatv("{0} ({1}): {2} vectors of {3} bits{4}{5}{6}, by LLVM {7}",
                       compiler.machine().getTargetCPU(),
                       compiler.machine().getTargetTriple().getArchName(), target.vector_registers,
                       target.vector_bits, target.has_fma ? ", FMA" : "",
                       target.has_bf16_pairs ? ", bfloat16 products" : "",
                       target.has_int8_quads ? ", VNNI" : "", LLVM_VERSION_STRING);
}

const kernel::Costs& tile_costs() { return Compiler::tile_costs; }

}  // namespace pliant::jit
