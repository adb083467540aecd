"""The order in which the Hopper kernel's programs take the tiles of a product.

The work is a list of items. The first are whole tiles, of which program p takes p, p + programs, and so on. The tiles
of a last wave that would leave multiprocessors idle are split along K. Each has an owner, which takes its first steps
and finishes it. The other programs are helpers, and share the remaining parts: several may serve one tile, or each may
take the short ends of several. Unlike in stream-K, all owners are at the same step together, and so share operands.

Owners wait for helpers, which wait for nobody. Helpers are the programs that start first, so this cannot deadlock even
if the GPU has no room for all programs at once.

A program may be a cluster of two blocks. They take the same items, and each has one half of the item's tile.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from __future__ import annotations

from typing import NamedTuple

from ....backends.triton_compat.gluon import gl, jit
from ....trace.launches import Typed
from ....trace.numbers import Size

MOST_ITEMS = 2**20  # for `quotient`
MOST_HELPERS = 15  # of one tile


class Split(NamedTuple):
    """How each tile of the last wave is split: into so many helpers' parts of so many steps, and the owner's."""

    helpers: Size
    steps: Size


NO_SPLIT = Split(0, 0)


class Work(NamedTuple):
    """The sizes of a launch, each an int32."""

    m: Typed
    n: Typed
    tiles_m: Typed
    tiles_n: Typed
    steps: Typed  # along the whole of K
    whole_tiles: Typed
    split_tiles: Typed
    helpers: Typed  # the parts of each of those, besides its owner's
    part_steps: Typed  # in each such part
    helping: Typed  # the programs that take them. The items are their first parts, the owners', and their other parts.
    items: Typed
    left_batch_step: Typed  # 0 if one matrix serves the whole batch, and otherwise 1
    right_batch_step: Typed
    band: Typed  # tiles are taken in bands of so many along M, so that those in progress share operands in the L2 cache
    width: Typed  # of a tile. Only an elastic tiling reads this and what follows.
    stages: Typed
    stage_bytes: Typed
    left_policy: Typed  # for the L2 cache
    right_policy: Typed


@jit
def reciprocal(x):
    """Returns 1 / x within one unit in the last place, in one instruction. Division takes six more, for subnormals."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@jit
def quotient(a, b):
    """Returns `a // b` for 0 <= a < 2**20. A GPU has no integer division, and this takes a quarter as long as Triton's.

    (a + 0.5) / b is at least 0.5 / b from any integer, which for such an `a` is more than float32's error.
    """
    return ((a.to(gl.float32) + 0.5) * reciprocal(b.to(gl.float32))).to(gl.int32)


@jit
def _read(REGISTER: gl.constexpr):
    """Reads a special register where it is needed. LLVM would hoist that to where registers are few, and they spill."""
    return gl.inline_asm_elementwise("mov.u32 $0, " + REGISTER + ";", "=r", (), gl.int32, False, 1)


@jit
def first_item(spec):
    return _read("%ctaid.x") >> 1 if spec.blocks > 1 else gl.program_id(0)


@jit
def cluster_rank(spec):
    return _read("%ctaid.x") & 1 if spec.blocks > 1 else 0


@jit
def tile_origin(work, tile, spec):
    """Returns a tile's matrix in the batch, and the first row and the first column that this block has of it."""
    batch = quotient(tile, work.tiles_m * work.tiles_n)
    tile -= batch * work.tiles_m * work.tiles_n
    band = quotient(tile, work.band * work.tiles_n)
    tile -= band * work.band * work.tiles_n
    height = gl.minimum(work.tiles_m - band * work.band, work.band)
    column = quotient(tile, height)
    row = band * work.band + tile - column * height
    if spec.cluster[0] > 1:
        row = 2 * row + cluster_rank(spec)
    if spec.cluster[1] > 1:
        column = 2 * column + cluster_rank(spec)
    return batch, row * spec.block_m, column * (work.width if spec.elastic else spec.block_n)


@jit
def width_at(work, column, spec):
    """Returns how many columns are multiplied of the tile that starts at this one."""
    rest = work.n - column
    if spec.cluster[1] > 1:
        rest = gl.maximum(rest, 1)  # a block whose tile is past the end must still take part
    return gl.minimum(work.width, rest) if spec.elastic else spec.block_n


@jit
def part_of(work, item):
    """Returns the number of a helper's item among the parts, or a negative number for any other item."""
    place = item - work.whole_tiles
    later_part = gl.where(place < work.helping + work.split_tiles, -1, place - work.split_tiles)
    return gl.where(place < work.helping, place, later_part)


@jit
def item_steps(work, item):
    """Returns an item's tile, its first step along K and the end of its steps. No item is empty."""
    tile = item
    first = item * 0
    end = work.steps
    if item >= work.whole_tiles:
        # Neighbouring programs take the same part of different tiles, and so share operands.
        part = part_of(work, item)
        helper = gl.where(part < 0, -1, quotient(part, work.split_tiles))
        tile = gl.where(part < 0, item - work.helping, work.whole_tiles + part - helper * work.split_tiles)
        end -= (work.helpers - 1 - helper) * work.part_steps
        first = gl.where(part < 0, 0, end - work.part_steps)
    return tile, first, end


@jit
def next_item(work, item, spec):
    """Returns the item that a program takes after this one, which is at least `work.items` if there is none."""
    part = part_of(work, item)
    after_a_split = gl.where(part < 0, work.items, work.whole_tiles + work.split_tiles + part + work.helping)
    programs = _read("%nctaid.x") >> 1 if spec.blocks > 1 else gl.num_programs(0)
    return gl.where(item < work.whole_tiles, item + programs, after_a_split)
