"""Contexts, streams, memory and graphs straight from libcuda, so that no framework chooses them."""

import contextlib
import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
from gpu.c_api import describe

_NON_BLOCKING, _POOL_BYTES_IN_USE, _GLOBAL_CAPTURE = 1, 7, 0
_CAPABILITY = 75, 76


@functools.cache
def _library():
    library = ctypes.CDLL("libcuda.so.1")
    assert library.cuInit(0) == 0
    return library


def cu(name, *arguments):
    status = getattr(_library(), name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def made_by(name, *arguments):
    """The handle that a call returns through its first parameter."""
    handle = c_void_p()
    cu(name, byref(handle), *arguments)
    return handle


def target():
    major, minor = (made_by("cuDeviceGetAttribute", attribute, 0).value or 0 for attribute in _CAPABILITY)
    return f"cuda:{major}{minor}"


def current_context():
    return made_by("cuCtxGetCurrent").value


def primary_context():
    return made_by("cuDevicePrimaryCtxRetain", 0)


@contextlib.contextmanager
def inside(context):
    cu("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        made_by("cuCtxPopCurrent_v2")


@contextlib.contextmanager
def new_context():
    """It is not made current."""
    context = made_by("cuCtxCreate_v2", 0, 0)
    made_by("cuCtxPopCurrent_v2")
    try:
        yield context
    finally:
        cu("cuCtxDestroy_v2", context)


@contextlib.contextmanager
def new_stream():
    stream = made_by("cuStreamCreate", _NON_BLOCKING)
    try:
        yield stream
    finally:
        cu("cuStreamDestroy_v2", stream)


@contextlib.contextmanager
def captured(stream, work):
    """The graph of what `work` queues on the stream."""
    graph = c_void_p()
    cu("cuStreamBeginCapture_v2", stream, _GLOBAL_CAPTURE)
    try:
        work()
    finally:
        cu("cuStreamEndCapture", stream, byref(graph))
    try:
        yield graph
    finally:
        cu("cuGraphDestroy", graph)


def replay(graph, stream):
    executable = made_by("cuGraphInstantiateWithFlags", graph, c_uint64(0))
    cu("cuGraphLaunch", executable, stream)
    cu("cuStreamSynchronize", stream)
    cu("cuGraphExecDestroy", executable)


def free_bytes():
    free, total = c_size_t(), c_size_t()
    cu("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value


def pool_bytes():
    """What this process holds of the stream-ordered allocator, once queued work has ended."""
    used = c_uint64()
    cu("cuCtxSynchronize")
    cu("cuMemPoolGetAttribute", made_by("cuDeviceGetDefaultMemPool", 0), c_int(_POOL_BYTES_IN_USE), byref(used))
    return used.value


def download(address, shape, dtype):
    array = np.empty(shape, dtype)
    cu("cuCtxSynchronize")
    cu("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), c_void_p(address), c_size_t(array.nbytes))
    return array


class Array(contextlib.AbstractContextManager):
    """A copy of a NumPy array in the current context. Python calls read it through DLPack."""

    _capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
        ("PyCapsule_New", ctypes.pythonapi)
    )

    def __init__(self, host):
        self.shape, self.dtype = host.shape, host.dtype
        self.address = made_by("cuMemAlloc_v2", c_size_t(host.nbytes)).value
        self.tensor = describe(self.address, host.shape, host.dtype)
        self.write(host)

    def write(self, host):
        host = np.ascontiguousarray(np.broadcast_to(host, self.shape), self.dtype)
        cu("cuMemcpyHtoD_v2", c_void_p(self.address), c_void_p(host.ctypes.data), c_size_t(host.nbytes))
        cu("cuCtxSynchronize")  # a copy from pageable memory may return before it has landed

    def read(self):
        return download(self.address, self.shape, self.dtype)

    def __dlpack__(self):
        return self._capsule(ctypes.addressof(self.tensor), b"dltensor", None)

    def __exit__(self, *_):
        cu("cuMemFree_v2", c_void_p(self.address))
