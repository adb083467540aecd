"""Arrays in host memory that say they are on another device, and calls through the C API, where streams are named."""

import contextlib
import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tilewright import _native

RUNTIME = Path(_native.__file__).with_name("lib") / "libtilewright.so"
_INT, _TENSOR = 3, 8
_BFLOAT16 = 4 | 16 << 8 | 1 << 16
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("dtype", c_uint32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Value(ctypes.Structure):
    _fields_ = (("kind", c_uint16), ("flags", c_uint16), ("count", c_uint32), ("content", c_int64))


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


@functools.cache
def runtime():
    library = ctypes.CDLL(RUNTIME.name)  # the copy that the extension uses, which a sanitizer's may replace
    library.tw_last_error.restype = c_char_p
    library.tw_results_value.restype = POINTER(_Value)
    return library


class Failure(Exception):
    def __init__(self, status):
        super().__init__(runtime().tw_last_error().decode())
        self.status = status


def check(status):
    if status:
        raise Failure(status)


@contextlib.contextmanager
def opened(path, name):
    """A function's handle, from a bundle that is closed afterwards."""
    bundle, function = c_void_p(), c_void_p()
    check(runtime().tw_bundle_open(bytes(path), byref(bundle)))
    try:
        check(runtime().tw_bundle_find(bundle, name.encode(), byref(function)))
        yield function.value
    finally:
        runtime().tw_bundle_close(bundle)


def start_call(handle, *arguments, stream=None, keep=True):
    """Takes arrays and ints, and returns the `tw_results`."""
    capsules = [argument if isinstance(argument, int) else argument.__dlpack__() for argument in arguments]
    values = (_Value * len(arguments))()
    for value, given in zip(values, capsules, strict=True):
        value.kind, value.content = (
            (_INT, given) if isinstance(given, int) else (_TENSOR, _pointer_in(given, b"dltensor"))
        )
    results = c_void_p()
    wanted = byref(results) if keep else None
    check(runtime().tw_call(c_void_p(handle), values, c_size_t(len(values)), c_void_p(stream), None, wanted))
    return results


def finish_call(results):
    """Releases the results, and returns a copy of the one, which is a float32 vector or None."""
    value, copy = runtime().tw_results_value(results).contents, None
    if value.kind == _TENSOR:
        tensor = Tensor.from_address(value.content)
        copy = np.frombuffer(ctypes.string_at(tensor.data, 4 * tensor.shape[0]), np.float32)
    runtime().tw_results_release(results)
    return copy


def call(handle, *arguments, stream=None):
    return finish_call(start_call(handle, *arguments, stream=stream))
