"""Reductions over any dimensions, running sums and counts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from triton import cdiv

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...errors import RefusedError
from ...plan.dtypes import DataType, as_dtype, float32, float64, int8, int64, uint8
from ...trace import host
from ...trace.numbers import is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Tile
from ..core.dimensions import normalize_dim
from ..core.outputs import paired_outputs, reduced_shape, with_dims
from ..core.promotion import boolean, compute_dtype, to_float_dtype
from ..core.registry import operator, operator_with, pick_implementation
from ..pointwise.arithmetic import maximum, minimum
from ..pointwise.engine import copy_into
from . import strided
from .engine import IMPLEMENTATIONS
from .kernels import Fold

Dims = int | Sequence[int] | None
_BLOCK = 1024


def dimensions(dim: Dims, rank: int) -> list[int]:
    listed: Sequence[Any] = [] if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    named = [normalize_dim(one, rank) for one in listed]
    if len(set(named)) < len(named):
        raise RefusedError(f"the dimensions {named} name one twice")
    return sorted(named) if named and rank else list(range(rank))


def _sum_of(input: SymTensor, dtype: object) -> Fold:
    checks.tensor("input", input)
    result = as_dtype(dtype) if dtype is not None else input.element if input.is_floating_point() else int64
    return Fold("sum", (input.element, result, compute_dtype(result) if result.is_floating_point else int64))


def _product_of(input: SymTensor, dtype: object) -> Fold:
    return Fold("prod", _sum_of(input, dtype).route)


def reduced(
    fold: Fold, input: SymTensor, dim: Dims, keepdim: bool, out: SymTensor | None, averages: bool = False
) -> SymTensor:
    dims = dimensions(dim, input.ndim)
    length = math.prod(input.shape[at] for at in dims)
    if fold.kind in ("max", "min") and length == 0:
        raise RefusedError(f"there are no elements to take the {fold.kind} of, in a tensor of shape {input.shape}")
    out = checks.output(out, reduced_shape(input, dims, keepdim), fold.route[1], [input])
    if input.numel() == 0:
        return copy_into(out, math.nan if averages else fold.neutral)
    strided.reduce(fold, input, dims, with_dims(out, dims, keepdim), length * 1.0 if averages else None)
    return out


def _of_extremes(kind: str, input: SymTensor, dim: Dims, keepdim: bool, out: SymTensor | None) -> SymTensor:
    checks.tensor("input", input)
    return reduced(Fold(kind, (input.element, input.element, compute_dtype(input.element))), input, dim, keepdim, out)


def _with_indices(kind: str, input: SymTensor, dim: Any, keepdim: bool, out: Any) -> Any:
    if isinstance(dim, SymTensor):
        return (maximum if kind == "max" else minimum)(input, dim, out=out)
    if dim is None:
        return _of_extremes(kind, input, None, keepdim, out)
    checks.tensor("input", input)
    dim = normalize_dim(dim, input.ndim)
    dims = [dim] if input.ndim else []
    if dims and input.shape[dim] == 0:
        raise RefusedError(f"there are no elements to take the {kind} of, in a tensor of shape {input.shape}")
    results = paired_outputs(out, reduced_shape(input, dims, keepdim), input)
    if input.numel() != 0:
        values, indices = (with_dims(one, dims, keepdim) for one in results)
        tensors = [tensor if dims else tensor[None] for tensor in (input, indices, values)]
        strided.locate(kind, strided.Walk(tensors, [dim]), with_values=True)
    return results


@operator
def sum(
    input: SymTensor, dim: Dims = None, keepdim: bool = False, *, dtype: object = None, out: SymTensor | None = None
) -> SymTensor:
    """The sum over `dim`, or over everything. Integers and bools give int64."""
    return reduced(_sum_of(input, dtype), input, dim, keepdim, out)


@operator
def mean(
    input: SymTensor, dim: Dims = None, keepdim: bool = False, *, dtype: object = None, out: SymTensor | None = None
) -> SymTensor:
    """The mean over `dim`, or over everything; NaN of no elements. Integers need a floating-point `dtype`."""
    if not (fold := _sum_of(input, dtype)).dtype.is_floating_point:
        raise RefusedError(f"the mean of {input.element} needs a floating-point dtype=")
    return reduced(fold, input, dim, keepdim, out, averages=True)


@operator
def prod(
    input: SymTensor, dim: Dims = None, keepdim: bool = False, *, dtype: object = None, out: SymTensor | None = None
) -> SymTensor:
    """The product over `dim`, or over everything. Integers and bools give int64."""
    return reduced(_product_of(input, dtype), input, dim, keepdim, out)


def _of_truths(kind: str, input: SymTensor, dim: Dims, keepdim: bool, out: SymTensor | None) -> SymTensor:
    checks.tensor("input", input)
    # Here PyTorch takes an empty list for no dimensions, and not for all.
    dims = [] if isinstance(dim, tuple | list) and not dim else dimensions(dim, input.ndim)
    result = uint8 if input.element is uint8 else boolean
    out = checks.output(out, reduced_shape(input, dims, keepdim), result, [input])
    if input.numel() == 0:
        return copy_into(out, kind == "min")
    strided.reduce(Fold(kind, (input.element, boolean, int8)), input, dims, with_dims(out, dims, keepdim))
    return out


@operator
def any(input: SymTensor, dim: Dims = None, keepdim: bool = False, *, out: SymTensor | None = None) -> SymTensor:
    """Whether some element over `dim`, or over everything, is not 0. As in PyTorch, uint8 gives uint8."""
    return _of_truths("max", input, dim, keepdim, out)


@operator
def all(input: SymTensor, dim: Dims = None, keepdim: bool = False, *, out: SymTensor | None = None) -> SymTensor:
    """Whether no element over `dim`, or over everything, is 0. As in PyTorch, uint8 gives uint8."""
    return _of_truths("min", input, dim, keepdim, out)


@operator
def amax(input: SymTensor, dim: Dims = None, keepdim: bool = False, *, out: SymTensor | None = None) -> SymTensor:
    """The largest over `dim`, or over everything; NaN if there is one."""
    return _of_extremes("max", input, dim, keepdim, out)


@operator
def amin(input: SymTensor, dim: Dims = None, keepdim: bool = False, *, out: SymTensor | None = None) -> SymTensor:
    """The smallest over `dim`, or over everything; NaN if there is one."""
    return _of_extremes("min", input, dim, keepdim, out)


@operator
def max(input: SymTensor, dim: Any = None, keepdim: bool = False, *, out: Any = None) -> Any:
    """The largest element, or along an int `dim` the pair `(values, indices)`, with the first of equals or of NaNs.
    With a second tensor it is `maximum`. For several dimensions, use `amax`."""
    return _with_indices("max", input, dim, keepdim, out)


@operator
def min(input: SymTensor, dim: Any = None, keepdim: bool = False, *, out: Any = None) -> Any:
    """The smallest element, or along an int `dim` the pair `(values, indices)`, with the first of equals or of NaNs.
    With a second tensor it is `minimum`. For several dimensions, use `amin`."""
    return _with_indices("min", input, dim, keepdim, out)


@operator_with(IMPLEMENTATIONS)
def argmax(
    input: SymTensor, dim: int | None = None, keepdim: bool = False, *, out: SymTensor | None = None
) -> SymTensor:
    """The int64 index of the greatest element along `dim`, or with None in the flattened tensor. The first of equal
    elements wins, and NaN is greater than all.
    """
    checks.tensor("input", input)
    along = 0 if dim is None else normalize_dim(dim, input.ndim)
    flat = dim is None or not input.ndim
    x = input.flatten() if flat else input
    if x.shape[along] == 0:
        raise RefusedError(f"there is no greatest of no elements: input has the shape {input.shape}")
    out = checks.output(out, reduced_shape(input, range(input.ndim) if flat else [along], keepdim), int64, [input])
    if x.numel() != 0:
        # Greedy decoding has a few long rows and waits for the result, so the splits may be as short as one tile.
        walk = strided.Walk([x, out.view(1) if flat else with_dims(out, [along], keepdim)], [along], least_steps=1)
        walk.is_split = (
            pick_implementation(IMPLEMENTATIONS, "split" if walk.is_split else "whole", *IMPLEMENTATIONS) == "split"
        )
        strided.locate("max", walk, with_values=False)
    return out


@operator
def logsumexp(input: SymTensor, dim: Dims, keepdim: bool = False, *, out: SymTensor | None = None) -> SymTensor:
    """`log(sum(exp(input), dim))`, in one pass and with no overflow."""
    checks.tensor("input", input)
    result = to_float_dtype(input.element)
    return reduced(Fold("logsumexp", (input.element, result, compute_dtype(result))), input, dim, keepdim, out)


def _scanned(fold: Fold, input: SymTensor, dim: int, out: SymTensor | None) -> SymTensor:
    dim = normalize_dim(dim, input.ndim)
    out = checks.output(out, input.shape, fold.route[1], in_place=[input])
    if not input.ndim:
        return copy_into(out, input)
    if input.numel() != 0:
        strided.scan(fold, input, dim, out)
    return out


@operator
def cumsum(input: SymTensor, dim: int, *, dtype: object = None, out: SymTensor | None = None) -> SymTensor:
    """The running sum along `dim`. Integers and bools give int64."""
    return _scanned(_sum_of(input, dtype), input, dim, out)


@operator
def cumprod(input: SymTensor, dim: int, *, dtype: object = None, out: SymTensor | None = None) -> SymTensor:
    """The running product along `dim`. Integers and bools give int64. `out` may be `input`."""
    return _scanned(_product_of(input, dtype), input, dim, out)


def _count_arrangement(x: Tensor, weights: Tensor | None, counts: Tensor) -> tuple[Tensor | None, ...]:
    return x.tile((_BLOCK,)), None if weights is None else weights.tile((_BLOCK,)), counts


def _count(x: Tile, weights: Tile, counts: Tile) -> None:
    amount = 1 if weights is None else weights.to(counts.source.dtype)
    counts.source[ntl.program_id(0) % counts.source.shape[0], x].atomic_add(amount, sem="relaxed")


@operator
def bincount(
    input: SymTensor, weights: SymTensor | None = None, *, length: int, out: SymTensor | None = None
) -> SymTensor:
    """How often each of `range(length)` occurs in a vector of integers; other values are ignored. With `weights`, the
    sum of theirs, in any order: float32 for float32 weights, and else float64."""
    checks.tensor("input", input, 1)
    if input.is_floating_point() or input.element is boolean:
        raise RefusedError(f"input must hold integers, but is {input.element}")
    if not is_integer(length) or length < 0:
        raise RefusedError(f"length must be an int that is not negative, not {length}")
    dtype: DataType = int64
    if weights is not None:
        checks.tensor("weights", weights)
        checks.shape("weights", weights, input.shape)
        dtype = float32 if weights.element is float32 else float64
    out = checks.output(out, (length,), dtype, [input, weights])
    # Atomics on one address take turns, so programs spread over several copies of a short result.
    copies = host.min(cdiv(input.shape[0], 8 * _BLOCK), 2**17 // host.max(length, 1), 256)
    spreads = bool(copies > 1)
    counts = copy_into(host.empty((copies, length), dtype) if spreads else out[None], 0)
    tensors = (Tensor(1), None if weights is None else Tensor(1), Tensor(2))
    kernel = make(_count_arrangement, _count, tensors, kernel_name="bincount", num_warps=4, num_stages=1)
    kernel(*(tensor for tensor in (input, weights, counts) if tensor is not None))
    return sum(counts, 0, out=out) if spreads else out
