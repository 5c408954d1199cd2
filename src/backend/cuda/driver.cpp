#include "backend/cuda/driver.h"

#include <ATen/DeviceAccelerator.h>
#include <dlfcn.h>

#include <chrono>
#include <map>

#include "aten/devices.h"
#include "jit/ptx.h"

namespace pliant::cuda {
namespace {

// From cuda.h.
constexpr int kOutOfMemory = 2;
constexpr int kProcessorCount = 16;
constexpr int kMajorCapability = 75;
constexpr int kErrorLog = 5;
constexpr int kErrorLogBytes = 6;

void* find_symbol(const char* name) {
  static void* const library = [] {
    const char* path = aten::test_driver() != nullptr ? aten::test_driver() : "libcuda.so.1";
    void* opened = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    TORCH_CHECK(opened != nullptr,
                "CUDA's driver cannot be opened: ", dlerror());  // NOLINT(concurrency-mt-unsafe)
    return opened;
  }();
  void* symbol = dlsym(library, name);
  TORCH_CHECK(symbol != nullptr, "CUDA's driver has no ", name);
  return symbol;
}

void check(int result, const char* function, const char* log = "") {
  if (result == 0) return;
  const auto describe = [&](const char* by) {
    const char* text = nullptr;
    const bool is_known =
        reinterpret_cast<int (*)(int, const char**)>(find_symbol(by))(result, &text) == 0;
    return is_known ? std::string(text) : c10::str("error ", result);
  };
  const std::string message = c10::str(function, " gave ", describe("cuGetErrorName"), ": ",
                                       describe("cuGetErrorString"), " ", log);
  TORCH_CHECK_WITH(OutOfMemoryError, result != kOutOfMemory, message);
  TORCH_CHECK(false, message);
}

/// A function of the driver.
template <class... Parameters>
struct Entry {
  const char* name;
  int (*function)(Parameters...) = reinterpret_cast<int (*)(Parameters...)>(find_symbol(name));

  void operator()(Parameters... arguments) const { check(function(arguments...), name); }
};

struct Driver {
  Entry<unsigned> init{"cuInit"};
  Entry<int*, int> get_device{"cuDeviceGet"};
  Entry<int*, int, int> get_attribute{"cuDeviceGetAttribute"};
  Entry<void**, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Entry<void**> get_context{"cuCtxGetCurrent"};
  Entry<void*> push_context{"cuCtxPushCurrent_v2"};
  Entry<void**> pop_context{"cuCtxPopCurrent_v2"};
  Entry<void**, const void*, unsigned, int*, void**> load_module{"cuModuleLoadDataEx"};
  Entry<void**, void*, const char*> get_function{"cuModuleGetFunction"};
  Entry<void*, int*> is_capturing{"cuStreamIsCapturing"};
  Entry<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
        void**>
      launch{"cuLaunchKernel"};
};

const Driver& driver() {
  static const Driver opened;
  return opened;
}

}  // namespace

Gpu& Gpu::of(c10::Device device) {
  static std::mutex mutex;
  static auto* const all =
      new std::map<int, std::unique_ptr<Gpu>>;  // other threads may outlive exit
  const std::lock_guard lock(mutex);
  std::unique_ptr<Gpu>& gpu = (*all)[device.index()];
  if (!gpu) gpu.reset(new Gpu(device));  // NOLINT(modernize-make-unique): it is private
  return *gpu;
}

Gpu::Gpu(c10::Device device) : device_(device) {
  constexpr int kLeastCapability = 8;
  int handle = 0;
  int capability = 0;
  driver().init(0);
  driver().get_device(&handle, device.index());
  driver().get_attribute(&capability, kMajorCapability, handle);
  TORCH_CHECK(capability >= kLeastCapability, device, " has compute capability ", capability,
              ", and pliant's kernels need ", kLeastCapability);
  driver().get_attribute(&processors_, kProcessorCount, handle);
  driver().retain_primary_context(&context_, handle);
}

void* Gpu::stream() const {
  return at::accelerator::getCurrentStream(device_.index()).native_handle();
}

// A thread that has made no call of CUDA's runtime has no context yet.
void Gpu::in_context(c10::function_ref<void()> action) const {
  void* current = nullptr;
  driver().get_context(&current);
  if (current == context_) return action();
  driver().push_context(context_);
  std::exception_ptr error;
  try {
    action();
  } catch (...) {
    error = std::current_exception();
  }
  driver().pop_context(&current);
  if (error) std::rethrow_exception(error);
}

Gpu::Function Gpu::load(const kernel::Grid& grid, kernel::Costs& costs) {
  constexpr const char* kName = "pliant_kernel";
  const std::string key = to_string(grid);
  const std::lock_guard lock(mutex_);
  if (const auto it = loaded_.find(key); it != loaded_.end()) return it->second;

  const auto start = std::chrono::steady_clock::now();
  const std::string text = jit::compile_to_ptx(grid, kName, &costs);
  Function function = nullptr;
  in_context([&] {
    std::array<char, 1024> log{};
    std::array options = {kErrorLog, kErrorLogBytes};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes a size in a pointer's place
    std::array<void*, 2> values = {log.data(), reinterpret_cast<void*>(log.size() - 1)};
    void* module = nullptr;
    const auto& [name, load_module] = driver().load_module;
    check(load_module(&module, text.c_str(), options.size(), options.data(), values.data()), name,
          log.data());
    driver().get_function(&function, module, kName);
  });
  costs.seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return loaded_[key] = function;
}

void Gpu::launch(Function function, Shape shape, std::span<int64_t> arguments) const {
  TORCH_CHECK(shape.x <= INT32_MAX, "pliant: a kernel has too many rows");
  c10::SmallVector<void*, 64> pointers;
  for (int64_t& argument : arguments) pointers.push_back(&argument);
  void* const on = stream();
  in_context([&] {
    driver().launch(function, shape.x, shape.y, 1, kernel::Grid::kThreads, 1, 1,
                    shape.scratch_bytes, on, pointers.data(), nullptr);
  });
}

bool Gpu::is_capturing() const {
  void* const on = stream();
  int status = 0;
  in_context([&] { driver().is_capturing(on, &status); });
  return status != 0;
}

}  // namespace pliant::cuda
