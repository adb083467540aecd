"""libtilewright and the types of tilewright.h, through ctypes."""

import contextlib
import ctypes
import functools
import os
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path

from tilewright import _native

RUNTIME = Path(_native.__file__).with_name("lib") / "libtilewright.so"
INT, TENSOR = 3, 8


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("dtype", c_uint32),  # its code, bits << 8 and lanes << 16
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Value(ctypes.Structure):
    _fields_ = (("kind", c_uint16), ("flags", c_uint16), ("count", c_uint32), ("content", c_int64))


@functools.cache
def runtime():
    library = ctypes.CDLL(RUNTIME.name)  # the copy that the extension uses, which a sanitizer's may replace
    library.tw_last_error.restype = c_char_p
    library.tw_results_value.restype = POINTER(Value)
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
    check(runtime().tw_bundle_open(os.fsencode(path), byref(bundle)))
    try:
        check(runtime().tw_bundle_find(bundle, name.encode(), byref(function)))
        yield function.value
    finally:
        runtime().tw_bundle_close(bundle)
