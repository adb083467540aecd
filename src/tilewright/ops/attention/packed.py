"""The portable kernel of `varlen_attn`, whose queries are packed end to end. Keys are packed too, or lie in pages."""

from __future__ import annotations

import functools

from ... import language as ntl
from ...arrange.frontend.algebra import Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...trace.tensor import SymTensor
from ..core.checks import Tile
from ..core.tiles import TileConfig
from .dropout import Dropout, dropout_factors
from .online_softmax import attend, log_sum_exp, normalize
from .options import ScoreOptions, group_size
from .ragged import (
    Sequences,
    declare_heads,
    head_columns,
    locate_keys,
    locate_queries,
    page_and_row,
    scores_and_values,
    table_capacity,
)

_GROUP, _PROGRAMS = Symbol("group"), Symbol("programs")


def _arrangement(query: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    """Only sets the number of programs. Each finds its own rows, since their bounds are on the device."""
    return query.flatten().tile((1,)).expand((_PROGRAMS,)), *others


def _application(
    config: TileConfig,
    query: Tile,
    out: Tile,
    key: Tile,
    value: Tile,
    lse: Tile,
    query_starts: Tile,
    key_starts: Tile,
    key_lengths: Tile,
    table: Tile,
    seed: Tile,
    threshold: Tile,
    kept_scale: Tile,
    *options: Tile,
) -> None:
    tokens, heads = query.source.shape[0], query.source.shape[1]
    block_m = config.block_m
    # The last queries cost the most, so they go first.
    program = ntl.num_programs(0) - 1 - ntl.program_id(0)
    tile, head = program // heads, program % heads
    sequence, start, count, first_row = locate_queries(query_starts, tile, tokens, block_m)
    if (sequence >= 0) & (first_row < count):
        key_rows = key.source.shape[0] if table is None else table_capacity(key, table)
        key_start, length = locate_keys(key_starts, key_lengths, sequence, key_rows)
        rows = first_row + ntl.arange(0, block_m)[:, None]
        queries = query.source[start + rows, head, head_columns(query)].load(where=rows < count)
        key_head = head // _GROUP

        def read(i: Tile, used: Tile) -> Tile:
            keys = i * config.block_n + ntl.arange(0, config.block_n)
            index = (key_start + keys[:, None],) if table is None else page_and_row(key, table, sequence, keys)
            scores, values = scores_and_values(queries, key, value, (*index, key_head), used, options)
            if seed is None:
                return scores, values, None
            at = sequence, head, first_row + ntl.arange(0, block_m), i * config.block_n
            return scores, values, dropout_factors(seed, threshold, kept_scale, *at, config.block_n)

        first = length - count + first_row
        last = ntl.minimum(first + block_m, length) - 1
        width = max(out.source.shape[-1], 16)
        row_max, row_sum, accumulator = attend(read, first, last, length, options, config, width)
        if lse is not None:
            lse.source[head, start + rows].store(log_sum_exp(row_max, row_sum, options[4])[:, None], where=rows < count)
        out.source[start + rows, head, head_columns(out)].store(normalize(row_sum, accumulator), where=rows < count)


def launch_packed(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    out: SymTensor,
    lse: SymTensor | None,
    sequences: Sequences,
    dropout: Dropout,
    options: ScoreOptions,
    config: TileConfig,
) -> None:
    """Launches the kernel, with enough programs for any division of the queries into sequences."""
    kernel = make(
        _arrangement,
        functools.partial(_application, config),
        (
            *declare_heads("query", query, out),
            *declare_heads("key", key, value),
            None if lse is None else Tensor(2),
            *(None if indices is None else Tensor(indices.ndim, other=-1) for indices in sequences),
            *dropout.parameters(),
            *options.parameters(),
        ),
        kernel_name="varlen_attention",
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        schedule="pointers",
    )
    tokens, heads, _ = query.shape
    kernel(
        *(tensor for tensor in (query, out, key, value, lse, *sequences) if tensor is not None),
        *dropout.arguments(),
        *options.arguments(),
        group=group_size(heads, key.shape[-2]),
        programs=sequences.count_tiles(tokens, config.block_m) * heads,
    )
