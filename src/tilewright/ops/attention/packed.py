"""Attention over sequences of unequal lengths, whose keys are packed end to end or lie in pages."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import triton

from ... import language as ntl
from ...arrange.frontend.algebra import Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...trace import host
from ...trace.numbers import is_integer, select, specialize
from ..core import checks
from ..core.checks import Tile
from ..core.registry import HOPPER_MULTIPROCESSORS, operator
from .kv_cache import INDICES, page_size_of
from .online_softmax import (
    LONGEST,
    LOWEST,
    MASKED,
    Rules,
    Tiling,
    attend,
    average,
    first_seen,
    fold,
    group_of,
    head_sizes,
    nothing_seen,
    rules_of,
    scores_of,
    tilings,
    width_of,
)

_MOST_SPLITS = 32
_UNSPLIT, _SHORTEST_SPLIT = 512, 128  # keys; the former take less time than the launch that joins the splits
_SEARCHED = 128  # sequences at a time
_GROUP, _PROGRAMS = Symbol("group"), Symbol("programs")


def _clamped(value: Tile, limit: Tile) -> Tile:
    return ntl.minimum(ntl.maximum(value, 0), ntl.minimum(limit, LONGEST)).to(ntl.int32)


def _columns(tensor: Tile) -> Tile:
    return ntl.arange(0, max(tensor.source.shape[-1], 16))[None, :]


def _read(queries: Tile, key: Tile, value: Tile, place: Tile, used: Tile, rules: Tile) -> Tile:
    """What is not used is not read, since it may be anything, and 0 times NaN is NaN."""
    where = None if used is None else used[:, None]
    keys = key.source[(*place, _columns(key))].load(where=where)
    return scores_of(queries, keys, rules), value.source[(*place, _columns(value))].load(where=where)


def _in_pages(cache: Tile, table: Tile, sequence: Tile, positions: Tile) -> Tile:
    size = cache.source.shape[1]
    return table.source[sequence, positions // size][:, None], (positions % size)[:, None]


def _declared(kind: str, *tensors: Any) -> list[Tensor]:
    """Tensors whose sizes agree, but for that of a head. That and the size of a page are constants."""
    page = [page_size_of(tensors[0])] if tensors[0].ndim == 4 else []
    return [Tensor(shape=(f"{kind}_rows", *page, f"{kind}_heads", specialize(tensor.shape[-1]))) for tensor in tensors]


# ---- Many queries in a sequence


def _varlen_arrangement(query: Tensor, *others: Any) -> tuple[Any, ...]:
    return query.flatten().tile((1,)).expand((_PROGRAMS,)), *others


def _varlen_application(
    tiling: Tiling,
    query: Tile,
    out: Tile,
    key: Tile,
    value: Tile,
    query_starts: Tile,
    key_starts: Tile,
    lengths: Tile,
    table: Tile,
    *rules: Tile,
) -> None:
    tokens, heads, _ = query.source.shape
    # The last queries cost the most, so they go first.
    program = ntl.num_programs(0) - 1 - ntl.program_id(0)
    tile, head = program // heads, program % heads
    # The tiles of sequence s are numbered from start // rows + s, which leaves room for each one's ragged end.
    sequence = -1
    for searched in range(0, query_starts.source.shape[0] - 1, _SEARCHED):
        each = searched + ntl.arange(0, _SEARCHED)
        begun = (query_starts.source[each] // tiling.rows + each <= tile) & (each < query_starts.source.shape[0] - 1)
        sequence += ntl.sum(begun.to(ntl.int32), 0)
    start = _clamped(query_starts.source[sequence], tokens)
    count = _clamped(query_starts.source[sequence + 1], tokens) - start
    done = (tile - sequence - start // tiling.rows) * tiling.rows
    if (sequence >= 0) & (done < count):
        if table is None:
            key_start = _clamped(key_starts.source[sequence], key.source.shape[0])
            room = _clamped(key_starts.source[sequence + 1], key.source.shape[0]) - key_start
        else:
            room = ntl.cast(table.source.shape[1], ntl.int64) * key.source.shape[1]
        length = _clamped(room if lengths is None else lengths.source[sequence], ntl.maximum(room, 0))
        rows = done + ntl.arange(0, tiling.rows)[:, None]
        queries = query.source[start + rows, head, _columns(query)].load(where=rows < count)
        key_head = head // _GROUP

        def read(i: Tile, used: Tile) -> Tile:
            at = i * tiling.keys + ntl.arange(0, tiling.keys)
            place = (key_start + at[:, None],) if table is None else _in_pages(key, table, sequence, at)
            return _read(queries, key, value, (*place, key_head), used, rules)

        first = length - count + done
        last = ntl.minimum(first + tiling.rows, length) - 1
        result = attend(read, first, last, length, rules, tiling, max(out.source.shape[-1], 16))
        out.source[start + rows, head, _columns(out)].store(result, where=rows < count)


def launch_varlen(query: Any, key: Any, value: Any, out: Any, indices: Any, rules: Rules, tiling: Tiling) -> None:
    """`indices` has the starts of the queries and of the keys, the lengths and the block table, or None for some."""
    kernel = make(
        _varlen_arrangement,
        functools.partial(_varlen_application, tiling),
        (
            *_declared("query", query, out),
            *_declared("key", key, value),
            *(None if given is None else Tensor(given.ndim, other=-1) for given in indices),
            *rules.declared(),
        ),
        kernel_name="varlen_attention",
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        schedule="pointers",
    )
    tokens, heads, _ = query.shape
    kernel(
        *(tensor for tensor in (query, out, key, value, *indices) if tensor is not None),
        *rules.given(),
        group=group_of(heads, key.shape[-2]),
        programs=(tokens // tiling.rows + indices[0].shape[0] - 1) * heads,
    )


def _check_index(name: str, tensor: Any, rank: int, count: Any) -> None:
    checks.tensor(name, tensor, rank, INDICES)
    checks.shape(name, tensor, (count, *tensor.shape[1:]))


@operator
def varlen_attn(
    query: Any,
    key: Any,
    value: Any,
    cu_seq_q: Any,
    cu_seq_k: Any,
    max_q: int,
    max_k: int,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Any = None,
    block_table: Any = None,
    softcap: float | None = None,
    out: Any = None,
) -> Any:
    """PyTorch's, on packed (tokens, heads, head size), with keys in pages as for `paged_attention` if there is a table.
    A sequence's last query stands at its last key, and `window_size=(-1, 0)` is causal. `max_q` and `max_k` are only
    hints. Rows of the result that belong to no sequence are not written.
    """
    checks.tensor("query", query, 3)
    for name, tensor in (("key", key), ("value", value)):
        checks.tensor(name, tensor, 3 if block_table is None else 4)
    sizes = head_sizes(query, key, value)
    checks.shape("value", value, (*key.shape[:-1], sizes[1]))
    group_of(query.shape[1], key.shape[-2], enable_gqa)
    host.require(is_integer(max_q) and is_integer(max_k), "max_q and max_k must be ints")
    host.require(query.shape[0] <= LONGEST, "there may be at most 2**30 queries")
    checks.tensor("cu_seq_q", cu_seq_q, 1, INDICES)
    sequences = cu_seq_q.shape[0] - 1
    host.require(sequences >= 0, "cu_seq_q must have one more element than there are sequences")
    if block_table is None:
        _check_index("cu_seq_k", cu_seq_k, 1, sequences + 1)
    else:
        _check_index("block_table", block_table, 2, sequences)
        host.require(seqused_k is not None, "block_table needs seqused_k, the number of keys in each sequence")
    if seqused_k is not None:
        _check_index("seqused_k", seqused_k, 1, sequences)
    rules = rules_of(sizes[0], scale, softcap, window_size, causal=False)
    indices = cu_seq_q, cu_seq_k if block_table is None else None, seqused_k, block_table
    out = checks.output(out, (*query.shape[:2], sizes[1]), query.element, (query, key, value, *indices))
    if out.numel() > 0:
        options = tilings(sizes, query.itemsize, max_q, query.shape[0] * query.shape[1])
        tiling = host.choose("tiling", options)
        if block_table is not None:  # Triton shares the stages between the table and the loads that wait for it
            tiling = dataclasses.replace(tiling, stages=2 * tiling.stages - 1)
        launch_varlen(query, key, value, out, indices, rules, tiling)
    return out


# ---- One query in a sequence


def _decode_arrangement(
    rows: int, query: Tensor, key: Tensor, value: Tensor, parts: Tensor, logs: Tensor | None, *others: Any
) -> tuple[Any, ...]:
    """A program takes the query heads that share a head of keys, so that the keys are read once."""

    def tiled(tensor: Tensor, *columns: int) -> Tensor:
        tiles = tensor.tile((1, 1, 1, rows, *columns)).squeeze([4] * len(columns))
        tiles.dtype = tiles.dtype.squeeze((0, 1, 2))
        return tiles

    queries = tiled(query.unsqueeze(1).expand((-1, parts.shape[1], -1, -1, -1)), width_of(query.size(-1)))
    return queries, key, value, tiled(parts, width_of(parts.size(-1))), logs and tiled(logs), *others


def _decode_application(
    tiling: Tiling,
    query: Tile,
    key: Tile,
    value: Tile,
    parts: Tile,
    logs: Tile,
    lengths: Tile,
    table: Tile,
    *rules: Tile,
) -> None:
    sequence, split, head = [parts[0, 0].offsets(dim) for dim in (0, 1, 2)]
    length = _clamped(lengths.source[sequence], ntl.cast(table.source.shape[1], ntl.int64) * key.source.shape[1])
    queries, start, end = query, first_seen(length - 1, rules), length
    if logs is not None:
        # Shares follow the length that is on the device, so a captured launch stays balanced as it grows.
        share = ntl.cdiv(ntl.cdiv(length - start, tiling.keys), parts.source.shape[1]) * tiling.keys
        start += (split * share).to(ntl.int32)
        end = ntl.minimum(start + share, length).to(ntl.int32)
    largest, weight, total = nothing_seen(tiling.rows, parts.shape[1])
    for first in range(start, end, tiling.keys):
        at = first + ntl.arange(0, tiling.keys)
        scores, values = _read(queries, key, value, (*_in_pages(key, table, sequence, at), head), at < end, rules)
        largest, weight, total = fold(
            (largest, weight, total), ntl.where(at[None, :] < end, scores, MASKED), values, rules
        )
    parts = average(weight, total)
    if logs is not None:
        logs = ntl.where(weight == 0, MASKED, largest + ntl.log2(weight))


def _join_arrangement(parts: Tensor, logs: Tensor, out: Tensor) -> tuple[Tensor, ...]:
    def for_each_head(tensor: Tensor, *tile: int) -> Tensor:
        tiles = tensor.tile((1, 1, *tile)).squeeze(range(2, tensor.ndim))
        tiles.dtype = tiles.dtype.squeeze((0, 1))
        return tiles

    return for_each_head(parts, _MOST_SPLITS, -1), for_each_head(logs, _MOST_SPLITS), for_each_head(out, -1)


def _join_application(parts: Tile, logs: Tile, out: Tile) -> None:
    weights = ntl.exp2(logs - ntl.maximum(ntl.max(logs, 0), LOWEST))
    weight = ntl.sum(weights, 0)
    out.store(ntl.sum(parts * weights[:, None], 0) / ntl.where(weight == 0, 1.0, weight))


def launch_decode(
    query: Any, key: Any, value: Any, out: Any, indices: Any, rules: Rules, tiling: Tiling, splits: Any
) -> None:
    """`indices` has the lengths and the block table."""
    (sequences, heads, size), key_heads, value_size = query.shape, key.shape[2], specialize(out.shape[2])
    grouped = key_heads, heads // key_heads
    parts, logs = out.unflatten(1, grouped)[:, None], None
    if splits > 1:
        parts, logs = host.empty((sequences, splits, *grouped, value_size)), host.empty((sequences, splits, *grouped))
    outer = "sequences", 1 if logs is None else "splits", "key_heads", "group"
    kernel = make(
        functools.partial(_decode_arrangement, tiling.rows),
        functools.partial(_decode_application, tiling),
        (
            Tensor(shape=("sequences", "key_heads", "group", specialize(size))),
            *_declared("key", key, value),
            Tensor(shape=(*outer, value_size)),
            None if logs is None else Tensor(shape=outer),
            Tensor(shape=("sequences",)),
            Tensor(shape=("sequences", None), other=-1),
            *rules.declared(),
        ),
        kernel_name="paged_attention",
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        schedule="pointers",
    )
    kernel(query.unflatten(1, grouped), key, value, parts, *[] if logs is None else [logs], *indices, *rules.given())
    if logs is not None:
        declared = Tensor(shape=(None, None, None, value_size)), Tensor(3, other=MASKED), *_declared("query", out)
        join = make(_join_arrangement, _join_application, declared, kernel_name="join_splits", num_warps=4)
        join(
            parts.view(sequences, splits, heads, value_size).transpose(1, 2),
            logs.view(sequences, splits, heads).mT,
            out,
        )


def _decode_tiling(width: int, itemsize: int, group: Any, programs: Any) -> Tiling:
    target = host.target()
    if target.backend == "cpu":
        return Tiling(specialize(triton.next_power_of_2(host.min(group, 16))), 32)
    if itemsize == 4 or target.backend != "cuda":
        return Tiling(16, 32 if width <= 128 else 16)
    if programs <= HOPPER_MULTIPROCESSORS and int(target.architecture) in (90, 100):
        # Each program has a multiprocessor to itself and waits for memory, so it asks for much at once.
        return Tiling(16, min(2**14 // width, 256), 8, 3)
    return Tiling(16, min(2**13 // width, 128), 4, 2)


@operator
def paged_attention(
    query: Any,
    key_cache: Any,
    value_cache: Any,
    block_tables: Any,
    seq_lens: Any,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    out: Any = None,
) -> Any:
    """Decoding: (sequences, heads, head size) attends to caches of (pages, page size, key heads, head size), in which
    key n of sequence s is on page `block_tables[s, n // page size]`. The query stands at the last of `seq_lens` keys.
    A page out of range reads as zeros, and a length is cut to what the table can hold.
    """
    checks.tensor("query", query, 3)
    checks.tensor("key_cache", key_cache, 4, (query.element,))
    checks.tensor("value_cache", value_cache, 4, (query.element,))
    sizes = head_sizes(query, key_cache, value_cache)
    checks.shape("value_cache", value_cache, (*key_cache.shape[:-1], sizes[1]))
    (sequences, heads, _), key_heads = query.shape, key_cache.shape[2]
    group = group_of(heads, key_heads)
    _check_index("block_tables", block_tables, 2, sequences)
    _check_index("seq_lens", seq_lens, 1, sequences)
    rules = rules_of(sizes[0], scale, softcap, window_size, causal=False)._replace(right=None)
    indices = seq_lens, block_tables
    out = checks.output(out, (sequences, heads, sizes[1]), query.element, (query, key_cache, value_cache, *indices))
    if out.numel() > 0:
        capacity, programs = block_tables.shape[1] * page_size_of(key_cache), sequences * key_heads
        seen = capacity if rules.left is None else host.min(capacity, rules.left + 1)
        most = select(seen <= _UNSPLIT, 1, _MOST_SPLITS)
        splits = host.min(triton.cdiv(seen, _SHORTEST_SPLIT), 4 * host.multiprocessors() // programs, most)
        tiling = _decode_tiling(width_of(max(sizes)), query.itemsize, group, programs * host.max(splits, 1))
        launch_decode(query, key_cache, value_cache, out, indices, rules, tiling, splits)
    return out
