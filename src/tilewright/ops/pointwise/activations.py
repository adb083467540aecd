"""Elementwise activations."""

from __future__ import annotations

from ... import language as ntl
from ...errors import RefusedError
from ...language import libdevice
from ...trace.numbers import Scalar
from ...trace.tensor import SymTensor
from ..core import scalars
from ..core.checks import Tile
from ..core.promotion import check_fits, dtype_of
from ..core.registry import operator
from .engine import apply

_GELUS = {"none": scalars.gelu, "tanh": scalars.gelu_by_tanh}


@operator
def relu(input: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    """`maximum(input, 0)`."""
    return apply("relu", scalars.relu, input, out=out)


@operator
def gelu(input: SymTensor, approximate: str = "none", *, out: SymTensor | None = None) -> SymTensor:
    """`input` times the normal distribution's CDF at it. `approximate` is "none" or "tanh"."""
    if approximate not in _GELUS:
        raise RefusedError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return apply("gelu", _GELUS[approximate], input, to_float=True, out=out)


@operator
def silu(input: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    """`input * sigmoid(input)`."""
    return apply("silu", scalars.silu, input, out=out, to_float=True)


@operator
def sigmoid(input: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    """`1 / (1 + exp(-input))`."""
    return apply("sigmoid", scalars.sigmoid, input, out=out, to_float=True)


def _celu(x: Tile, alpha: Tile) -> Tile:
    return ntl.where(x > 0, x, alpha * libdevice.expm1(x / alpha))


@operator
def celu(input: SymTensor, alpha: float = 1.0, *, out: SymTensor | None = None) -> SymTensor:
    """`input` where it is positive, and `alpha * (exp(input / alpha) - 1)` elsewhere."""
    if alpha == 0:
        raise RefusedError("alpha must not be 0")
    return apply("celu", _celu, input, parameters=[alpha], to_float=True, out=out)


@operator
def threshold(input: SymTensor, threshold: Scalar, value: Scalar, *, out: SymTensor | None = None) -> SymTensor:
    """`value` where `input <= threshold`, and `input` elsewhere. With an integer input, both must be ints."""
    given = [threshold, value]
    check_fits(dtype_of(input), *given)
    return apply("threshold", lambda x, edge, value: ntl.where(x <= edge, value, x), input, parameters=given, out=out)
