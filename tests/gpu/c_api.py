"""tilewright.h through ctypes."""

import contextlib
import ctypes
import os
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint32, c_void_p
from pathlib import Path

from tilewright import _native

_CUDA, _TENSOR = 2, 8
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4}
ARGUMENT, LIMIT, DEVICE, MEMORY = 1, 4, 6, 7

library = ctypes.CDLL(str(Path(_native.__file__).parent / "lib" / "libtilewright.so"))


class Tensor(ctypes.Structure):
    """A DLManagedTensor, which starts with its DLTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_int64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


class Value(ctypes.Structure):
    _fields_ = (("kind", c_uint16), ("flags", c_uint16), ("count", c_uint32), ("tensor", POINTER(Tensor)))


Allocate = ctypes.CFUNCTYPE(c_int, c_void_p, POINTER(Tensor), c_int, c_void_p, POINTER(c_void_p), POINTER(c_void_p))
Release = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p)


class Allocator(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("allocate", Allocate), ("release", Release))


library.tw_last_error.restype = c_char_p
library.tw_results_value.restype = POINTER(Value)


class Failure(Exception):
    def __init__(self, status):
        super().__init__(library.tw_last_error().decode())
        self.status = status


def _check(status):
    if status:
        raise Failure(status)


def describe(address, shape, dtype):
    """A row-major tensor on the first GPU."""
    code, sizes = _CODES[dtype.name.rstrip("0123456789")], (c_int64 * len(shape))(*shape)
    return Tensor(address, (_CUDA, 0), len(shape), code, 8 * dtype.itemsize, 1, sizes)


@contextlib.contextmanager
def opened(path, name):
    """A function of a bundle that is read afresh."""
    bundle, function = c_void_p(), c_void_p()
    _check(library.tw_bundle_open(os.fsencode(path), byref(bundle)))
    try:
        _check(library.tw_bundle_find(bundle, name.encode(), byref(function)))
        yield function.value
    finally:
        library.tw_bundle_close(bundle)


def call(function, *arrays, stream=None, allocator=None, results=None):
    values = (Value * len(arrays))(*(Value(_TENSOR, 0, 0, ctypes.pointer(array.tensor)) for array in arrays))
    allocator = allocator and byref(allocator)
    _check(library.tw_call(c_void_p(function), values, c_size_t(len(arrays)), stream, allocator, results))


@contextlib.contextmanager
def result_of(function, *arrays, **options):
    """The one tensor that a call returns."""
    results = c_void_p()
    call(function, *arrays, results=byref(results), **options)
    try:
        value = library.tw_results_value(results).contents
        assert value.kind == _TENSOR
        yield value.tensor.contents
    finally:
        library.tw_results_release(results)
