"""Copies the operands of a product that a kernel could not read as they lie, or could read only slowly."""

from __future__ import annotations

from dataclasses import replace

from triton import cdiv

from ...plan.dtypes import int64
from ...trace import host
from ...trace.layouts import all_of
from ...trace.numbers import Condition, Size, guard
from ...trace.tensor import SymTensor
from . import kernels
from .product import Product

_WORTH_PACKING = 2**27  # multiplications


def is_aligned(matrix: SymTensor, pitch: int = 16) -> Condition:
    """Returns whether TMA can read each matrix of the batch, and its lines are a multiple of `pitch` bytes apart."""
    *batch, row, column = ((step > 0) & (step * matrix.itemsize % pitch == 0) for step in matrix.stride())
    lines = (row & (matrix.stride(-1) == 1)) | (column & (matrix.stride(-2) == 1))
    aligned: Condition = lines & (matrix.data_ptr() % 16 == 0) & all_of(batch)
    return aligned


def has_no_repeats(matrix: SymTensor) -> Condition:
    """Returns whether no stride is 0. A copy of an expanded tensor would be larger than the original."""
    distinct: Condition = all_of(step != 0 for step in matrix.stride())
    return distinct


def pack(matrix: SymTensor) -> SymTensor:
    """Returns a row-major copy whose rows start at multiples of 64 elements."""
    *outer, columns = matrix.shape
    packed: SymTensor = host.empty((*outer, cdiv(columns, 64) * 64), matrix.element)[..., :columns]
    if matrix.stride(-1) != 1:
        kernels.pack(matrix.ndim, 32, 32)(matrix, packed)
    elif is_aligned(matrix) & (columns * matrix.itemsize % 8 == 0):  # Triton would move one element at a time
        kernels.pack(matrix.ndim, 4, 256)(matrix.view(int64), packed.view(int64))
    else:
        kernels.pack(matrix.ndim, 4, 512)(matrix, packed)
    return packed


def _pack_if_misaligned(matrix: SymTensor, worth_a_copy: Condition, reads: Size) -> SymTensor:
    # TMA is slow on lines that straddle the cache's 32-byte sectors, so a matrix that is often read is still copied.
    aligned = is_aligned(matrix, 32) | (is_aligned(matrix) & (reads < 2048))
    # Few tensors start between two vectors. Copying even small ones spares a bundle a second set of kernels for them.
    worth_a_copy = worth_a_copy | (matrix.data_ptr() % 16 != 0)
    if guard(aligned, f"TMA can read {matrix.memory.name}") or not worth_a_copy & has_no_repeats(matrix):
        return matrix
    return pack(matrix.mT).mT if matrix.stride(-2) == 1 else pack(matrix)


def pack_for_tma(product: Product) -> Product:
    """Returns the product with aligned copies of the factors that TMA reads badly, if it is large enough to pay."""
    batch, m, n, k = product.sizes
    large = (batch * m * n * k >= _WORTH_PACKING) & (host.min(m, n) >= 64)
    left, right = _pack_if_misaligned(product.left, large, n), _pack_if_misaligned(product.right, large, m)
    return replace(product, left=left, right=right)
