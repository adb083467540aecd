// Plays libcuda.so.1. The compiler holds each definition to its declaration in the real cuda.h.
#include <cuda.h>
#include <sys/mman.h>

#include "model.h"

// Newer headers send this name to a later version. The driver exports both.
#undef cuEventElapsedTime

namespace {

constexpr size_t kPage = 2 << 20;

bool initialised;
Context* primary[kDevices];
bool was_reset[kDevices];
std::deque<const char*> libraries;
thread_local std::vector<Context*> stack;

int capability(int device) {
  const int64_t chosen = settings["capability" + to_string(device)];
  return chosen ? int(chosen) : 90;
}
int shared_limit(int device) { return capability(device) >= 90 ? 227 << 10 : 99 << 10; }
bool is_device(int device) { return device >= 0 && device < settings["devices"]; }
Context* current() { return stack.empty() ? nullptr : contexts.find(stack.back()); }

Context* context_of(CUstream stream) {
  if (!stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) return current();
  return streams.find(stream) ? streams.find(stream)->context : nullptr;
}

bool runs_on(const Kernel& kernel, int device) {
  const int has = capability(device);
  return is_device(device) && kernel.place / 10 == has / 10 && kernel.place <= has;
}

// An attribute is a format, a name and two bytes, which in format 4 give the size of what follows.
void read_attributes(std::string_view info, Kernel& kernel) {
  constexpr uint8_t kRequiredThreads = 0x10, kParameter = 0x17, kLargeParameter = 0x45;
  for (size_t at = 0; at < info.size(); at += 4 + (info[at] == 4 ? read_at<uint16_t>(&info[at + 2]) : 0)) {
    const uint8_t name = uint8_t(info[at + 1]);
    if (name == kRequiredThreads) kernel.threads = read_at<uint32_t>(&info[at + 4]);
    if (name != kParameter && name != kLargeParameter) continue;
    const size_t ordinal = read_at<uint16_t>(&info[at + 8]), word = read_at<uint32_t>(&info[at + 12]);
    kernel.parameter_bytes.resize(std::max(kernel.parameter_bytes.size(), ordinal + 1));
    kernel.parameter_bytes[ordinal] = name == kParameter ? word >> 18 : word & 0xFFFF;
  }
}

CUresult verdict(Call& call, const char* problem) {
  if (problem) return call.misuse(CUDA_ERROR_INVALID_VALUE, problem);
  return call.fails ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

const char* launch(Call& call, const Launch& launch, unsigned cluster) {
  const Context* context = context_of(CUstream(launch.stream));
  const Kernel* kernel = find_kernel(launch.kernel);
  if (!context || context != current()) return "the stream's context is not current";
  if (!kernel || !runs_on(*kernel, context->device)) return "not a kernel for this device";
  if (int(launch.shared_bytes) > kernel->shared_limit[context->device]) return "no opt-in to shared memory";
  if (launch.grid[0] % cluster) return "the grid is not whole clusters";
  if (cluster > 8 && !kernel->large_clusters[context->device]) return "no opt-in to large clusters";
  return run(call, launch, *context);
}

}  // namespace

#define CALL                                 \
  Call call(__func__);                       \
  if (call.fails) return CUDA_ERROR_UNKNOWN; \
  NEED(initialised)
#define NEED(condition) \
  if (!(condition)) return call.misuse(CUDA_ERROR_INVALID_VALUE, "it needs " #condition)
// A call that gives something back reports its failure and still takes effect, as after an earlier fault.
#define CLEANUP Call call(__func__)

extern "C" {

// The current context, and the depth of the thread's stack.
void standin_thread_state(int64_t* state) {
  state[0] = stack.empty() ? 0 : int64_t(stack.back()), state[1] = int64_t(stack.size());
}
void standin_push(void* context) { stack.push_back(static_cast<Context*>(context)); }
void standin_pop() { stack.pop_back(); }

CUresult cuGetErrorName(CUresult code, const char** name) {
  *name = code == CUDA_ERROR_UNKNOWN ? "CUDA_ERROR_UNKNOWN" : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGetErrorString(CUresult code, const char** text) {
  *text = code == CUDA_ERROR_UNKNOWN ? "failed on demand" : nullptr;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) {
  Call call(__func__);
  NEED(flags == 0);
  initialised |= !call.fails;
  return verdict(call, nullptr);
}

CUresult cuDriverGetVersion(int* version) {
  CALL;
  *version = settings["version"] ? int(settings["version"]) : 13010;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  CALL;
  *count = int(settings["devices"]);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  CALL;
  NEED(is_device(device));
  std::snprintf(name, size_t(size), "Stand-in %d (%d)", capability(device), int(settings["model"]));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  CALL;
  const std::map<int, int> values = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, capability(device) / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, capability(device) % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 100 + device},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 4096},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, shared_limit(device)},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, INT32_MAX},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, !settings["cannot_map"]},
  };
  NEED(is_device(device) && values.count(attribute));
  *value = values.at(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  CALL;
  NEED(is_device(device));
  if (!primary[device]) primary[device] = new_context(device);
  call.entry += field("context", primary[device]);
  *context = CUcontext(primary[device]);
  was_reset[device] = false;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  CALL;
  NEED(is_device(device));
  *flags = 0;
  *active = primary[device] && !was_reset[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  CALL;
  was_reset[device] = true;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  CALL;
  *context = stack.empty() ? nullptr : CUcontext(stack.back());
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  CALL;
  if (!current()) return stack.empty() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_ERROR_CONTEXT_IS_DESTROYED;
  *device = current()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  CALL;
  NEED(contexts.find(context));
  for (int device = 0; device < kDevices; ++device)
    NEED(contexts.find(context) != primary[device] || !was_reset[device]);
  stack.push_back(contexts.find(context));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  CLEANUP;
  NEED(!stack.empty());
  if (context) *context = CUcontext(stack.back());
  stack.pop_back();
  return verdict(call, nullptr);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  CALL;
  NEED(context_of(stream));
  // As CUDA 12's header has it.
  if (streams.find(stream) && streams.find(stream)->green) return CUDA_ERROR_NOT_SUPPORTED;
  *context = CUcontext(context_of(stream));
  return CUDA_SUCCESS;
}

// A green context's handle is not that of its context, so its stream stands for it here.
CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx* green) {
  CALL;
  NEED(streams.find(stream));
  *green = streams.find(stream)->green ? CUgreenCtx(stream) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxFromGreenCtx(CUcontext* context, CUgreenCtx green) {
  CALL;
  NEED(streams.find(green));
  *context = CUcontext(streams.find(green)->context);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  CALL;
  NEED(context_of(stream));
  *status = is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  CALL;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  CALL;
  NEED(context_of(stream) && !is_capturing(stream));
  call.entry += field("stream", stream);
  trim(memory_pools[context_of(stream)->device]);
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  CALL;
  if (!is_elf(image, EM_CUDA)) return CUDA_ERROR_INVALID_IMAGE;
  *library = CUlibrary(&libraries.emplace_back(static_cast<const char*>(image)));
  ++modules;
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* handle, CUlibrary library, const char* name) {
  CALL;
  NEED(
      std::any_of(libraries.begin(), libraries.end(), [&](auto& own) { return CUlibrary(&own) == library; }));
  static std::map<std::pair<CUlibrary, string>, Kernel*> known;
  const char* image = read_at<const char*>(library);
  const std::string_view info = section(image, string(".nv.info.") + name);
  if (info.empty()) return CUDA_ERROR_NOT_FOUND;
  Kernel*& kernel = known[{library, name}];
  if (!kernel) {
    const auto header = read_at<Elf64_Ehdr>(image);
    kernel = &kernels.emplace_back();
    kernel->name = name;
    kernel->image = image;
    kernel->place = int(header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xFF);
    read_attributes(info, *kernel);
  }
  *handle = CUkernel(kernel);
  return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  CALL;
  NEED(current() && find_kernel(kernel));
  *function = CUfunction(kernel);
  return CUDA_SUCCESS;
}

CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel kernel, CUdevice device) {
  CALL;
  NEED(find_kernel(kernel) && attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  if (!runs_on(*find_kernel(kernel), device)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *value = int(settings["kernel_threads"]);
  return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
  CALL;
  NEED(find_kernel(kernel) && is_device(device));
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
    find_kernel(kernel)->large_clusters[device] = value;
  } else {
    NEED(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= shared_limit(device));
    find_kernel(kernel)->shared_limit[device] = value;
  }
  return CUDA_SUCCESS;
}

CUresult cuKernelSetCacheConfig(CUkernel kernel, CUfunc_cache, CUdevice device) {
  CALL;
  NEED(find_kernel(kernel) && is_device(device));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** parameters, void** extra) {
  CALL;
  NEED(!extra);
  unsigned cluster = 1;
  for (unsigned index = 0; index < config->numAttrs; ++index) {
    const CUlaunchAttributeID id = config->attrs[index].id;
    const CUlaunchAttributeValue& value = config->attrs[index].value;
    if (id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) {
      call.entry += field("cooperative", value.cooperative);
    } else if (id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      call.entry += field("dependent", value.programmaticStreamSerializationAllowed);
    } else if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      const unsigned shape[] = {cluster = value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
      call.entry += field("cluster", list(shape, 3));
    } else {
      NEED(id == CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE);
      const bool spread = value.clusterSchedulingPolicyPreference == CU_CLUSTER_SCHEDULING_POLICY_SPREAD;
      call.entry += field("spread", spread);
    }
  }
  const Launch wanted{kernel,
                      {config->gridDimX, config->gridDimY, config->gridDimZ},
                      {config->blockDimX, config->blockDimY, config->blockDimZ},
                      config->sharedMemBytes,
                      config->hStream,
                      parameters};
  return verdict(call, launch(call, wanted, cluster));
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  CALL;
  NEED(is_device(device));
  *pool = CUmemoryPool(&memory_pools[device]);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  CALL;
  NEED(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
  *static_cast<uint64_t*>(value) = reinterpret_cast<MemoryPool*>(pool)->threshold;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  CALL;
  NEED(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
  reinterpret_cast<MemoryPool*>(pool)->threshold = read_at<uint64_t>(value);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* data, size_t bytes, CUstream stream) {
  CALL;
  NEED(context_of(stream) && bytes);
  call.entry += field("context", context_of(stream));
  *data = CUdeviceptr(allocate(call, bytes, stream, memory_pools[context_of(stream)->device]));
  return *data ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFreeAsync(CUdeviceptr data, CUstream stream) {
  CLEANUP;
  NEED(context_of(stream));
  call.entry += field("context", context_of(stream));
  return verdict(call, release(call, reinterpret_cast<void*>(data), stream));
}

CUresult cuMemGetAllocationGranularity(size_t* page, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  CALL;
  *page = kPage;
  return CUDA_SUCCESS;
}

// Reserved addresses count as an allocation, and fault until they are given access.
CUresult cuMemAddressReserve(CUdeviceptr* data, size_t bytes, size_t, CUdeviceptr, unsigned long long flags) {
  CALL;
  NEED(bytes && bytes % kPage == 0 && !flags);
  void* address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  allocations[address] = 0;  // none of it is the pool's
  *data = CUdeviceptr(address);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr data, size_t bytes) {
  CLEANUP;
  NEED(bytes % kPage == 0 && allocations.erase(reinterpret_cast<void*>(data)));
  munmap(reinterpret_cast<void*>(data), bytes);
  return verdict(call, nullptr);
}

// A handle is the size of its pages.
CUresult cuMemCreate(CUmemGenericAllocationHandle* pages, size_t bytes, const CUmemAllocationProp* memory,
                     unsigned long long flags) {
  CALL;
  NEED(memory->type == CU_MEM_ALLOCATION_TYPE_PINNED && memory->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  NEED(is_device(memory->location.id) && bytes && bytes % kPage == 0 && !flags);
  call.entry += field("bytes", bytes) + field("device", memory->location.id);
  *pages = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle) {
  CLEANUP;
  return verdict(call, nullptr);
}

CUresult cuMemMap(CUdeviceptr data, size_t bytes, size_t offset, CUmemGenericAllocationHandle pages,
                  unsigned long long flags) {
  CALL;
  NEED(allocations.count(reinterpret_cast<void*>(data)) && bytes == pages && !offset && !flags);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr data, size_t bytes, const CUmemAccessDesc* access, size_t count) {
  CALL;
  NEED(count == 1 && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  NEED(mprotect(reinterpret_cast<void*>(data), bytes, PROT_READ | PROT_WRITE) == 0);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr data, size_t bytes) {
  CLEANUP;
  NEED(bytes % kPage == 0 && mprotect(reinterpret_cast<void*>(data), bytes, PROT_NONE) == 0);
  return verdict(call, nullptr);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  CALL;
  NEED(context_of(stream) && !is_capturing(stream));
  std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr data, unsigned char value, size_t bytes, CUstream stream) {
  CALL;
  NEED(context_of(stream) && !is_capturing(stream));
  std::memset(reinterpret_cast<void*>(data), value, bytes);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  CALL;
  NEED(current() && !(flags & CU_EVENT_DISABLE_TIMING));
  *event = CUevent(events.create());
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  CALL;
  NEED(context_of(stream));
  return verdict(call, record(event, stream));
}

CUresult cuEventSynchronize(CUevent event) {
  CALL;
  NEED(events.find(event));
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
  CALL;
  return verdict(call, elapsed(milliseconds, start, stop));
}

CUresult cuEventDestroy(CUevent event) {
  CLEANUP;
  return verdict(call, destroy(events, event));
}

// The rules are those of this function's comment in cuda.h. The map holds a serial number, then only ones.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  CALL;
  static const std::map<int, std::pair<string, unsigned>> kTypes = {
      {CU_TENSOR_MAP_DATA_TYPE_UINT8, {"uint8", 1}},       {CU_TENSOR_MAP_DATA_TYPE_UINT16, {"uint16", 2}},
      {CU_TENSOR_MAP_DATA_TYPE_UINT32, {"uint32", 4}},     {CU_TENSOR_MAP_DATA_TYPE_INT32, {"int32", 4}},
      {CU_TENSOR_MAP_DATA_TYPE_UINT64, {"uint64", 8}},     {CU_TENSOR_MAP_DATA_TYPE_INT64, {"int64", 8}},
      {CU_TENSOR_MAP_DATA_TYPE_FLOAT16, {"float16", 2}},   {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, {"float32", 4}},
      {CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, {"bfloat16", 2}}, {CU_TENSOR_MAP_DATA_TYPE_FLOAT64, {"float64", 8}},
      {CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, {"tfloat32", 4}},
  };
  NEED(current() && kTypes.count(type) && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE);
  NEED(uintptr_t(map) % 128 == 0 && uintptr_t(address) % 16 == 0 && rank >= 1 && rank <= 5);
  const auto& [name, bytes] = kTypes.at(type);
  for (unsigned dim = 0; dim < rank; ++dim) {
    NEED(shape[dim] >= 1 && shape[dim] <= 1ull << 32 && box[dim] >= 1 && box[dim] <= 256 && steps[dim] == 1);
    NEED(dim == 0 || (strides[dim - 1] % 16 == 0 && strides[dim - 1] < 1ull << 40));
  }
  const unsigned span = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16u << swizzle;
  const bool nan = fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA;
  NEED(box[0] * bytes % 16 == 0 && (!span || box[0] * bytes <= span));
  NEED(promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B && (!nan || name.find('f') != name.npos));
  std::memset(map, 0xFF, sizeof *map);
  map->opaque[0] = cuuint64_t(++serial);
  call.entry += field("serial", serial) + field("dtype", quoted(name)) + field("address", address) +
                field("shape", list(shape, rank)) + field("strides", list(strides, rank - 1)) +
                field("box", list(box, rank)) + field("swizzle_bytes", span) + field("nan", nan);
  return CUDA_SUCCESS;
}
}
