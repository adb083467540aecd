// What the extension knows of each array type. tilewright/arrays.py supplies it.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "tilewright.h"

namespace tw::python {

namespace nb = nanobind;

struct Library {
  const DLPackExchangeAPI* exchange;  // null where the type has none
  bool buffer;                        // it has the buffer protocol
  // PyTorch's descriptors for two things that DLPack cannot tell; otherwise null.
  PyObject *requires_grad, *is_negative;
  PyObject *adapter, *empty;  // `empty` is null where results come from the exchange API
};

// Null for an object that is not an array. Libraries are never freed.
const Library* library_of(PyObject* object);

// An attribute of tilewright.arrays.
nb::object arrays_attribute(const char* name);

// str(object) in UTF-8, even if that holds a lone surrogate or raises.
std::string text_of(nb::handle object);

// Takes over a new reference, or throws the pending exception for null.
inline nb::object steal(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

}  // namespace tw::python
