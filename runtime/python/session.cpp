// A device and a stream as the JIT and the tuner see them: facts, raw memory and a stopwatch.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <exception>

#include "call.h"
#include "module.h"
#include "reader.h"

namespace tw::python {
namespace {

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

struct Session {
  Session(int type, int id, uintptr_t on_stream)
      : device(device_at({DLDeviceType(type), id})), stream(pointer(on_stream)) {}

  template <class Entry, class... Rest>
  void use(Entry entry, Rest... rest) const {
    const Scope scope(device, stream);
    check((scope.driver.*entry)(&scope, rest...));
  }

  // A trial's one argument is an empty tensor at address 0, so that its plan's offsets are addresses.
  void run(tw_function& trial) const {
    int64_t size = 0;
    const DLTensor origin{nullptr, device.location, 1, {kDLUInt, 8, 1}, &size, nullptr, 0};
    const tw_value argument = tw_tensor(&origin);
    call(trial, &argument, 1, {stream, nullptr, nullptr}, nullptr);
  }

  double time(tw_function& trial) const {
    const Scope scope(device, stream);
    if (!scope.driver.time) {
      use(&tw_driver::synchronize);
      const auto start = std::chrono::steady_clock::now();
      run(trial);
      use(&tw_driver::synchronize);
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    struct Work {
      const Session& session;
      tw_function& trial;
      std::exception_ptr error;
    } work{*this, trial, nullptr};
    const auto body = [](void* context) {
      Work& given = *static_cast<Work*>(context);
      try {
        given.session.run(given.trial);
      } catch (const std::exception&) {
        given.error = std::current_exception();
      }
    };
    double seconds = 0;
    const char* problem = scope.driver.time(&scope, body, &work, &seconds);
    if (work.error) std::rethrow_exception(work.error);
    check(problem);
    return seconds;
  }

  const Device& device;
  void* stream;
};

}  // namespace

void add_session(nb::module_& module) {
  using Released = nb::call_guard<WithoutGil>;
  using Self = const Session&;
  module.def("device_types", device_types);
  module.def("load_driver", load_driver);
  nb::class_<Session>(module, "Session")
      .def(nb::init<int, int, uintptr_t>())
      .def_prop_ro("index", [](Self self) { return self.device.location.device_id; })
      .def_prop_ro("target", [](Self self) { return *self.device.targets[0]; })
      .def("runs",
           [](Self self, const std::string& target) {
             const auto& known = self.device.targets;
             return std::any_of(known.begin(), known.end(), [&](auto* name) { return *name == target; });
           })
      .def("load",
           [](Self self, nb::bytes bundle) {
             const std::string_view bytes(bundle.c_str(), bundle.size());
             const WithoutGil released;
             load_binaries(bytes, self.device, self.stream);
           })
      .def_prop_ro("model", [](Self self) { return std::string(self.device.info.model); })
      .def_prop_ro("multiprocessors", [](Self self) { return self.device.info.multiprocessors; })
      .def_prop_ro("cache_bytes", [](Self self) { return self.device.info.cache_bytes; })
      .def_prop_ro("driver_version", [](Self self) { return self.device.info.driver_version; })
      .def("capturing", [](Self self) { return Scope(self.device, self.stream).capturing(); })
      .def("allocate",
           [](Self self, size_t bytes) {
             const Scope scope(self.device, self.stream);
             void* data = nullptr;
             check(scope.driver.allocate(&scope, bytes, &data), TW_ERROR_MEMORY);
             return reinterpret_cast<uintptr_t>(data);
           })
      .def(
          "release",
          [](Self self, uintptr_t data) { release_memory(self.device, self.stream, nullptr, pointer(data)); })
      .def(
          "clear",
          [](Self self, uintptr_t data, size_t bytes) { self.use(&tw_driver::clear, pointer(data), bytes); },
          Released())
      .def(
          "copy",
          [](Self self, uintptr_t to, uintptr_t from, size_t bytes) {
            self.use(&tw_driver::copy, pointer(to), pointer(from), bytes);
          },
          Released())
      .def(
          "synchronize", [](Self self) { self.use(&tw_driver::synchronize); }, Released())
      .def("run", &Session::run, Released())
      .def("time", &Session::time, Released());
}

}  // namespace tw::python
