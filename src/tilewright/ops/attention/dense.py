"""The portable kernel of `scaled_dot_product_attention`: a program takes a tile of queries in one head."""

from __future__ import annotations

import functools
import math

from ... import language as ntl
from ...arrange.frontend.algebra import Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...trace import host
from ...trace.numbers import select
from ...trace.tensor import SymTensor
from ..core.checks import Tile
from ..core.tiles import TileConfig
from .online_softmax import MASKED, attend, compute_scores, normalize
from .options import ScoreOptions, group_size, head_sizes
from .tiles import padded_head

_L2_BYTES = 2**24  # of keys and values, that can be expected to stay in the L2 cache
_GROUP, _SECTION_HEADS = Symbol("group"), Symbol("section_heads")


def _arrangement(
    config: TileConfig,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    mask: Tensor | None,
    *options: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Under a causal mask the last queries cost the most, so they go first, in one section of heads at a time."""
    query_tiles = query.tile((*[1] * (query.ndim - 2), config.block_m, -1)).shape[-2]

    def tiled(tensor: Tensor, rows: int, columns: int) -> Tensor:
        tiles = tensor.flatten(end_dim=-3).tile((1, 1, rows, columns))
        tiles.dtype = tiles.dtype.squeeze((0, 1))
        return tiles

    def looped_over(tiles: Tensor, dim: int) -> Tensor:
        lines = tiles.tile([-1 if axis == dim else 1 for axis in range(4)]).squeeze(dim)
        lines.dtype = lines.dtype.squeeze([axis for axis in range(4) if axis != dim])
        return lines

    def in_launch_order(tiles: Tensor) -> Tensor:
        sections = tiles[:, :, ::-1].tile((1, _SECTION_HEADS, 1), floor_mode=True)
        inner, sections.dtype.dtype = sections.dtype.dtype, None
        programs = sections.ravel().squeeze((3, 5))
        programs.dtype = inner
        return programs

    def like_queries(tensor: Tensor) -> Tensor:
        return in_launch_order(tiled(tensor, config.block_m, padded_head(tensor.size(-1))).squeeze(3))

    def like_keys(tensor: Tensor) -> Tensor:
        lines = looped_over(tiled(tensor, config.block_n, padded_head(tensor.size(-1))), 2).squeeze(2)
        return in_launch_order(lines[:, :, None, None].expand((-1, -1, _GROUP, query_tiles)).flatten(1, 3))

    masks = mask and in_launch_order(looped_over(tiled(mask, config.block_m, config.block_n), 3))
    return like_queries(query), like_keys(key), like_keys(value), like_queries(out), masks, *options


def _application(
    config: TileConfig, is_bias: bool, query: Tile, key: Tile, value: Tile, out: Tile, mask: Tile, *options: Tile
) -> None:
    queries = query

    def read(i: Tile, _: Tile) -> Tile:
        scores = compute_scores(queries, key[i], options)
        if mask is None:
            return scores, value[i]
        if not is_bias:
            return ntl.where(mask[i], scores, MASKED), value[i]
        bias = mask[i].to(ntl.float32)
        return ntl.where(bias == MASKED, MASKED, scores + bias), value[i]

    first = query[0, 0].offsets(-2).to(ntl.int32)
    length = ntl.cast(key.source.shape[-2], ntl.int32)
    _, row_sum, accumulator = attend(read, first, first + config.block_m - 1, length, options, config, out.shape[1])
    out = normalize(row_sum, accumulator)


def launch_dense(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    out: SymTensor,
    mask: SymTensor | None,
    options: ScoreOptions,
    config: TileConfig,
    schedule: str,
) -> None:
    """Launches the kernel on tensors that have the same batch dimensions, and at least one."""
    size, value_size = head_sizes(query, key, value)
    batch = [f"batch_{dim}" for dim in range(query.ndim - 3)]
    key_heads = Symbol("key_heads")
    kernel = make(
        functools.partial(_arrangement, config),
        functools.partial(_application, config, mask is not None and mask.is_floating_point()),
        (
            Tensor(shape=(*batch, key_heads * _GROUP, "queries", size)),
            Tensor(shape=(*batch, key_heads, "keys", size)),
            Tensor(shape=(*batch, key_heads, "keys", value_size)),
            Tensor(shape=(*batch, key_heads * _GROUP, "queries", value_size)),
            None if mask is None else Tensor(shape=(*batch, key_heads * _GROUP, "queries", "keys")),
            *options.parameters(),
        ),
        kernel_name="attention",
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        schedule=schedule,
    )
    heads = query.shape[-3]
    fits_l2 = math.prod(key.shape[-3:-1]) * (size + value_size) * key.itemsize <= _L2_BYTES
    kernel(
        *(tensor for tensor in (query, key, value, out, mask) if tensor is not None),
        *options.arguments(),
        group=group_size(heads, key.shape[-3]),
        section_heads=select(fits_l2, heads, host.min(heads & -heads, 8)),
    )
