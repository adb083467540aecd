// Drivers, opened at first use, and the devices behind them.
#pragma once

#include <string>
#include <vector>

#include "error.h"
#include "tilewright_driver.h"

namespace tw {

struct Device {
  const tw_driver* driver;
  DLDevice location;
  tw_device_info info;
  std::vector<const std::string*> targets;  // interned
  int64_t model_id;                         // the CRC-32 of the model's name
};

// Devices live until the process ends.
TW_API const Device& device_at(DLDevice location);
TW_API void load_driver(const char* path);
// The device types that have a driver, which may yet fail to open.
TW_API std::vector<int32_t> device_types();
// Enters the context in which the memory was allocated, and frees it. That fails only when the context is
// broken, which the caller's next use of it reports.
TW_API void release_memory(const Device& device, void* stream, void* context, void* data) noexcept;
// "cuda:0", or "cpu".
std::string name_of(DLDevice location);

inline void check(const char* problem, tw_status status = TW_ERROR_DEVICE) {
  if (problem) fail(status, problem);
}

// Makes a stream's context current while it lives.
class Scope : public tw_scope {
 public:
  Scope(const Device& where, void* on_stream, void* in_context = nullptr)
      : tw_scope{where.location.device_id, 0, on_stream, in_context, 0}, driver(*where.driver) {
    check(driver.enter(this));
  }
  ~Scope() { driver.leave(this); }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  bool capturing() const {
    int32_t answer = 0;
    if (driver.is_capturing) check(driver.is_capturing(this, &answer));
    return answer;
  }

  const tw_driver& driver;
};

inline const char* wait_for_all_streams(const Scope& scope) {
  const tw_driver& driver = scope.driver;
  return (driver.version > 1 && driver.synchronize_all ? driver.synchronize_all : driver.synchronize)(&scope);
}

inline bool has_lasting_memory(const tw_driver& driver) {
  return driver.version > 2 && driver.allocate_lasting && driver.release_lasting;
}

}  // namespace tw
