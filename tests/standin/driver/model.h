// The imaginary machine behind both stand-in drivers: two devices whose memory is the host's.
// Each library includes this once, and machine.py drives it through the standin_* functions.
#pragma once

#include <elf.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace {

using std::string;
using std::to_string;

constexpr int kDevices = 2;

// The first free slot is taken, so a destroyed object's address comes back at once.
template <class T>
struct Pool {
  T* create() {
    T* slot = std::find_if(slots, slots + 64, [](const T& other) { return !other.live; });
    if (slot == slots + 64) std::abort();
    *slot = T{};
    slot->live = true;
    return slot;
  }
  T* find(const void* handle) {
    for (T& slot : slots)
      if (&slot == handle && slot.live) return &slot;
    return nullptr;
  }
  int64_t count() const {
    return std::count_if(slots, slots + 64, [](const T& slot) { return slot.live; });
  }
  T slots[64];
};

struct Context {
  bool live;
  int device;
  uint64_t id;
};
struct Stream {
  bool live, capturing, paused, green;
  Context* context;
  std::vector<std::function<void()>> waiting;  // the launches of its graph, or those queued during a pause
};
struct Event {
  bool live, recorded;
  int64_t time;
};
// All of it is read from the binary, and none is taken from the launcher.
struct Kernel {
  string name;
  const char* image = nullptr;  // null once its module is unloaded
  std::vector<size_t> parameter_bytes;
  unsigned threads = 0;
  int place = 0;  // a cubin's capability, or the device of a module
  int shared_limit[kDevices] = {48 << 10, 48 << 10};
  bool large_clusters[kDevices] = {};
};

std::mutex mutex;
Pool<Context> contexts;
Pool<Stream> streams;
Pool<Event> events;
std::deque<Kernel> kernels;
std::map<void*, size_t> allocations;
std::map<string, int64_t> settings = {{"recording", 1}, {"devices", kDevices}, {"kernel_threads", 1024}};
// A device's default pool. At a synchronisation it gives back what it holds beyond its threshold.
struct MemoryPool {
  uint64_t threshold, reserved;
} memory_pools[kDevices];
int64_t modules, nanoseconds, serial;
string journal, failing_call;
int failing_in;

// ---- The journal: a JSON object for each call ----

string field(const char* name, const string& json) { return string(",\"") + name + "\":" + json; }
string field(const char* name, uint64_t number) { return field(name, to_string(number)); }
string field(const char* name, const void* address) { return field(name, uint64_t(address)); }
string quoted(const string& text) { return '"' + text + '"'; }

template <class T>
string list(const T* numbers, size_t count) {
  string json;
  for (size_t index = 0; index < count; ++index) json += (index ? "," : "") + to_string(numbers[index]);
  return "[" + json + "]";
}

// Holds the lock for one driver call, and writes it down.
struct Call {
  explicit Call(const char* name) : entry("{\"call\":" + quoted(name)) {
    fails = failing_in && (failing_call.empty() || failing_call == name) && --failing_in == 0;
    if (fails) entry += field("failed", 1);
  }
  ~Call() {
    if (settings["recording"] || misused) journal += entry + "}\n";
  }
  // What a real driver refuses or leaves undefined. It fails the test, whatever the caller makes of `code`.
  template <class Code>
  Code misuse(Code code, const string& what) {
    misused = true;
    entry += field("misuse", quoted(what));
    return code;
  }
  std::lock_guard<std::mutex> lock{mutex};
  string entry;
  bool fails, misused = false;
};

template <class T>
T read_at(const void* start, size_t offset = 0) {
  T value;
  std::memcpy(&value, static_cast<const char*>(start) + offset, sizeof value);
  return value;
}

bool is_elf(const void* image, int machine) {
  return std::memcmp(image, ELFMAG, SELFMAG) == 0 && read_at<Elf64_Ehdr>(image).e_machine == machine;
}

std::string_view section(const char* image, const string& name) {
  const auto header = read_at<Elf64_Ehdr>(image);
  const auto at = [&](size_t index) {
    return read_at<Elf64_Shdr>(image, header.e_shoff + index * header.e_shentsize);
  };
  for (size_t index = 0; index < header.e_shnum; ++index)
    if (name == image + at(header.e_shstrndx).sh_offset + at(index).sh_name)
      return {image + at(index).sh_offset, at(index).sh_size};
  return {};
}

Kernel* find_kernel(const void* handle) {
  for (Kernel& kernel : kernels)
    if (&kernel == handle) return &kernel;
  return nullptr;
}

Context* new_context(int device) {
  Context* context = contexts.create();
  context->device = device;
  context->id = ++serial;
  return context;
}

bool is_capturing(const void* stream) { return streams.find(stream) && streams.find(stream)->capturing; }

// ---- Work. Each returns what is wrong, or null. ----

struct Launch {
  const void* kernel;
  unsigned grid[3], block[3], shared_bytes;
  const void* stream;
  void** parameters;
};

// GPU code cannot run here, so the one kernel whose results the tests read is done by hand.
std::function<void()> play_add(const Kernel& kernel, const Launch& launch) {
  const auto pointer = [&](int index) { return read_at<float*>(launch.parameters[index]); };
  const int64_t count = std::min<int64_t>(read_at<int32_t>(launch.parameters[3]), launch.grid[0] * 1024ll);
  return [&kernel, count, x = pointer(0), y = pointer(1), out = pointer(2)] {
    // A driver that loads lazily reads the image as late as this.
    if (!kernel.image || std::memcmp(kernel.image, ELFMAG, SELFMAG) != 0) std::abort();
    for (int64_t index = 0; index < count; ++index) out[index] = x[index] + y[index];
  };
}

const char* run(Call& call, const Launch& launch, const Context& context) {
  const Kernel& kernel = *find_kernel(launch.kernel);
  if (!launch.grid[0] || !launch.grid[1] || !launch.grid[2]) return "an empty grid";
  if (launch.grid[0] > INT32_MAX || launch.grid[1] > 65535 || launch.grid[2] > 65535) return "a vast grid";
  if (launch.block[0] != kernel.threads || launch.block[1] != 1 || launch.block[2] != 1)
    return "not the block that the kernel was compiled for";
  string parameters;
  for (size_t index = 0; index < kernel.parameter_bytes.size(); ++index)
    parameters += (index ? "," : "") +
                  list(static_cast<const uint8_t*>(launch.parameters[index]), kernel.parameter_bytes[index]);
  call.entry += field("kernel", quoted(kernel.name)) + field("handle", launch.kernel) +
                field("grid", list(launch.grid, 3)) + field("threads", launch.block[0]) +
                field("shared", launch.shared_bytes) + field("stream", launch.stream) +
                field("context", &context) + field("device", context.device) +
                field("captured", is_capturing(launch.stream)) + field("parameters", "[" + parameters + "]");
  // Fewer programs are faster, so the tuner's winner is known.
  nanoseconds += 10000 * int64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2];
  if (kernel.name != "played_add") return nullptr;
  Stream* stream = streams.find(launch.stream);
  const auto work = play_add(kernel, launch);
  stream && (stream->capturing || stream->paused) ? stream->waiting.push_back(work) : work();
  return nullptr;
}

uint64_t bytes_in_use() {
  uint64_t total = 0;
  for (const auto& allocation : allocations) total += allocation.second;
  return total;
}

void trim(MemoryPool& pool) {
  pool.reserved = std::min(pool.reserved, std::max(pool.threshold, bytes_in_use()));
}

void* allocate(Call& call, size_t bytes, const void* stream, MemoryPool& pool) {
  void* data = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  if (data) allocations[data] = bytes;
  call.entry += field("address", data) + field("bytes", bytes) + field("stream", stream);
  call.entry += field("from_system", bytes_in_use() > pool.reserved);
  pool.reserved = std::max(pool.reserved, bytes_in_use());
  return data;
}

const char* release(Call& call, void* data, const void* stream) {
  call.entry += field("address", data) + field("stream", stream);
  if (!allocations.erase(data)) return "not an allocation";
  std::free(data);
  return nullptr;
}

const char* record(const void* handle, const void* stream) {
  Event* event = events.find(handle);
  if (!event || is_capturing(stream)) return "not an event, or timing during a capture";
  *event = {true, true, nanoseconds};
  return nullptr;
}

const char* elapsed(float* milliseconds, const void* from, const void* to) {
  const Event *start = events.find(from), *stop = events.find(to);
  if (!start || !stop || !start->recorded || !stop->recorded) return "not a recorded event";
  *milliseconds = float(stop->time - start->time) * 1e-6f;
  return nullptr;
}

template <class T>
const char* destroy(Pool<T>& pool, const void* handle) {
  if (!pool.find(handle)) return "not a live handle";
  pool.find(handle)->live = false;
  return nullptr;
}

}  // namespace

#define LOCKED const std::lock_guard<std::mutex> lock(mutex)

extern "C" {

void standin_set(const char* name, int64_t value) {
  LOCKED;
  settings[name] = value;
}

// Fails the `nth` call from now with this name, or with any if it is empty. 0 fails none.
void standin_fail(const char* name, int nth) {
  LOCKED;
  failing_call = name, failing_in = nth;
}

const char* standin_take_journal() {
  LOCKED;
  thread_local string taken;
  taken = std::move(journal);
  journal.clear();
  return taken.c_str();
}

// Allocations, events, and modules or libraries.
void standin_count(int64_t* counts) {
  LOCKED;
  counts[0] = int64_t(allocations.size()), counts[1] = events.count(), counts[2] = modules;
}

void* standin_create_context(int device) {
  LOCKED;
  return new_context(device);
}

void* standin_create_stream(void* context) {
  LOCKED;
  Stream* stream = streams.create();
  stream->context = contexts.find(context);
  return stream;
}

void standin_destroy_context(void* context) {
  LOCKED;
  if (destroy(contexts, context)) std::abort();
  for (Stream& stream : streams.slots) stream.live &= stream.context != context;
}

void standin_capture(void* stream, int capturing) {
  LOCKED;
  streams.find(stream)->capturing = capturing;
}

void standin_make_green(void* stream) {
  LOCKED;
  streams.find(stream)->green = true;
}

void standin_pause(void* stream) {
  LOCKED;
  streams.find(stream)->paused = true;
}

void standin_run_waiting(void* stream) {
  LOCKED;
  for (const auto& work : streams.find(stream)->waiting) work();
}
}
