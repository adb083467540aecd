"""Producers that use the freedoms which dlpack.h gives them."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, PYFUNCTYPE, c_char_p, c_int, c_uint32, c_uint64, c_void_p, py_object

import numpy as np
import pytest
from abuse.manifests import RELEASED
from c_library import Tensor
from numpy.testing import assert_array_equal
from standin.foreign import ForeignArray

import tilewright as tw

X = np.arange(8, dtype=np.float32)
_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_FLOAT32, _READ_ONLY, _COPIED = 2 | 32 << 8 | 1 << 16, 1, 2


class Managed(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


class Exchange(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("older", c_void_p),
        (
            "allocate",
            PYFUNCTYPE(
                c_int, POINTER(Tensor), POINTER(c_void_p), c_void_p, CFUNCTYPE(None, c_void_p, c_char_p, c_char_p)
            ),
        ),
        ("export", c_void_p),
        ("wrap", PYFUNCTYPE(c_int, c_void_p, POINTER(py_object))),
        ("lend", PYFUNCTYPE(c_int, py_object, POINTER(Tensor))),
        ("stream", c_void_p),
    )


class Minimal:
    """A vector with no deleter, no strides (as before DLPack 1.2), and most of its address in `byte_offset`."""

    def __init__(self, host, major=1, flags=0, dtype=_FLOAT32):
        self.host, self.shape = host, (ctypes.c_int64 * 1)(len(host))
        tensor = Tensor(host.ctypes.data - 64, (1, 0), 1, dtype, self.shape, None, 64)
        self.managed = Managed((major, 0), None, None, flags, tensor)

    def __dlpack__(self, max_version):
        return _capsule(ctypes.addressof(self.managed), b"dltensor_versioned", None)


def exchanging(failure=None, lends=True):
    """Such a type with the C exchange API. The table that we can read is behind one of a later version."""
    made = {}

    def allocate(wanted, out, context, report):
        if failure:
            return report(context, b"MemoryError", failure) or -1
        array = kind(np.zeros(wanted[0].shape[0], np.float32), dtype=wanted[0].dtype)
        out[0] = ctypes.addressof(array.managed)
        made[out[0]] = array
        return 0

    def wrap(managed, out):
        ctypes.pythonapi.Py_IncRef(py_object(made[managed]))
        out[0] = made[managed]
        return 0

    def lend(array, out):
        out[0] = array.managed.tensor
        return 0

    table, types = Exchange((1, 3)), dict(Exchange._fields_)
    for entry in (allocate, wrap, lend)[: 2 + lends]:
        setattr(table, entry.__name__, types[entry.__name__](entry))
    later = Exchange((2, 0), ctypes.addressof(table))
    capsule = _capsule(ctypes.addressof(later), b"dlpack_exchange_api", None)
    kind = type("Exchanging", (Minimal,), {"__dlpack_c_exchange_api__": capsule, "tables": (table, later)})
    return kind


@pytest.fixture(scope="module")
def bundle():
    return tw.load(RELEASED)


@pytest.mark.parametrize("kind", [Minimal, exchanging(), exchanging(lends=False)], ids=["capsule", "lent", "not-lent"])
def test_an_offset_and_null_strides_are_honoured(bundle, kind):
    out = kind(np.zeros_like(X))
    assert bundle.add_into(kind(X), kind(X), out) is out
    assert_array_equal(out.host, 2 * X)


def test_the_exchange_api_provides_a_result_and_a_workspace_that_has_no_deleter(bundle):
    kind = exchanging()
    total = bundle.add_many(kind(X), kind(X))
    assert type(total) is kind
    assert_array_equal(total.host, 3 * X)


def test_the_error_of_the_exchange_api_s_allocator_is_raised(bundle):
    kind = exchanging(failure=b"the pool is empty")
    with pytest.raises(MemoryError, match="the pool is empty"):
        bundle.add_many(kind(X), kind(X))


@pytest.mark.parametrize("flags", [_READ_ONLY, _COPIED])
def test_a_tensor_that_is_read_only_or_a_copy_is_read_and_not_written(bundle, flags):
    assert_array_equal(bundle.add_into(Minimal(X, flags=flags), X, np.zeros_like(X)), 2 * X)
    with pytest.raises(tw.ArgumentError, match="out is read-only"):
        bundle.add_into(X, X, Minimal(np.zeros_like(X), flags=flags))


def test_another_major_version_is_refused(bundle):
    with pytest.raises(tw.ArgumentError, match="x uses another major version"):
        bundle.add_many(Minimal(X, major=2), X)


@pytest.mark.parametrize("dtype", [_FLOAT32 + (1 << 16), 17 | 4 << 8 | 1 << 16], ids=["two-lanes", "float4"])
def test_vector_and_sub_byte_dtypes_are_refused(bundle, dtype):
    with pytest.raises(tw.NoPlanError, match="x: DLPack dtype"):
        bundle.add_many(Minimal(X, dtype=dtype), X)
    with pytest.raises(tw.ArgumentError, match="dtype"):
        tw.function(lambda x: x)(Minimal(X, dtype=dtype))


@pytest.mark.parametrize("device_type", [3, 11], ids=["cuda", "hip"])
def test_pinned_host_memory_is_the_cpu_s(bundle, device_type):
    assert_array_equal(bundle.add_many(X, ForeignArray(X, (device_type, 1))), 3 * X)


def test_tvm_ffi_s_tensors_are_read_and_written(bundle):
    tvm_ffi = pytest.importorskip("tvm_ffi")
    out = np.zeros_like(X)
    bundle.add_into(*(tvm_ffi.from_dlpack(array) for array in (X, X, out)))
    assert_array_equal(out, 2 * X)
