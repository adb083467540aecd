"""The arguments of the Hopper kernels: TMA descriptors of dense and of packed tensors, and ints of a fixed type."""

from __future__ import annotations

from ....backends.triton_compat.gluon import TensorDescriptor, gl
from ....trace.launches import Typed
from ....trace.layouts import all_of
from ....trace.numbers import Condition, Size, select
from ....trace.tensor import SymTensor
from ..options import ScoreOptions
from .pipeline import RAGGED_ROWS

_RAGGED_ROWS = RAGGED_ROWS.value


def suits_tma(tensor: SymTensor) -> Condition:
    """Returns whether a descriptor can describe the tensor. The stride of a dimension of size 1 does not matter."""
    strides = zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)
    steps = (
        (size == 1) | ((size > 1) & (step > 0) & (step < 2**33) & (step * tensor.itemsize % 16 == 0))
        for size, step in strides
    )
    return all_of((tensor.data_ptr() % 16 == 0, tensor.stride(-1) == 1, tensor.shape[-1] > 0, *steps))


def _strides(tensor: SymTensor) -> list[Size]:
    return [select(size == 1, 16, step) for size, step in zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)]


def dense_descriptor(tensor: SymTensor, rows: int, columns: int) -> TensorDescriptor:
    """Returns a descriptor of (batch, head, row, column), whose blocks lie in one head."""
    layout = gl.NVMMASharedLayout(min(columns * tensor.itemsize, 128), 8 * tensor.itemsize, rank=4)
    return TensorDescriptor(tensor, list(tensor.shape), [*_strides(tensor), 1], [1, 1, rows, columns], layout)


def ragged_descriptor(tensor: SymTensor, rows: int, columns: int) -> TensorDescriptor:
    """Returns a descriptor of (..., row, head, column) with which TMA stops at the end of any sequence of rows.

    The rows are declared as 2**30, and a sequence is addressed as the last of those, so that loads past it give zeros
    and stores are dropped. One more dimension then adds the row at which the sequence really ends, and another takes
    away the 2**30 rows by wrapping around the 64-bit address. Triton's `ragged_tma` works in the same way.
    """
    *_, row_stride, head_stride = _strides(tensor)
    shape = [_RAGGED_ROWS + 1, _RAGGED_ROWS + 1, tensor.shape[-2], _RAGGED_ROWS, tensor.shape[-1]]
    strides = [2**34 - row_stride, row_stride, head_stride, row_stride, 1]
    return TensorDescriptor(tensor, shape, strides, [1, 1, 1, rows, columns], gl.NVMMASharedLayout(128, 16, rank=5))


def int32(value: Size) -> Typed:
    return Typed(value, "i32")


def int64(value: Size) -> Typed:
    return Typed(value, "i64")


def typed_options(options: ScoreOptions) -> ScoreOptions:
    """Returns the options with the window's sides as plain int32s. Specializing them would only multiply binaries."""
    left, right = (None if side is None else int32(side) for side in (options.left, options.right))
    return options._replace(left=left, right=right)  # type: ignore[arg-type]
