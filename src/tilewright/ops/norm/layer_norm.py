"""RMS norm and layer norm, which normalise each row. `moments.py` has their statistics."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ...errors import RefusedError
from ...trace import host
from ...trace.numbers import Scalar, Size, is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import FLOATS, Tile
from ..core.registry import operator_with
from ..reduce import rows
from ..reduce.engine import IMPLEMENTATIONS, per_row
from . import moments
from .moments import MOMENTS, ROOT_MEAN_SQUARE

FLOAT32_EPSILON = 2.0**-23


def _loaded(tile: Tile, absent: float) -> Tile:
    """Loads an optional operand. Call it before a reduction, or else a program waits for memory twice."""
    return absent if tile is None else tile.load()


def _rms_application(x: Tile, residual: Tile, weight: Tile, eps: Tile, out: Tile, *partials: Tile) -> None:
    scale, values = _loaded(weight, 1.0), moments.read(x, residual)
    if residual is not None:
        residual.store(values)
    (root,) = rows.statistics(ROOT_MEAN_SQUARE, x, values, partials)
    out.store(values * per_row(moments.inverse(root, eps)) * scale)


def _layer_application(
    loads_late: bool, x: Tile, _: None, weight: Tile, bias: Tile, eps: Tile, out: Tile, *partials: Tile
) -> None:
    if not loads_late:
        scale, shift = _loaded(weight, 1.0), _loaded(bias, 0.0)
    values = moments.read(x)
    mean, deviation = rows.statistics(MOMENTS, x, values, partials)
    if loads_late:
        scale, shift = _loaded(weight, 1.0), _loaded(bias, 0.0)
    out.store(moments.standardized(values, mean, moments.inverse(deviation, eps)) * scale + shift)


_for_few_rows = functools.partial(_layer_application, False)
# With many rows, other programs hide the second wait, and more of them fit if each holds fewer registers.
_for_many_rows = functools.partial(_layer_application, True)


def normalized_sizes(input: SymTensor, normalized_shape: Size | Sequence[Size], **vectors: Any) -> Sequence[Size]:
    """Checks the arguments of a norm, and returns `normalized_shape` as a sequence."""
    checks.tensor("input", input, range(1, 17), FLOATS)
    sizes = (normalized_shape,) if is_integer(normalized_shape) else normalized_shape
    if not isinstance(sizes, tuple | list) or not 1 <= len(sizes) <= input.ndim or not all(map(is_integer, sizes)):
        raise RefusedError(f"normalized_shape must be the last sizes of input, which has the shape {input.shape}")
    checks.shape("input", input, (*input.shape[: -len(sizes)], *sizes))
    for name, vector in vectors.items():
        if vector is not None:
            checks.tensor(name, vector, dtypes=FLOATS)
            checks.shape(name, vector, sizes)
    return sizes


def _normalize(
    input: SymTensor, normalized_shape: Size | Sequence[Size], out: SymTensor | None, run: Any, **vectors: Any
) -> SymTensor:
    """Calls `run(x, *vectors, out)`, with the normalised dimensions as one and every tensor in the same shape."""
    sizes = normalized_sizes(input, normalized_shape, **vectors)
    out = checks.output(out, input.shape, input.element, vectors.values(), [input])
    shape = (*input.shape[: -len(sizes)], math.prod(input.shape[-len(sizes) :]))
    direct = len(sizes) == 1 or out.is_contiguous()
    to = out.view(shape) if direct else host.empty(shape, out.element)
    run(input.reshape(shape), *(v if v is None else v.flatten().expand(shape) for v in vectors.values()), to)
    if not direct:
        out.copy_(to.view(out.shape))
    return out


@operator_with(IMPLEMENTATIONS)
def rms_norm(
    input: SymTensor,
    normalized_shape: Size | Sequence[Size],
    weight: SymTensor | None = None,
    eps: Scalar | None = None,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """`input / sqrt(mean(input²) + eps) * weight`, over the last dimensions, whose sizes are `normalized_shape`.
    `eps` is float32's by default. `out` may be `input`.
    """
    eps = FLOAT32_EPSILON if eps is None else checks.number("eps", eps) * 1.0

    def run(x: SymTensor, weight: SymTensor | None, to: SymTensor) -> None:
        rows.reduce_rows("rms_norm", ROOT_MEAN_SQUARE, _rms_application, x, None, weight, eps, to)

    return _normalize(input, normalized_shape, out, run, weight=weight)


@operator_with(IMPLEMENTATIONS)
def fused_add_rms_norm(
    input: SymTensor, residual: SymTensor, weight: SymTensor | None, epsilon: float, *, out: SymTensor | None = None
) -> tuple[Any, Any]:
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

    def run(x: SymTensor, weight: SymTensor | None, to: SymTensor) -> None:
        rows.reduce_rows("fused_add_rms_norm", ROOT_MEAN_SQUARE, _rms_application, x, residual, weight, eps, to)

    return _normalize(input, input.shape[-1:], out, run, weight=weight), residual


@operator_with(IMPLEMENTATIONS)
def layer_norm(
    input: SymTensor,
    normalized_shape: Size | Sequence[Size],
    weight: SymTensor | None = None,
    bias: SymTensor | None = None,
    eps: float = 1e-5,
    *,
    out: SymTensor | None = None,
) -> SymTensor:
    """`(input - mean) / sqrt(variance + eps) * weight + bias`, over the last dimensions, whose sizes are
    `normalized_shape`. `out` may be `input`.
    """

    def run(x: SymTensor, weight: SymTensor | None, bias: SymTensor | None, to: SymTensor) -> None:
        application = _for_many_rows if x.numel() >= 2**23 else _for_few_rows
        rows.reduce_rows("layer_norm", MOMENTS, application, x, None, weight, bias, checks.number("eps", eps) * 1.0, to)

    return _normalize(input, normalized_shape, out, run, weight=weight, bias=bias)
