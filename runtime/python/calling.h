// Calls into Python that are safe while the interpreter shuts down.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

namespace tw::python {

namespace nb = nanobind;

// Takes over a new reference, or throws the pending exception for null.
inline nb::object steal(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

// Goes around whatever may wait for the GIL, as any Python code may. Before 3.14, a daemon thread that waits
// during shutdown is unwound, and our destructors would then free objects without the GIL. It sleeps instead.
template <class Body>
auto or_sleep(Body body) {
  try {
    return body();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

template <class... Objects>
nb::object call_python(nb::handle function, const Objects&... objects) {
  PyObject* arguments[] = {nb::handle(objects).ptr()..., nullptr};
  return steal(
      or_sleep([&] { return PyObject_Vectorcall(function.ptr(), arguments, sizeof...(objects), nullptr); }));
}

template <class... Objects>
nb::object call_method(nb::handle object, const char* name, const Objects&... objects) {
  return call_python(nb::getattr(object, name), objects...);
}

inline void take_gil(PyThreadState* state) {
  or_sleep([&] { PyEval_RestoreThread(state); });
}

struct WithoutGil {
  ~WithoutGil() { take_gil(state); }
  PyThreadState* state = PyEval_SaveThread();
};

}  // namespace tw::python
