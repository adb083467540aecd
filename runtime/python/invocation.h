#pragma once

#include "call.h"
#include "values.h"

namespace tw::python {

// Which calls of a function are left to Python: those that need gradients, and those under `torch.autocast`.
struct Diversions {
  bool gradients, autocast;
};

// Calls the function on the arrays' current stream, with their library's memory. A null object is a default.
// A function that is traced has a list of `states`, each with its own plans, and an `owner` that adds to it.
// It returns a null object for a call that is diverted.
nb::object invoke(tw_function& function, PyObject* owner, PyObject* states, Diversions diversions,
                  PyObject* const* objects, size_t count);

tw_value convert_argument(Importer& importer, const Interface& interface, size_t index, PyObject* object);
void* current_stream(const Array* array);

// Whether a call came from Python, which then wants exceptions as they were raised.
bool called_from_python(const Host& host);
// For such a call, the State that it selected and its arrays.
nb::object state_and_arrays(const Host& host);

}  // namespace tw::python
