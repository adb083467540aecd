"""Runs an application over rows: the last dimension of tensors that have one shape and any strides.

A row that fits in a tile is read once, by one program. A longer one takes two launches: the first finds statistics of
its parts, and in the second each program merges those and finishes one tile.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import triton

from ... import language as ntl
from ...arrange.frontend.algebra import Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import Kernel, make
from ...plan.dtypes import DataType, float32
from ...trace import host
from ...trace.layouts import all_of
from ...trace.numbers import guard, is_number
from ...trace.tensor import SymTensor
from ..core.checks import Tile
from ..core.dimensions import block_size_for, on_cpu
from ..core.registry import anywhere, pick_implementation

WAYS = {"whole": anywhere, "split": anywhere}
_WHOLE, _SPLIT = 16384, 4096  # the most elements in a tile of each
_FEW_PARTS = 64
_PARTS, _STEPS = Symbol("PARTS", constexpr=True), Symbol("steps")


@dataclass(frozen=True)
class Reduction:
    """It works along the last axis of a tile, which is 1-D if it has one row. `mask` may leave a row empty."""

    count: int
    read: Callable[..., Any]  # (*inputs) -> values
    summarize: Callable[..., Any]  # (values, mask) -> statistics
    merge: Callable[..., Any]  # (mask, *statistics with an axis of parts) -> statistics
    dtype: DataType = float32


def statistics(reduction: Reduction, values: Tile, mask: Tile, parts: Tile) -> Any:
    """Of the whole rows that a tile belongs to."""
    if parts is None:
        return reduction.summarize(values, mask)
    return reduction.merge(parts[0].mask, *[parts[k].load() for k in range(reduction.count)])


def spread(statistic: Tile) -> Tile:
    return ntl.expand_dims(statistic, -1)


def _merged(operands: Sequence[Any]) -> list[Any]:
    """With one dimension of rows if the strides allow it, so that the kernel does not divide."""
    tensors = [operand for operand in operands if isinstance(operand, SymTensor)]
    outer = tensors[0].shape[:-1]
    pairs = itertools.product(tensors, range(1, len(outer)))
    if not guard(all_of(t.stride(d - 1) == t.shape[d] * t.stride(d) for t, d in pairs), "the rows are evenly spaced"):
        return list(operands)
    return [t.view((math.prod(outer), *t.shape[len(outer) :])) if isinstance(t, SymTensor) else t for t in operands]


def _ranks(operands: Sequence[Any]) -> tuple[int | None, ...]:
    return tuple(None if operand is None else 0 if is_number(operand) else operand.ndim for operand in operands)


def _declared(ranks: Sequence[int | None]) -> list[Tensor | None]:
    assert ranks[0]
    sizes = [*(f"rows_{dim}" for dim in range(ranks[0] - 1)), "width"]
    return [None if rank is None else Tensor(shape=sizes[:rank]) for rank in ranks]


def _tiled(tensor: Tensor, tile: tuple[Any, ...]) -> Tensor:
    """With a 2-D tile of one row, Triton 3.6 may pass the statistics between threads a thousand times."""
    tiles = tensor.tile(tile)
    if tile[0] == 1:
        tiles.dtype = tiles.dtype.squeeze(0)
    return tiles


def _tiles(tile: tuple[int, int], operands: Sequence[Any]) -> list[Any]:
    """An operand with one dimension fewer than the first has a value for each row."""
    first = operands[0].flatten(end_dim=-1).tile(tile)

    def arranged(tensor: Any) -> Any:
        if tensor is None or not tensor.ndim:
            return tensor
        if tensor.ndim == operands[0].ndim:
            return _tiled(tensor.flatten(end_dim=-1), tile)
        return _tiled(tensor.flatten(), tile[:1]).unsqueeze(1).expand((-1, first.shape[1]))

    return list(map(arranged, operands))


def _each_statistic(parts: Tensor, tile: tuple[int, Any]) -> Tensor:
    tiles = parts.tile((1, *tile)).tile((-1, 1, 1)).squeeze(0)
    tiles.dtype = tiles.dtype.squeeze((1, 2))
    tiles.dtype.dtype = tiles.dtype.dtype.squeeze((0, 1) if tile[0] == 1 else 0)
    return tiles


def _options(name: str, tile: tuple[int, int]) -> dict[str, Any]:
    return {"kernel_name": name, "num_warps": min(max(math.prod(tile) // 512, 4), 16), "schedule": "pointers"}


@functools.cache
def _kernel(name: str, application: Any, tile: tuple[int, int], ranks: tuple[int | None, ...], split: bool) -> Kernel:
    def arrangement(*operands: Any) -> tuple[Any, ...]:
        if not split:
            return tuple(_tiles(tile, operands))
        tiles = _tiles(tile, operands[:-1])
        return *tiles, _each_statistic(operands[-1], (tile[0], _PARTS)).expand((-1, tiles[0].shape[1]))

    return make(arrangement, application, [*_declared(ranks), *[Tensor(3)] * split], **_options(name, tile))


@functools.cache
def _first_pass(name: str, reduction: Reduction, tile: tuple[int, int], ranks: tuple[int | None, ...]) -> Kernel:
    def arrangement(parts: Tensor, *inputs: Any) -> tuple[Any, ...]:
        runs = [
            tiles.tile((1, _STEPS)) if rank else tiles for tiles, rank in zip(_tiles(tile, inputs), ranks, strict=True)
        ]
        for run in itertools.compress(runs, ranks):
            run.dtype = run.dtype.squeeze(0)
        return _each_statistic(parts, (tile[0], 1)), *runs

    def summary(inputs: Sequence[Tile], step: Tile) -> Any:
        values = reduction.read(*[run[step] if rank else run for run, rank in zip(inputs, ranks, strict=True)])
        return reduction.summarize(values, inputs[0][step].mask)

    def application(parts: Tile, *inputs: Tile) -> None:
        found = summary(inputs, 0)
        for step in range(1, inputs[0].shape[0]):
            found = reduction.merge(True, *[ntl.join(found[k], new) for k, new in enumerate(summary(inputs, step))])
        for k in tuple(range(reduction.count)):
            parts[k] = spread(found[k])

    return make(arrangement, application, [Tensor(3), *_declared(ranks)], **_options(f"{name}_parts", tile))


def _run(kernel: Kernel, operands: Sequence[Any], **symbols: Any) -> None:
    kernel(*(operand for operand in operands if operand is not None), **symbols)


def _least_rows(x: SymTensor) -> int:
    """A GPU reads well across rows, if those and not the columns are neighbours in memory."""
    return 16 if not on_cpu() and (x.stride(-2) == 1) & (x.stride(-1) > 1) else 1


def _tile(x: SymTensor, least_rows: int, most: int) -> tuple[int, int]:
    columns = block_size_for(x.shape[-1], most // least_rows, 16)
    return max((256 if on_cpu() else 1024) // columns, least_rows), columns


def map_rows(name: str, application: Any, *operands: Any) -> None:
    """Calls `application` with a tile of each operand. Numbers and None are passed on."""
    x, *_ = given = _merged(operands)
    _run(_kernel(name, application, _tile(x, _least_rows(x), 1024), _ranks(given), False), given)


def reduce_rows(name: str, reduction: Reduction, application: Any, inputs: Sequence[Any], *others: Any) -> None:
    """`map_rows`, with a last operand `parts` for `statistics`. `inputs` are those of `reduction.read`."""
    x, *_ = given = _merged([*inputs, *others])
    least_rows, width = _least_rows(x), x.shape[-1]
    if width <= _WHOLE // least_rows and pick_implementation(WAYS, "whole", "split") == "whole":
        return _run(_kernel(name, application, _tile(x, least_rows, _WHOLE), (*_ranks(given), None), False), given)
    pick_implementation(WAYS, "split")
    tile = least_rows, _SPLIT // least_rows
    tiles = triton.cdiv(width, tile[1])
    most = _FEW_PARTS if tiles <= _FEW_PARTS else tile[1] // 4
    steps = triton.cdiv(tiles, most)
    shape = reduction.count, math.prod(x.shape[:-1]), triton.cdiv(tiles, host.max(steps, 1))
    parts = host.empty(shape, reduction.dtype)
    read = given[: len(inputs)]
    _run(_first_pass(name, reduction, tile, _ranks(read)), [parts, *read], steps=steps)
    if x.ndim not in _ranks(given[len(inputs) :]):  # the result has one value for each row
        given[0] = x[..., :1]
    _run(_kernel(name, application, tile, _ranks(given), True), [*given, parts], PARTS=most)
