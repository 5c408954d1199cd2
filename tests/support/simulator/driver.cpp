// A stand-in for CUDA's driver, which runs PTX in the interpreter. It refuses what the real one
// might let pass by luck. Handles are pointers and enumerations are ints, as in cuda.h.
#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "support/simulator/machine.h"
#include "support/simulator/ptx/fault.h"
#include "support/simulator/ptx/launch.h"
#include "support/simulator/ptx/parser.h"

namespace pliant::simulator {
namespace {

struct Error {
  int code;
  const char* name;
  const char* text;
};

constexpr Error kSuccess{0, "CUDA_SUCCESS", "no error"};
constexpr Error kInvalidValue{1, "CUDA_ERROR_INVALID_VALUE", "invalid argument"};
constexpr Error kOutOfMemory{2, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"};
constexpr Error kNotInitialized{3, "CUDA_ERROR_NOT_INITIALIZED", "initialization error"};
constexpr Error kInvalidDevice{101, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"};
constexpr Error kInvalidContext{201, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"};
constexpr Error kInvalidPtx{218, "CUDA_ERROR_INVALID_PTX", "a PTX JIT compilation failed"};
constexpr Error kInvalidHandle{400, "CUDA_ERROR_INVALID_HANDLE", "invalid resource handle"};
constexpr Error kNotFound{500, "CUDA_ERROR_NOT_FOUND", "named symbol not found"};
constexpr Error kIllegalAddress{700, "CUDA_ERROR_ILLEGAL_ADDRESS", "illegal memory access"};
constexpr Error kTimeout{702, "CUDA_ERROR_LAUNCH_TIMEOUT", "the launch timed out"};
constexpr Error kMisaligned{716, "CUDA_ERROR_MISALIGNED_ADDRESS", "misaligned address"};
constexpr Error kLaunchFailed{719, "CUDA_ERROR_LAUNCH_FAILED", "unspecified launch failure"};
constexpr Error kUnknown{999, "CUDA_ERROR_UNKNOWN", "unknown error"};

// Those without a constant come only from simulator_fail_next.
constexpr auto kErrors = std::to_array<Error>({
    kSuccess,
    kInvalidValue,
    kOutOfMemory,
    kNotInitialized,
    kInvalidDevice,
    kInvalidContext,
    kInvalidPtx,
    kInvalidHandle,
    kNotFound,
    kIllegalAddress,
    kTimeout,
    kMisaligned,
    kLaunchFailed,
    kUnknown,
    {4, "CUDA_ERROR_DEINITIALIZED", "driver shutting down"},
    {100, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {200, "CUDA_ERROR_INVALID_IMAGE", "device kernel image is invalid"},
    {209, "CUDA_ERROR_NO_BINARY_FOR_GPU", "no kernel image is available for the device"},
    {221, "CUDA_ERROR_JIT_COMPILER_NOT_FOUND", "PTX JIT compiler library not found"},
    {222, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "unsupported PTX version"},
    {223, "CUDA_ERROR_JIT_COMPILATION_DISABLED", "PTX JIT compilation was disabled"},
    {701, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "too many resources requested for launch"},
    {801, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
});

constexpr int kInfoLog = 3;  // each log's size is the next option
constexpr int kErrorLog = 5;

struct Refusal {
  int code;
  std::string detail;
};

struct Context {
  std::mutex running;
};

struct Module {
  const Context* context;
  std::vector<ptx::Kernel> kernels;
};

using Rewriter = const char* (*)(const char*);

struct Driver {
  std::atomic<bool> is_initialized;
  std::atomic<Rewriter> rewriter;
  std::atomic<uint64_t> seed;
  std::array<Context, kDevices> contexts;
  std::mutex mutex;  // for the rest
  std::set<const void*> retained;
  std::map<const void*, std::unique_ptr<Module>> modules;
  std::map<const void*, const Module*> functions;
  std::map<std::string, int, std::less<>> planted;
};

// Never destroyed, as other threads may call it while the process exits.
Driver& driver() {
  static auto* const instance = new Driver();
  return *instance;
}

thread_local std::vector<Context*> context_stack;
thread_local Refusal last_refusal;

void require(bool condition, const Error& error, const char* detail) {
  if (!condition) throw Refusal{error.code, detail};
}

const Error& error_for(ptx::Fault::Kind kind) {
  switch (kind) {
    case ptx::Fault::Kind::Text: return kInvalidPtx;
    case ptx::Fault::Kind::Address: return kIllegalAddress;
    case ptx::Fault::Kind::Alignment: return kMisaligned;
    case ptx::Fault::Kind::Runaway: return kTimeout;
    default: return kLaunchFailed;
  }
}

std::optional<int> take_planted(std::string_view function) {
  const std::scoped_lock lock(driver().mutex);
  const auto found = driver().planted.find(function);
  if (found == driver().planted.end()) return std::nullopt;
  return driver().planted.extract(found).mapped();
}

template <typename F>
int answer(std::string_view function, F body) {
  try {
    if (const auto code = take_planted(function)) throw Refusal{*code, ""};
    require(driver().is_initialized || function == "cuInit", kNotInitialized, "no cuInit yet");
    body();
    return kSuccess.code;
  } catch (const Refusal& refusal) {
    last_refusal = refusal;
  } catch (const ptx::Fault& fault) {
    last_refusal = {error_for(fault.kind).code, fault.what()};
  } catch (const std::bad_alloc&) {
    last_refusal = {kOutOfMemory.code, ""};
  }
  return last_refusal.code;
}

template <typename T>
T& output(T* pointer) {
  require(pointer != nullptr, kInvalidValue, "a null pointer for the result");
  return *pointer;
}

int checked_device(int device) {
  require(device >= 0 && device < kDevices, kInvalidDevice, "no such device");
  return device;
}

Context& current_context() {
  require(!context_stack.empty(), kInvalidContext, "the thread has no context");
  return *context_stack.back();
}

int current_device() { return static_cast<int>(&current_context() - driver().contexts.data()); }

void require_current(void* stream) {
  require(stream == current_stream(current_device()), kInvalidHandle,
          "not the current stream of the context's device");
}

/// Fills the log if there is one, and sets its size to the length of what it holds.
void write_log(int log, std::string_view text, unsigned count, const int* options, void** values) {
  const size_t buffer = std::find(options, options + count, log) - options;
  const size_t size = std::find(options, options + count, log + 1) - options;
  if (buffer == count || size == count) return;
  const auto room = static_cast<unsigned>(reinterpret_cast<uintptr_t>(values[size]));
  if (room == 0 || values[buffer] == nullptr) return;
  char* letters = static_cast<char*>(values[buffer]);
  const uintptr_t length = text.copy(letters, room - 1);
  letters[length] = '\0';
  values[size] = reinterpret_cast<void*>(length);  // NOLINT(performance-no-int-to-ptr)
}

const ptx::Kernel& find_kernel(void* function) {
  const std::scoped_lock lock(driver().mutex);
  const auto found = driver().functions.find(function);
  require(found != driver().functions.end(), kInvalidHandle, "no such function");
  require(found->second->context == &current_context(), kInvalidHandle,
          "the function belongs to another context");
  return *static_cast<const ptx::Kernel*>(function);
}

void require_limits(const ptx::Kernel& kernel, const ptx::Launch& launch) {
  const auto is_within = [](const ptx::Extent& extent, const ptx::Extent& most) {
    return std::ranges::equal(extent, most, [](uint32_t a, uint32_t b) { return a > 0 && a <= b; });
  };
  const ptx::Extent& block = launch.block;
  require(is_within(launch.grid, {INT32_MAX, 65535, 65535}), kInvalidValue,
          "the grid is empty or too large");
  require(is_within(block, {1024, 1024, 64}) &&
              uint64_t{block[0]} * block[1] * block[2] <= kernel.most_threads,
          kInvalidValue, "the block is empty or too large");
  require(kernel.required_block[0] == 0 || kernel.required_block == block, kInvalidValue,
          "the block differs from .reqntid");
  require(kernel.shared_bytes + launch.dynamic_bytes <= ptx::kMostSharedBytes, kInvalidValue,
          "shared memory takes over 48 KiB");
  for (size_t i = 0; i < kernel.parameters; ++i) {
    require(launch.parameters != nullptr && launch.parameters[i] != nullptr, kInvalidValue,
            "a parameter is missing");
  }
}

int describe(std::string_view function, int code, const char** result, const char* Error::* field) {
  if (const auto planted = take_planted(function)) return *planted;
  if (result == nullptr) return kInvalidValue.code;
  const auto* found = std::ranges::find(kErrors, code, &Error::code);
  *result = found == kErrors.end() ? nullptr : found->*field;
  return *result == nullptr ? kInvalidValue.code : kSuccess.code;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int cuInit(unsigned flags) {
  return answer(__func__, [&] {
    require(flags == 0, kInvalidValue, "the flags must be zero");
    driver().is_initialized = true;
  });
}

int cuDeviceGet(int* device, int ordinal) {
  return answer(__func__, [&] { output(device) = checked_device(ordinal); });
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return answer(__func__, [&] {
    checked_device(device);
    switch (attribute) {
      case 1: output(value) = 1024; break;   // threads in a block
      case 10: output(value) = 32; break;    // threads in a warp
      case 16: output(value) = 4; break;     // multiprocessors
      case 39: output(value) = 2048; break;  // threads on a multiprocessor
      case 75: output(value) = 9; break;     // compute capability, major
      case 76: output(value) = 0; break;     // and minor
      default: require(false, kInvalidValue, "the attribute is not simulated");
    }
  });
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  return answer(__func__, [&] {
    output(context) = &driver().contexts[checked_device(device)];
    const std::scoped_lock lock(driver().mutex);
    driver().retained.insert(*context);
  });
}

int cuCtxGetCurrent(void** context) {
  return answer(__func__,
                [&] { output(context) = context_stack.empty() ? nullptr : context_stack.back(); });
}

int cuCtxPushCurrent_v2(void* context) {
  return answer(__func__, [&] {
    const std::scoped_lock lock(driver().mutex);
    require(driver().retained.contains(context), kInvalidContext, "no such context");
    context_stack.push_back(static_cast<Context*>(context));
  });
}

int cuCtxPopCurrent_v2(void** context) {
  return answer(__func__, [&] {
    Context* popped = &current_context();
    context_stack.pop_back();
    if (context != nullptr) *context = popped;
  });
}

int cuModuleLoadDataEx(void** module, const void* image, unsigned count, int* options,
                       void** values) {
  return answer(__func__, [&] {
    auto loaded = std::make_unique<Module>(Module{&current_context(), {}});
    require(module != nullptr && image != nullptr &&
                (count == 0 || (options != nullptr && values != nullptr)),
            kInvalidValue, "a null pointer");
    const char* text = static_cast<const char*>(image);
    const Rewriter rewriter = driver().rewriter;
    if (const char* other = rewriter != nullptr ? rewriter(text) : nullptr) text = other;
    write_log(kInfoLog, "", count, options, values);
    try {
      loaded->kernels = ptx::parse(text);
    } catch (const ptx::Fault& fault) {
      write_log(kErrorLog, fault.what(), count, options, values);
      throw;
    }
    write_log(kErrorLog, "", count, options, values);
    *module = loaded.get();
    const std::scoped_lock lock(driver().mutex);
    driver().modules.emplace(*module, std::move(loaded));
  });
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  return answer(__func__, [&] {
    require(name != nullptr, kInvalidValue, "a null name");
    const std::scoped_lock lock(driver().mutex);
    const auto found = driver().modules.find(module);
    require(found != driver().modules.end(), kInvalidHandle, "no such module");
    Module& loaded = *found->second;
    require(loaded.context == &current_context(), kInvalidHandle,
            "the module belongs to another context");
    const auto kernel = std::ranges::find(loaded.kernels, name, &ptx::Kernel::name);
    require(kernel != loaded.kernels.end(), kNotFound, "the module has no such kernel");
    output(function) = &*kernel;
    driver().functions.emplace(*function, &loaded);
  });
}

int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned dynamic_bytes,
                   void* stream, void** parameters, void** extra) {
  return answer(__func__, [&] {
    const ptx::Kernel& kernel = find_kernel(function);
    require_current(stream);
    require(extra == nullptr, kInvalidValue, "only kernelParams is simulated");
    const ptx::Launch launch{
        current_device(), {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, dynamic_bytes,
        parameters,       driver().seed++};
    require_limits(kernel, launch);
    ++counters().launches;
    // One at a time on a device, which is what makes atomics atomic.
    const std::scoped_lock lock(current_context().running);
    ptx::run(kernel, launch);
  });
}

int cuStreamIsCapturing(void* stream, int* status) {
  return answer(__func__, [&] {
    require_current(stream);
    output(status) = is_capturing_graph() ? 1 : 0;
  });
}

int cuGetErrorName(int code, const char** name) {
  return describe(__func__, code, name, &Error::name);
}

/// For the code of this thread's last failure it gives the detail, which lasts until the next.
int cuGetErrorString(int code, const char** text) {
  const int result = describe(__func__, code, text, &Error::text);
  if (result == kSuccess.code && code == last_refusal.code && !last_refusal.detail.empty())
    *text = last_refusal.detail.c_str();
  return result;
}

/// Each text that is loaded goes through `rewriter`, which returns another, or null to keep it.
void simulator_set_rewriter(Rewriter rewriter) { driver().rewriter = rewriter; }

/// The next call of the function, on any thread, does nothing and returns the code. Zero undoes it.
void simulator_fail_next(const char* function_name, int code) {
  const std::scoped_lock lock(driver().mutex);
  driver().planted[function_name] = code;
  if (code == kSuccess.code) driver().planted.erase(function_name);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace pliant::simulator
