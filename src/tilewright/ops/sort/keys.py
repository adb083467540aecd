"""Maps values to integers of the same order, which sorting, selection and sampling then compare or bisect."""

from __future__ import annotations

from ... import language as ntl
from ...plan.dtypes import DataType, int32, int64
from ..core.checks import Tile
from ..core.promotion import compute_dtype, convert


def sort_key(value: Tile, dtype: DataType, nan_first: bool = False) -> Tile:
    """Returns a signed integer of 32 or 64 bits in the value's order. The zeros are equal, and NaN is at one end."""
    width = int64 if dtype.bits == 64 else int32
    top = 2 ** (width.bits - 1) - 1
    if not dtype.is_floating_point:
        if dtype.name.startswith("u") and dtype.bits >= 32:
            return value.to(width, bitcast=True) ^ (-top - 1)
        return value.to(width)
    real = convert(value, dtype, compute_dtype(dtype))
    bits = real.to(width, bitcast=True)
    return ntl.where(real != real, -top if nan_first else top, ntl.where(bits < 0, -(bits & top), bits))
