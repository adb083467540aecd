"""How the packed and the paged kernels read sequences whose bounds are in tensors on the device.

The host cannot check those bounds, so the kernels clamp them, and an index out of range reads as zero.
"""

from __future__ import annotations

from typing import NamedTuple

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...trace.numbers import Size, specialize
from ...trace.tensor import SymTensor
from ..core.checks import Tile
from .kv_cache import page_size
from .online_softmax import compute_scores
from .options import MAX_LENGTH

_SEARCH_BLOCK = 128  # sequences that a program compares at once, to find its own


class Sequences(NamedTuple):
    """The tensors that say where each packed sequence lies. Keys have either starts or a block table."""

    query_starts: SymTensor
    key_starts: SymTensor | None
    key_lengths: SymTensor | None
    block_table: SymTensor | None

    def count_tiles(self, tokens: Size, block_m: int) -> Size:
        """Returns how many tiles `locate_queries` needs, for any division of the tokens into these sequences."""
        tiles: Size = tokens // block_m + self.query_starts.shape[0] - 1
        return tiles

    def key_rows(self, key: SymTensor) -> Size:
        """Returns the rows of packed keys, or how many keys a row of the block table can hold."""
        rows: Size = key.shape[0] if self.block_table is None else self.block_table.shape[1] * page_size(key)
        return rows


def declare_heads(name: str, *tensors: SymTensor) -> list[Tensor]:
    """Declares packed or paged tensors whose sizes agree, but for the head size. Head and page sizes are constants."""
    page = [page_size(tensors[0])] if tensors[0].ndim == 4 else []
    return [Tensor(shape=(f"{name}_rows", *page, f"{name}_heads", specialize(tensor.shape[-1]))) for tensor in tensors]


def clamp_length(value: Tile, limit: Tile) -> Tile:
    """Returns `value` as an int32 from 0 to `limit`."""
    return ntl.minimum(ntl.maximum(value, 0), ntl.minimum(limit, MAX_LENGTH)).to(ntl.int32)


def locate_queries(starts: Tile, tile: Tile, tokens: Tile, block_m: int) -> Tile:
    """Returns a tile's sequence, the start and the number of that sequence's queries, and the tile's first among them.

    The tiles of sequence s are numbered from start // block_m + s, which leaves room for each one's ragged end. So a
    tile may be empty: then its sequence is negative, or its first query is past the last.
    """
    sequence, sequences = -1, starts.source.shape[0] - 1
    for searched in range(0, sequences, _SEARCH_BLOCK):
        candidates = searched + ntl.arange(0, _SEARCH_BLOCK)
        begun = (starts.source[candidates] // block_m + candidates <= tile) & (candidates < sequences)
        sequence += ntl.sum(begun.to(ntl.int32), 0)
    start = clamp_length(starts.source[sequence], tokens)
    count = clamp_length(starts.source[sequence + 1], tokens) - start
    first_row = (tile - sequence - start // block_m) * block_m
    return sequence, start, count, ntl.where(first_row < 0, count, first_row)


def locate_keys(starts: Tile, lengths: Tile, sequence: Tile, rows: Tile) -> Tile:
    """Returns the start and the number of a sequence's keys. `rows` is what `Sequences.key_rows` gives."""
    if starts is None:
        return 0, clamp_length(lengths.source[sequence], rows)
    start = clamp_length(starts.source[sequence], rows)
    capacity = ntl.maximum(clamp_length(starts.source[sequence + 1], rows) - start, 0)
    return start, capacity if lengths is None else clamp_length(lengths.source[sequence], capacity)


def head_columns(tensor: Tile) -> Tile:
    """Returns the indices along a head, as one row that is wide enough for `dot`."""
    return ntl.arange(0, max(tensor.source.shape[-1], 16))[None, :]


def table_capacity(cache: Tile, table: Tile) -> Tile:
    """Returns how many keys one row of a block table can hold."""
    return ntl.cast(table.source.shape[1], ntl.int64) * cache.source.shape[1]


def page_and_row(cache: Tile, table: Tile, sequence: Tile, positions: Tile) -> Tile:
    """Returns where the keys at `positions` of a sequence lie in a paged cache, as two columns of indices."""
    size = cache.source.shape[1]
    return table.source[sequence, positions // size][:, None], (positions % size)[:, None]


def scores_and_values(
    queries: Tile, key: Tile, value: Tile, index: Tile, used: Tile, options: Tile, key_scale: Tile = None
) -> Tile:
    """Reads one tile of keys and values. Rows that are not `used` may hold NaN, so they are read as zeros."""

    def read(cache: Tile) -> Tile:
        rows = cache.source[(*index, head_columns(cache))].load(where=None if used is None else used[:, None])
        # From float8 to bfloat16, the way through float32 takes faster instructions than the direct one.
        return rows if key_scale is None else rows.to(ntl.float32).to(queries.dtype)

    return compute_scores(queries, read(key), options, key_scale), read(value)
