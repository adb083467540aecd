#include "device.h"

#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>

#include "../drivers/drivers.h"
#include "checksum.h"
#include "intern.h"

namespace tw {
namespace {

constexpr int32_t kDeviceTypes = 64, kDevices = 64;

// Plain data, so that nothing is destroyed at exit while other threads run.
struct Family {
  std::atomic<const tw_driver*> loaded;
  bool open;
  int32_t count;
  std::atomic<const Device*> devices[kDevices];
} families[kDeviceTypes];
std::mutex mutex;

const tw_driver* driver_for(int32_t type) {
  if (type < 0 || type >= kDeviceTypes) return nullptr;
  if (const tw_driver* loaded = families[type].loaded) return loaded;
  for (const tw_driver* driver : {&drivers::cpu, &drivers::cuda, &drivers::hip})
    if (driver->device_type == type) return driver;
  return nullptr;
}

// C callers may put any number into the enum, so it is read as one.
int32_t type_of(const DLDevice& location) {
  int32_t type;
  std::memcpy(&type, &location.device_type, sizeof type);
  return type;
}

[[gnu::noinline]] const Device& open_device(DLDevice location) {
  std::lock_guard lock(mutex);
  const int32_t type = type_of(location), id = location.device_id;
  const tw_driver* driver = driver_for(type);
  if (!driver) fail(TW_ERROR_DEVICE, "there is no driver for DLPack device type ", type);
  Family& family = families[type];
  if (!family.open) check(driver->open(&family.count));
  family.open = true;
  if (id < 0 || id >= std::min(family.count, kDevices))
    fail(TW_ERROR_DEVICE, "there is no device ", driver->name, ":", id, "; the driver has ", family.count);
  if (const Device* known = family.devices[id]) return *known;

  auto device = std::make_unique<Device>(Device{driver, location, {}, {}, 0});
  check(driver->describe(id, &device->info));
  std::istringstream targets(device->info.targets);
  for (std::string target; targets >> target;) device->targets.push_back(&intern(target));
  if (device->targets.empty()) fail(TW_ERROR_DEVICE, "the driver names no target for ", name_of(location));
  device->model_id = crc32(device->info.model);
  family.devices[id].store(device.get(), std::memory_order_release);
  return *device.release();
}

}  // namespace

const Device& device_at(DLDevice location) {
  const int32_t type = type_of(location);
  if (uint32_t(type) < kDeviceTypes && uint32_t(location.device_id) < kDevices)
    if (const Device* device = families[type].devices[location.device_id].load(std::memory_order_acquire))
      return *device;
  return open_device(location);
}

void release_memory(const Device& device, void* stream, void* context, void* data) noexcept {
  // Nobody could ask again, so one failure to enter does not lose the memory.
  for (int attempt = 0; attempt < 2; ++attempt) {
    tw_scope scope{device.location.device_id, 0, stream, context, 0};
    if (device.driver->enter(&scope)) continue;
    device.driver->release(&scope, data);
    return device.driver->leave(&scope);
  }
}

void load_driver(const char* path) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) fail(TW_ERROR_DEVICE, "cannot load a driver: ", dlerror());
  const auto table = reinterpret_cast<const tw_driver* (*)()>(dlsym(library, "tw_driver_table"));
  const tw_driver* driver = table ? table() : nullptr;
  if (!driver) fail(TW_ERROR_DEVICE, path, " does not export tw_driver_table");
  if (driver->version < 1 || driver->version > TW_DRIVER_VERSION)
    fail(TW_ERROR_DEVICE, path, " has driver interface ", driver->version, " but this runtime has ",
         TW_DRIVER_VERSION, ". Rebuild it against this tilewright_driver.h.");
  if (!(driver->name && driver->open && driver->describe && driver->enter && driver->leave && driver->load &&
        driver->launch && driver->allocate && driver->release && driver->copy && driver->clear &&
        driver->synchronize))
    fail(TW_ERROR_DEVICE, path, " leaves a required entry of its table null");
  if (uint32_t(driver->device_type) >= kDeviceTypes)
    fail(TW_ERROR_DEVICE, path, " names the unknown device type ", driver->device_type);
  std::lock_guard lock(mutex);
  Family& family = families[driver->device_type];
  if (family.open && family.loaded != driver)
    fail(TW_ERROR_DEVICE, path, " comes too late: another driver already serves its device type");
  family.loaded = driver;
}

std::vector<int32_t> device_types() {
  std::vector<int32_t> types;
  for (int32_t type = 0; type < kDeviceTypes; ++type)
    if (driver_for(type)) types.push_back(type);
  return types;
}

[[gnu::noinline]] std::string name_of(DLDevice location) {
  const int32_t type = type_of(location);
  if (type == kDLCPU) return "cpu";
  const tw_driver* driver = driver_for(type);
  return driver ? join(driver->name, ":", location.device_id) : join("DLPack device type ", type);
}

}  // namespace tw
