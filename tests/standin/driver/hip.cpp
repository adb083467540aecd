// Plays libamdhip64. The compiler holds each definition to its declaration in the real hip_runtime_api.h.
#include <hip/hip_runtime_api.h>

#include "model.h"

namespace {

struct Module {
  bool live;
  const char* image;
  int device;
};

Pool<Module> loaded;
const Context devices[kDevices] = {{true, 0, 0}, {true, 1, 0}};
thread_local int current;
thread_local std::vector<int> earlier;

bool is_device(int device) { return device >= 0 && device < settings["devices"]; }

int device_of(hipStream_t stream) {
  if (!stream || stream == hipStreamLegacy || stream == hipStreamPerThread) return current;
  return streams.find(stream) ? streams.find(stream)->context->device : -1;
}

// The metadata is MessagePack, where a short string starts with 0xA0 plus its length.
size_t after_key(std::string_view note, const string& key, size_t from) {
  const size_t at = note.find(char(0xA0 + key.size()) + key, from);
  return at == note.npos ? at : at + 1 + key.size();
}

unsigned number_at(std::string_view note, size_t at) {
  const auto byte = [&](size_t offset) { return unsigned(uint8_t(note[at + offset])); };
  return byte(0) == 0xCD ? byte(1) << 8 | byte(2) : byte(0) == 0xCC ? byte(1) : byte(0);
}

void read_metadata(std::string_view note, Kernel& kernel) {
  kernel.threads = number_at(note, after_key(note, ".max_flat_workgroup_size", 0));
  for (size_t at = 0; (at = after_key(note, ".size", at)) != note.npos;)
    if (note.substr(after_key(note, ".value_kind", at) + 1, 7) != "hidden_")
      kernel.parameter_bytes.push_back(number_at(note, at));
}

hipError_t verdict(Call& call, const char* problem) {
  if (problem) return call.misuse(hipErrorInvalidValue, problem);
  return call.fails ? hipErrorUnknown : hipSuccess;
}

const char* launch(Call& call, const Launch& launch) {
  const Kernel* kernel = find_kernel(launch.kernel);
  if (device_of(hipStream_t(launch.stream)) != current) return "the stream's device is not current";
  if (!kernel || kernel->place != current) return "not a function of a module on this device";
  if (launch.shared_bytes > 64 << 10) return "too much shared memory";
  if (uint64_t(launch.grid[0]) * launch.block[0] > UINT32_MAX) return "2**32 threads or more";
  return run(call, launch, devices[current]);
}

}  // namespace

#define CALL           \
  Call call(__func__); \
  if (call.fails) return hipErrorUnknown
#define NEED(condition) \
  if (!(condition)) return call.misuse(hipErrorInvalidValue, "it needs " #condition)
// A call that gives something back reports its failure and still takes effect, as after an earlier fault.
#define CLEANUP Call call(__func__)

extern "C" {

// HIP has a current device, so a context stands for its device here.
void standin_thread_state(int64_t* state) { state[0] = current, state[1] = int64_t(earlier.size()); }
void standin_push(void* context) {
  earlier.push_back(current);
  current = static_cast<Context*>(context)->device;
}
void standin_pop() {
  current = earlier.back();
  earlier.pop_back();
}

const char* hipGetErrorString(hipError_t code) {
  return code == hipErrorUnknown ? "failed on demand" : "refused";
}

hipError_t hipInit(unsigned flags) {
  CALL;
  NEED(flags == 0);
  return hipSuccess;
}

hipError_t hipRuntimeGetVersion(int* version) {
  CALL;
  *version = settings["version"] ? int(settings["version"]) : HIP_VERSION;
  return hipSuccess;
}

hipError_t hipGetDeviceCount(int* count) {
  CALL;
  *count = int(settings["devices"]);
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  CALL;
  NEED(is_device(device));
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "Stand-in gfx942 (%d)", int(settings["model"]));
  std::strcpy(properties->gcnArchName, "gfx942:sramecc+:xnack-");
  properties->multiProcessorCount = 100 + device;
  properties->l2CacheSize = 4096;
  properties->sharedMemPerBlock = 64 << 10;
  properties->maxThreadsPerBlock = 1024;
  properties->maxGridSize[0] = INT32_MAX;
  properties->maxGridSize[1] = properties->maxGridSize[2] = 65535;
  return hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  CALL;
  *device = current;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  CLEANUP;
  NEED(is_device(device));
  current = device;
  return verdict(call, nullptr);
}

hipError_t hipStreamGetDevice(hipStream_t stream, hipDevice_t* device) {
  CALL;
  NEED(streams.find(stream));
  *device = device_of(stream);
  return hipSuccess;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  CALL;
  NEED(device_of(stream) == current);
  *status = is_capturing(stream) ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return hipSuccess;
}

hipError_t hipDeviceSynchronize() {
  CALL;
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  CALL;
  NEED(device_of(stream) == current && !is_capturing(stream));
  call.entry += field("stream", stream);
  trim(memory_pools[current]);
  return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  CALL;
  if (!is_elf(image, EM_AMDGPU)) return hipErrorInvalidImage;
  *module = hipModule_t(&(*loaded.create() = {true, static_cast<const char*>(image), current}));
  call.entry += field("device", current);
  ++modules;
  return hipSuccess;
}

hipError_t hipModuleUnload(hipModule_t module) {
  CLEANUP;
  --modules;
  for (Kernel& kernel : kernels)
    if (loaded.find(module) && kernel.image == loaded.find(module)->image) kernel.image = nullptr;
  return verdict(call, destroy(loaded, module));
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t handle, const char* name) {
  CALL;
  const Module* module = loaded.find(handle);
  NEED(module && module->device == current);
  if (section(module->image, ".dynstr").find('\0' + string(name) + ".kd" + '\0') == string::npos)
    return hipErrorNotFound;
  Kernel& kernel = kernels.emplace_back();
  kernel.name = name;
  kernel.image = module->image;
  kernel.place = current;
  read_metadata(section(module->image, ".note"), kernel);
  *function = hipFunction_t(&kernel);
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned x, unsigned y, unsigned z, unsigned block_x,
                                 unsigned block_y, unsigned block_z, unsigned shared, hipStream_t stream,
                                 void** parameters, void** extra) {
  CALL;
  NEED(!extra);
  return verdict(call,
                 launch(call, {kernel, {x, y, z}, {block_x, block_y, block_z}, shared, stream, parameters}));
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t kernel, unsigned x, unsigned y, unsigned z,
                                            unsigned block_x, unsigned block_y, unsigned block_z,
                                            unsigned shared, hipStream_t stream, void** parameters) {
  CALL;
  call.entry += field("cooperative", 1);
  return verdict(call,
                 launch(call, {kernel, {x, y, z}, {block_x, block_y, block_z}, shared, stream, parameters}));
}

hipError_t hipDeviceGetDefaultMemPool(hipMemPool_t* pool, int device) {
  CALL;
  NEED(device == current);
  *pool = hipMemPool_t(&memory_pools[device]);
  return hipSuccess;
}

hipError_t hipMemPoolGetAttribute(hipMemPool_t pool, hipMemPoolAttr attribute, void* value) {
  CALL;
  NEED(attribute == hipMemPoolAttrReleaseThreshold);
  *static_cast<uint64_t*>(value) = reinterpret_cast<MemoryPool*>(pool)->threshold;
  return hipSuccess;
}

hipError_t hipMemPoolSetAttribute(hipMemPool_t pool, hipMemPoolAttr attribute, void* value) {
  CALL;
  NEED(attribute == hipMemPoolAttrReleaseThreshold);
  reinterpret_cast<MemoryPool*>(pool)->threshold = read_at<uint64_t>(value);
  return hipSuccess;
}

hipError_t hipMallocAsync(void** data, size_t bytes, hipStream_t stream) {
  CALL;
  NEED(device_of(stream) == current && bytes);
  *data = allocate(call, bytes, stream, memory_pools[current]);
  return *data ? hipSuccess : hipErrorOutOfMemory;
}

hipError_t hipFreeAsync(void* data, hipStream_t stream) {
  CLEANUP;
  NEED(device_of(stream) == current);
  return verdict(call, release(call, data, stream));
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  CALL;
  NEED(device_of(stream) == current && !is_capturing(stream) && kind == hipMemcpyDefault);
  std::memcpy(to, from, bytes);
  return hipSuccess;
}

hipError_t hipMemsetAsync(void* data, int value, size_t bytes, hipStream_t stream) {
  CALL;
  NEED(device_of(stream) == current && !is_capturing(stream));
  std::memset(data, value, bytes);
  return hipSuccess;
}

hipError_t hipEventCreate(hipEvent_t* event) {
  CALL;
  *event = hipEvent_t(events.create());
  return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  CALL;
  NEED(device_of(stream) == current);
  return verdict(call, record(event, stream));
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  CALL;
  NEED(events.find(event));
  return hipSuccess;
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop) {
  CALL;
  return verdict(call, elapsed(milliseconds, start, stop));
}

hipError_t hipEventDestroy(hipEvent_t event) {
  CLEANUP;
  return verdict(call, destroy(events, event));
}
}
