"""The adapter for CuPy arrays."""

from __future__ import annotations

import cupy

from .adapter import Adapter, Sizes
from .numpy import numpy_dtype


class CuPyAdapter(Adapter[cupy.ndarray]):
    exchange = False

    def export(self, array: cupy.ndarray) -> tuple[object, int | None]:
        with array.device:
            return array.__dlpack__(stream=-1), None  # -1 asks for no ordering: the call runs on CuPy's own stream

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
