"""PyTorch's rules for the dtype of a result, and conversions between dtypes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ... import language as ntl
from ...errors import RefusedError
from ...plan.dtypes import DTYPES, DataType, float32, float64, int8, int16, int32, int64, uint8
from ...trace.numbers import is_integer, is_number
from ...trace.tensor import SymTensor
from .checks import Operand, Tile

boolean = DTYPES["bool"]
_E5M2 = DTYPES["float8_e5m2"]
_E5M2_OVERFLOW = 61440.0  # halfway from its greatest number to 2**16


def _kind(dtype: DataType) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not boolean)


def promoted_pair(a: DataType, b: DataType) -> DataType:
    if a is b or _kind(a) != _kind(b):
        return max(a, b, key=_kind)
    if any(d.name.startswith(("float8", "uint")) and d is not uint8 for d in (a, b)):
        raise RefusedError(f"{a} and {b} have no common dtype. Cast one of them.")
    if a.bits != b.bits:
        return max(a, b, key=lambda dtype: dtype.bits)
    return float32 if a.is_floating_point else int16


def dtype_of(value: object) -> DataType:
    if isinstance(value, SymTensor):
        return value.element
    if not is_number(value):
        raise RefusedError(f"an operand must be a tensor or a real number, not a {value.__class__.__name__}")
    return boolean if isinstance(value, bool) else int64 if is_integer(value) else float32


def result_type(operands: Sequence[Operand]) -> DataType:
    """Returns the promoted dtype, as `torch.result_type` does.

    A 0-D tensor counts only if it is of a higher kind than those with dimensions, and so does a number after it.
    """
    groups: list[list[DataType]] = [[], [], []]
    for value in operands:
        groups[int(not value.ndim) if isinstance(value, SymTensor) else 2].append(dtype_of(value))
    return max((functools.reduce(promoted_pair, group) for group in groups if group), key=_kind)


def integer_limits(dtype: DataType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype."""
    least = 0 if dtype.name.startswith("u") else -(2 ** (dtype.bits - 1))
    return least, least + 2**dtype.bits - 1


def check_fits(dtype: DataType, *values: Operand | None) -> None:
    """Refuses numbers that cannot become elements of an integer result. In arithmetic they wrap, as in PyTorch."""
    if _kind(dtype) == 1 and dtype.bits < 64:
        least, greatest = integer_limits(dtype)
        for value in (value for value in values if value is not None and not isinstance(value, SymTensor)):
            if not (least <= value) & (value <= greatest):
                raise RefusedError(f"{value} does not fit in {dtype}")


def to_float_dtype(dtype: DataType) -> DataType:
    return dtype if dtype.is_floating_point else float32


def compute_dtype(dtype: DataType) -> DataType:
    """Returns the dtype in which a kernel computes on values of `dtype`."""
    return int8 if dtype is boolean else float32 if dtype.is_floating_point and dtype is not float64 else dtype


def _casts_between(source: DataType, to: DataType) -> tuple[DataType, ...]:
    """Returns the dtypes that a value is cast to in turn, on its way from `source`.

    Narrow floats convert only to and from float32. A narrow integer wraps through int32, where a GPU would saturate.
    """
    if to is source:
        return ()
    widens = any(dtype.is_floating_point and dtype.bits < 32 for dtype in (source, to)) and float32 not in (source, to)
    wraps = source.is_floating_point and _kind(to) == 1 and to.bits < 32
    return (float32,) * widens + (int32,) * wraps + (to,)


def for_store(value: Tile, dtype: DataType) -> Tile:
    """Prepares a kernel's result for being stored as `dtype`, where the store's own cast would differ from PyTorch's.

    Triton's cast to float8_e5m2 saturates, although that dtype has infinities.
    """
    result = value
    if dtype is _E5M2:
        wide = ntl.cast(value, ntl.float32)
        finite = wide.to(ntl.float8e5).to(ntl.uint8, bitcast=True)
        infinite = ntl.where(wide < 0, 0xFC, 0x7C).to(ntl.uint8)
        result = ntl.where(ntl.abs(wide) >= _E5M2_OVERFLOW, infinite, finite).to(ntl.float8e5, bitcast=True)
    return result


def convert(value: Tile, source: DataType, *targets: DataType) -> Tile:
    """Takes a value of the dtype `source` through each of `targets`."""
    result = value
    for start, end in zip((source, *targets), targets, strict=False):
        for dtype in _casts_between(start, end):
            result = result != 0 if dtype is boolean else ntl.cast(for_store(result, dtype), dtype)
    return result
