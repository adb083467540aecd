// Compiles only if cuda_api.h and hip_api.h agree with the vendors' headers.
#include <cuda.h>
#include <hip/hip_runtime_api.h>

#include <string_view>
#include <type_traits>

#include "cuda_api.h"
#include "hip_api.h"

using namespace tw::cuda_api;
using tw::hip_api::Properties;

// Newer headers send this name to a later version, and hide the first one's declaration.
#ifdef cuEventElapsedTime
#undef cuEventElapsedTime
extern "C" decltype(cuEventElapsedTime_v2) cuEventElapsedTime;
#endif

// C++ overloads make this name ambiguous. The cast compiles only if the header has this very type.
#define hipMallocAsync static_cast<hipError_t (*)(void**, size_t, hipStream_t)>(hipMallocAsync)

// Whether two types are passed alike. Our void* stands for any handle or address.
template <class Ours, class Theirs>
constexpr bool alike() {
  using Pointee = std::remove_cv_t<std::remove_pointer_t<Ours>>;
  if constexpr (std::is_pointer_v<Ours> && !std::is_void_v<Pointee>) {
    return std::is_pointer_v<Theirs> && alike<Pointee, std::remove_cv_t<std::remove_pointer_t<Theirs>>>();
  } else {
    return sizeof(Ours) == sizeof(Theirs) &&
           std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
  }
}

template <class... Ours>
struct Takes {
  template <class Result, class... Theirs, class = std::enable_if_t<sizeof...(Ours) == sizeof...(Theirs)>>
  static constexpr bool like(Result (*)(Theirs...)) {
    return alike<int, Result>() && (alike<Ours, Theirs>() && ...);
  }
  static constexpr bool like(...) { return false; }
};

constexpr bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

#define CHECK(name, ...) static_assert(__VA_ARGS__, "mismatch in " #name);
#define QUOTE(name) #name
// A macro that renames a function, as to a later version, must not rename ours.
#define FUNCTION(name, ...)                                                               \
  static_assert(Takes<__VA_ARGS__>::like(name) && contains(QUOTE((name)), "(" #name ")"), \
                "mismatch in " #name);
#define FIELD(Ours, ours, Theirs, theirs) CHECK(ours, offsetof(Ours, ours) == offsetof(Theirs, theirs))
#define PROPERTY(name)                           \
  FIELD(Properties, name, hipDeviceProp_t, name) \
  CHECK(name, std::is_same_v<decltype(Properties::name), decltype(hipDeviceProp_t::name)>)

#define CONSTANT(name, value, theirs) CHECK(name, value == int(theirs))
TW_CUDA_CONSTANTS(CONSTANT)
TW_HIP_CONSTANTS(CONSTANT)
TW_CUDA_FUNCTIONS(FUNCTION)
TW_CUDA_OPTIONAL_FUNCTIONS(FUNCTION)
TW_HIP_FUNCTIONS(FUNCTION)
TW_HIP_OPTIONAL_FUNCTIONS(FUNCTION)
CHECK(hipGetErrorString, std::is_same_v<decltype(hipGetErrorString), const char*(hipError_t)>)

CHECK(LaunchAttribute, sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute))
FIELD(LaunchAttribute, id, CUlaunchAttribute, id)
FIELD(LaunchAttribute, value, CUlaunchAttribute, value)
FIELD(LaunchConfig, grid, CUlaunchConfig, gridDimX)
FIELD(LaunchConfig, block, CUlaunchConfig, blockDimX)
FIELD(LaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes)
FIELD(LaunchConfig, stream, CUlaunchConfig, hStream)
FIELD(LaunchConfig, attributes, CUlaunchConfig, attrs)
FIELD(LaunchConfig, attribute_count, CUlaunchConfig, numAttrs)
CHECK(MemoryProperties, sizeof(MemoryProperties) == sizeof(CUmemAllocationProp))
FIELD(MemoryProperties, type, CUmemAllocationProp, type)
FIELD(MemoryProperties, location, CUmemAllocationProp, location)
FIELD(MemoryLocation, id, CUmemLocation, id)
FIELD(MemoryAccess, flags, CUmemAccessDesc, flags)
CHECK(CUtensorMap, sizeof(CUtensorMap) == 128 && alignof(CUtensorMap) <= 128)

PROPERTY(name)
PROPERTY(sharedMemPerBlock)
PROPERTY(maxThreadsPerBlock)
PROPERTY(maxGridSize)
PROPERTY(multiProcessorCount)
PROPERTY(l2CacheSize)
PROPERTY(gcnArchName)
