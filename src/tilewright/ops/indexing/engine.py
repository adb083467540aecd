"""The kernels that address elements by their position: the ones behind `arange`, `pad`, `gather` and `scatter`.

Each walks one tensor in tiles, and reaches the others through `.source`, which reads 0 and writes nothing out of range.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...plan.dtypes import DataType, float32, float64, int32, int64
from ...trace import host
from ...trace.numbers import is_integer
from ...trace.tensor import SymTensor
from ..core.broadcasting import broadcast_to
from ..core.checks import Operand, Tile
from ..core.dimensions import coalesce, coalesced_views
from ..core.promotion import compute_dtype
from ..pointwise.engine import as_bits, copy_into, tile_of_rows

Action = Literal["load", "store", "add"]
_FLAT_BLOCK = 1024


def _tile_for(walked: SymTensor) -> tuple[int, ...]:
    *outer, width = walked.shape
    return tile_of_rows(math.prod(outer), width, walked.itemsize) if outer else (_FLAT_BLOCK,)


def _tiled(tensor: Tensor, tile: tuple[int, ...]) -> Tensor:
    return (tensor.flatten(end_dim=-1) if tensor.ndim > 2 else tensor).tile(tile)


def _position(rank: int, tile: Tile) -> tuple[Tile, ...]:
    """Returns the index of each element of a tile, along each dimension of its source."""
    if rank == 1:
        return (tile.offsets(0),)
    return (*[tile.offsets(dim)[:, None] for dim in tuple(range(rank - 1))], tile.offsets(rank - 1)[None, :])


def _generated(function: Callable[..., Tile], rank: int, out: Tile, *operands: Tile) -> None:
    out.store(function(_position(rank, out), *operands))


def _generating(out: Tensor, *operands: Tensor, tile: tuple[int, ...]) -> tuple[Tensor, ...]:
    return _tiled(out, tile), *operands


def generate(name: str, function: Callable[..., Tile], out: SymTensor, *operands: Operand) -> SymTensor:
    """Stores `function(position, *operands)` in each element of `out`, which has one dimension or more.

    The function sees a number as int64 or float64, and reads a tensor that has dimensions through `.source`.
    """
    if out.numel() != 0:
        declared = [
            Tensor(value.ndim)
            if isinstance(value, SymTensor)
            else Tensor(0, dtype=int64 if is_integer(value) else float64)
            for value in (out, *operands)
        ]
        arrangement = functools.partial(_generating, tile=_tile_for(out))
        application = functools.partial(_generated, function, out.ndim)
        kernel = make(arrangement, application, declared, kernel_name=name, num_warps=4, num_stages=1)
        kernel(out, *(value if isinstance(value, SymTensor) else value * 1 for value in operands))
    return out


def _moved(action: Action, wraps: bool, rank: int, values: Tile, table: Tile, *indices: Tile) -> None:
    picked = [
        ntl.where(index < 0, index + table.source.shape[dim], index) if wraps else index.load()
        for dim, index in enumerate(indices)
    ]
    place = (*picked, *_position(rank, values))
    if action == "load":
        values.store(table.source[place])
    elif action == "store":
        table.source[place].store(values, where=values.mask)
    else:
        table.source[place].atomic_add(values, where=values.mask, sem="relaxed")


@functools.lru_cache(maxsize=256)
def _moving_kernel(action: Action, wraps: bool, rank: int, count: int, tile: tuple[int, ...], by_row: bool) -> Kernel:
    def arrangement(values: Tensor, table: Tensor, *indices: Tensor) -> tuple[Tensor, ...]:
        tiles = _tiled(values, tile)
        if by_row:
            return tiles, table, *(_tiled(index, (tile[0], 1)).expand((-1, tiles.shape[1])) for index in indices)
        return tiles, table, *(_tiled(index, tile) for index in indices)

    sizes = tuple(f"size_{dim}" for dim in range(rank))
    tensors = [Tensor(shape=sizes), Tensor(shape=(None,) * count + sizes)]
    tensors += [Tensor(shape=(*sizes[:-1], None) if by_row else sizes) for _ in range(count)]
    name = {"load": "gather", "store": "scatter", "add": "scatter_add"}[action]
    application = functools.partial(_moved, action, wraps, rank)
    return make(arrangement, application, tensors, kernel_name=name, num_warps=4, num_stages=1, schedule="pointers")


def move(
    action: Action, values: SymTensor, table: SymTensor, indices: Sequence[SymTensor], wraps: bool = False
) -> None:
    """Loads each `values[p]` from `table[indices[0][p], indices[1][p], ..., p]`, or stores it there, or adds it.

    The indices, and the rest of the table's dimensions, broadcast to the shape of `values`. With `wraps`, a negative
    index counts from the end.
    """
    if values.numel() == 0:
        return
    if action != "add":
        values, table = as_bits(values), as_bits(table)
    count = len(indices)
    rest = table._with(table.shape[count:], table.stride()[count:])
    tensors = [values, *(broadcast_to(tensor, values.shape) for tensor in (rest, *indices))]
    values, rest, *indices = coalesced_views(tensors, coalesce(tensors, range(values.ndim), reorder=False))
    table = table._with((*table.shape[:count], *rest.shape), (*table.stride()[:count], *rest.stride()))
    # With one index for a whole row, Triton can see that the row is contiguous, and moves it in vectors.
    by_row = values.ndim > 1 and all(index.stride(-1) == 0 for index in indices)
    kernel = _moving_kernel(action, wraps, values.ndim, count, _tile_for(values), by_row)
    kernel(values, table, *(index[..., :1] if by_row else index for index in indices))


def _atomic_dtype(dtype: DataType) -> DataType:
    """Returns the dtype in which values of `dtype` are summed by atomics."""
    return dtype if dtype.bits >= 32 else float32 if compute_dtype(dtype) is float32 else int32


def update(
    out: SymTensor,
    input: SymTensor,
    values: SymTensor,
    as_table: Callable[[SymTensor], SymTensor],
    indices: Sequence[SymTensor],
    accumulate: bool,
    wraps: bool = False,
) -> SymTensor:
    """Makes `out` a copy of `input`, with `values` stored or added at the indices of `as_table(out)`."""
    dtype = _atomic_dtype(out.element) if accumulate else out.element
    target = out if dtype is out.element else host.empty(out.shape, dtype)
    if target is not input:
        copy_into(target, input)
    if out.numel() != 0:
        move("add" if accumulate else "store", values.to(dtype), as_table(target), indices, wraps)
    return out if target is out else copy_into(out, target)
