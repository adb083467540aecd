"""The records that the host code, the producer and the consumers of the Hopper kernel share."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from __future__ import annotations

from typing import NamedTuple

from ....backends.triton_compat.gluon import gl, jit
from ...core.checks import Tile
from .pipeline import ROWS, Ring


class KernelConfig(NamedTuple):
    """What shapes the kernel's code."""

    consumers: int
    block_n: int  # keys in a tile
    key_width: int  # the padded head sizes
    value_width: int
    stages: int  # buffers of keys, and of values
    query_stages: int
    page_rows: int = 0  # keys that one copy takes from a page, if there are pages


class Problem(NamedTuple):
    """The sizes of a call. Packed sequences make one batch, and each one's sizes are in `packed_tiles`."""

    heads: Tile
    group: Tile  # query heads for each head of keys
    queries: Tile
    keys: Tile
    query_tiles: Tile  # in each head
    batch_heads: Tile  # in all batches
    section_heads: Tile  # heads whose tiles are handed out together
    is_dynamic: Tile  # whether programs take their next tile from `counter`
    counter: Tile
    packed_tiles: Tile
    key_spans: Tile  # of a padding mask


class Pages(NamedTuple):
    """Where the keys of a paged cache are. Pitches count rows, from one page to the next."""

    table: Tile
    table_strides: Tile
    page_size: Tile
    count: Tile
    key_pitch: Tile
    value_pitch: Tile


class Work(NamedTuple):
    """A tile of queries in one head. The producer sends it to the consumers along with the queries."""

    batch: Tile  # or the row at which a packed sequence ends
    head: Tile
    row: Tile  # of the first query, in its sequence; negative once there is no more work
    queries: Tile  # in the sequence
    position: Tile  # of the first query, among the keys
    key_start: Tile  # no key before this one is visible
    plain_end: Tile  # from `key_start` up to this key, a padding mask changes nothing
    key_end: Tile


class Shared(NamedTuple):
    """A program's shared memory. Work travels in the ring of the queries, and masks in that of the keys."""

    query: Ring
    key: Ring
    value: Ring
    work: Tile
    masks: Tile
    results: Tile


WORK_FIELDS = gl.constexpr(len(Work._fields))


@jit
def key_tiles(work, options, config):
    """Returns the first tile of keys that `work` needs and one more than the last. There is always at least one."""
    start, end = work.key_start, work.key_end
    if options.left is not None:
        start = gl.maximum(start, work.position - options.left)
    if options.right is not None:
        rows = gl.minimum(work.queries - work.row, config.consumers * ROWS)
        end = gl.minimum(end, gl.maximum(work.position + rows + options.right, 0))
    first = start // config.block_n
    return first, gl.maximum(gl.cdiv(end, config.block_n), first + 1)
