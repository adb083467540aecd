"""The portable kernel of `varlen_attn`, whose queries are packed end to end. Keys are packed too, or lie in pages."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ... import language as ntl
from ...arrange.frontend.algebra import Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...trace.tensor import SymTensor
from ..core.checks import Tile
from ..core.tiles import TileConfig
from .online_softmax import attend, normalize
from .options import ScoreOptions, group_size
from .ragged import clamp_length, declare_heads, head_columns, page_and_row, scores_and_values, table_capacity

_SEARCH_BLOCK = 128  # sequences that a program compares at once, to find its own
_GROUP, _PROGRAMS = Symbol("group"), Symbol("programs")


class Sequences(NamedTuple):
    """The tensors that say where each sequence lies. Keys have either starts or a block table."""

    query_starts: SymTensor
    key_starts: SymTensor | None
    key_lengths: SymTensor | None
    block_table: SymTensor | None


def _arrangement(query: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    """Only sets the number of programs. Each finds its own rows, since their bounds are on the device."""
    return query.flatten().tile((1,)).expand((_PROGRAMS,)), *others


def _application(
    config: TileConfig,
    query: Tile,
    out: Tile,
    key: Tile,
    value: Tile,
    query_starts: Tile,
    key_starts: Tile,
    key_lengths: Tile,
    table: Tile,
    *options: Tile,
) -> None:
    tokens, heads = query.source.shape[0], query.source.shape[1]
    block_m, sequences = config.block_m, query_starts.source.shape[0] - 1
    # The last queries cost the most, so they go first.
    program = ntl.num_programs(0) - 1 - ntl.program_id(0)
    tile, head = program // heads, program % heads
    # The tiles of sequence s are numbered from start // block_m + s, which leaves room for each one's ragged end.
    sequence = -1
    for searched in range(0, sequences, _SEARCH_BLOCK):
        candidates = searched + ntl.arange(0, _SEARCH_BLOCK)
        begun = (query_starts.source[candidates] // block_m + candidates <= tile) & (candidates < sequences)
        sequence += ntl.sum(begun.to(ntl.int32), 0)
    start = clamp_length(query_starts.source[sequence], tokens)
    count = clamp_length(query_starts.source[sequence + 1], tokens) - start
    first_row = (tile - sequence - start // block_m) * block_m
    if (sequence >= 0) & (first_row < count):
        if table is None:
            key_start = clamp_length(key_starts.source[sequence], key.source.shape[0])
            capacity = clamp_length(key_starts.source[sequence + 1], key.source.shape[0]) - key_start
        else:
            capacity = table_capacity(key, table)
        used_keys = capacity if key_lengths is None else key_lengths.source[sequence]
        length = clamp_length(used_keys, ntl.maximum(capacity, 0))
        rows = first_row + ntl.arange(0, block_m)[:, None]
        queries = query.source[start + rows, head, head_columns(query)].load(where=rows < count)
        key_head = head // _GROUP

        def read(i: Tile, used: Tile) -> Tile:
            keys = i * config.block_n + ntl.arange(0, config.block_n)
            index = (key_start + keys[:, None],) if table is None else page_and_row(key, table, sequence, keys)
            return scores_and_values(queries, key, value, (*index, key_head), used, options)

        first = length - count + first_row
        last = ntl.minimum(first + block_m, length) - 1
        _, row_sum, accumulator = attend(read, first, last, length, options, config, max(out.source.shape[-1], 16))
        out.source[start + rows, head, head_columns(out)].store(normalize(row_sum, accumulator), where=rows < count)


def launch_packed(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    out: SymTensor,
    sequences: Sequences,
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
            *(None if indices is None else Tensor(indices.ndim, other=-1) for indices in sequences),
            *options.parameters(),
        ),
        kernel_name="varlen_attention",
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        schedule="pointers",
    )
    tokens, heads, _ = query.shape
    kernel(
        *(tensor for tensor in (query, out, key, value, *sequences) if tensor is not None),
        *options.arguments(),
        group=group_size(heads, key.shape[-2]),
        programs=(tokens // config.block_m + sequences.query_starts.shape[0] - 1) * heads,
    )
