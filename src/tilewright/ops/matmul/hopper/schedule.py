"""The order in which the Hopper kernel's programs take the tiles of a product.

The work is a list of items, and program p takes items p, p + programs, and so on. The first items are whole tiles. The
tiles of a last wave that would leave most multiprocessors idle are split along K into several items each.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from __future__ import annotations

from typing import NamedTuple

from ....backends.triton_compat.gluon import gl, jit
from ....trace.launches import Typed

MOST_ITEMS = 2**20  # for `_quotient`


class Work(NamedTuple):
    """The sizes of a launch, each an int32."""

    m: Typed
    n: Typed
    tiles_m: Typed
    tiles_n: Typed
    steps: Typed  # along the whole of K
    whole_tiles: Typed
    split_tiles: Typed
    split_k: Typed  # the parts of each of those
    part_steps: Typed
    items: Typed
    left_batch_step: Typed  # 0 if one matrix serves the whole batch, and otherwise 1
    right_batch_step: Typed
    band: Typed  # tiles are taken in bands of so many along M, so that those in progress share operands in the L2 cache
    warm: Typed


@jit
def _quotient(a, b):
    """Returns `a // b` for 0 <= a < 2**20. A GPU has no integer division, and this takes a quarter as long as Triton's.

    (a + 0.5) / b is at least 0.5 / b from any integer, which for such an `a` is more than float32's error.
    """
    return ((a.to(gl.float32) + 0.5) * (1.0 / b.to(gl.float32))).to(gl.int32)


@jit
def tile_origin(work, tile, spec):
    """Returns a tile's matrix in the batch, its first row and its first column."""
    batch = _quotient(tile, work.tiles_m * work.tiles_n)
    tile -= batch * work.tiles_m * work.tiles_n
    band = _quotient(tile, work.band * work.tiles_n)
    tile -= band * work.band * work.tiles_n
    height = gl.minimum(work.tiles_m - band * work.band, work.band)
    column = _quotient(tile, height)
    return batch, (band * work.band + tile - column * height) * spec.block_m, column * spec.block_n


@jit
def item_steps(work, item):
    """Returns an item's tile, its first step along K and the end of its steps. No item is empty."""
    tile = item
    first = item * 0
    end = work.steps
    if item >= work.whole_tiles:
        # Neighbouring programs take the same part of different tiles, and so share operands.
        part = _quotient(item - work.whole_tiles, work.split_tiles)
        tile = item - part * work.split_tiles
        first = part * work.part_steps
        end = gl.minimum(first + work.part_steps, end)
    return tile, first, end
