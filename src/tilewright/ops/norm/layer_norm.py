"""Normalisation of rows."""

from __future__ import annotations

import functools
import math
from typing import Any

from ... import language as ntl
from ...errors import RefusedError
from ...trace import host
from ...trace.numbers import is_integer
from ..core import checks
from ..core.checks import FLOATS, Tile
from ..core.registry import operator_with
from ..reduce import rows

_FLOAT32_EPSILON = 2.0**-23


def _read(x: Tile, residual: Tile = None) -> Tile:
    """The sum is rounded as it is stored, so fusing the addition changes no result."""
    if residual is None:
        return x.to(ntl.float32)
    return (x.to(ntl.float32) + residual.to(ntl.float32)).to(residual.dtype).to(ntl.float32)


def _sum_squares(values: Tile, mask: Tile) -> tuple[Tile]:
    return (ntl.sum(values * values, -1),)


def _merge_squares(mask: Tile, sums: Tile) -> tuple[Tile]:
    return (ntl.sum(sums, -1),)


def _read_counted(x: Tile) -> tuple[Tile, Tile]:
    return _read(x), ntl.sum(ntl.broadcast_to(x.mask, x.shape).to(ntl.float32), -1)


def _moments(counted: tuple[Tile, Tile], mask: Tile) -> tuple[Tile, Tile, Tile]:
    """The count, the mean and the sum of squares about it. `mean(x²) - mean(x)²` would cancel."""
    values, count = counted
    mean = ntl.sum(values, -1) / ntl.maximum(count, 1.0)
    centred = ntl.where(mask, values - rows.spread(mean), 0.0)
    return count, mean, ntl.sum(centred * centred, -1)


def _merge_moments(mask: Tile, counts: Tile, means: Tile, squares: Tile) -> tuple[Tile, Tile, Tile]:
    count = ntl.sum(counts, -1)
    mean = ntl.sum(counts * means, -1) / ntl.maximum(count, 1.0)
    apart = means - rows.spread(mean)
    return count, mean, ntl.sum(squares + counts * apart * apart, -1)


_SQUARES = rows.Reduction(1, _read, _sum_squares, _merge_squares)
_MOMENTS = rows.Reduction(3, _read_counted, _moments, _merge_moments)


def _loaded(tile: Tile, absent: float) -> Tile:
    """Best called before a reduction, or else a program waits for memory twice."""
    return absent if tile is None else tile.load()


def _rms_application(x: Tile, residual: Tile, weight: Tile, eps: Tile, out: Tile, parts: Tile) -> None:
    scale, values = _loaded(weight, 1.0), _read(x, residual)
    if residual is not None:
        residual.store(values)
    (squares,) = rows.statistics(_SQUARES, values, x.mask, parts)
    out.store(values * rows.spread(ntl.rsqrt(squares / x.source.shape[-1] + eps)) * scale)


def _layer_application(
    x: Tile, weight: Tile, bias: Tile, eps: Tile, out: Tile, parts: Tile, late: bool = False
) -> None:
    if not late:
        scale, shift = _loaded(weight, 1.0), _loaded(bias, 0.0)
    values, width = _read(x), x.source.shape[-1]
    _, mean, squares = rows.statistics(_MOMENTS, (values, width), x.mask, parts)
    if late:
        scale, shift = _loaded(weight, 1.0), _loaded(bias, 0.0)
    out.store((values - rows.spread(mean)) * rows.spread(ntl.rsqrt(squares / width + eps)) * scale + shift)


# With many rows, other programs hide that wait, and more of them fit if each holds fewer registers.
_late_layer_application = functools.partial(_layer_application, late=True)


def _normalize(input: Any, normalized_shape: Any, out: Any, run: Any, **vectors: Any) -> Any:
    """Calls `run(x, *vectors, out)`, with the normalised dimensions as one and every tensor in the same shape."""
    checks.tensor("input", input, range(1, 17), FLOATS)
    sizes = (normalized_shape,) if is_integer(normalized_shape) else normalized_shape
    if not isinstance(sizes, tuple | list) or not 1 <= len(sizes) <= input.ndim or not all(map(is_integer, sizes)):
        raise RefusedError(f"normalized_shape must be the last sizes of input, which has the shape {input.shape}")
    checks.shape("input", input, (*input.shape[: -len(sizes)], *sizes))
    for name, vector in vectors.items():
        if vector is not None:
            checks.tensor(name, vector, dtypes=FLOATS)
            checks.shape(name, vector, sizes)
    out = checks.output(out, input.shape, input.element, vectors.values(), [input])
    shape = (*input.shape[: -len(sizes)], math.prod(input.shape[-len(sizes) :]))
    direct = len(sizes) == 1 or out.is_contiguous()
    to = out.view(shape) if direct else host.empty(shape, out.element)
    run(input.reshape(shape), *(v if v is None else v.flatten().expand(shape) for v in vectors.values()), to)
    if not direct:
        out.copy_(to.view(out.shape))
    return out


@operator_with(rows.WAYS)
def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None, *, out: Any = None) -> Any:
    """`input / sqrt(mean(input²) + eps) * weight`, over the last dimensions, whose sizes are `normalized_shape`.
    `eps` is float32's by default. `out` may be `input`.
    """
    eps = _FLOAT32_EPSILON if eps is None else checks.number("eps", eps) * 1.0

    def run(x: Any, weight: Any, to: Any) -> None:
        rows.reduce_rows("rms_norm", _SQUARES, _rms_application, (x, None), weight, eps, to)

    return _normalize(input, normalized_shape, out, run, weight=weight)


@operator_with(rows.WAYS)
def fused_add_rms_norm(input: Any, residual: Any, weight: Any, epsilon: float, *, out: Any = None) -> tuple[Any, Any]:
    """Adds `input` to `residual` in place, and writes the sum's `rms_norm` along the last dimension over `input`, or
    else to `out`. Returns the norm and `residual`.
    """
    checks.tensor("input", input, range(1, 17), FLOATS)
    checks.tensor("residual", residual, dtypes=(input.element,))
    checks.shape("residual", residual, input.shape)
    checks.writable("residual", residual, (input, weight, out))
    if out is None:
        checks.writable("input", out := input, [weight])
    eps = checks.number("epsilon", epsilon) * 1.0

    def run(x: Any, weight: Any, to: Any) -> None:
        rows.reduce_rows("fused_add_rms_norm", _SQUARES, _rms_application, (x, residual), weight, eps, to)

    return _normalize(input, input.shape[-1:], out, run, weight=weight), residual


@operator_with(rows.WAYS)
def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """`(input - mean) / sqrt(variance + eps) * weight + bias`, over the last dimensions, whose sizes are
    `normalized_shape`. `out` may be `input`.
    """

    def run(x: Any, weight: Any, bias: Any, to: Any) -> None:
        application = _late_layer_application if x.numel() >= 2**23 else _layer_application
        rows.reduce_rows("layer_norm", _MOMENTS, application, (x,), weight, bias, checks.number("eps", eps) * 1.0, to)

    return _normalize(input, normalized_shape, out, run, weight=weight, bias=bias)
