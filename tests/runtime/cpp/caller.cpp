// A library for a Python process. It calls a function by its handle, from a thread that Python has never
// seen.
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <tilewright.hpp>

namespace {

std::string message;
tw_function* kept;

}  // namespace

extern "C" {

const char* last_message() { return message.c_str(); }

// Calls `function(x, out)`, and gives the int that it returns.
int call(tw_function* handle, const char* configuration, int device_type, float* x, float* out, int64_t size,
         int64_t* returned) {
  int status = TW_OK;
  std::thread([&] {
    try {
      const DLDevice device{DLDeviceType(device_type), 0};
      const tilewright::TensorView from(x, {size}, device), to(out, {size}, device);
      *returned = tilewright::Function(handle).configured(configuration)(from, to).integer();
    } catch (const tilewright::Error& error) {
      status = error.status();
      message = error.what();
    }
  }).join();
  return status;
}

// Prints how calls of 2 and of 8 elements end.
void report(tw_function* handle) {
  for (int64_t size : {2, 8}) {
    alignas(16) float x[8] = {1, 2}, out[8] = {};
    int64_t returned;
    const int status = call(handle, "", kDLCPU, x, out, size, &returned);
    std::printf("%d %g %s\n", status, out[1], status ? last_message() : "");
    std::fflush(stdout);
  }
}

// The C library's handlers run when the interpreter has gone.
void report_at_exit(tw_function* handle) {
  kept = handle;
  std::atexit([] { report(kept); });
}
}
