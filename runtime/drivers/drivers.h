// The built-in drivers, and what they share.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <initializer_list>

#include "tilewright_driver.h"

namespace tw::drivers {

extern const tw_driver cpu, cuda, hip;

// Formats a failure into this thread's buffer.
[[gnu::cold, gnu::format(printf, 1, 2)]] const char* message(const char* format, ...);

// Sets `function`, or leaves the name of the first missing symbol in `missing`.
template <class Function>
void bind(void* library, const char* symbol, Function*& function, const char*& missing) {
  function = reinterpret_cast<Function*>(dlsym(library, symbol));
  if (!function && !missing) missing = symbol;
}

// Has a device's default pool keep the memory that is freed. As it starts out, it returns all of that to the
// system at each synchronisation, and the next call pays for a new allocation. A threshold that the program
// has set is left alone. `Api` gives a driver's pool calls, each returning null or a message. Failing costs
// only time, so it is not reported, and not tried again.
template <class Api>
void keep_pool_memory(const tw_scope* scope, decltype(tw_driver::is_capturing) is_capturing) {
  static std::atomic<bool> tried[64];
  if (tried[scope->device].load(std::memory_order_relaxed) || !Api::available()) return;
  int32_t capturing = 0;
  if (is_capturing(scope, &capturing) || capturing) return;  // a capture forbids many calls
  tried[scope->device].store(true, std::memory_order_relaxed);
  void* pool = nullptr;
  uint64_t threshold = 0, unlimited = UINT64_MAX;
  if (!Api::default_pool(&pool, scope->device) && !Api::get_threshold(pool, &threshold) && !threshold)
    Api::set_threshold(pool, &unlimited);
}

// Times `work` between two events. `Api` gives a driver's event calls, each returning null or a message.
template <class Api>
const char* time_with_events(const tw_scope* scope, void (*work)(void*), void* context, double* seconds) {
  void *start = nullptr, *stop = nullptr;
  float milliseconds = 0;
  const char* problem = Api::create(&start);
  if (!problem) problem = Api::create(&stop);
  if (!problem) problem = Api::record(start, scope->stream);
  if (!problem) work(context), problem = Api::record(stop, scope->stream);
  if (!problem) problem = Api::wait(stop);
  if (!problem) problem = Api::elapsed(&milliseconds, start, stop);
  for (void* event : {start, stop})
    if (event) Api::destroy(event);
  *seconds = milliseconds * 1e-3;
  return problem;
}

}  // namespace tw::drivers

// Returns from the calling function if an entry of a driver table fails.
#define TW_TRY(call) \
  if (const char* tw_problem = (call)) return tw_problem
