"""The adapter for CuPy arrays."""

from __future__ import annotations

import cupy

from .adapter import Adapter, Export, Sizes
from .numpy import numpy_dtype


class CuPyAdapter(Adapter[cupy.ndarray]):
    exchange = False

    def export(self, array: cupy.ndarray) -> Export:
        with array.device:
            # -1 asks for no ordering, since `stream` tells the call what to follow. DLPack puts all managed memory on
            # device 0.
            return Export(array.__dlpack__(stream=-1), device=array.device.id)

    def stream(self, array: cupy.ndarray) -> int:
        with array.device:
            return int(cupy.cuda.get_current_stream().ptr)

    def empty(self, like: cupy.ndarray, shape: Sizes, strides: Sizes, dtype: int, row_major: bool) -> cupy.ndarray:
        with like.device:
            array = cupy.empty(shape, numpy_dtype(dtype))
        return array if row_major else self.view(array, shape, strides, 0, dtype)

    def view(self, base: cupy.ndarray, shape: Sizes, strides: Sizes, offset: int, dtype: int) -> cupy.ndarray:
        byte_strides = tuple(stride * base.itemsize for stride in strides)
        return cupy.ndarray(shape, numpy_dtype(dtype), base.data + offset, byte_strides)
