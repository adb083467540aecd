"""The public attention functions. Each checks its arguments, and launches a kernel from another file of this folder."""

from __future__ import annotations

import math

from ...errors import RefusedError
from ...plan.values import MAX_RANK
from ...trace import host
from ...trace.layouts import all_of
from ...trace.numbers import is_integer
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.broadcasting import broadcast_argument
from ..core.checks import Operand
from ..core.registry import anywhere, operator, operator_with, pick_implementation, with_tma
from .dense import launch_dense
from .dropout import Dropout, checked_dropout
from .hopper import launch as hopper
from .kv_cache import checked_scales
from .options import (
    MAX_LENGTH,
    ScoreOptions,
    broadcast_mask,
    broadcast_query,
    check_indices,
    count_sequences,
    group_size,
    head_sizes,
    score_options,
)
from .packed import launch_packed
from .paged import launch_decode
from .ragged import Sequences
from .tiles import prefill_config, with_block_table

_DENSE_IMPLEMENTATIONS = {"wgmma": hopper.has_wgmma, "tma": with_tma, "generic": anywhere}
_PACKED_IMPLEMENTATIONS = {"wgmma": hopper.has_wgmma, "generic": anywhere}


@operator_with(_DENSE_IMPLEMENTATIONS, later="seed return_lse")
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
    seed: Operand | None = None,
    return_lse: bool = False,
    out: SymTensor | None = None,
) -> SymTensor | tuple[SymTensor, SymTensor]:
    """Computes PyTorch's attention on tensors of (..., heads, positions, head size up to 256).

    Query i sees the keys from i - left to i + right of `window_size`, where -1 is no limit. A query that sees no key
    gives zeros. `softcap` turns a score s into softcap * tanh(s / softcap), before the mask is added. Dropout needs
    `seed`, an int or a 0-D int64 tensor. With `return_lse` it also returns the log-sum-exp of each query's scores, as
    float32 of (..., heads, positions).
    """
    checks.tensor("query", query, range(2, MAX_RANK))
    checks.tensor("key", key, range(2, MAX_RANK))
    checks.tensor("value", value, range(2, MAX_RANK))
    size, value_size = head_sizes(query, key, value)
    query, dropout = broadcast_query(query, key, value), checked_dropout(dropout_p, seed)
    to_4d = (None,) * max(4 - query.ndim, 0)
    *batch, heads, length, _ = query[to_4d].shape
    key_heads, keys = key[None].shape[-3:-1]
    group_size(heads, key_heads, enable_gqa)
    host.require(host.max(length, keys) <= MAX_LENGTH, "a sequence may have at most 2**30 positions")
    if value.shape[-2] != keys:
        raise RefusedError(f"there are {keys} keys but {value.shape[-2]} values")
    key = broadcast_argument("key", key, (*batch, key_heads, keys, size))
    value = broadcast_argument("value", value, (*batch, key_heads, keys, value_size))
    mask = broadcast_mask(attn_mask, (*batch, heads, length, keys))
    has_bias = mask is not None and mask.is_floating_point()
    options = score_options(size, scale, softcap, window_size, is_causal=is_causal, has_bias=has_bias)

    inputs = query, key, value, attn_mask, dropout.seed
    out = checks.output(out, (*query.shape[:-1], value_size), query.element, inputs)
    lse = host.empty(query.shape[:-1]) if return_lse else None
    if out.numel() > 0:
        results = out[to_4d], None if lse is None else lse[to_4d]
        _launch_dense(query[to_4d], key, value, *results, mask, dropout, options)
    return out if lse is None else (out, lse)


def _launch_dense(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    out: SymTensor,
    lse: SymTensor | None,
    mask: SymTensor | None,
    dropout: Dropout,
    options: ScoreOptions,
) -> None:
    """Picks an implementation for tensors that are checked, broadcast and not empty, and launches it."""
    hopper_config = hopper.dense_config(query, key, value, out, mask, options) if dropout.seed is None else None
    if hopper_config is not None:
        preferred = ["wgmma", "tma", "generic"]
    else:
        # One guard for all three keeps `prepare` from compiling every mixture of descriptors and pointers.
        suits_tma = query.itemsize == 2 and mask is None and host.traits().tma
        suits_tma = suits_tma and all_of(tensor.data_ptr() % 16 == 0 for tensor in (query, key, value))
        preferred = ["tma", "generic"] if suits_tma else ["generic", "tma"]
    implementation = pick_implementation(_DENSE_IMPLEMENTATIONS, *preferred)
    uses_tma = implementation == "tma" or (implementation == "wgmma" and mask is None)
    config = prefill_config(
        max(head_sizes(query, key, value)),
        query.itemsize,
        query.shape[-2],
        math.prod(query.shape[:-1]),
        mask_itemsize=0 if mask is None else mask.itemsize,
        few_registers=uses_tma and options.tanh_scale is None and options.left is None and dropout.seed is None,
        after_wgmma=implementation == "wgmma",
    )
    if config is not None:
        schedule = "descriptors" if uses_tma else "pointers"
        launch_dense(query, key, value, out, lse, mask, dropout, options, config, schedule)
    else:
        assert hopper_config
        hopper.launch_dense(query, key, value, out, lse, mask, options, hopper_config)


@operator_with(_PACKED_IMPLEMENTATIONS, later="dropout_p seed return_lse")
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
    dropout_p: float = 0.0,
    seed: Operand | None = None,
    return_lse: bool = False,
    out: SymTensor | None = None,
) -> SymTensor | tuple[SymTensor, SymTensor]:
    """Computes PyTorch's attention on sequences that are packed into (tokens, heads, head size).

    With a `block_table`, keys and values lie in pages, as for `paged_attention`. A sequence's last query stands at its
    last key, and `window_size=(-1, 0)` is causal. `max_q` and `max_k` are only hints. Rows of the result that belong to
    no sequence are not written. With `return_lse` it also returns each query's log-sum-exp, as (heads, tokens).
    """
    checks.tensor("query", query, 3)
    for name, tensor in (("key", key), ("value", value)):
        checks.tensor(name, tensor, 3 if block_table is None else 4)
    size, value_size = head_sizes(query, key, value)
    checks.shape("value", value, (*key.shape[:-1], value_size))
    group_size(query.shape[1], key.shape[-2], enable_gqa)
    host.require(is_integer(max_q) and is_integer(max_k), "max_q and max_k must be ints")
    host.require(query.shape[0] <= MAX_LENGTH, "there may be at most 2**30 queries")
    count = count_sequences(cu_seq_q)
    if block_table is None:
        check_indices("cu_seq_k", cu_seq_k, 1, count + 1)
    else:
        check_indices("block_table", block_table, 2, count)
        host.require(seqused_k is not None, "block_table needs seqused_k, the number of keys in each sequence")
    if seqused_k is not None:
        check_indices("seqused_k", seqused_k, 1, count)
    options, dropout = score_options(size, scale, softcap, window_size), checked_dropout(dropout_p, seed)
    sequences = Sequences(cu_seq_q, cu_seq_k if block_table is None else None, seqused_k, block_table)
    inputs = query, key, value, *sequences, dropout.seed
    out = checks.output(out, (*query.shape[:2], value_size), query.element, inputs)
    lse = host.empty((query.shape[1], query.shape[0])) if return_lse else None
    if out.numel() > 0:
        hopper_config = None
        if dropout.seed is None:
            hopper_config = hopper.packed_config(query, key, value, out, sequences, (max_q, max_k), options)
        preferred = ["generic"] if hopper_config is None else ["wgmma", "generic"]
        is_wgmma = pick_implementation(_PACKED_IMPLEMENTATIONS, *preferred) == "wgmma"
        queries = query.shape[0] * query.shape[1]
        config = prefill_config(max(size, value_size), query.itemsize, max_q, queries, after_wgmma=is_wgmma)
        if config is not None:
            config = config if block_table is None else with_block_table(config)
            launch_packed(query, key, value, out, lse, sequences, dropout, options, config)
        else:
            assert hopper_config
            hopper.launch_packed(query, key, value, out, lse, sequences, max_k, options, hopper_config)
    return out if lse is None else (out, lse)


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
    k_scale: Operand | None = None,
    v_scale: Operand | None = None,
    out: SymTensor | None = None,
) -> SymTensor:
    """Decodes a query of (sequences, heads, head size) from caches of (pages, page size, key heads, head size).

    Key n of sequence s is on page `block_tables[s, n // page size]`, and the query stands at the last of `seq_lens`
    keys. A query of (sequences, tokens, heads, head size) stands at the last few, and each token sees the keys up to
    its own. A page out of range reads as zeros, and a length is cut to what the table can hold. Float8 caches are
    multiplied by `k_scale` and `v_scale`, which are numbers or 0-D float32 tensors.
    """
    checks.tensor("query", query, (3, 4))
    scales = checked_scales(query, key_cache, value_cache, k_scale, v_scale)
    size, value_size = head_sizes(query, key_cache, value_cache, key_cache.element)
    checks.shape("value_cache", value_cache, (*key_cache.shape[:-1], value_size))
    group_size(query.shape[-2], key_cache.shape[2])
    check_indices("block_tables", block_tables, 2, query.shape[0])
    check_indices("seq_lens", seq_lens, 1, query.shape[0])
    options = score_options(size, scale, softcap, window_size)._replace(right=None)
    inputs = query, key_cache, value_cache, seq_lens, block_tables, *scales
    out = checks.output(out, (*query.shape[:-1], value_size), query.element, inputs)
    if out.numel() > 0:
        launch_decode(query, key_cache, value_cache, out, seq_lens, block_tables, scales, options)
    return out
