// The part of the CUDA driver's ABI that we use, so that building needs no toolkit. A test checks every line
// against cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tw::cuda_api {

// Each with its name in cuda.h.
#define TW_CUDA_CONSTANTS(X)                                                         \
  X(kNoContext, 201, CUDA_ERROR_INVALID_CONTEXT)                                     \
  X(kDestroyedContext, 709, CUDA_ERROR_CONTEXT_IS_DESTROYED)                         \
  X(kNotSupported, 801, CUDA_ERROR_NOT_SUPPORTED)                                    \
  X(kReleaseThreshold, 4, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)                         \
  X(kMaxThreads, 1, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)                       \
  X(kMaxGridX, 5, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)                                \
  X(kMaxGridY, 6, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y)                                \
  X(kMaxGridZ, 7, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)                                \
  X(kMultiprocessors, 16, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)                  \
  X(kCacheBytes, 38, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)                              \
  X(kMajor, 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)                        \
  X(kMinor, 76, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)                        \
  X(kMaxSharedBytes, 97, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)      \
  X(kHasVirtualMemory, 102, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) \
  X(kPinned, 1, CU_MEM_ALLOCATION_TYPE_PINNED)                                       \
  X(kOnDevice, 1, CU_MEM_LOCATION_TYPE_DEVICE)                                       \
  X(kReadAndWrite, 3, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)                            \
  X(kSmallestPage, 0, CU_MEM_ALLOC_GRANULARITY_MINIMUM)                              \
  X(kKernelMaxThreads, 0, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)                   \
  X(kKernelSharedBytes, 8, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)          \
  X(kKernelLargeClusters, 14, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)   \
  X(kPreferShared, 1, CU_FUNC_CACHE_PREFER_SHARED)                                   \
  X(kCooperative, 2, CU_LAUNCH_ATTRIBUTE_COOPERATIVE)                                \
  X(kClusterShape, 4, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)                         \
  X(kClusterPolicy, 5, CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE)     \
  X(kDependent, 6, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)            \
  X(kSpread, 1, CU_CLUSTER_SCHEDULING_POLICY_SPREAD)                                 \
  X(kNoInterleave, 0, CU_TENSOR_MAP_INTERLEAVE_NONE)                                 \
  X(kPromote128Bytes, 2, CU_TENSOR_MAP_L2_PROMOTION_L2_128B)                         \
  X(kFillZero, 0, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)                                 \
  X(kFillNan, 1, CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA)                  \
  X(kNotCapturing, 0, CU_STREAM_CAPTURE_STATUS_NONE)

#define TW_DEFINE(name, value, theirs) constexpr int name = value;
TW_CUDA_CONSTANTS(TW_DEFINE)
#undef TW_DEFINE

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct MemoryLocation {
  int type, id;
};

struct MemoryProperties {
  int type, handle_types;
  MemoryLocation location;
  void* for_windows;
  unsigned char flags[8];
};

struct MemoryAccess {
  MemoryLocation location;
  int flags;
};

// Each returns a CUresult. The names are the exported symbols, which fix the version of each call.
#define TW_CUDA_FUNCTIONS(X)                                                                                \
  X(cuInit, unsigned)                                                                                       \
  X(cuDriverGetVersion, int*)                                                                               \
  X(cuGetErrorName, int, const char**)                                                                      \
  X(cuGetErrorString, int, const char**)                                                                    \
  X(cuDeviceGetCount, int*)                                                                                 \
  X(cuDeviceGetName, char*, int, int)                                                                       \
  X(cuDeviceGetAttribute, int*, int, int)                                                                   \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                                  \
  X(cuDevicePrimaryCtxGetState, int, unsigned*, int*)                                                       \
  X(cuCtxGetCurrent, void**)                                                                                \
  X(cuCtxGetDevice, int*)                                                                                   \
  X(cuCtxPushCurrent_v2, void*)                                                                             \
  X(cuCtxPopCurrent_v2, void**)                                                                             \
  X(cuCtxSynchronize, )                                                                                     \
  X(cuStreamGetCtx, void*, void**)                                                                          \
  X(cuStreamIsCapturing, void*, int*)                                                                       \
  X(cuStreamSynchronize, void*)                                                                             \
  X(cuLibraryLoadData, void**, const void*, void*, void**, unsigned, void*, void**, unsigned)               \
  X(cuLibraryGetKernel, void**, void*, const char*)                                                         \
  X(cuKernelGetFunction, void**, void*)                                                                     \
  X(cuKernelGetAttribute, int*, int, void*, int)                                                            \
  X(cuKernelSetAttribute, int, int, void*, int)                                                             \
  X(cuKernelSetCacheConfig, void*, int, int)                                                                \
  X(cuLaunchKernelEx, const LaunchConfig*, void*, void**, void**)                                           \
  X(cuMemAllocAsync, void**, size_t, void*)                                                                 \
  X(cuMemFreeAsync, void*, void*)                                                                           \
  X(cuMemGetAllocationGranularity, size_t*, const MemoryProperties*, int)                                   \
  X(cuMemAddressReserve, void**, size_t, size_t, void*, uint64_t)                                           \
  X(cuMemAddressFree, void*, size_t)                                                                        \
  X(cuMemCreate, uint64_t*, size_t, const MemoryProperties*, uint64_t)                                      \
  X(cuMemRelease, uint64_t)                                                                                 \
  X(cuMemMap, void*, size_t, size_t, uint64_t, uint64_t)                                                    \
  X(cuMemUnmap, void*, size_t)                                                                              \
  X(cuMemSetAccess, void*, size_t, const MemoryAccess*, size_t)                                             \
  X(cuMemcpyAsync, void*, const void*, size_t, void*)                                                       \
  X(cuMemsetD8Async, void*, unsigned char, size_t, void*)                                                   \
  X(cuEventCreate, void**, unsigned)                                                                        \
  X(cuEventRecord, void*, void*)                                                                            \
  X(cuEventSynchronize, void*)                                                                              \
  X(cuEventElapsedTime, float*, void*, void*)                                                               \
  X(cuEventDestroy_v2, void*)                                                                               \
  X(cuTensorMapEncodeTiled, void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*, \
    const uint32_t*, int, int, int, int)

// A driver may lack these: the first three came with CUDA 12.4, and the pool's settings only save time.
#define TW_CUDA_OPTIONAL_FUNCTIONS(X)         \
  X(cuFuncLoad, void*)                        \
  X(cuStreamGetGreenCtx, void*, void**)       \
  X(cuCtxFromGreenCtx, void**, void*)         \
  X(cuDeviceGetDefaultMemPool, void**, int)   \
  X(cuMemPoolGetAttribute, void*, int, void*) \
  X(cuMemPoolSetAttribute, void*, int, void*)

}  // namespace tw::cuda_api
