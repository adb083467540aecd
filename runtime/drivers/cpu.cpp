// The host processor. A binary is a shared library whose symbol runs a range of programs.
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <utility>

#include "drivers.h"
#include "thread_pool.h"

namespace tw::drivers {
namespace {

// `tiles` has the binary's shared bytes. Returns null, or the message of a failed assertion.
using Kernel = const char* (*)(void** parameters, const uint32_t* grid, uint64_t begin, uint64_t end,
                               void* tiles);

const char* supported_targets() {
#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
  if (!(HAS("sse4.2") && HAS("ssse3") && HAS("popcnt"))) return "cpu:x86-64";
  if (!(HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2"))) return "cpu:x86-64-v2 cpu:x86-64";
  if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512cd") && HAS("avx512dq") && HAS("avx512vl")))
    return "cpu:x86-64-v3 cpu:x86-64-v2 cpu:x86-64";
  return "cpu:x86-64-v4 cpu:x86-64-v3 cpu:x86-64-v2 cpu:x86-64";
#undef HAS
#else
  return "cpu:armv8-a";
#endif
}

const char* open(int32_t* count) {
  *count = 1;
  return thread_count() ? nullptr : "TILEWRIGHT_NUM_THREADS must be a number from 1 to 1024";
}

const char* describe(int32_t, tw_device_info* info) {
  std::string model = "CPU";
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; model == "CPU" && std::getline(processors, line);)
    if (line.rfind("model name", 0) == 0 && line.find(": ") != line.npos)
      model = line.substr(line.find(": ") + 2);
  std::snprintf(info->model, sizeof info->model, "%s", model.c_str());
  std::snprintf(info->targets, sizeof info->targets, "%s", supported_targets());
  info->multiprocessors = thread_count();
  info->cache_bytes = 2 << 20;
  info->max_shared_bytes = INT32_MAX;
  info->max_threads = 1;
  info->max_grid[0] = INT32_MAX;
  info->max_grid[1] = info->max_grid[2] =
      UINT16_MAX;  // as on a GPU, so that tests on a CPU find the same faults
  return nullptr;
}

// The loader knows libraries by name, and descriptors are recycled. So a serial number is spelt into the path
// with parts that do not change its meaning. A debugger opens that path too, and for it "self" is the
// debugger.
std::string unique_path(int descriptor) {
  static std::atomic<uint64_t> serial{0};
  char process[32] = {};  // as this /proc numbers it, which in a container may not be getpid()
  const bool known = readlink("/proc/self", process, sizeof process - 1) > 0;
  std::string path = std::string("/proc/") + (known ? process : "self") + "/fd/";
  for (uint64_t bits = ++serial; bits; bits >>= 1) path += bits & 1 ? "./" : ".//";
  return path + std::to_string(descriptor);
}

// Once the descriptor is closed, its number may go to a pipe, on which a debugger that attaches would wait
// for ever.
void forget_path(void* library) {
  link_map* map = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, &map) == 0)
    std::snprintf(map->l_name, std::strlen(map->l_name) + 1, "[tilewright]");
}

const char* load(const tw_scope*, const tw_kernel_info* kernel, void** library, void** handle) {
  if (!*library) {
    const int file = memfd_create("tilewright", MFD_CLOEXEC);
    if (file < 0) return message("memfd_create: %s", std::strerror(errno));
    const bool written = write(file, kernel->image, kernel->image_bytes) == ssize_t(kernel->image_bytes);
    if (written) *library = dlopen(unique_path(file).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (*library) forget_path(*library);
    close(file);
    if (!*library) return message("%s", written ? dlerror() : "there is no memory for its code");
  }
  *handle = dlsym(*library, kernel->symbol);
  return *handle ? nullptr : "the binary lacks that symbol";
}

// Tiles live here and not on the stack, which a large one would overflow. It has no destructor, since other
// destructors and exit handlers may still launch kernels after that has run.
struct TileMemory {
  void* at_least(size_t bytes) {
    if (bytes < size) return data;
    static pthread_key_t key;
    static const bool has_key = 0 == pthread_key_create(&key, [](void* memory) {
                                  std::free(std::exchange(*static_cast<TileMemory*>(memory), {}).data);
                                });
    if (has_key) pthread_setspecific(key, this);
    std::free(data);
    size = (bytes + 4096) & ~size_t(4095);
    if (!(data = std::aligned_alloc(4096, size))) size = 0;
    return data;
  }
  void* data = nullptr;
  size_t size = 0;
};

struct Job {
  const tw_launch_info& launch;
  std::atomic<const char*> problem{nullptr};
};

void run_range(void* context, uint64_t begin, uint64_t end) {
  thread_local TileMemory memory;
  Job& job = *static_cast<Job*>(context);
  void* tiles = memory.at_least(job.launch.kernel->shared_bytes);
  const auto kernel = reinterpret_cast<Kernel>(job.launch.handle);
  const char* problem =
      tiles ? kernel(job.launch.parameters, job.launch.grid, begin, end, tiles) : "no memory for tiles";
  if (problem) job.problem = problem;
}

const char* launch(const tw_scope*, const tw_launch_info* launch) {
  Job job{*launch};
  const uint64_t programs = uint64_t(launch->grid[0]) * launch->grid[1] * launch->grid[2];
  launch->brief ? run_range(&job, 0, programs) : parallel_for(programs, run_range, &job);
  return job.problem;
}

constexpr const char* kDone = nullptr;

}  // namespace

const tw_driver cpu = {
    TW_DRIVER_VERSION,
    kDLCPU,
    "cpu",
    open,
    describe,
    [](tw_scope*) { return kDone; },
    [](const tw_scope*) {},
    load,
    launch,
    [](const tw_scope*, size_t bytes, void** data) {
      return posix_memalign(data, 64, bytes) ? "out of memory" : kDone;
    },
    [](const tw_scope*, void* data) { return std::free(data), kDone; },
    [](const tw_scope*, void* to, const void* from, size_t bytes) {
      return std::memmove(to, from, bytes), kDone;
    },
    [](const tw_scope*, void* data, size_t bytes) { return std::memset(data, 0, bytes), kDone; },
    [](const tw_scope*) { return kDone; },
    nullptr,
    nullptr,
    nullptr,
    nullptr,
    nullptr,
    nullptr,
};

}  // namespace tw::drivers
