#include "jit/jit.h"

#include <llvm/MC/MCSubtargetInfo.h>
#include <llvm/MC/TargetRegistry.h>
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
      target_ = {512, 0, target_.has_fma, 32, false, false, true, true};
    // A child of fork must not inherit the lock from a thread that it does not have.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static Target describe(const llvm::TargetMachine& machine) {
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

const kernel::Costs& tile_costs() { return Compiler::tile_costs; }

}  // namespace pliant::jit
