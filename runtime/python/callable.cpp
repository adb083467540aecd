// The base class of functions. It is written against the C API, since every nanosecond here is launch time.
#include <Python.h>
#include <structmember.h>

#include "invocation.h"
#include "module.h"

namespace tw::python {
namespace {

struct Callable {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  tw_function* function;
  PyObject* states;       // borrowed; null for a function of a bundle
  PyObject* names;        // a tuple of interned strings
  Py_ssize_t positional;  // how many parameters may be given by position; -1 if there is *args or **kwargs
  Diversions diversions;
};

PyObject* recorder;    // a ContextVar that is set while host code is traced
PyObject* call_again;  // the exception with which a miss has the call start over, before anything has run

// Returns false for anything unusual, which Python's `_bind` then handles or reports.
bool bind(const Callable& self, PyObject* const* given, Py_ssize_t count, PyObject* keywords,
          Scratch<PyObject*, 16>& bound) {
  if (count > self.positional) return false;
  const Py_ssize_t total = PyTuple_GET_SIZE(self.names);
  bound.resize(size_t(total));
  std::fill(std::copy_n(given, count, bound.begin()), bound.end(), nullptr);
  for (Py_ssize_t keyword = 0; keywords && keyword < PyTuple_GET_SIZE(keywords); ++keyword) {
    Py_ssize_t index = count;
    while (index < total && PyTuple_GET_ITEM(self.names, index) != PyTuple_GET_ITEM(keywords, keyword))
      ++index;
    if (index == total) return false;
    bound[size_t(index)] = given[count + keyword];
  }
  return true;
}

// Passes the call on to a method. Returns null if that raises.
PyObject* forward(PyObject* self, const char* method, PyObject* const* given, Py_ssize_t count,
                  PyObject* keywords) {
  const nb::object bound = nb::steal(PyObject_GetAttrString(self, method));
  if (!bound) return nullptr;
  return or_sleep([&] { return PyObject_Vectorcall(bound.ptr(), given, size_t(count), keywords); });
}

// A call whose arguments are refused may be one that PyTorch is recording. Python then records it instead.
PyObject* record_or_raise(const Error& error, PyObject* self, PyObject* const* given, Py_ssize_t count,
                          PyObject* keywords) {
  if (error.status == TW_ERROR_ARGUMENT && !PyErr_Occurred()) {
    PyObject* result = forward(self, "_recorded", given, count, keywords);
    if (result != Py_NotImplemented) return result;
    Py_DECREF(result);
  }
  return set_error(error), nullptr;
}

PyObject* vectorcall(PyObject* object, PyObject* const* given, size_t flags, PyObject* keywords) {
  const Callable& self = *reinterpret_cast<Callable*>(object);
  const Py_ssize_t count = PyVectorcall_NARGS(flags);
  try {
    PyObject* tracing = nullptr;
    if (PyContextVar_Get(recorder, nullptr, &tracing) != 0) return nullptr;
    if (nb::steal(tracing).ptr() != Py_None) return forward(object, "_inline", given, count, keywords);
    Scratch<PyObject*, 16> bound;
    nb::object values;
    if (!bind(self, given, count, keywords, bound)) {
      values = steal(forward(object, "_bind", given, count, keywords));
      bound.resize(0);
      for (nb::handle value : values) bound.push(value.ptr() == Py_Ellipsis ? nullptr : value.ptr());
    }
    nb::object result =
        invoke(*self.function, object, self.states, self.diversions, bound.begin(), bound.size());
    return result ? result.release().ptr() : forward(object, "_diverted", given, count, keywords);
  } catch (const Error& error) {
    if (PyErr_ExceptionMatches(call_again)) return PyErr_Clear(), vectorcall(object, given, flags, keywords);
    return record_or_raise(error, object, given, count, keywords);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

void deallocate(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  Py_XDECREF(reinterpret_cast<Callable*>(object)->names);
  type->tp_free(object);
  Py_DECREF(type);
}

}  // namespace

void add_callable(nb::module_& module) {
  recorder = steal(PyContextVar_New("recorder", Py_None)).release().ptr();
  module.attr("recorder") = nb::handle(recorder);
  call_again = steal(PyErr_NewException("tilewright._native.CallAgain", nullptr, nullptr)).release().ptr();
  module.attr("CallAgain") = nb::handle(call_again);

  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Callable, vectorcall), READONLY, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec = {"tilewright._native.Callable", sizeof(Callable), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL, slots};
  static PyObject* type = steal(PyType_FromSpec(&spec)).release().ptr();
  module.attr("Callable") = nb::handle(type);

  // The object must keep the function and the list of states alive.
  module.def(
      "attach",
      [](nb::handle object, tw_function& function, nb::handle states, nb::tuple names,
         Py_ssize_t positional) {
        if (!nb::isinstance(object, type) || names.size() != function.interface->visible() ||
            positional > Py_ssize_t(names.size()))
          nb::raise_type_error("attach() takes a Callable and the function's own parameters");
        Callable& self = *reinterpret_cast<Callable*>(object.ptr());
        Py_XSETREF(self.names, names.release().ptr());
        self.function = &function;
        self.states = PyList_Check(states.ptr()) ? states.ptr() : nullptr;
        self.positional = positional;
        self.vectorcall = vectorcall;
        // Before Python 3.12, a subclass does not inherit the flag.
        if (Py_TYPE(object.ptr())->tp_call == PyVectorcall_Call)
          Py_TYPE(object.ptr())->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());

  module.def("divert", [](nb::handle object, bool gradients, bool autocast) {
    if (!nb::isinstance(object, type)) nb::raise_type_error("divert() takes a Callable");
    reinterpret_cast<Callable*>(object.ptr())->diversions = {gradients, autocast};
  });
}

}  // namespace tw::python
