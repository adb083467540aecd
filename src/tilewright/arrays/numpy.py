"""The adapter for NumPy arrays."""

from __future__ import annotations

import functools
import sys
from types import SimpleNamespace

import numpy

from ..errors import ArgumentError
from ..plan.dtypes import find_dtype, unpack_dtype
from .adapter import Adapter, Sizes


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


class NumPyAdapter(Adapter[numpy.ndarray]):
    buffer = True

    @staticmethod
    def hides_its_data(kind: type[numpy.ndarray]) -> bool:
        return "numpy.ma" in sys.modules and issubclass(kind, numpy.ma.MaskedArray)

    def export(self, array: numpy.ndarray) -> tuple[object, int | None]:
        """Exports an array whose dtype the buffer protocol cannot name, such as bfloat16, as unsigned integers."""
        dtype = find_dtype(array.dtype)
        if dtype is None or not array.dtype.isnative:
            raise TypeError(f"its dtype {array.dtype} is not supported")
        return super().export(array.view(f"u{dtype.itemsize}"))[0], dtype.packed

    def empty(self, like: numpy.ndarray, shape: Sizes, strides: Sizes, dtype: int, row_major: bool) -> numpy.ndarray:
        array = numpy.empty(shape, numpy_dtype(dtype))
        return array if row_major else self.view(array, shape, strides, 0, dtype)

    def view(self, base: numpy.ndarray, shape: Sizes, strides: Sizes, offset: int, dtype: int) -> numpy.ndarray:
        address, read_only = base.__array_interface__["data"]
        interface = {
            "version": 3,
            "data": (address + offset, read_only),
            "typestr": f"<u{base.itemsize}",
            "shape": shape,
            "strides": tuple(stride * base.itemsize for stride in strides),
        }
        return numpy.asarray(SimpleNamespace(__array_interface__=interface, base=base)).view(numpy_dtype(dtype))
