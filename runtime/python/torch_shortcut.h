// Reads a plain PyTorch tensor through PyTorch's C++ functions. tilewright/torch_shortcut.py finds them.
#pragma once

#include <Python.h>

#include <exception>

#include "tilewright.h"

namespace tw::python {

struct TorchShortcut {
  // Returns false for a tensor that may have to be refused, which the public interface then decides.
  bool read(PyObject* array, DLTensor& tensor) const {
    if (!describe) return false;
    const auto* handle = reinterpret_cast<const char* const*>(reinterpret_cast<char*>(array) + handle_offset);
    const char* impl = *handle;
    if (!impl || *reinterpret_cast<const uint64_t*>(impl + keys_offset) & negated) return false;
    try {
      if (requires_grad(impl) && gradients_enabled()) return false;
      describe(handle, &tensor);
    } catch (const std::exception&) {
      return false;
    }
    return true;
  }

  // All are 0 where there is no shortcut.
  uint64_t handle_offset;  // of the at::Tensor in the Python object
  uint64_t keys_offset;    // of the dispatch keys in the TensorImpl that it points to
  uint64_t negated;        // the key of a lazily negated view
  bool (*requires_grad)(const void* impl);
  bool (*gradients_enabled)();
  void (*describe)(const void* handle, DLTensor* tensor);
};

}  // namespace tw::python
