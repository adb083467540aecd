"""Softmax and its kin."""

from __future__ import annotations

import functools
import math
from typing import Any

from ... import language as ntl
from ...errors import RefusedError
from ...plan.dtypes import as_dtype, float32
from ..core import checks
from ..core.checks import FLOATS, Tile
from ..core.dimensions import move_dim_last
from ..core.registry import operator_with
from ..reduce import rows


def _read(x: Tile, queries: Tile) -> Tile:
    seen = x.mask
    if queries is not None:
        last = x.offsets(-2) % queries + (x.source.shape[-1] - queries)
        seen = seen & (x.offsets(-1) <= rows.spread(last))
    return ntl.where(seen, x.to(ntl.float32), -math.inf)


def _shifted(values: Tile, largest: Tile) -> Tile:
    """A part of a row that is all -inf must weigh 0, and not NaN."""
    return values - rows.spread(ntl.where(largest == -math.inf, 0.0, largest))


def _summarize(values: Tile, mask: Tile) -> tuple[Tile, Tile]:
    largest = ntl.max(values, -1)
    return largest, ntl.sum(ntl.exp(_shifted(values, largest)), -1)


def _merge(mask: Tile, peaks: Tile, sums: Tile) -> tuple[Tile, Tile]:
    peaks = ntl.where(mask, peaks, -math.inf)
    largest = ntl.max(peaks, -1)
    return largest, ntl.sum(sums * ntl.exp(_shifted(peaks, largest)), -1)


_WEIGHTS = rows.Reduction(2, _read, _summarize, _merge)


def _application(x: Tile, queries: Tile, out: Tile, parts: Tile, logarithm: bool = False) -> None:
    values = _read(x, queries)
    largest, total = rows.statistics(_WEIGHTS, values, x.mask, parts)
    shifted = _shifted(values, largest)
    out.store(shifted - rows.spread(ntl.log(total)) if logarithm else ntl.exp(shifted) * rows.spread(1 / total))


_log_application = functools.partial(_application, logarithm=True)


def _along(name: str, application: Any, input: Any, dim: int, dtype: Any, out: Any) -> Any:
    checks.tensor("input", input, dtypes=FLOATS)
    result = input.element if dtype is None else as_dtype(dtype)
    if result not in FLOATS:
        raise RefusedError(f"dtype must be {' or '.join(map(str, FLOATS))}, but is {result}")
    out = checks.output(out, input.shape, result, in_place=[input])
    x = input if result is float32 else input.to(result)
    x, to = (move_dim_last(tensor, dim) for tensor in (x, out))
    rows.reduce_rows(name, _WEIGHTS, application, (x, None), to)
    return out


@operator_with(rows.WAYS)
def softmax(input: Any, dim: int = -1, dtype: Any = None, *, out: Any = None) -> Any:
    """`exp(input)`, scaled to sum to 1 along `dim`, which may have any length. `out` may be `input`."""
    return _along("softmax", _application, input, dim, dtype, out)


@operator_with(rows.WAYS)
def log_softmax(input: Any, dim: int = -1, dtype: Any = None, *, out: Any = None) -> Any:
    """The logarithm of `softmax`, with no underflow. `out` may be `input`."""
    return _along("log_softmax", _log_application, input, dim, dtype, out)


@operator_with(rows.WAYS)
def causal_softmax(input: Any, *, out: Any = None) -> Any:
    """`softmax` of scores (..., queries, keys), in which query i sees the keys up to `i + keys - queries` and gives
    the others 0. There must be no more queries than keys. `out` may be `input`.
    """
    checks.tensor("input", input, range(2, 17), FLOATS)
    queries, keys = input.shape[-2:]
    if queries > keys:
        raise RefusedError(f"input has {queries} queries but only {keys} keys, so the first query would see none")
    out = checks.output(out, input.shape, input.element, in_place=[input])
    rows.reduce_rows("causal_softmax", _WEIGHTS, _application, (input, queries), out)
    return out
