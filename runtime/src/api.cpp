// The C boundary: checks pointers and turns exceptions into statuses.
#include <cstddef>
#include <cstdio>

#include "call.h"
#include "reader.h"

static_assert(sizeof(tw_value) == 16 && offsetof(tw_value, count) == 4 && offsetof(tw_value, as) == 8);
static_assert(sizeof(tw_allocator) == 24 && sizeof(DLTensor) == 48);

namespace {

// A fixed array has no destructor to run at exit, and filling it cannot fail.
thread_local char last_error[4096];

tw_status report(tw_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

template <class Body>
tw_status guarded(bool pointers_given, const char* name, Body body) {
  try {
    if (!pointers_given) tw::fail(TW_ERROR_ARGUMENT, name, " was given a null pointer");
    body();
    return TW_OK;
  } catch (const tw::Error& error) {
    return report(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return report(TW_ERROR_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(TW_ERROR_INTERNAL, error.what());
  } catch (...) {
    if (!std::current_exception()) throw;  // not C++'s: the thread is being cancelled
    return report(TW_ERROR_INTERNAL, "an allocator or a driver threw an exception");
  }
}

}  // namespace

const char* tw_last_error(void) { return last_error; }

tw_status tw_bundle_open(const char* path, tw_bundle** bundle) {
  if (bundle) *bundle = nullptr;
  return guarded(path && bundle, __func__, [&] { *bundle = tw::open_bundle(path).release(); });
}

tw_status tw_bundle_read(const void* data, size_t size, tw_bundle** bundle) {
  if (bundle) *bundle = nullptr;
  return guarded(data && bundle, __func__,
                 [&] { *bundle = tw::read_bundle({static_cast<const char*>(data), size}).release(); });
}

void tw_bundle_close(tw_bundle* bundle) { delete bundle; }

tw_status tw_bundle_find(tw_bundle* bundle, const char* name, tw_function** function) {
  if (function) *function = nullptr;
  return guarded(bundle && name && function, __func__, [&] { *function = &bundle->find(name); });
}

tw_status tw_function_configured(tw_function* function, const char* configuration, tw_function** configured) {
  return guarded(function && configuration && configured, __func__,
                 [&] { *configured = &function->configured(configuration, false); });
}

tw_status tw_call(tw_function* function, const tw_value* arguments, size_t count, void* stream,
                  const tw_allocator* allocator, tw_results** results) {
  if (results) *results = nullptr;
  return guarded(function, __func__, [&] {
    if (allocator && !(allocator->allocate && allocator->release))
      tw::fail(TW_ERROR_ARGUMENT, function->interface->name, ": the allocator lacks a callback");
    std::unique_ptr<tw_results> kept(results ? new tw_results : nullptr);
    tw::call(*function, arguments, count, {stream, allocator, nullptr}, kept.get());
    if (results) *results = kept.release();
  });
}

const tw_value* tw_results_value(const tw_results* results) {
  return results ? results->values.begin() : nullptr;
}

void tw_results_release(tw_results* results) { delete results; }

tw_status tw_driver_load(const char* path) {
  return guarded(path, __func__, [&] { tw::load_driver(path); });
}
