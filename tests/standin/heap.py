"""How much memory malloc has handed out."""

import ctypes
import gc


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ["a", "b", "c", "d", "mapped", "f", "g", "in_use", "i", "j"]]


def heap_bytes():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = _MallocInfo
    return mallinfo().in_use + mallinfo().mapped
