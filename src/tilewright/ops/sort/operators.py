"""Operators that put elements in order."""

from __future__ import annotations

import functools
import math
from typing import Any

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...errors import RefusedError
from ...language import libdevice
from ...plan.dtypes import DataType, float64, int64
from ...trace import host
from ...trace.numbers import Size, is_integer, is_number
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.checks import Application, Operand, Tile
from ..core.dimensions import coalesce, coalesced_views, move_dim_last, normalize_dim
from ..core.outputs import Pair, paired_outputs, reduced_shape
from ..core.promotion import compute_dtype
from ..core.registry import operator
from ..pointwise.engine import contiguous, copy_into
from . import bitonic, radix_select
from .bitonic import index_in

_BLOCK = 1024
_INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


def _rows(input: SymTensor, dim: int | None) -> Any:
    """Returns a matrix with a row for each line along `dim`, or with one row of everything."""
    x = input if dim is None else move_dim_last(input, dim)
    if dim is None or x.ndim > 2:
        x = contiguous(x)
        length = x.numel() if dim is None else x.shape[-1]
        return x._with((1 if dim is None else math.prod(x.shape[:-1]), length), (length, 1))
    return x if x.ndim == 2 else x[None]


def _arrangement(*tensors: Tensor, shared: int) -> tuple[Tensor | None, ...]:
    tiled = (None if tensor is None else tensor.flatten().tile((_BLOCK,)) for tensor in tensors[shared:])
    return *tensors[:shared], *tiled


def _launch(name: str, application: Application, shared: list[Any], *flat: SymTensor | None) -> None:
    """`flat` are walked together in row-major order, whatever their shapes. Some may be `None`."""
    views = [
        None if one is None else coalesced_views([one], coalesce([one], range(one.ndim), reorder=False))[0]
        for one in flat
    ]
    tensors: list[Any] = [
        Tensor(one.ndim) if isinstance(one, SymTensor) else Tensor(0, dtype=float64) for one in shared
    ]
    tensors += [None if view is None else Tensor(view.ndim) for view in views]
    arrangement = functools.partial(_arrangement, shared=len(shared))
    kernel = make(arrangement, application, tensors, kernel_name=name, num_warps=8, num_stages=1)
    kernel(*shared, *(view for view in views if view is not None))


def _position(tile: Tile) -> Tile:
    """Returns each element's row-major position."""
    return ntl.program_id(0).to(tile.offsets(0).dtype) * _BLOCK + ntl.arange(0, _BLOCK)


def _take(x: Tile, order: Tile, values: Tile, indices: Tile) -> None:
    row, column = _position(indices) // order.source.shape[1], _position(indices) % order.source.shape[1]
    index = index_in(order.source[row, column])
    indices = index
    if values is not None:
        values.store(x.source[row, index])


def _sorted(
    input: SymTensor, dim: int, keep: Size, descending: bool, values: SymTensor | None, indices: SymTensor
) -> None:
    if indices.numel() != 0:
        x = _rows(input, dim)
        outputs = (None if one is None else move_dim_last(one, dim) for one in (values, indices))
        _launch("take_in_order", _take, [x, bitonic.order(x, keep, descending)], *outputs)


def _dim_and_length(input: SymTensor, dim: int) -> tuple[int, Any]:
    checks.tensor("input", input)
    dim = normalize_dim(dim, input.ndim)
    return dim, input.shape[dim] if input.ndim else 1


@operator
def sort(
    input: SymTensor, dim: int = -1, descending: bool = False, *, stable: bool = True, out: Pair | None = None
) -> Pair:
    """`(values, indices)` in order along `dim`. It is always stable, and NaN is the greatest."""
    dim, length = _dim_and_length(input, dim)
    results = paired_outputs(out, input.shape, input)
    _sorted(input, dim, length, descending, *results)
    return results


@operator
def argsort(
    input: SymTensor, dim: int = -1, descending: bool = False, *, stable: bool = True, out: SymTensor | None = None
) -> SymTensor:
    """The indices that `sort` gives."""
    dim, length = _dim_and_length(input, dim)
    out = checks.output(out, input.shape, int64, [input])
    _sorted(input, dim, length, descending, None, out)
    return out


@operator
def msort(input: SymTensor, *, out: SymTensor | None = None) -> SymTensor:
    """The values in ascending order along the first dimension."""
    dim, length = _dim_and_length(input, 0)
    out = checks.output(out, input.shape, input.element, [input])
    _sorted(input, dim, length, False, out, host.empty(input.shape, int64))
    return out


@operator
def topk(
    input: SymTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, out: Pair | None = None
) -> Pair:
    """`(values, indices)` of the `k` largest or smallest along `dim`: the first `k` that `sort` would give."""
    dim, length = _dim_and_length(input, dim)
    if not is_integer(k) or not (k >= int(not input.ndim)) & (k <= length):
        raise RefusedError(f"k must be an int from {int(not input.ndim)} to {length}, not {k}")
    results = paired_outputs(out, [k if at == dim else size for at, size in enumerate(input.shape)], input)
    _sorted(input, dim, k, largest, *results)
    return results


def _median(x: Tile, order: Tile, values: Tile, indices: Tile) -> None:
    row = _position(values)
    first = index_in(order.source[row, 0])
    least = x.source[row, first].load()
    index = ntl.where(least != least, first, index_in(order.source[row, order.source.shape[1] - 1]))
    values = x.source[row, index]
    if indices is not None:
        indices.store(index)


@operator
def median(input: SymTensor, dim: int | None = None, keepdim: bool = False, *, out: Any = None) -> Any:
    """The median of everything, or along `dim` the pair `(values, indices)`. Of two middles it is the lower, and it is
    NaN if there is one."""
    if dim is None:
        checks.tensor("input", input)
        out = checks.output(out, (), input.element, [input])
        if input.numel() == 0 and input.is_floating_point():
            return copy_into(out, math.nan)
        length, outputs = input.numel(), [out, None]
    else:
        dim, length = _dim_and_length(input, dim)
        outputs = list(out := paired_outputs(out, reduced_shape(input, [dim], keepdim), input))
    if length == 0:
        raise RefusedError(f"there are no elements to take the median of, in a tensor of shape {input.shape}")
    if input.numel() != 0:
        x = _rows(input, dim)
        order = (
            radix_select.middles(x)
            if length <= radix_select.SEARCHED
            else bitonic.order(x, (length + 1) // 2, nan_first=True)
        )
        _launch("median", _median, [x, order], *outputs)
    return out


def _quantile(interpolation: str, dtype: DataType, ranks: DataType, x: Tile, order: Tile, q: Tile, out: Tile) -> None:
    rows, length = x.source.shape
    row = _position(out) % rows
    share = (q.source[_position(out) // rows].load() if q.source.ndim else q.load()).to(ranks)
    rank = share * (length - 1)
    if interpolation != "linear" and interpolation != "midpoint":
        rank = (ntl.floor if interpolation == "lower" else ntl.ceil if interpolation == "higher" else libdevice.rint)(
            rank
        )

    def at(position: Tile) -> Tile:
        return x.source[row, index_in(order.source[row, position])].to(dtype)

    least, result = at(0), at(ntl.floor(rank).to(ntl.int32))
    if interpolation == "linear" or interpolation == "midpoint":
        high = at(ntl.ceil(rank).to(ntl.int32))
        weight = (rank - ntl.floor(rank)).to(dtype) if interpolation == "linear" else 0.5
        result = ntl.where(weight < 0.5, result + weight * (high - result), high - (high - result) * (1 - weight))
    out = ntl.where((least == least) & (share >= 0) & (share <= 1), result, math.nan)


@operator
def quantile(
    input: SymTensor,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    out: SymTensor | None = None,
) -> SymTensor:
    """The quantiles `q` along `dim`, or of everything. `q` is a number, a 0-D tensor, or a vector that adds a first
    dimension. `interpolation` is "linear", "lower", "higher", "midpoint" or "nearest". A NaN in the input gives NaN,
    and so does an element of a tensor `q` outside [0, 1]."""
    checks.tensor("input", input, dtypes=(*checks.FLOATS, float64))
    if isinstance(q, SymTensor):
        checks.tensor("q", q, (0, 1), (*checks.FLOATS, float64))
    elif not is_number(q) or not (q >= 0) & (q <= 1):
        raise RefusedError(f"q must be from 0 to 1, not {q}")
    if interpolation not in _INTERPOLATIONS:
        raise RefusedError(f"interpolation must be one of {_INTERPOLATIONS}, not {interpolation!r}")
    dim, length = (None, input.numel()) if dim is None else _dim_and_length(input, dim)
    if length == 0:
        raise RefusedError(f"there are no elements to take a quantile of, in a tensor of shape {input.shape}")
    shape = reduced_shape(input, range(input.ndim) if dim is None else [dim], keepdim)
    out = checks.output(out, (*(q.shape if isinstance(q, SymTensor) else ()), *shape), input.element, [input, q])
    if out.numel() != 0:
        x, dtype = _rows(input, dim), compute_dtype(input.element)
        # PyTorch rounds the rank to the input's precision, which decides between neighbours.
        application = functools.partial(_quantile, interpolation, dtype, dtype if length <= 2**24 else float64)
        _launch("quantile", application, [x, bitonic.order(x, length, nan_first=True), q], out)
    return out
