// The miss handler: hands a call that has no plan to the Python function that can trace it.
#include <chrono>
#include <thread>

#include "invocation.h"
#include "module.h"

namespace tw::python {
namespace {

std::atomic<bool> stopping{false};
std::atomic<int> in_progress{0};

void handle_miss(const Miss& miss) {
  // Counted before the flag is read, so that either this thread sees the flag or `stop` sees the count.
  struct Counted {
    Counted() { ++in_progress; }
    ~Counted() { --in_progress; }
  } counted;
  if (stopping) return;
  const nb::gil_scoped_acquire gil;
  try {
    nb::list values;
    for (size_t index = 0; index < miss.arguments.names.size(); ++index)
      values.append(to_python(miss.arguments.values[index], describe_tensor));
    const DLDevice device = miss.device.location;
    call_method(static_cast<PyObject*>(miss.function.owner), "_miss",
                nb::str(miss.function.configuration.c_str()),
                called_from_python(miss.host) ? state_and_arrays(miss.host) : nb::none(), values,
                nb::make_tuple(int(device.device_type), device.device_id,
                               reinterpret_cast<uintptr_t>(miss.host.stream)),
                nb::make_tuple(reinterpret_cast<uintptr_t>(&miss.function), miss.generation),
                to_tuple(miss.read.begin(), int32_t(miss.read.size())));
  } catch (nb::python_error& error) {
    const std::string text = join(text_of(error.type().attr("__name__")), ": ", text_of(error.value()));
    const bool refused = nb::hasattr(error.value(), "_tilewright_refusal");
    if (called_from_python(miss.host)) error.restore();
    fail(refused ? TW_ERROR_REFUSED : TW_ERROR_PYTHON, text);
  }
}

// Taking the GIL of an interpreter that is finalising would end or hang the thread.
void stop() {
  stopping = true;
  set_miss_handler(nullptr);
  const nb::gil_scoped_release released;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (in_progress && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace

void start_jit() {
  set_miss_handler(handle_miss);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(stop));
}

}  // namespace tw::python
