"""How the packed and the paged kernels read sequences whose bounds are in tensors on the device.

The host cannot check those bounds, so the kernels clamp them, and an index out of range reads as zero.
"""

from __future__ import annotations

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...trace.numbers import specialize
from ...trace.tensor import SymTensor
from ..core.checks import Tile
from .kv_cache import page_size
from .online_softmax import compute_scores
from .options import MAX_LENGTH


def declare_heads(name: str, *tensors: SymTensor) -> list[Tensor]:
    """Declares packed or paged tensors whose sizes agree, but for the head size. Head and page sizes are constants."""
    page = [page_size(tensors[0])] if tensors[0].ndim == 4 else []
    return [Tensor(shape=(f"{name}_rows", *page, f"{name}_heads", specialize(tensor.shape[-1]))) for tensor in tensors]


def clamp_length(value: Tile, limit: Tile) -> Tile:
    """Returns `value` as an int32 from 0 to `limit`."""
    return ntl.minimum(ntl.maximum(value, 0), ntl.minimum(limit, MAX_LENGTH)).to(ntl.int32)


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


def scores_and_values(queries: Tile, key: Tile, value: Tile, index: Tile, used: Tile, options: Tile) -> Tile:
    """Reads one tile of keys and values. Rows that are not `used` may hold NaN, so they are read as zeros."""
    where = None if used is None else used[:, None]
    keys = key.source[(*index, head_columns(key))].load(where=where)
    return compute_scores(queries, keys, options), value.source[(*index, head_columns(value))].load(where=where)
