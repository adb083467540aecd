// The parts of the extension.
#pragma once

#include "error.h"
#include "library.h"

namespace tw::python {

void add_callable(nb::module_& module);
void start_jit();
void add_session(nb::module_& module);
void add_state(nb::module_& module);

// Raises the Python exception for a failure, unless that failure came from one.
void set_error(const Error& error);

}  // namespace tw::python
