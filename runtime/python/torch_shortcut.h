// Reads a plain PyTorch tensor through PyTorch's C++ functions. tilewright/arrays/torch_shortcut.py finds
// them.
#pragma once

#include <Python.h>
#include <dlfcn.h>

#include <exception>

#include "tilewright.h"

namespace tw::python {

struct TorchShortcut {
  // Whether nothing in this thread may be recording PyTorch's operators, or computing tangents.
  bool is_eager() const {
    const uint64_t* keys = thread_keys();
    return keys && !(keys[0] & recording) && PyDict_GetItemWithError(forward_ad, level_name) == no_level;
  }

  // Returns false if `torch.autocast` is known to be off in this thread.
  bool may_autocast() const {
    const uint64_t* keys = thread_keys();
    return !keys || keys[1] & autocast;
  }

  // Returns false for a tensor that may have to be refused, which the public interface then decides.
  bool read(PyObject* array, DLTensor& tensor, bool& needs_gradients) const {
    if (!describe) return false;
    const char* impl = field<const char*>(array, handle_offset);
    if (!impl || field<uint64_t>(impl, keys_offset) & negated) return false;
    try {
      needs_gradients = requires_grad(impl);
      if (needs_gradients && gradients_enabled()) return false;
      describe(handle_of(array), &tensor);
    } catch (const std::exception&) {
      return false;
    }
    return lies_in_storage(tensor, field<const char*>(impl, storage_offset));
  }

  // Tells autograd of a write. Returns false if the public interface has to.
  bool count_write(PyObject* array) const {
    if (!describe) return false;
    try {
      if (field<uint64_t>(field<const char*>(array, handle_offset), keys_offset) & versioned)
        bump_version(handle_of(array));
    } catch (const std::exception&) {
      return false;
    }
    return true;
  }

  // All are 0 where there is no shortcut.
  uint64_t handle_offset;                // of the at::Tensor in the Python object
  uint64_t keys_offset, storage_offset;  // in the TensorImpl that it points to
  uint64_t data_offset, bytes_offset;    // in the StorageImpl
  // Dispatch keys: of a lazily negated view, of a tensor with a version counter, of the modes that record,
  // and of autocast.
  uint64_t negated, versioned, recording, autocast;
  bool (*requires_grad)(const void* impl);
  bool (*gradients_enabled)();
  void (*describe)(const void* handle, DLTensor* tensor);
  void (*bump_version)(const void* handle);
  void* library;
  PyObject *forward_ad, *level_name, *no_level;  // outside forward mode, forward_ad[level_name] is no_level

 private:
  // The dispatch keys that this thread includes, and those that it excludes, each where it differs from the
  // default. Null where there is no shortcut.
  const uint64_t* thread_keys() const {
    if (!describe) return nullptr;
    // For a thread-local variable, dlsym gives the calling thread's address.
    static thread_local const uint64_t* keys;
    if (!keys)
      keys = static_cast<const uint64_t*>(dlsym(library, "_ZN3c104impl26raw_local_dispatch_key_setE"));
    return keys;
  }
  template <class T>
  static T field(const void* object, uint64_t offset) {
    return *reinterpret_cast<const T*>(static_cast<const char*>(object) + offset);
  }
  const void* handle_of(PyObject* array) const { return reinterpret_cast<char*>(array) + handle_offset; }

  // A storage can be shrunk or freed under its views, as FSDP does.
  bool lies_in_storage(const DLTensor& tensor, const char* storage) const {
    if (!storage) return false;
    uint64_t elements = 1;
    for (int dim = 0; dim < tensor.ndim; ++dim) {
      if (!tensor.shape[dim]) return true;
      elements += uint64_t(tensor.shape[dim] - 1) * uint64_t(tensor.strides[dim]);
    }
    const uint64_t start = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
    return start - field<uintptr_t>(storage, data_offset) + elements * (tensor.dtype.bits / 8) <=
           field<uint64_t>(storage, bytes_offset);
  }
};

}  // namespace tw::python
