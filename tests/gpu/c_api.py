"""tilewright.h through ctypes."""

import contextlib
import ctypes
from ctypes import POINTER, byref, c_int, c_int64, c_size_t, c_void_p

from c_library import TENSOR, Tensor, Value, check, runtime

_CUDA = 2
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4}
ARGUMENT, LIMIT, DEVICE, MEMORY = 1, 4, 6, 7


class ManagedTensor(Tensor):
    _fields_ = (("manager", c_void_p), ("deleter", c_void_p))


Allocate = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(Tensor), c_int, c_void_p, POINTER(c_void_p), POINTER(c_void_p))
Release = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p)


class Allocator(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("allocate", Allocate), ("release", Release))


def describe(address, shape, dtype):
    """A row-major tensor on the first GPU."""
    code, sizes = _CODES[dtype.name.rstrip("0123456789")], (c_int64 * len(shape))(*shape)
    return ManagedTensor(address, (_CUDA, 0), len(shape), code | 8 * dtype.itemsize << 8 | 1 << 16, sizes)


def call(function, *arrays, stream=None, allocator=None, results=None):
    values = (Value * len(arrays))(*(Value(TENSOR, 0, 0, ctypes.addressof(array.tensor)) for array in arrays))
    allocator = allocator and byref(allocator)
    check(runtime().tw_call(c_void_p(function), values, c_size_t(len(arrays)), stream, allocator, results))


@contextlib.contextmanager
def result_of(function, *arrays, **options):
    """The one tensor that a call returns."""
    results = c_void_p()
    call(function, *arrays, results=byref(results), **options)
    try:
        value = runtime().tw_results_value(results).contents
        assert value.kind == TENSOR
        yield Tensor.from_address(value.content)
    finally:
        runtime().tw_results_release(results)
