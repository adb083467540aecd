"""The adapter for NumPy arrays."""

from __future__ import annotations

import functools
import sys
from types import SimpleNamespace

import numpy

from ..errors import ArgumentError
from ..plan.dtypes import find_dtype, unpack_dtype
from .adapter import Adapter, Export, Sizes


@functools.cache
def numpy_dtype(packed: int) -> numpy.dtype:
    """Returns NumPy's form of a dtype. Those that NumPy lacks come from ml_dtypes."""
    name = unpack_dtype(packed).name
    if hasattr(numpy, name):
        return numpy.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise ArgumentError(f"NumPy has no {name}. Install ml_dtypes, or pass PyTorch tensors.") from None
    return numpy.dtype(getattr(ml_dtypes, name))


def _alias(base: numpy.ndarray, shape: Sizes, byte_strides: Sizes, offset: int, read_only: bool) -> numpy.ndarray:
    """Returns unsigned integers over the memory of `base`, which they keep alive."""
    interface = {
        "version": 3,
        "data": (base.__array_interface__["data"][0] + offset, read_only),
        "typestr": f"<u{base.itemsize}",
        "shape": shape,
        "strides": byte_strides,
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface, base=base))


class NumPyAdapter(Adapter[numpy.ndarray]):
    buffer = True

    @staticmethod
    def hides_its_data(kind: type[numpy.ndarray]) -> bool:
        return "numpy.ma" in sys.modules and issubclass(kind, numpy.ma.MaskedArray)

    def export(self, array: numpy.ndarray) -> Export:
        """Exports an array whose dtype the buffer protocol cannot name, such as bfloat16, as unsigned integers."""
        dtype = find_dtype(array.dtype)
        if dtype is None or not array.dtype.isnative:
            raise TypeError(f"its dtype {array.dtype} is not supported")
        # NumPy 1 exports no read-only array, so the capsule is of a writable alias.
        alias = _alias(array, array.shape, array.strides, 0, read_only=False)
        return Export(alias.__dlpack__(), dtype.packed, read_only=not array.flags.writeable)

    def empty(self, like: numpy.ndarray, shape: Sizes, strides: Sizes, dtype: int, row_major: bool) -> numpy.ndarray:
        array = numpy.empty(shape, numpy_dtype(dtype))
        return array if row_major else self.view(array, shape, strides, 0, dtype)

    def view(self, base: numpy.ndarray, shape: Sizes, strides: Sizes, offset: int, dtype: int) -> numpy.ndarray:
        byte_strides = tuple(stride * base.itemsize for stride in strides)
        return _alias(base, shape, byte_strides, offset, not base.flags.writeable).view(numpy_dtype(dtype))
