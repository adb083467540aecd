"""Finds the order of the elements of rows. Tiles are sorted by a bitonic network, and then merged in pairs.

What is sorted is a key for each element: an int64 that ascends with its value, and its index to break ties. Values of
up to 32 bits share one word with the index. No two keys of a row are equal, so the order is stable.
"""

from __future__ import annotations

import functools
from typing import Any

from triton import cdiv

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...errors import RefusedError
from ...plan.dtypes import DataType, int32, int64
from ...trace import host
from ...trace.numbers import Size
from ...trace.tensor import SymTensor
from ..core.checks import Tile
from ..core.dimensions import block_size_for, on_cpu
from .keys import sort_key
from .radix_select import narrowed

_LAST = 2**63 - 1  # the key of padding
_LAST_INDEX = 2**31 - 1
_PROBE_BITS = 5


def _precedes(key: Tile, tie: Tile, other_key: Tile, other_tie: Tile, wide: bool) -> Tile:
    """Unless keys are `wide`, ties are never used, and the compiler drops them."""
    return (key < other_key) | ((key == other_key) & (tie < other_tie)) if wide else key < other_key


def _partner(word: Tile, size: int, distance: Tile) -> Tile:
    if not isinstance(distance, int):
        return ntl.gather(word, ntl.arange(0, size) ^ distance, 0)
    pairs = ntl.reshape(word, (size // distance // 2, 2, distance))
    return ntl.reshape(pairs ^ ntl.xor_sum(pairs, 1, keep_dims=True), (size,))


def _exchanged(key: Tile, tie: Tile, size: int, distance: Tile, wide: bool) -> Tile:
    """One stage of the network: of two elements at this distance, the lesser goes first."""
    other_key, other_tie = _partner(key, size, distance), _partner(tie, size, distance) if wide else tie
    takes = _precedes(other_key, other_tie, key, tie, wide) == ((ntl.arange(0, size) & distance) == 0)
    return ntl.where(takes, other_key, key), ntl.where(takes, other_tie, tie)


def _merged(key: Tile, tie: Tile, size: int, level: Tile, wide: bool, unrolled: int) -> Tile:
    """Sorts each stretch of `2**level` that rises and then falls.

    A GPU wants each distance as a constant, so `unrolled` is the highest level. On a CPU that only slows the compiler.
    """
    if unrolled:
        for bit in reversed(range(unrolled)):
            if bit < level:
                key, tie = _exchanged(key, tie, size, 1 << bit, wide)
    else:
        for stage in range(level):
            key, tie = _exchanged(key, tie, size, 1 << (level - 1 - stage), wide)
    return key, tie


def _runs(word: Tensor, tile: tuple[int, int]) -> Any:
    """Tiles (rows, runs, width) along its first and last dimensions."""
    tiles = word.tile((tile[0], 1, tile[1]))
    tiles.dtype = tiles.dtype.squeeze(1)
    return tiles


def _sort_arrangement(
    x: Tensor, given: Tensor, flip: Tensor, *words: Tensor, tile: tuple[int, int]
) -> tuple[Tensor | None, ...]:
    return x.tile(tile), given and given.tile(tile), flip, *(word and _runs(word, tile)[:, :, 0] for word in words)


def _sort_runs(
    dtype: DataType, nan_first: bool, unrolls: bool, x: Tile, given: Tile, flip: Tile, keys: Tile, ties: Tile
) -> None:
    run, size, wide = x.shape[1], x.shape[0] * x.shape[1], ties is not None
    word = (sort_key(x, dtype, nan_first) ^ flip).to(ntl.int64)
    column = ntl.where(x.mask, x.offsets(1)[None, :].to(ntl.int32) if given is None else given, _LAST_INDEX)
    key = ntl.reshape(ntl.where(x.mask, word if wide else word << 32 | column, _LAST), (size,))
    tie = ntl.reshape(column, (size,))
    # `ntl.sort` takes only one word, and unrolls every level, which is slow to compile.
    for level in range(1, run.bit_length()):
        # Every other stretch must descend, so its keys are inverted for this level.
        inverts = -((ntl.arange(0, size) % run >> level) & 1).to(ntl.int32)
        key, tie = _merged(key ^ inverts, tie ^ inverts, size, level, wide, unrolls * (run.bit_length() - 1))
        key, tie = key ^ inverts, tie ^ inverts
    keys = ntl.reshape(key, x.shape)
    if wide:
        ties.store(ntl.reshape(tie, x.shape))


def _merge_arrangement(
    rounds: Tensor, keys: Tensor, ties: Tensor, *merged: Tensor, size: int
) -> tuple[Tensor | None, ...]:
    return rounds, keys, ties, *(word and _runs(word, (1, size)) for word in merged)


def _merge_runs(unrolls: bool, rounds: Tile, keys: Tile, ties: Tile, merged_keys: Tile, merged_ties: Tile) -> None:
    size, wide = merged_keys.shape[1], ties is not None
    row, run, start = ntl.min(merged_keys.offsets(0)), merged_keys.offsets(1), ntl.min(merged_keys.offsets(2))

    def read(half: int, places: Tile) -> tuple[Tile, Tile]:
        key = keys.source[row, 2 * run + half, places].load(other=_LAST)
        return key, ties.source[row, 2 * run + half, places].load(other=_LAST_INDEX) if wide else key

    # A search with many probes at a time finds how many of those before this tile come from the first run.
    taken = ntl.zeros((), ntl.int64)
    for step in range(rounds):
        shift = (rounds - 1 - step) * _PROBE_BITS
        probes = taken + (ntl.arange(1, 2**_PROBE_BITS + 1).to(ntl.int64) << shift)
        enough = (probes <= start) & _precedes(*read(0, probes - 1), *read(1, start - probes), wide)
        taken += ntl.sum(enough.to(ntl.int32)).to(ntl.int64) << shift
    # What comes next in one run, against the reverse of that in the other: the lesser of each pair make up the tile.
    first, lane = taken.to(start.dtype), ntl.arange(0, size)
    ahead, behind = read(0, first + lane), read(1, start - first + (size - 1) - lane)
    takes = _precedes(*ahead, *behind, wide)
    key, tie = ntl.where(takes, ahead[0], behind[0]), ntl.where(takes, ahead[1], behind[1])
    key, tie = _merged(key, tie, size, size.bit_length() - 1, wide, unrolls * (size.bit_length() - 1))
    merged_keys = key[None, :]
    if wide:
        merged_ties.store(tie[None, :])


def index_in(word: Tile) -> Tile:
    """The index that an element of `order`'s result holds."""
    return word.to(ntl.int32)


def order(x: SymTensor, keep: Size, descending: bool = False, nan_first: bool = False) -> Any:
    """For each row of a matrix that is not empty, its first `keep` elements in order, to be read with `index_in`."""
    if x.shape[1] > 2**31 - 2**22:
        raise RefusedError("a dimension that is put in order can have at most 2**31 - 2**22 elements")
    x, indices = narrowed(x, keep, descending, nan_first)
    (rows, length), known = x.shape, [] if indices is None else [indices]
    # A tile fits the registers of one warp, so no stage goes through shared memory.
    dtypes, size = ((int64, int32), 512) if x.element.bits == 64 else ((int64,), 1024)
    declared = [Tensor(3) if at % 2 < len(dtypes) else None for at in range(4)]
    run = block_size_for(length, size, 16)
    runs, width = cdiv(length, run), host.min(run, keep)
    words = [host.empty((rows, runs, width), dtype) for dtype in dtypes]
    make(
        functools.partial(_sort_arrangement, tile=(max(256 // run, 1), run)),
        functools.partial(_sort_runs, x.element, nan_first, not on_cpu()),
        (Tensor(2), Tensor(2) if known else None, Tensor(0, dtype=int32), *declared[:2]),
        kernel_name="sort_runs",
        num_warps=1,
        num_stages=1,
    )(x, *known, -int(descending), *words)
    while runs > 1:
        arrangement, tensors = functools.partial(_merge_arrangement, size=512), (Tensor(0, dtype=int32), *declared)
        application = functools.partial(_merge_runs, not on_cpu())
        merge = make(arrangement, application, tensors, kernel_name="merge_runs", num_warps=1, num_stages=1)
        runs, width = cdiv(runs, 2), host.min(2 * width, keep)
        given, words = words, [host.empty((rows, runs, width), dtype) for dtype in dtypes]
        merge(cdiv(width.bit_length(), _PROBE_BITS), *given, *words)
    return words[-1]._with((rows, keep), (keep, 1))
