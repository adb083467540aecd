"""Softmax, log-softmax and causal softmax. Their statistics are a row's maximum and its sum of exponentials."""

from __future__ import annotations

import functools
import math

from ... import language as ntl
from ...errors import RefusedError
from ...plan.dtypes import as_dtype, float32
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import FLOATS, Application, Tile
from ..core.dimensions import move_dim_last
from ..core.registry import operator_with
from ..reduce import rows
from ..reduce.engine import IMPLEMENTATIONS, Reduction, per_row


def _read(x: Tile, queries: Tile) -> Tile:
    seen = x.mask
    if queries is not None:
        last = x.offsets(-2) % queries + (x.source.shape[-1] - queries)
        seen = seen & (x.offsets(-1) <= per_row(last))
    return ntl.where(seen, x.to(ntl.float32), -math.inf)


def _shifted(values: Tile, largest: Tile) -> Tile:
    """A part of a row that is all -inf must weigh 0, and not NaN."""
    return values - per_row(ntl.where(largest == -math.inf, 0.0, largest))


def _summarize(values: Tile, mask: Tile, size: Tile) -> tuple[Tile, Tile]:
    largest = ntl.max(values, -1)
    return largest, ntl.sum(ntl.exp(_shifted(values, largest)), -1)


def _merge(shares: Tile, peaks: Tile, sums: Tile) -> tuple[Tile, Tile]:
    peaks = ntl.where(shares > 0, peaks, -math.inf)
    largest = ntl.max(peaks, -1)
    return largest, ntl.sum(sums * ntl.exp(_shifted(peaks, largest)), -1)


_WEIGHTS = Reduction(2, _read, _summarize, _merge)


def _application(logarithm: bool, x: Tile, queries: Tile, out: Tile, *partials: Tile) -> None:
    values = _read(x, queries)
    largest, total = rows.statistics(_WEIGHTS, x, values, partials)
    shifted = _shifted(values, largest)
    out.store(shifted - per_row(ntl.log(total)) if logarithm else ntl.exp(shifted) * per_row(1 / total))


_softmax, _log_softmax = functools.partial(_application, False), functools.partial(_application, True)


def _along(
    name: str, application: Application, input: SymTensor, dim: int, dtype: object, out: SymTensor | None
) -> SymTensor:
    checks.tensor("input", input, dtypes=FLOATS)
    result = input.element if dtype is None else as_dtype(dtype)
    if result not in FLOATS:
        raise RefusedError(f"dtype must be {' or '.join(map(str, FLOATS))}, but is {result}")
    out = checks.output(out, input.shape, result, in_place=[input])
    x = input if result is float32 else input.to(result)
    x, to = (move_dim_last(tensor, dim) for tensor in (x, out))
    rows.reduce_rows(name, _WEIGHTS, application, x, None, to)
    return out


@operator_with(IMPLEMENTATIONS)
def softmax(input: SymTensor, dim: int = -1, dtype: object = None, *, out: SymTensor | None = None) -> SymTensor:
    """`exp(input)`, scaled to sum to 1 along `dim`, which may have any length. `out` may be `input`."""
    return _along("softmax", _softmax, input, dim, dtype, out)


@operator_with(IMPLEMENTATIONS)
def log_softmax(input: SymTensor, dim: int = -1, dtype: object = None, *, out: SymTensor | None = None) -> SymTensor:
    """The logarithm of `softmax`, with no underflow. `out` may be `input`."""
    return _along("log_softmax", _log_softmax, input, dim, dtype, out)


@operator_with(IMPLEMENTATIONS)
def causal_softmax(input: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    """`softmax` of scores (..., queries, keys), in which query i sees the keys up to `i + keys - queries` and gives
    the others 0. There must be no more queries than keys. `out` may be `input`.
    """
    checks.tensor("input", input, range(2, 17), FLOATS)
    queries, keys = input.shape[-2:]
    if queries > keys:
        raise RefusedError(f"input has {queries} queries but only {keys} keys, so the first query would see none")
    out = checks.output(out, input.shape, input.element, in_place=[input])
    rows.reduce_rows("causal_softmax", _WEIGHTS, _softmax, input, queries, out)
    return out
