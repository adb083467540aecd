"""Arrays in host memory that say they are on another device, and calls through the C API, where streams are named."""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_void_p
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from c_library import INT, TENSOR, Tensor, Value, check, runtime

_BFLOAT16 = 4 | 16 << 8 | 1 << 16
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class ForeignArray:
    def __init__(self, host, device):
        self.host, self.device = host, device

    @property
    def address(self):
        return self.host.ctypes.data

    def __getitem__(self, index):
        return ForeignArray(self.host[index], self.device)

    def __dlpack__(self):
        brain = self.host.dtype == ml_dtypes.bfloat16
        capsule = (self.host.view("u2") if brain else self.host).__dlpack__()
        tensor = Tensor.from_address(_pointer_in(capsule, b"dltensor"))
        tensor.device[:] = self.device
        if brain:
            tensor.dtype = _BFLOAT16
        return capsule

    def __array_namespace__(self):
        def empty(shape, dtype, device):
            return ForeignArray(np.zeros(shape, dtype), device)

        return SimpleNamespace(empty=empty, float16=np.float16, float32=np.float32, uint8=np.uint8)


def start_call(handle, *arguments, stream=None, keep=True):
    """Takes arrays and ints, and returns the `tw_results`."""
    capsules = [argument if isinstance(argument, int) else argument.__dlpack__() for argument in arguments]
    values = (Value * len(arguments))()
    for value, given in zip(values, capsules, strict=True):
        value.kind, value.content = (
            (INT, given) if isinstance(given, int) else (TENSOR, _pointer_in(given, b"dltensor"))
        )
    results = c_void_p()
    wanted = byref(results) if keep else None
    check(runtime().tw_call(c_void_p(handle), values, c_size_t(len(values)), c_void_p(stream), None, wanted))
    return results


def finish_call(results):
    """Releases the results, and returns a copy of the one, which is a float32 vector or None."""
    value, copy = runtime().tw_results_value(results).contents, None
    if value.kind == TENSOR:
        tensor = Tensor.from_address(value.content)
        copy = np.frombuffer(ctypes.string_at(tensor.data, 4 * tensor.shape[0]), np.float32)
    runtime().tw_results_release(results)
    return copy


def call(handle, *arguments, stream=None):
    return finish_call(start_call(handle, *arguments, stream=stream))
