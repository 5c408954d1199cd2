#include "jit/jit.h"

#include <llvm/Config/llvm-config.h>
#include <llvm/ExecutionEngine/Orc/CompileUtils.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/MCSubtargetInfo.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/FormatVariadic.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>
#include <llvm/TargetParser/SubtargetFeature.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <unordered_map>

#include "ir/dump.h"
#include "jit/cache.h"
#include "jit/emit.h"
#include "jit/emit_tile.h"

namespace pliant::jit {
namespace {

constexpr const char* kEntryName = "pliant_kernel";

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

  static inline std::atomic<int64_t> count = 0;
  static inline kernel::Costs tile_costs;

 private:
  Compiler() {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
    const std::string triple = llvm::sys::getProcessTriple();
    std::string error;
    const llvm::Target* backend = llvm::TargetRegistry::lookupTarget(triple, error);
    if (backend == nullptr) throw std::runtime_error("LLVM: " + error);

    // Tests name an older processor here, to run the code that it would get.
    const char* chosen = std::getenv("_PLIANT_TEST_CPU");  // NOLINT(concurrency-mt-unsafe)
    llvm::SubtargetFeatures features;
    if (chosen == nullptr) {
      for (const auto& feature : llvm::sys::getHostCPUFeatures())
        features.AddFeature(feature.first(), feature.second);
    }
    llvm::TargetOptions options;
    options.AllowFPOpFusion = llvm::FPOpFusion::Strict;  // eager rounds after every operation
    machine_.reset(backend->createTargetMachine(
        triple, chosen != nullptr ? chosen : llvm::sys::getHostCPUName(), features.getString(),
        options, llvm::Reloc::PIC_, llvm::CodeModel::Small, llvm::CodeGenOptLevel::Less, true));
    target_ = describe(*machine_);
    // Tests ask here for the vectors and tiles of AVX-512, which LLVM splits to fit this processor.
    if (std::getenv("_PLIANT_TEST_WIDE") != nullptr)  // NOLINT(concurrency-mt-unsafe)
      target_ = {512, 0, target_.has_fma, 32};
    // A child of fork must not inherit the lock from a thread that it does not have.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static Target describe(const llvm::TargetMachine& machine) {
    if (!machine.getTargetTriple().isX86()) return {.has_fma = true, .vector_registers = 32};
    const auto has = [&](const char* features) {
      return machine.getMCSubtargetInfo()->checkFeatures(features);
    };
    if (has("+avx512f") && has("+avx512bw") && has("+avx512dq")) return {512, 'e', true, 32};
    if (has("+avx2")) return {256, 'd', has("+fma")};
    return {128, 'b', has("+fma")};
  }

  std::shared_ptr<const Code> generate(kernel::Costs* costs, const auto&... description) {
    require_loading();  // first, so that a call which must fall back does so cheaply
    const auto start = std::chrono::steady_clock::now();
    llvm::LLVMContext context;
    context.setDiscardValueNames(true);
    llvm::Module module("kernel", context);
    module.setDataLayout(machine_->createDataLayout());
    module.setTargetTriple(machine_->getTargetTriple().str());
    emit(module, kEntryName, description..., target_);
    ir::dump("LLVM", [&] {
      std::string text;
      llvm::raw_string_ostream(text) << *module.getFunction(kEntryName);
      return text;
    });
    // The settings and the IR are the key, so no change to pliant can make an entry stale.
    std::string key = settings_of(*machine_);
    const std::optional<DiskCache> cache = DiskCache::from_environment();
    if (cache) llvm::raw_string_ostream(key) << module;
    std::optional<std::string> object = cache ? cache->load(key) : std::nullopt;
    if (object && costs != nullptr) ++costs->cache_hits;
    if (!object) {
      object = machine_code(module);
      if (cache) cache->store(key, *object);
    }

    std::shared_ptr<const Code> code = load(*object, kEntryName);
    if (costs != nullptr)
      costs->seconds +=
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return code;
  }

  std::string machine_code(llvm::Module& module) {
    std::string problems;
    llvm::raw_string_ostream stream(problems);
    if (llvm::verifyModule(module, &stream))
      throw std::logic_error("a malformed kernel: " + problems);
    ++count;
    auto object = llvm::orc::SimpleCompiler(*machine_)(module);
    if (!object) throw std::runtime_error("LLVM: " + llvm::toString(object.takeError()));
    return (*object)->getBuffer().str();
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
  return {static_cast<int>(target.vector_bits), target.vector_registers, target.has_fma};
}

const kernel::Costs& tile_costs() { return Compiler::tile_costs; }

int64_t compiled_count() { return Compiler::count; }

}  // namespace pliant::jit
