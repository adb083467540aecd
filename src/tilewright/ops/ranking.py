"""Finds the order of the elements of rows. Tiles are sorted by a bitonic network, and then merged in pairs.

What is sorted is a key for each element: an int64 that ascends with its value, and its index to break ties. Values of
up to 32 bits share one word with the index. No two keys of a row are equal, so the order is stable.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import triton

from .. import language as ntl
from ..arrange.kernel import make
from ..arrange.tensor import Tensor
from ..errors import RefusedError
from ..plan.dtypes import DataType, int32, int64
from ..trace import host
from ..trace.tensor import TracedTensor
from .checks import Tile
from .dimensions import cdiv
from .narrowing import narrowed, ordinal

BLOCK = 1024
_RUN = 2048  # the most that one program sorts
_LAST = 2**63 - 1  # the key of padding
_LAST_INDEX = 2**31 - 1


def _precedes(a: Sequence[Tile], b: Sequence[Tile]) -> Tile:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _sort_arrangement(x: Any, given: Any, flip: Any, *words: Any, run: int) -> tuple[Any, ...]:
    def tiled(tensor: Any) -> Any:
        tiles = tensor.tile((_RUN // run, 1, run))[:, :, 0]
        tiles.dtype = tiles.dtype.squeeze(1)
        return tiles

    return (
        *(one and one.tile((_RUN // run, run)) for one in (x, given)),
        flip,
        *(word and tiled(word) for word in words),
    )


def _sort_runs(dtype: DataType, nan_first: bool, x: Tile, given: Tile, flip: Tile, keys: Tile, ties: Tile) -> None:
    run = x.shape[1]
    word = (ordinal(x, dtype, nan_first) ^ flip).to(ntl.int64)
    column = ntl.where(x.mask, x.offsets(1)[None, :].to(ntl.int32) if given is None else given, _LAST_INDEX)
    key = ntl.reshape(ntl.where(x.mask, word << 32 | column if ties is None else word, _LAST), (_RUN,))
    index = ntl.reshape(column, (_RUN,))
    lane = ntl.arange(0, _RUN)
    # The stages are a loop, and not `ntl.sort`, which is unrolled: that takes seconds to compile, and only one word.
    for level in range(1, run.bit_length()):
        for stage in range(level):
            distance = 1 << (level - 1 - stage)
            partner = lane ^ ntl.where(stage == 0, 2 * distance - 1, distance)
            other = ntl.gather(key, partner, 0)
            if ties is None:
                key = ntl.where((other < key) == (lane < partner), other, key)
            else:
                other_index = ntl.gather(index, partner, 0)
                takes = _precedes((other, other_index), (key, index)) == (lane < partner)
                key, index = ntl.where(takes, other, key), ntl.where(takes, other_index, index)
    keys = ntl.reshape(key, x.shape)
    if ties is not None:
        ties.store(ntl.reshape(index, x.shape))


def _merge_arrangement(steps: Any, keys: Any, ties: Any, *merged: Any) -> tuple[Any, ...]:
    return steps, *(word and word.flatten().tile((BLOCK,)) for word in (keys, ties)), *merged


def _merge_runs(steps: Tile, keys: Tile, ties: Tile, merged_keys: Tile, merged_ties: Tile) -> None:
    """An element's place is its own position, and the number of those in the other run that go before it."""
    _, runs, width = keys.source.shape
    row, run, position = keys.offsets(0), keys.offsets(1), keys.offsets(2)
    own = (keys.load(),) if ties is None else (keys.load(), ties.load())
    alone, count = (run ^ 1) >= runs, ntl.zeros_like(position)
    for step in range(steps):
        probe = count + (1 << (steps - 1 - step))
        other = [word.source[row, run ^ 1, probe - 1].load() for word in (keys, ties)[: len(own)]]
        before = ntl.where((run & 1) == 0, _precedes(other, own), ~_precedes(own, other))
        count = ntl.where(before & (probe <= width) & ~alone, probe, count)

    def put(merged: Tile, value: Tile, padding: int) -> None:
        merged.source[row, run >> 1, position + count].store(value, where=keys.mask)
        merged.source[row, run >> 1, position + width].store(padding, where=keys.mask & alone)

    put(merged_keys, own[0], _LAST)
    if ties is not None:
        put(merged_ties, own[-1], _LAST_INDEX)


def index_in(word: Tile) -> Tile:
    """The index that an element of `order`'s result holds."""
    return word.to(ntl.int32)


def order(x: TracedTensor, keep: Any, descending: bool = False, nan_first: bool = False) -> Any:
    """For each row of a matrix that is not empty, its first `keep` elements in order, to be read with `index_in`."""
    if x.shape[1] > _LAST_INDEX - _RUN:
        raise RefusedError(f"a dimension that is put in order must have fewer than 2**31 - {_RUN} elements")
    x, indices = narrowed(x, keep, descending, nan_first)
    (rows, length), known = x.shape, [] if indices is None else [indices]
    dtypes = (int64, int32) if x.element.bits == 64 else (int64,)
    declared = [Tensor(3) if at % 2 < len(dtypes) else None for at in range(4)]
    run = int(triton.next_power_of_2(host.min(host.max(length, 16), _RUN)))
    runs, width = cdiv(length, run), host.min(run, keep)
    words = [host.empty((rows, runs, width), dtype) for dtype in dtypes]
    make(
        functools.partial(_sort_arrangement, run=run),
        functools.partial(_sort_runs, x.element, nan_first),
        (Tensor(2), Tensor(2) if known else None, Tensor(0, dtype=int32), *declared[:2]),
        kernel_name="sort_runs",
        num_warps=8,
        num_stages=1,
    )(x, *known, -int(descending), *words)
    while runs > 1:
        tensors = (Tensor(0, dtype=int32), *declared)
        merge = make(_merge_arrangement, _merge_runs, tensors, kernel_name="merge_runs", num_warps=8, num_stages=1)
        steps, runs, width = width.bit_length(), cdiv(runs, 2), host.min(2 * width, keep)
        given, words = words, [host.empty((rows, runs, width), dtype) for dtype in dtypes]
        merge(steps, *given, *words)
    return words[-1]._with((rows, keep), (keep, 1))
