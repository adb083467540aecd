// The part of the HIP runtime's ABI that we use. A test checks every line against the headers in Triton's
// wheel.
#pragma once

#include <cstddef>

namespace tw::hip_api {

// Each with its name in hip_runtime_api.h.
#define TW_HIP_CONSTANTS(X)                               \
  X(kCopyDefault, 4, hipMemcpyDefault)                    \
  X(kReleaseThreshold, 4, hipMemPoolAttrReleaseThreshold) \
  X(kNotCapturing, 0, hipStreamCaptureStatusNone)

#define TW_DEFINE(name, value, theirs) constexpr int name = value;
TW_HIP_CONSTANTS(TW_DEFINE)
#undef TW_DEFINE

// hipDeviceProp_tR0600, with the fields that we skip as padding.
struct Properties {
  char name[256];
  char skipped0[40];
  size_t sharedMemPerBlock;
  char skipped1[16];
  int maxThreadsPerBlock;
  char skipped2[12];
  int maxGridSize[3];
  char skipped3[40];
  int multiProcessorCount;
  char skipped4[224];
  int l2CacheSize;
  char skipped5[540];
  char gcnArchName[256];
  char skipped6[56];
};

// Each returns a hipError_t.
#define TW_HIP_FUNCTIONS(X)                                                                              \
  X(hipInit, unsigned)                                                                                   \
  X(hipRuntimeGetVersion, int*)                                                                          \
  X(hipGetDeviceCount, int*)                                                                             \
  X(hipGetDevicePropertiesR0600, Properties*, int)                                                       \
  X(hipGetDevice, int*)                                                                                  \
  X(hipSetDevice, int)                                                                                   \
  X(hipStreamGetDevice, void*, int*)                                                                     \
  X(hipStreamIsCapturing, void*, int*)                                                                   \
  X(hipDeviceSynchronize, )                                                                              \
  X(hipStreamSynchronize, void*)                                                                         \
  X(hipModuleLoadData, void**, const void*)                                                              \
  X(hipModuleUnload, void*)                                                                              \
  X(hipModuleGetFunction, void**, void*, const char*)                                                    \
  X(hipModuleLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,  \
    void*, void**, void**)                                                                               \
  X(hipModuleLaunchCooperativeKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, void*, void**)                                                                             \
  X(hipMallocAsync, void**, size_t, void*)                                                               \
  X(hipFreeAsync, void*, void*)                                                                          \
  X(hipMemcpyAsync, void*, const void*, size_t, int, void*)                                              \
  X(hipMemsetAsync, void*, int, size_t, void*)                                                           \
  X(hipEventCreate, void**)                                                                              \
  X(hipEventRecord, void*, void*)                                                                        \
  X(hipEventSynchronize, void*)                                                                          \
  X(hipEventElapsedTime, float*, void*, void*)                                                           \
  X(hipEventDestroy, void*)

// A runtime may lack these, which only save time.
#define TW_HIP_OPTIONAL_FUNCTIONS(X)           \
  X(hipDeviceGetDefaultMemPool, void**, int)   \
  X(hipMemPoolGetAttribute, void*, int, void*) \
  X(hipMemPoolSetAttribute, void*, int, void*)

}  // namespace tw::hip_api
