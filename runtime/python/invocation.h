#pragma once

#include "call.h"
#include "values.h"

namespace tw::python {

// Calls the function on the arrays' current stream, with their library's memory. A null object is a default.
nb::object invoke(tw_function& function, PyObject* const* objects, size_t count);

tw_value convert_argument(Importer& importer, const Interface& interface, size_t index, PyObject* object);
void* current_stream(const Array* array);

// Whether a call came from Python, which then wants exceptions as they were raised.
bool called_from_python(const Host& host);

}  // namespace tw::python
