"""The kernels of `paged_attention`, which decodes one or a few queries in each sequence from a paged cache.

When there are too few sequences to fill the device, each one's keys are split among several programs, and a second
kernel merges what they found, as in Flash-Decoding.
"""

from __future__ import annotations

import functools
import math

import triton

from ... import language as ntl
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...trace import host
from ...trace.numbers import Size, select, specialize
from ...trace.tensor import SymTensor
from ..core.checks import Tile
from ..core.tiles import TileConfig
from .kv_cache import Scales, page_size
from .online_softmax import LOWEST, MASKED, first_visible, initial_state, normalize, update_state
from .options import ScoreOptions
from .ragged import clamp_length, declare_heads, scores_and_values, table_capacity
from .tiles import decode_config, padded_head, resident_decoders

_LOAD_BYTES = 16  # that a thread loads at once
_MAX_SPLITS = 32
_MAX_UNSPLIT_KEYS = 512  # these take less time than the launch that merges splits
_MIN_SPLIT_KEYS = 128


def _decode_arrangement(
    block_m: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    partial: Tensor,
    maxima: Tensor | None,
    sums: Tensor | None,
    *others: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """A program takes the query heads that share a head of keys, for all tokens, so that the keys are read once."""

    def tiled(tensor: Tensor, *columns: int) -> Tensor:
        tiles = tensor.flatten(3, 5).tile((1, 1, 1, block_m, *columns)).squeeze([4] * len(columns))
        tiles.dtype = tiles.dtype.squeeze((0, 1, 2))
        return tiles

    queries = tiled(query.unsqueeze(1).expand((-1, partial.shape[1], -1, -1, -1, -1)), padded_head(query.size(-1)))
    results = tiled(partial, padded_head(partial.size(-1))), maxima and tiled(maxima), sums and tiled(sums)
    return queries, key, value, *results, *others


def _locate_tile(cache: Tile, table: Tile, sequence: Tile, first: Tile, block_n: int, run: int) -> Tile:
    """Returns the positions of a tile's keys, and their pages and rows as two columns.

    The order of the keys does not matter. In this one, the rows that a thread loads are `run` neighbours in one page,
    so it looks up and checks that page once.
    """
    runs, size, order = block_n // run, cache.source.shape[1], ntl.arange(0, block_n)
    pages = table.source[sequence, (first + ntl.arange(0, runs) * run) // size]
    repeated = ntl.reshape(ntl.broadcast_to(pages[None, :], (run, runs)), (block_n,))
    leaders, in_run = first + order % runs * run, order // runs
    return leaders + in_run, repeated[:, None], (leaders % size + in_run)[:, None]


def _run_length(cache: SymTensor, config: TileConfig, options: ScoreOptions) -> int:
    """Returns how many of the keys that a thread loads in each tile can be taken from one page."""
    # A window starts anywhere in a page, and without a pipeline it is latency that counts, not instructions.
    if options.left is not None or config.num_stages == 1:
        return 1
    loads = config.block_n * config.block_k * cache.itemsize // (_LOAD_BYTES * 32 * config.num_warps)
    return math.gcd(min(max(loads, 1), config.block_n), page_size(cache))


def _decode_application(
    config: TileConfig,
    run: int,
    is_one_token: bool,
    query: Tile,
    key: Tile,
    value: Tile,
    partial: Tile,
    maxima: Tile,
    sums: Tile,
    lengths: Tile,
    table: Tile,
    key_scale: Tile,
    value_scale: Tile,
    *options: Tile,
) -> None:
    sequence, split, head = [partial[0, 0].offsets(dim) for dim in (0, 1, 2)]
    length = clamp_length(lengths.source[sequence], table_capacity(key, table))
    first_position = length - ntl.cast(query.source.shape[2], ntl.int32)
    queries, start, end = query, first_visible(first_position, options), length
    if sums is not None:
        # Shares follow the length that is on the device, so a captured launch stays balanced as it grows.
        share = ntl.cdiv(ntl.cdiv(length - start, config.block_n), partial.source.shape[1]) * config.block_n
        start += (split * share).to(ntl.int32)
        end = ntl.minimum(start + share, length).to(ntl.int32)
    row_max, row_sum, accumulator = initial_state(config.block_m, partial.shape[1])
    for first in range(start, end, config.block_n):
        keys, pages, rows = _locate_tile(key, table, sequence, first, config.block_n, run)
        scores, values = scores_and_values(queries, key, value, (pages, rows, head), keys < end, options, key_scale)
        visible = keys[None, :] < end
        if not is_one_token:
            positions = first_position + query[:, 0].offsets(2).to(ntl.int32)[:, None]
            visible &= (keys[None, :] <= positions) & (keys[None, :] >= first_visible(positions, options))
        state = row_max, row_sum, accumulator
        row_max, row_sum, accumulator = update_state(state, ntl.where(visible, scores, MASKED), values, options)
    if value_scale is not None:
        accumulator *= value_scale
    if sums is None:
        partial = normalize(row_sum, accumulator)
    else:
        # One log-sum-exp would not do: beside a huge maximum, the sum's logarithm is lost to rounding.
        partial = accumulator
        maxima = row_max
        sums = row_sum


def _merge_arrangement(
    partial: Tensor, maxima: Tensor, sums: Tensor, out: Tensor, log2_scale: Tensor
) -> tuple[Tensor, ...]:
    def for_each_head(tensor: Tensor, *tile: int) -> Tensor:
        tiles = tensor.tile((1, 1, 1, *tile)).squeeze(range(3, tensor.ndim))
        tiles.dtype = tiles.dtype.squeeze((0, 1, 2))
        return tiles

    statistics = for_each_head(maxima, _MAX_SPLITS), for_each_head(sums, _MAX_SPLITS)
    return for_each_head(partial, _MAX_SPLITS, -1), *statistics, for_each_head(out, -1), log2_scale


def _merge_application(partial: Tile, maxima: Tile, sums: Tile, out: Tile, log2_scale: Tile) -> None:
    rescale = ntl.exp2((maxima - ntl.max(maxima, 0)) * log2_scale)
    total = ntl.sum(sums * rescale, 0)
    out.store(ntl.sum(partial * rescale[:, None], 0) / ntl.where(total == 0, 1.0, total))


def _count_splits(capacity: Size, programs: Size, head_size: int, options: ScoreOptions) -> Size:
    """Returns among how many programs to split a sequence's keys. Under 2 means that they are not split."""
    visible = capacity if options.left is None else host.min(capacity, options.left + 1)
    resident = resident_decoders() * host.multiprocessors()
    of_many = host.min(triton.cdiv(visible, _MIN_SPLIT_KEYS), resident // programs, _MAX_SPLITS)
    of_few: Size = 1
    if head_size >= 128:  # wide heads repay the merge sooner, if each split has a multiprocessor to itself
        halves = triton.cdiv(visible, _MIN_SPLIT_KEYS // 2)
        of_few = select(programs * halves <= host.multiprocessors(), halves, 1)
    splits: Size = select(visible <= _MAX_UNSPLIT_KEYS, of_few, of_many)
    return splits


def launch_decode(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    out: SymTensor,
    lengths: SymTensor,
    table: SymTensor,
    scales: Scales,
    options: ScoreOptions,
) -> None:
    """Launches the decoding kernel, and the merge if keys are split. The query may lack its dimension of tokens."""
    is_one_token = query.ndim == 3
    query, out = (tensor[:, None] if is_one_token else tensor for tensor in (query, out))
    (sequences, tokens, heads, _), key_heads = query.shape, key.shape[2]
    size, value_size, group = specialize(query.shape[3]), specialize(out.shape[3]), heads // key_heads
    capacity = table.shape[1] * page_size(key)
    splits = _count_splits(capacity, sequences * key_heads, size, options)
    programs, keys = sequences * key_heads * host.max(splits, 1), capacity // host.max(splits, 1)
    config = decode_config(max(size, value_size), query.itemsize, key.itemsize, tokens * group, programs, keys)
    partial, statistics = out[:, None], []
    if splits > 1:
        partial = host.empty((sequences, splits, tokens, heads, value_size))
        statistics = [host.empty((sequences, splits, tokens, heads)) for _ in ("maxima", "sums")]

    def by_key_heads(tensor: SymTensor, heads_dim: int) -> SymTensor:
        return tensor.unflatten(heads_dim, (key_heads, group)).transpose(heads_dim - 1, heads_dim)

    declared_tokens = 1 if is_one_token else "tokens"
    outer = "sequences", "splits" if statistics else 1, "key_heads", declared_tokens, "group"
    decode = make(
        functools.partial(_decode_arrangement, config.block_m),
        functools.partial(_decode_application, config, _run_length(key, config, options), is_one_token),
        (
            Tensor(shape=("sequences", "key_heads", declared_tokens, "group", size)),
            *declare_heads("key", key, value),
            Tensor(shape=(*outer, value_size)),
            *(Tensor(shape=outer) if statistics else None for _ in ("maxima", "sums")),
            Tensor(shape=("sequences",)),
            Tensor(shape=("sequences", None), other=-1),
            *scales.parameters(),
            *options.parameters(),
        ),
        kernel_name="paged_attention",
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        schedule="pointers",
    )
    results = (by_key_heads(tensor, 3) for tensor in (partial, *statistics))
    decode(by_key_heads(query, 2), key, value, *results, lengths, table, *scales.arguments(), *options.arguments())
    if statistics:
        merged = "sequences", declared_tokens, "heads"
        declared = (
            Tensor(shape=(*merged, "splits", value_size)),
            Tensor(shape=(*merged, "splits"), other=LOWEST),
            Tensor(shape=(*merged, "splits")),
            Tensor(shape=(*merged, value_size)),
            Tensor(0),
        )
        merge = make(_merge_arrangement, _merge_application, declared, kernel_name="merge_splits", num_warps=4)
        splits_last = partial.permute(0, 2, 3, 1, 4), *(tensor.permute(0, 2, 3, 1) for tensor in statistics)
        merge(*splits_last, out, options.log2_scale)
