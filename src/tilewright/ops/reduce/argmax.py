"""The place of the greatest element."""

from __future__ import annotations

from typing import Any

from ... import language as ntl
from ...errors import RefusedError
from ...plan.dtypes import int64
from ..core import checks
from ..core.checks import Tile
from ..core.dimensions import move_dim_last
from ..core.registry import operator_with
from . import rows


def ordered(x: Tile) -> Tile:
    """Signed integers in the order of the numbers, with NaN above all and the two zeros equal."""
    if x.dtype.is_floating():
        real: ntl.constexpr = ntl.float64 if x.dtype == ntl.float64 else ntl.float32
        integer: ntl.constexpr = ntl.int64 if x.dtype == ntl.float64 else ntl.int32
        value = x.to(real)
        bits = value.to(integer, bitcast=True)
        size = bits & integer.get_int_max_value()
        keys = ntl.where(value != value, integer.get_int_max_value(), ntl.where(bits < 0, -size, size))
    elif x.dtype == ntl.uint64:
        keys = x.to(ntl.int64, bitcast=True) ^ -(2**63)
    else:
        keys = x.to(ntl.int32 if x.dtype.primitive_bitwidth < 32 else ntl.int64)
    return keys


def _read(x: Tile) -> tuple[Tile, Tile]:
    return ordered(x.load()), x.offsets(-1)


def _merge(mask: Tile, keys: Tile, places: Tile) -> tuple[Tile, Tile]:
    best = ntl.max(keys, -1, where=mask)
    return best, ntl.min(places, -1, where=(keys == rows.spread(best)) & mask)


def _summarize(values: tuple[Tile, Tile], mask: Tile) -> tuple[Tile, Tile]:
    return _merge(mask, *values)


_FIRST_GREATEST = rows.Reduction(2, _read, _summarize, _merge, int64)


def _application(x: Tile, out: Tile, parts: Tile) -> None:
    out.store(rows.statistics(_FIRST_GREATEST, _read(x), x.mask, parts)[1])


@operator_with(rows.WAYS)
def argmax(input: Any, dim: Any = None, keepdim: bool = False, *, out: Any = None) -> Any:
    """The int64 index of the greatest element along `dim`, or with None in the flattened tensor. The first of equal
    elements wins, and NaN is greater than all.
    """
    checks.tensor("input", input)
    x = input.flatten() if dim is None else move_dim_last(input, dim)
    if x.shape[-1] == 0:
        raise RefusedError(f"there is no greatest of no elements: input has the shape {input.shape}")
    shape = list(x.shape[:-1])
    if keepdim and input.ndim:
        shape = [1 if dim is None or at == int(dim) % input.ndim else size for at, size in enumerate(input.shape)]
    out = checks.output(out, shape, int64, [input])
    to = out.view(()) if x.ndim == 1 else out.select(dim, 0) if keepdim else out
    rows.reduce_rows("argmax", _FIRST_GREATEST, _application, [x], to)
    return out
