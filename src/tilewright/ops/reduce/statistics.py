"""Variances and norms: sums of a function of each element."""

from __future__ import annotations

import functools
import math

from ... import language as ntl
from ...errors import RefusedError
from ...language import libdevice
from ...plan.dtypes import as_dtype, float64
from ...trace import host
from ...trace.numbers import Scalar
from ...trace.tensor import SymTensor
from ..core import checks, scalars
from ..core.checks import FLOATS, Tile
from ..core.outputs import reduced_shape, with_dims
from ..core.promotion import compute_dtype
from ..core.registry import operator
from ..pointwise.engine import copy_into
from . import strided
from .kernels import Fold
from .reductions import Dims, dimensions, mean, reduced

_FLOATS = (*FLOATS, float64)


def _square(x: Tile) -> Tile:
    return x * x


def _is_nonzero(x: Tile) -> Tile:
    return (x != 0).to(x.dtype)


def _power(exponent: float, x: Tile) -> Tile:
    return libdevice.pow(ntl.abs(x), ntl.full((), exponent, x.dtype))


def _variance(
    input: SymTensor, dim: Dims, correction: Scalar | None, keepdim: bool, out: SymTensor | None, finish: Tile
) -> SymTensor:
    checks.tensor("input", input, dtypes=_FLOATS)
    dims, inner = dimensions(dim, input.ndim), compute_dtype(input.element)
    out = checks.output(out, reduced_shape(input, dims, keepdim), input.element, [input])
    if input.numel() == 0:
        return copy_into(out, math.nan)
    length = math.prod(input.shape[at] for at in dims)
    divisor = host.max(length * 1.0 - checks.number("correction", 1 if correction is None else correction), 0.0)
    fold = Fold("sum", (input.element, inner), _square, finish)
    strided.reduce(fold, input, dims, with_dims(out, dims, keepdim), divisor, mean(input, dims, True, dtype=inner))
    return out


@operator
def var(
    input: SymTensor,
    dim: Dims = None,
    *,
    correction: Scalar | None = 1,
    keepdim: bool = False,
    out: SymTensor | None = None,
) -> SymTensor:
    """The sum of squared distances from the mean over `dim`, or over everything, divided by `count - correction`."""
    return _variance(input, dim, correction, keepdim, out, None)


@operator
def std(
    input: SymTensor,
    dim: Dims = None,
    *,
    correction: Scalar | None = 1,
    keepdim: bool = False,
    out: SymTensor | None = None,
) -> SymTensor:
    """The square root of `var`."""
    return _variance(input, dim, correction, keepdim, out, scalars.root)


@operator
def vector_norm(
    x: SymTensor,
    ord: Scalar = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: object = None,
    out: SymTensor | None = None,
) -> SymTensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `dim`, or over everything. An infinite `ord` gives the largest or the
    smallest magnitude, and 0 counts the elements that are not 0. Each `ord` has a kernel of its own."""
    checks.tensor("x", x, dtypes=_FLOATS)
    result, order = x.element if dtype is None else as_dtype(dtype), float(checks.number("ord", ord))
    if result not in _FLOATS:
        raise RefusedError(f"dtype must be a float, not {result}")
    if order < 0 and math.prod(x.shape[at] for at in dimensions(dim, x.ndim)) == 0:
        raise RefusedError(f"no elements have no norm of the order {order}, in a tensor of shape {x.shape}")
    route = x.element, result, compute_dtype(result)
    if math.isinf(order):
        fold = Fold("max" if order > 0 else "min", route, ntl.abs)
    elif order in (0, 1):
        fold = Fold("sum", route, ntl.abs if order else _is_nonzero)
    elif order == 2:
        fold = Fold("sum", route, _square, scalars.root)
    else:
        fold = Fold("sum", route, functools.partial(_power, order), functools.partial(_power, 1 / order))
    return reduced(fold, x, dim, keepdim, out)
