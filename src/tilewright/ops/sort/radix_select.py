"""Picks the first few elements of rows without sorting them: a bisection finds the last one's value, bit by bit."""

from __future__ import annotations

import functools
from typing import Any

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...plan.dtypes import DataType, int32
from ...trace import host
from ...trace.numbers import Size
from ...trace.tensor import SymTensor
from ..core.checks import Application, Tile
from ..core.dimensions import block_size_for
from .keys import sort_key

SEARCHED = 4096  # the most of a row that one program searches
_FOR_A_WARP = 512


def _ranked(keys: Tile, real: Tile, count: Tile) -> tuple[Tile, Tile]:
    """Returns for each row which keys are less than its `count`-th least, and a rank from 1 for those that equal it."""
    bits = keys.dtype.primitive_bitwidth
    top = ntl.full((keys.shape[0], 1), (1 << bits - 1) - 1, keys.dtype)
    padded, edge = ntl.where(real, keys, top), ~top
    for step in range(bits):
        probe = edge ^ (ntl.full((), 1, keys.dtype) << ntl.cast(bits - 1 - step, keys.dtype))
        edge = ntl.where(ntl.sum((padded < probe).to(ntl.int32), 1, keep_dims=True) < count, probe, edge)
    less, equal = padded < edge, real & (padded == edge)
    return less, ntl.where(
        equal, ntl.sum(less.to(ntl.int32), 1, keep_dims=True) + ntl.cumsum(equal.to(ntl.int32), 1), 0
    )


def _narrow(
    dtype: DataType, nan_first: bool, x: Tile, given: Tile, flip: Tile, keep: Tile, values: Tile, indices: Tile
) -> None:
    less, rank = _ranked(sort_key(x, dtype, nan_first) ^ flip, x.mask, keep)
    chosen = less | ((rank > 0) & (rank <= keep))
    rows, columns = x.offsets(0)[:, None], x.offsets(1)[None, :]
    places = columns // x.shape[1] * keep + ntl.cumsum(chosen.to(ntl.int32), 1) - 1
    values.source[rows, places].store(x, where=chosen)
    indices.source[rows, places].store(columns if given is None else given, where=chosen)


def _launch(name: str, application: Application, tiled: list[Any], *others: SymTensor | Size) -> None:
    run = block_size_for(tiled[0].shape[1], SEARCHED, 16)
    tile = max(_FOR_A_WARP // run, 1), run
    tensors = [None if one is None else Tensor(2) for one in tiled]
    tensors += [Tensor(one.ndim) if isinstance(one, SymTensor) else Tensor(0, dtype=int32) for one in others]
    arrangement = functools.partial(_arrangement, tile=tile, count=len(tiled))
    kernel = make(
        arrangement, application, tensors, kernel_name=name, num_warps=max(run // _FOR_A_WARP, 1), num_stages=1
    )
    kernel(*(one for one in tiled if one is not None), *others)


def _arrangement(*tensors: Tensor, tile: tuple[int, int], count: int) -> tuple[Tensor | None, ...]:
    return *(tensor and tensor.tile(tile) for tensor in tensors[:count]), *tensors[count:]


def narrowed(x: SymTensor, keep: Size, descending: bool, nan_first: bool) -> tuple[Any, Any]:
    """Returns shorter rows that still hold the first `keep`, in their old order, and their indices; or `x` and None."""
    given, application = None, functools.partial(_narrow, x.element, nan_first)
    while (x.shape[1] > 64) & (4 * keep <= host.min(x.shape[1], SEARCHED)):
        rows, length = x.shape
        results = [
            host.empty((rows, length // SEARCHED * keep + host.min(length % SEARCHED, keep)), d)
            for d in (x.element, int32)
        ]
        _launch("narrow", application, [x, given], -int(descending), keep, *results)
        x, given = results
    return x, given


def _middle(dtype: DataType, x: Tile, order: Tile) -> None:
    has_nan = ntl.max((x != x).to(ntl.int32), 1, keep_dims=True) > 0
    count = ntl.where(has_nan, 1, (x.source.shape[1] + 1) // 2)
    rank = _ranked(sort_key(x, dtype, True), x.mask, count)[1]
    order.source[x.offsets(0), 0] = ntl.min(ntl.broadcast_to(x.offsets(1)[None, :], x.shape), 1, where=rank == count)


def middles(x: SymTensor) -> Any:
    """Returns a column with the index of each row's lower median or first NaN, for rows of at most `SEARCHED`."""
    found = host.empty((x.shape[0], 1), int32)
    _launch("middle", functools.partial(_middle, x.element), [x], found)
    return found
