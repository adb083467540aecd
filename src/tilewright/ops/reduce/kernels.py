"""The kernels of sums, extremes, their indices and running sums. `strided.py` launches them.

Each loops over the tiles `x` of its split, accumulates element by element, and reduces across the tile last.
`dtype` is that of the tensor that it writes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from ... import language as ntl
from ...plan.dtypes import DataType
from ..core import scalars
from ..core.checks import Tile
from ..core.promotion import convert, for_store, integer_limits

_NO_INDEX = 2**63 - 1
_COMBINERS = {"max": scalars.larger, "min": scalars.smaller, "prod": scalars.product}


@dataclass(frozen=True)
class Fold:
    """A reduction of values that are converted through `route`, which starts with their own dtype."""

    kind: str  # "sum", "prod", "max", "min" or "logsumexp"
    route: tuple[DataType, ...]
    term: Callable[[Tile], Tile] | None = None  # applied to each value first
    finish: Callable[[Tile], Tile] | None = None  # applied to a whole sum

    @property
    def dtype(self) -> DataType:
        return self.route[-1]

    @property
    def neutral(self) -> float:
        if self.kind in ("sum", "prod"):
            return int(self.kind == "prod")
        if self.dtype.is_floating_point:
            return math.inf if self.kind == "min" else -math.inf
        return integer_limits(self.dtype)[self.kind == "min"]

    @property
    def of_partials(self) -> Fold:
        return Fold(self.kind, (self.dtype,), finish=self.finish)


def _loaded(fold: Fold, tile: Tile, center: Tile = None) -> Tile:
    if fold.kind == "sum" and fold.term is None:
        return convert(tile, *fold.route)
    value = convert(tile, *fold.route) if center is None else convert(tile, *fold.route) - center
    term = value if fold.term is None else fold.term(value)
    return ntl.where(tile.mask, term, ntl.full((), fold.neutral, fold.dtype))


def _combined(kind: str, values: Tile) -> Tile:
    return ntl.reduce(values, 1, _COMBINERS[kind], keep_dims=True)


def sum_split(fold: Fold, dtype: DataType, stages: int, x: Tile, center: Tile, divisor: Tile, out: Tile) -> None:
    total = ntl.zeros(x.dtype.shape, fold.dtype)
    for k in ntl.range(x.shape[0], num_stages=stages):
        total += _loaded(fold, x[k], center)
    whole = ntl.sum(total, 1, keep_dims=True)
    result = whole if divisor is None else scalars.quotient(whole, divisor)
    out = for_store(result if fold.finish is None else fold.finish(result), dtype)


def combine_split(fold: Fold, dtype: DataType, x: Tile, out: Tile) -> None:
    best = ntl.full(x.dtype.shape, fold.neutral, fold.dtype)
    for k in range(x.shape[0]):
        best = _COMBINERS[fold.kind](best, _loaded(fold, x[k]))
    out = for_store(_combined(fold.kind, best), dtype)


def _ratio(a: Tile, b: Tile) -> Tile:
    """Returns `exp(-abs(a - b))`, which is 1 for equal infinities too."""
    return ntl.exp(ntl.where(a == b, 0, -ntl.abs(a - b)))


def logsumexp_of_split(fold: Fold, dtype: DataType, x: Tile, out: Tile) -> None:
    largest = _loaded(fold, x[0])
    weight = ntl.full(x.dtype.shape, 1, fold.dtype)
    for k in range(1, x.shape[0]):
        value = _loaded(fold, x[k])
        ratio = _ratio(value, largest)
        weight = ntl.where(value > largest, weight * ratio + 1, weight + ratio)
        largest = scalars.larger(largest, value)
    top = _combined("max", largest)
    out = for_store(top + ntl.log(ntl.sum(weight * _ratio(largest, top), 1, keep_dims=True)), dtype)


def locate_in_split(fold: Fold, dtype: DataType, dim: int, x: Tile, given: Tile, values: Tile, indices: Tile) -> None:
    """Finds the extreme and its first index: the one along the source's `dim`, unless indices are `given`."""
    best, step = _loaded(fold, x[0]), ntl.zeros(x.dtype.shape, ntl.int32)
    for k in range(1, x.shape[0]):
        value = _loaded(fold, x[k])
        better = ~((value <= best) if fold.kind == "max" else (value >= best)) & (best == best)
        best, step = ntl.where(better, value, best), ntl.where(better, ntl.cast(k, ntl.int32), step)
    top = _combined(fold.kind, best)
    first = x[0].offsets(dim)
    position = (first[None, :] if x.dtype.ndim == 2 else first[None, :, None]) + step.to(first.dtype) * x.dtype.shape[1]
    found = ntl.min(position, 1, keep_dims=True, where=(best == top) | (best != best))
    if values is not None:
        values.store(for_store(top, dtype))
    if given is None:
        indices = found
    else:
        chosen = ntl.full(x.dtype.shape, _NO_INDEX, ntl.int64)
        for k in range(x.shape[0]):
            chosen = ntl.where((position == found) & (step == k), given[k], chosen)
        indices = ntl.min(chosen, 1, keep_dims=True)


def scan_split(fold: Fold, dtype: DataType, x: Tile, before: Tile, out: Tile) -> None:
    carry = ntl.full((x.dtype.shape[0], 1, *x.dtype.shape[2:]), fold.neutral, fold.dtype)
    if before is not None:
        carry += before
    for k in range(x.shape[0]):
        value = _loaded(fold, x[k])
        if fold.kind == "prod":
            out[k] = for_store(carry * ntl.cumprod(value, 1), dtype)
            carry *= _combined("prod", value)
        else:
            out[k] = for_store(carry + ntl.cumsum(value, 1), dtype)
            carry += ntl.sum(value, 1, keep_dims=True)
