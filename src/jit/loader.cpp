#include "jit/loader.h"

#include <llvm/ExecutionEngine/JITLink/JITLink.h>
#include <llvm/Support/Memory.h>
#include <llvm/Support/Process.h>

#include "jit/vector_ops.h"

namespace pliant::jit {
namespace {

namespace jitlink = llvm::jitlink;
using llvm::sys::Memory;

/// One linked object, which owns its pages.
struct LoadedCode final : Code {
  LoadedCode() = default;
  LoadedCode(const LoadedCode&) = delete;
  LoadedCode& operator=(const LoadedCode&) = delete;
  ~LoadedCode() override {
    if (pages) llvm::consumeError(memory.deallocate(std::move(pages)));
  }

  jitlink::InProcessMemoryManager memory{llvm::sys::Process::getPageSizeEstimate()};
  jitlink::JITLinkMemoryManager::FinalizedAlloc pages;
};

/// Answers each of the linker's questions at once, so a link is over when `jitlink::link` returns.
class Link final : public jitlink::JITLinkContext {
 public:
  Link(LoadedCode& code, llvm::StringRef entry, std::string& failure)
      : JITLinkContext(nullptr), code_(code), entry_(entry), failure_(failure) {}

  jitlink::JITLinkMemoryManager& getMemoryManager() override { return code_.memory; }

  void lookup(const LookupMap& symbols,
              std::unique_ptr<jitlink::JITLinkAsyncLookupContinuation> then) override {
    jitlink::AsyncLookupResult found;
    for (const auto& [name, flags] : symbols) {
      void* address = find_maths_symbol(name.str());
      if (address == nullptr) return then->run(llvm::createStringError("no library has " + name));
      found[name] = {llvm::orc::ExecutorAddr::fromPtr(address), llvm::JITSymbolFlags::Exported};
    }
    then->run(std::move(found));
  }

  llvm::Error notifyResolved(jitlink::LinkGraph& graph) override {
    for (const jitlink::Symbol* symbol : graph.defined_symbols()) {
      if (!symbol->hasName() || symbol->getName() != entry_) continue;
      code_.function = symbol->getAddress().toPtr<kernel::Function>();
      return llvm::Error::success();
    }
    return llvm::createStringError("it does not define " + entry_);
  }

  void notifyFinalized(jitlink::JITLinkMemoryManager::FinalizedAlloc pages) override {
    code_.pages = std::move(pages);
  }
  void notifyFailed(llvm::Error error) override { failure_ = llvm::toString(std::move(error)); }

 private:
  LoadedCode& code_;
  llvm::StringRef entry_;
  std::string& failure_;
};

/// Takes a page through the steps that a link takes.
std::error_code try_executable_page() {
  std::error_code error;
  const llvm::sys::OwningMemoryBlock page(
      Memory::allocateMappedMemory(1, nullptr, Memory::MF_READ | Memory::MF_WRITE, error));
  if (error) return error;
  return Memory::protectMappedMemory(page.getMemoryBlock(), Memory::MF_READ | Memory::MF_EXEC);
}

}  // namespace

void require_loading() {
  if (const std::error_code error = try_executable_page())
    throw std::runtime_error("this process cannot make memory executable: " + error.message());
}

std::shared_ptr<const Code> load(std::string_view object, std::string_view entry) {
  auto code = std::make_shared<LoadedCode>();
  std::string failure;
  if (auto graph = jitlink::createLinkGraphFromObject({object, entry})) {
    jitlink::link(std::move(*graph), std::make_unique<Link>(*code, entry, failure));
  } else {
    failure = llvm::toString(graph.takeError());
  }
  if (!code->pages) throw std::runtime_error("a kernel cannot be linked: " + failure);
  return code;
}

}  // namespace pliant::jit
