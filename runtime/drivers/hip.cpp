// AMD GPUs, with one module for each device. This has run against the stand-in driver only, not on hardware.
#include <cstring>

#include "drivers.h"
#include "hip_api.h"

namespace tw::drivers {
namespace {

using namespace hip_api;

#define TW_DECLARE(name, ...) int (*name)(__VA_ARGS__);
TW_HIP_FUNCTIONS(TW_DECLARE)
TW_HIP_OPTIONAL_FUNCTIONS(TW_DECLARE)
#undef TW_DECLARE
const char* (*hipGetErrorString)(int);

inline const char* checked(const char* call, int result) {
  return result ? message("%s returned %d: %s", call, result, hipGetErrorString(result)) : nullptr;
}
#define HIP(name, ...) checked(#name, name(__VA_ARGS__))

// A copy that the process already has comes first: a second HIP runtime would not know the caller's memory.
void* find_library() {
  for (int flags : {RTLD_NOLOAD, 0})
    for (const char* name : {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"})
      if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL | flags)) return library;
  return nullptr;
}

const char* open(int32_t* count) {
  void* library = find_library();
  if (!library) return message("the HIP runtime is not available: %s", dlerror());
  const char* missing = nullptr;
#define TW_BIND(name, ...) bind(library, #name, name, missing);
  TW_HIP_FUNCTIONS(TW_BIND)
  TW_BIND(hipGetErrorString, int)
  if (missing) return message("the HIP runtime lacks %s; it must be HIP 6 or later", missing);
  TW_HIP_OPTIONAL_FUNCTIONS(TW_BIND)
#undef TW_BIND
  TW_TRY(HIP(hipInit, 0));
  return HIP(hipGetDeviceCount, count);
}

const char* describe(int32_t device, tw_device_info* info) {
  Properties properties{};
  int version = 0;
  TW_TRY(HIP(hipGetDevicePropertiesR0600, &properties, device));
  TW_TRY(HIP(hipRuntimeGetVersion, &version));
  std::snprintf(info->model, sizeof info->model, "%.255s", properties.name);
  // The architecture is followed by its features: "gfx942:sramecc+:xnack-".
  std::snprintf(info->targets, sizeof info->targets, "hip:%.*s",
                int(std::strcspn(properties.gcnArchName, ":") % 64), properties.gcnArchName);
  info->driver_version = version;
  info->multiprocessors = properties.multiProcessorCount;
  info->cache_bytes = properties.l2CacheSize;
  info->max_shared_bytes = int64_t(properties.sharedMemPerBlock);
  info->max_threads = properties.maxThreadsPerBlock;
  for (int axis = 0; axis < 3; ++axis) info->max_grid[axis] = properties.maxGridSize[axis];
  info->max_grid_threads = UINT32_MAX;
  return nullptr;
}

// `switched` holds the device to go back to, plus one.
void leave(const tw_scope* scope) {
  if (scope->switched) hipSetDevice(scope->switched - 1);
}

const char* enter(tw_scope* scope) {
  scope->id = uint64_t(scope->device);
  int device = scope->device;
  if (reinterpret_cast<uintptr_t>(scope->stream) > 2) TW_TRY(HIP(hipStreamGetDevice, scope->stream, &device));
  if (device != scope->device)
    return message("the stream is on hip:%d but the tensors are on hip:%d", device, scope->device);
  TW_TRY(HIP(hipGetDevice, &device));
  if (device == scope->device) return nullptr;
  scope->switched = device + 1;
  const char* problem = HIP(hipSetDevice, scope->device);
  if (problem) leave(scope);
  return problem;
}

const char* load(const tw_scope*, const tw_kernel_info* kernel, void**, void** handle) {
  if (kernel->cluster != 1) return "the HIP driver does not launch clusters";
  void* module = nullptr;
  TW_TRY(HIP(hipModuleLoadData, &module, kernel->image));
  const char* problem = HIP(hipModuleGetFunction, handle, module, kernel->symbol);
  if (problem) hipModuleUnload(module);
  return problem;
}

const char* launch(const tw_scope* scope, const tw_launch_info* launch) {
  const tw_kernel_info& kernel = *launch->kernel;
  const uint32_t* grid = launch->grid;
  if (kernel.cooperative)
    return HIP(hipModuleLaunchCooperativeKernel, launch->handle, grid[0], grid[1], grid[2], kernel.threads, 1,
               1, kernel.shared_bytes, scope->stream, launch->parameters);
  return HIP(hipModuleLaunchKernel, launch->handle, grid[0], grid[1], grid[2], kernel.threads, 1, 1,
             kernel.shared_bytes, scope->stream, launch->parameters, nullptr);
}

const char* is_capturing(const tw_scope* scope, int32_t* capturing) {
  int status = kNotCapturing;
  const char* problem = HIP(hipStreamIsCapturing, scope->stream, &status);
  *capturing = status != kNotCapturing;
  return problem;
}

struct Pool {
  static bool available() {
    return hipDeviceGetDefaultMemPool && hipMemPoolGetAttribute && hipMemPoolSetAttribute;
  }
  static const char* default_pool(void** pool, int device) {
    return HIP(hipDeviceGetDefaultMemPool, pool, device);
  }
  static const char* get_threshold(void* pool, uint64_t* bytes) {
    return HIP(hipMemPoolGetAttribute, pool, kReleaseThreshold, bytes);
  }
  static const char* set_threshold(void* pool, uint64_t* bytes) {
    return HIP(hipMemPoolSetAttribute, pool, kReleaseThreshold, bytes);
  }
};

struct Events {
  static const char* create(void** event) { return HIP(hipEventCreate, event); }
  static const char* record(void* event, void* stream) { return HIP(hipEventRecord, event, stream); }
  static const char* wait(void* event) { return HIP(hipEventSynchronize, event); }
  static const char* elapsed(float* time, void* from, void* to) {
    return HIP(hipEventElapsedTime, time, from, to);
  }
  static void destroy(void* event) { hipEventDestroy(event); }
};

}  // namespace

const tw_driver hip = {
    TW_DRIVER_VERSION,
    kDLROCM,
    "hip",
    open,
    describe,
    enter,
    leave,
    load,
    launch,
    [](const tw_scope* scope, size_t bytes, void** data) {
      keep_pool_memory<Pool>(scope, is_capturing);
      return HIP(hipMallocAsync, data, bytes, scope->stream);
    },
    [](const tw_scope* scope, void* data) { return HIP(hipFreeAsync, data, scope->stream); },
    [](const tw_scope* scope, void* to, const void* from, size_t bytes) {
      return HIP(hipMemcpyAsync, to, from, bytes, kCopyDefault, scope->stream);
    },
    [](const tw_scope* scope, void* data, size_t bytes) {
      return HIP(hipMemsetAsync, data, 0, bytes, scope->stream);
    },
    [](const tw_scope* scope) { return HIP(hipStreamSynchronize, scope->stream); },
    time_with_events<Events>,
    is_capturing,
    nullptr,
    [](const tw_scope*) { return checked("hipDeviceSynchronize", hipDeviceSynchronize()); },
    nullptr,
    nullptr,
};

}  // namespace tw::drivers
