// NVIDIA GPUs. Kernels are launched as CUkernel, which belongs to no context, so no handle can go stale.
#include <atomic>
#include <string>

#include "cuda_api.h"
#include "drivers.h"

namespace tw::drivers {
namespace {

using namespace cuda_api;

#define TW_DECLARE(name, ...) int (*name)(__VA_ARGS__);
TW_CUDA_FUNCTIONS(TW_DECLARE)
TW_CUDA_OPTIONAL_FUNCTIONS(TW_DECLARE)
#undef TW_DECLARE

int driver_version;
std::atomic<void*> primary_contexts[64];

const char* failure(const char* call, int result) {
  const char *name = nullptr, *text = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &text);
  return message("%s returned %s (%d): %s", call, name ? name : "an unknown error", result, text ? text : "");
}

inline const char* checked(const char* call, int result) { return result ? failure(call, result) : nullptr; }
#define CU(name, ...) checked(#name, name(__VA_ARGS__))

const char* open(int32_t* count) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return message("the NVIDIA driver is not available: %s", dlerror());
  const char* missing = nullptr;
#define TW_BIND(name, ...) bind(library, #name, name, missing);
  TW_CUDA_FUNCTIONS(TW_BIND)
  if (missing) return message("the NVIDIA driver lacks %s; it must support CUDA 12.0 or later", missing);
  TW_CUDA_OPTIONAL_FUNCTIONS(TW_BIND)
#undef TW_BIND
  TW_TRY(CU(cuInit, 0));
  TW_TRY(CU(cuDriverGetVersion, &driver_version));
  return CU(cuDeviceGetCount, count);
}

const char* describe(int32_t device, tw_device_info* info) {
  int64_t major = 0, minor = 0;
  const std::pair<int, int64_t*> attributes[] = {
      {kMajor, &major},
      {kMinor, &minor},
      {kMultiprocessors, &info->multiprocessors},
      {kCacheBytes, &info->cache_bytes},
      {kMaxSharedBytes, &info->max_shared_bytes},
      {kMaxThreads, &info->max_threads},
      {kMaxGridX, &info->max_grid[0]},
      {kMaxGridY, &info->max_grid[1]},
      {kMaxGridZ, &info->max_grid[2]},
  };
  for (const auto& [attribute, field] : attributes) {
    int value = 0;
    TW_TRY(CU(cuDeviceGetAttribute, &value, attribute, device));
    *field = value;
  }
  info->driver_version = driver_version;
  // From 9.0 on, Triton builds for one exact capability. Before that, later minor versions run a binary too.
  // Orin, which is 8.7, is a Tegra, and shares binaries with no other device.
  const bool tegra = major == 8 && minor == 7;
  std::string targets = "cuda:" + std::to_string(10 * major + minor);
  while (major < 9 && !tegra && minor-- > 0)
    if (10 * major + minor != 87) targets += " cuda:" + std::to_string(10 * major + minor);
  std::snprintf(info->targets, sizeof info->targets, "%s", targets.c_str());
  return CU(cuDeviceGetName, info->model, sizeof info->model, device);
}

void leave(const tw_scope* scope) {
  void* popped;
  if (scope->switched) cuCtxPopCurrent_v2(&popped);
}

const char* context_of(void* stream, void** context) {
  const int result = cuStreamGetCtx(stream, context);
  if (result != kNotSupported || !cuStreamGetGreenCtx || !cuCtxFromGreenCtx)
    return checked("cuStreamGetCtx", result);
  // Before CUDA 13, that is the answer for a green context's stream.
  void* green = nullptr;
  TW_TRY(CU(cuStreamGetGreenCtx, stream, &green));
  return green ? CU(cuCtxFromGreenCtx, context, green) : failure("cuStreamGetCtx", result);
}

const char* enter(tw_scope* scope) {
  scope->id = uint64_t(scope->device);
  void* current = nullptr;
  int device = -1;
  TW_TRY(CU(cuCtxGetCurrent, &current));
  // 1 and 2 are the legacy and the per-thread stream, which like the null one belong to the current context.
  const bool own_stream = reinterpret_cast<uintptr_t>(scope->stream) > 2;
  if (own_stream) {
    TW_TRY(context_of(scope->stream, &scope->context));
  } else if (!scope->context) {
    // Another thread may have destroyed the current context, which then counts as none.
    const int result = current ? cuCtxGetDevice(&device) : kNoContext;
    if (result == 0 && device == scope->device) return scope->context = current, nullptr;
    if (result != kNoContext && result != kDestroyedContext) TW_TRY(checked("cuCtxGetDevice", result));
    std::atomic<void*>& primary = primary_contexts[scope->device];
    unsigned flags;
    int active = 0;  // it is not after cudaDeviceReset
    if ((scope->context = primary.load(std::memory_order_acquire)))
      TW_TRY(CU(cuDevicePrimaryCtxGetState, scope->device, &flags, &active));
    if (!active) {
      TW_TRY(CU(cuDevicePrimaryCtxRetain, &scope->context, scope->device));
      primary.store(scope->context, std::memory_order_release);
    }
  }
  if (scope->context != current) {
    TW_TRY(CU(cuCtxPushCurrent_v2, scope->context));
    scope->switched = 1;
  }
  if (!own_stream) return nullptr;
  const char* problem = CU(cuCtxGetDevice, &device);
  if (!problem && device != scope->device)
    problem = message("the stream is on cuda:%d but the tensors are on cuda:%d", device, scope->device);
  if (problem) leave(scope);
  return problem;
}

const char* load(const tw_scope* scope, const tw_kernel_info* kernel, void** library, void** handle) {
  if (!*library) {
    void* loaded = nullptr;
    TW_TRY(CU(cuLibraryLoadData, &loaded, kernel->image, nullptr, nullptr, 0, nullptr, nullptr, 0));
    *library = loaded;
  }
  TW_TRY(CU(cuLibraryGetKernel, handle, *library, kernel->symbol));
  int max_threads = 0;
  TW_TRY(CU(cuKernelGetAttribute, &max_threads, kKernelMaxThreads, *handle, scope->device));
  if (int(kernel->threads) > max_threads)
    return message("it has %u threads but its registers allow %d; use fewer warps", kernel->threads,
                   max_threads);
  if (kernel->shared_bytes > 48 * 1024) {
    TW_TRY(CU(cuKernelSetCacheConfig, *handle, kPreferShared, scope->device));
    TW_TRY(CU(cuKernelSetAttribute, kKernelSharedBytes, int(kernel->shared_bytes), *handle, scope->device));
  }
  if (kernel->cluster > 8) TW_TRY(CU(cuKernelSetAttribute, kKernelLargeClusters, 1, *handle, scope->device));
  // Otherwise its first launch loads it into the context, and waits there for all the launches before it.
  // That launch also reports any failure.
  if (void* function = nullptr; !cuKernelGetFunction(&function, *handle) && cuFuncLoad) cuFuncLoad(function);
  return nullptr;
}

const char* launch(const tw_scope* scope, const tw_launch_info* launch) {
  const tw_kernel_info& kernel = *launch->kernel;
  const uint32_t* grid = launch->grid;
  LaunchAttribute attributes[4];
  unsigned count = 0;
  if (kernel.cooperative) attributes[count++] = {kCooperative, {1}};
  // Earlier drivers cannot capture a dependent launch in a graph, and a plain one is always right.
  if (kernel.dependent && driver_version >= 12030) attributes[count++] = {kDependent, {1}};
  if (kernel.cluster > 1) {
    attributes[count++] = {kClusterShape, {kernel.cluster, 1, 1}};
    attributes[count++] = {kClusterPolicy, {kSpread}};
  }
  const LaunchConfig config{{grid[0] * kernel.cluster, grid[1], grid[2]},
                            {kernel.threads, 1, 1},
                            kernel.shared_bytes,
                            scope->stream,
                            attributes,
                            count};
  return CU(cuLaunchKernelEx, &config, launch->handle, launch->parameters, nullptr);
}

const char* encode_tensor_map(const tw_tensor_map_info* info, void* map) {
  static constexpr uint32_t kEveryElement[] = {1, 1, 1, 1, 1};
  TW_TRY(CU(cuTensorMapEncodeTiled, map, int(info->element_type), info->rank, info->address, info->shape,
            info->byte_strides, info->box, kEveryElement, kNoInterleave, int(info->swizzle), kPromote128Bytes,
            info->fill_nan ? kFillNan : kFillZero));
  // Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB. Triton and CUTLASS clear it too.
  double last_byte = double(info->shape[0] - 1) * info->element_bytes;
  for (uint32_t dim = 1; dim < info->rank; ++dim)
    last_byte += double(info->shape[dim] - 1) * double(info->byte_strides[dim - 1]);
  if (driver_version <= 13010 && last_byte + 1 < 128 * 1024)
    static_cast<uint64_t*>(map)[1] &= ~(uint64_t(1) << 21);
  return nullptr;
}

const char* is_capturing(const tw_scope* scope, int32_t* capturing) {
  int status = kNotCapturing;
  const char* problem = CU(cuStreamIsCapturing, scope->stream, &status);
  *capturing = status != kNotCapturing;
  return problem;
}

struct Pool {
  static bool available() {
    return cuDeviceGetDefaultMemPool && cuMemPoolGetAttribute && cuMemPoolSetAttribute;
  }
  static const char* default_pool(void** pool, int device) {
    return CU(cuDeviceGetDefaultMemPool, pool, device);
  }
  static const char* get_threshold(void* pool, uint64_t* bytes) {
    return CU(cuMemPoolGetAttribute, pool, kReleaseThreshold, bytes);
  }
  static const char* set_threshold(void* pool, uint64_t* bytes) {
    return CU(cuMemPoolSetAttribute, pool, kReleaseThreshold, bytes);
  }
};

const char* allocate(const tw_scope* scope, size_t bytes, void** data) {
  keep_pool_memory<Pool>(scope, is_capturing);
  return CU(cuMemAllocAsync, data, bytes, scope->stream);
}

const char* release(const tw_scope* scope, void* data) { return CU(cuMemFreeAsync, data, scope->stream); }

// Lasting memory is mapped in pages of 2 MiB. The pool grows in steps of 32 MiB and keeps what is freed, and
// cuMemAlloc's memory ends with its context.
MemoryProperties memory_of(const tw_scope* scope) {
  return {kPinned, 0, {kOnDevice, scope->device}, nullptr, {}};
}

// Rounds `bytes` up to whole pages. It gives 0 on a device that cannot map memory.
const char* in_whole_pages(const tw_scope* scope, size_t bytes, size_t* rounded) {
  const MemoryProperties memory = memory_of(scope);
  int can_map = 0;
  size_t page = 0;
  TW_TRY(CU(cuDeviceGetAttribute, &can_map, kHasVirtualMemory, scope->device));
  if (can_map) TW_TRY(CU(cuMemGetAllocationGranularity, &page, &memory, kSmallestPage));
  *rounded = page ? (bytes + page - 1) / page * page : 0;
  return nullptr;
}

const char* map_new_pages(const tw_scope* scope, void* address, size_t bytes) {
  const MemoryProperties memory = memory_of(scope);
  const MemoryAccess access{memory.location, kReadAndWrite};
  uint64_t pages = 0;
  TW_TRY(CU(cuMemCreate, &pages, bytes, &memory, 0));
  const char* problem = CU(cuMemMap, address, bytes, 0, pages, 0);
  cuMemRelease(pages);  // the mapping keeps them
  if (!problem && (problem = CU(cuMemSetAccess, address, bytes, &access, 1))) cuMemUnmap(address, bytes);
  return problem;
}

const char* allocate_lasting(const tw_scope* scope, size_t bytes, void** data) {
  size_t mapped = 0;
  TW_TRY(in_whole_pages(scope, bytes, &mapped));
  if (!mapped) return allocate(scope, bytes, data);
  TW_TRY(CU(cuMemAddressReserve, data, mapped, 0, nullptr, 0));
  const char* problem = map_new_pages(scope, *data, mapped);
  if (problem) cuMemAddressFree(*data, mapped);
  return problem;
}

const char* release_lasting(const tw_scope* scope, void* data, size_t bytes) {
  size_t mapped = 0;
  TW_TRY(in_whole_pages(scope, bytes, &mapped));
  if (!mapped) return release(scope, data);
  TW_TRY(CU(cuMemUnmap, data, mapped));
  return CU(cuMemAddressFree, data, mapped);
}

struct Events {
  static const char* create(void** event) { return CU(cuEventCreate, event, 0); }
  static const char* record(void* event, void* stream) { return CU(cuEventRecord, event, stream); }
  static const char* wait(void* event) { return CU(cuEventSynchronize, event); }
  static const char* elapsed(float* time, void* from, void* to) {
    return CU(cuEventElapsedTime, time, from, to);
  }
  static void destroy(void* event) { cuEventDestroy_v2(event); }
};

}  // namespace

const tw_driver cuda = {
    TW_DRIVER_VERSION,
    kDLCUDA,
    "cuda",
    open,
    describe,
    enter,
    leave,
    load,
    launch,
    allocate,
    release,
    [](const tw_scope* scope, void* to, const void* from, size_t bytes) {
      return CU(cuMemcpyAsync, to, from, bytes, scope->stream);
    },
    [](const tw_scope* scope, void* data, size_t bytes) {
      return CU(cuMemsetD8Async, data, 0, bytes, scope->stream);
    },
    [](const tw_scope* scope) { return CU(cuStreamSynchronize, scope->stream); },
    time_with_events<Events>,
    is_capturing,
    encode_tensor_map,
    [](const tw_scope*) { return checked("cuCtxSynchronize", cuCtxSynchronize()); },
    allocate_lasting,
    release_lasting,
};

}  // namespace tw::drivers
