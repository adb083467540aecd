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
from .dropout import Dropout, dropout_factors
from .online_softmax import apply_mask, attend, compute_scores, log_sum_exp, normalize
from .options import ScoreOptions, group_size, head_sizes
from .padding import without_repeated_rows
from .tiles import padded_head

_L2_BYTES = 2**24  # of keys and values, that can be expected to stay in the L2 cache
_GROUP, _SECTION_HEADS = Symbol("group"), Symbol("section_heads")


def _arrangement(
    config: TileConfig,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor | None,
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

    def like_scores(tensor: Tensor) -> Tensor:
        if tensor.ndim == query.ndim:
            return in_launch_order(looped_over(tiled(tensor, config.block_m, config.block_n), 3))
        rows = looped_over(tiled(tensor[..., None, :], 1, config.block_n), 3)
        return in_launch_order(rows.expand((-1, -1, query_tiles)))

    masks = mask and like_scores(mask)
    lses = lse and in_launch_order(tiled(lse, config.block_m, 1).squeeze(3))
    return like_queries(query), like_keys(key), like_keys(value), like_queries(out), lses, masks, *options


def _application(
    config: TileConfig,
    is_bias: bool,
    batch_dims: int,
    query: Tile,
    key: Tile,
    value: Tile,
    out: Tile,
    lse: Tile,
    mask: Tile,
    seed: Tile,
    threshold: Tile,
    kept_scale: Tile,
    *options: Tile,
) -> None:
    queries, first = query, query[0, 0].offsets(-2).to(ntl.int32)

    def factors(i: Tile) -> Tile:
        if seed is None:
            return None
        sequence = 0
        for dim in tuple(range(batch_dims)):
            sequence = sequence * query.source.shape[dim] + query[0, 0].offsets(dim)
        head, rows = query[0, 0].offsets(-3), first + ntl.arange(0, config.block_m)
        return dropout_factors(seed, threshold, kept_scale, sequence, head, rows, i * config.block_n, config.block_n)

    def read(i: Tile, _: Tile) -> Tile:
        # The product hides this load's wait. If the load came after it, Triton would do the softmax in its layout.
        loaded = None if mask is None else mask[i].load()
        scores = compute_scores(queries, key[i], options)
        return scores if mask is None else apply_mask(scores, loaded, is_bias), value[i], factors(i)

    length = ntl.cast(key.source.shape[-2], ntl.int32)
    last = first + config.block_m - 1
    row_max, row_sum, accumulator = attend(read, first, last, length, options, config, out.shape[1])
    out = normalize(row_sum, accumulator)
    if lse is not None:
        lse = log_sum_exp(row_max, row_sum, options[4])[:, None]


def launch_dense(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    out: SymTensor,
    lse: SymTensor | None,
    mask: SymTensor | None,
    dropout: Dropout,
    options: ScoreOptions,
    config: TileConfig,
    schedule: str,
) -> None:
    """Launches the kernel on tensors that have the same batch dimensions, and at least one."""
    size, value_size = head_sizes(query, key, value)
    batch = [f"batch_{dim}" for dim in range(query.ndim - 3)]
    key_heads, mask = Symbol("key_heads"), without_repeated_rows(mask)
    mask_rows = ["queries"] * (mask is not None and mask.ndim == query.ndim)
    kernel = make(
        functools.partial(_arrangement, config),
        functools.partial(_application, config, mask is not None and mask.is_floating_point(), len(batch)),
        (
            Tensor(shape=(*batch, key_heads * _GROUP, "queries", size)),
            Tensor(shape=(*batch, key_heads, "keys", size)),
            Tensor(shape=(*batch, key_heads, "keys", value_size)),
            Tensor(shape=(*batch, key_heads * _GROUP, "queries", value_size)),
            None if lse is None else Tensor(shape=(*batch, key_heads * _GROUP, "queries", 1)),
            None if mask is None else Tensor(shape=(*batch, key_heads * _GROUP, *mask_rows, "keys")),
            *dropout.parameters(),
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
        *(
            tensor
            for tensor in (query, key, value, out, None if lse is None else lse[..., None], mask)
            if tensor is not None
        ),
        *dropout.arguments(),
        *options.arguments(),
        group=group_size(heads, key.shape[-3]),
        section_heads=select(fits_l2, heads, host.min(heads & -heads, 8)),
    )
