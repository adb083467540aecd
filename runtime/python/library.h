// What the extension knows of each array type. tilewright/arrays/ supplies it.
#pragma once

#include <string>

#include "calling.h"
#include "torch_shortcut.h"

namespace tw::python {

struct Library {
  const DLPackExchangeAPI* exchange;  // null where the type has none
  bool buffer;                        // it has the buffer protocol
  // For PyTorch, the adapter's methods for what DLPack cannot tell or be told; otherwise null.
  PyObject *check, *count_write, *is_autocast;
  TorchShortcut shortcut;
  PyObject *adapter, *empty;  // `empty` is null where results come from the exchange API
  // Null, or a way to a result on a GPU that runs no Python: a function of a shape, strides and a dtype, one
  // that names the only device which that serves, and the dtypes by their packed form.
  PyObject *empty_on_gpu, *current_gpu, *dtypes;
  // The same for types that share a current stream, such as PyTorch's Tensor and Parameter.
  const void* family;
  bool hides_its_streams;
};

// Null for an object that is not an array. Libraries are never freed.
const Library* library_of(PyObject* object);

// An attribute of tilewright.arrays.
nb::object arrays_attribute(const char* name);

// str(object) in UTF-8, even if that holds a lone surrogate or raises.
std::string text_of(nb::handle object);

}  // namespace tw::python
