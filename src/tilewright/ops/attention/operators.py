"""The public attention functions. Each checks its arguments, and launches a kernel from another file of this folder."""

from __future__ import annotations

import math

from ...errors import RefusedError
from ...plan import dtypes
from ...plan.values import MAX_RANK
from ...trace import host
from ...trace.layouts import all_of
from ...trace.numbers import Size, is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.broadcasting import broadcast_argument
from ..core.registry import anywhere, operator, operator_with, pick_implementation, with_tma
from .dense import launch_dense
from .kv_cache import INDEX_DTYPES
from .options import MAX_LENGTH, group_size, head_sizes, score_options
from .packed import Sequences, launch_packed
from .paged import launch_decode
from .tiles import prefill_config, with_block_table

_DENSE_IMPLEMENTATIONS = {"tma": with_tma, "generic": anywhere}


@operator_with(_DENSE_IMPLEMENTATIONS)
def scaled_dot_product_attention(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    attn_mask: SymTensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    out: SymTensor | None = None,
) -> SymTensor:
    """Computes PyTorch's attention on tensors of (..., heads, positions, head size up to 256), with no dropout.

    Query i sees the keys from i - left to i + right of `window_size`, where -1 is no limit. A query that sees no key
    gives zeros. `softcap` turns a score s into softcap * tanh(s / softcap), before the mask is added.
    """
    checks.tensor("query", query, range(2, MAX_RANK))
    checks.tensor("key", key, range(2, MAX_RANK))
    checks.tensor("value", value, range(2, MAX_RANK))
    size, value_size = head_sizes(query, key, value)
    host.require(dropout_p == 0, "dropout_p must be 0, since dropout is not supported")
    if attn_mask is not None:
        checks.tensor("attn_mask", attn_mask, dtypes=(dtypes.as_dtype("bool"), *checks.FLOATS))
    has_bias = attn_mask is not None and attn_mask.is_floating_point()
    options = score_options(size, scale, softcap, window_size, is_causal=is_causal, has_bias=has_bias)
    out = checks.output(out, (*query.shape[:-1], value_size), query.element, (query, key, value, attn_mask))

    to_4d = (None,) * max(4 - query.ndim, 0)
    *batch, heads, length, _ = query[to_4d].shape
    key_heads, keys = key[None].shape[-3:-1]
    group_size(heads, key_heads, enable_gqa)
    host.require(host.max(length, keys) <= MAX_LENGTH, "a sequence may have at most 2**30 positions")
    if value.shape[-2] != keys:
        raise RefusedError(f"there are {keys} keys but {value.shape[-2]} values")
    key = broadcast_argument("key", key, (*batch, key_heads, keys, size))
    value = broadcast_argument("value", value, (*batch, key_heads, keys, value_size))
    mask = None if attn_mask is None else broadcast_argument("attn_mask", attn_mask, (*batch, heads, length, keys))

    # One guard for all three keeps `prepare` from compiling every mixture of descriptors and pointers.
    suits_tma = query.itemsize == 2 and mask is None and host.traits().tma
    suits_tma = suits_tma and all_of(tensor.data_ptr() % 16 == 0 for tensor in (query, key, value))
    preferred = ("tma", "generic") if suits_tma else ("generic", "tma")
    uses_tma = pick_implementation(_DENSE_IMPLEMENTATIONS, *preferred) == "tma"
    if out.numel() > 0:
        config = prefill_config(
            max(size, value_size),
            query.itemsize,
            length,
            math.prod(query.shape[:-1]),
            mask_itemsize=0 if mask is None else mask.itemsize,
            few_registers=uses_tma and options.tanh_scale is None and options.left is None,
        )
        schedule = "descriptors" if uses_tma else "pointers"
        launch_dense(query[to_4d], key, value, out[to_4d], mask, options, config, schedule)
    return out


def _check_indices(name: str, tensor: SymTensor | None, rank: int, rows: Size) -> None:
    checks.tensor(name, tensor, rank, INDEX_DTYPES)
    assert tensor is not None
    checks.shape(name, tensor, (rows, *tensor.shape[1:]))


@operator
def varlen_attn(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    cu_seq_q: SymTensor,
    cu_seq_k: SymTensor | None,
    max_q: int,
    max_k: int,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: SymTensor | None = None,
    block_table: SymTensor | None = None,
    softcap: float | None = None,
    out: SymTensor | None = None,
) -> SymTensor:
    """Computes PyTorch's attention on sequences that are packed into (tokens, heads, head size).

    With a `block_table`, keys and values lie in pages, as for `paged_attention`. A sequence's last query stands at its
    last key, and `window_size=(-1, 0)` is causal. `max_q` and `max_k` are only hints. Rows of the result that belong to
    no sequence are not written.
    """
    checks.tensor("query", query, 3)
    for name, tensor in (("key", key), ("value", value)):
        checks.tensor(name, tensor, 3 if block_table is None else 4)
    size, value_size = head_sizes(query, key, value)
    checks.shape("value", value, (*key.shape[:-1], value_size))
    group_size(query.shape[1], key.shape[-2], enable_gqa)
    host.require(is_integer(max_q) and is_integer(max_k), "max_q and max_k must be ints")
    host.require(query.shape[0] <= MAX_LENGTH, "there may be at most 2**30 queries")
    checks.tensor("cu_seq_q", cu_seq_q, 1, INDEX_DTYPES)
    count = cu_seq_q.shape[0] - 1
    host.require(count >= 0, "cu_seq_q must have one more element than there are sequences")
    if block_table is None:
        _check_indices("cu_seq_k", cu_seq_k, 1, count + 1)
    else:
        _check_indices("block_table", block_table, 2, count)
        host.require(seqused_k is not None, "block_table needs seqused_k, the number of keys in each sequence")
    if seqused_k is not None:
        _check_indices("seqused_k", seqused_k, 1, count)
    options = score_options(size, scale, softcap, window_size)
    sequences = Sequences(cu_seq_q, cu_seq_k if block_table is None else None, seqused_k, block_table)
    out = checks.output(out, (*query.shape[:2], value_size), query.element, (query, key, value, *sequences))
    if out.numel() > 0:
        config = prefill_config(max(size, value_size), query.itemsize, max_q, query.shape[0] * query.shape[1])
        config = config if block_table is None else with_block_table(config)
        launch_packed(query, key, value, out, sequences, options, config)
    return out


@operator
def paged_attention(
    query: SymTensor,
    key_cache: SymTensor,
    value_cache: SymTensor,
    block_tables: SymTensor,
    seq_lens: SymTensor,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    out: SymTensor | None = None,
) -> SymTensor:
    """Decodes a query of (sequences, heads, head size) from caches of (pages, page size, key heads, head size).

    Key n of sequence s is on page `block_tables[s, n // page size]`, and the query stands at the last of `seq_lens`
    keys. A page out of range reads as zeros, and a length is cut to what the table can hold.
    """
    checks.tensor("query", query, 3)
    checks.tensor("key_cache", key_cache, 4, (query.element,))
    checks.tensor("value_cache", value_cache, 4, (query.element,))
    size, value_size = head_sizes(query, key_cache, value_cache)
    checks.shape("value_cache", value_cache, (*key_cache.shape[:-1], value_size))
    sequences, heads, _ = query.shape
    group_size(heads, key_cache.shape[2])
    _check_indices("block_tables", block_tables, 2, sequences)
    _check_indices("seq_lens", seq_lens, 1, sequences)
    options = score_options(size, scale, softcap, window_size)._replace(right=None)
    inputs = query, key_cache, value_cache, seq_lens, block_tables
    out = checks.output(out, (sequences, heads, value_size), query.element, inputs)
    if out.numel() > 0:
        launch_decode(query, key_cache, value_cache, out, seq_lens, block_tables, options)
    return out
