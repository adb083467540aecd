"""The host code of the Hopper kernel: which calls it serves, its tiles, its descriptors and its schedule."""

from __future__ import annotations

import math

import triton

from ....backends.triton_compat.gluon import gl
from ....plan.binary import Target
from ....trace import host
from ....trace.layouts import all_of
from ....trace.numbers import Condition, Size, guard, select, specialize
from ....trace.recorder import current
from ....trace.tensor import SymTensor
from ..kv_cache import page_size
from ..options import ScoreOptions, group_size
from ..padding import find_key_spans, is_padding
from ..ragged import Sequences
from ..tiles import padded_head
from .descriptors import dense_descriptor, int32, int64, ragged_descriptor, suits_tma, typed_options
from .kernel import hopper_attention
from .packed_tiles import describe_tiles
from .pipeline import RAGGED_ROWS, ROWS, SLAB
from .records import KernelConfig, Pages, Problem

_ROWS, _SLAB, _RAGGED_ROWS = ROWS.value, SLAB.value, RAGGED_ROWS.value
_RESULT_COLUMNS = 128  # that a consumer stores at once
_L2_BYTES = 2**24  # of keys and values, that can be expected to stay in the L2 cache
_BARRIER_BYTES = 1024  # of shared memory, for barriers, work and the arguments of the warp groups
_MIN_PAGE_ROWS = 16
_MIN_LENGTH, _MIN_TOTAL_QUERIES = 129, 8192  # under these the portable kernel, which starts sooner, is as fast


def has_wgmma(target: Target) -> bool:
    return target.traits.wgmma


def _shared_bytes(config: KernelConfig, mask_itemsize: int) -> int:
    block_m = config.consumers * _ROWS
    step: int = config.block_n * (2 * (config.key_width + config.value_width) + block_m * mask_itemsize)
    rows: int = 2 * block_m * (config.query_stages * config.key_width + min(config.value_width, _RESULT_COLUMNS))
    return config.stages * step + rows + _BARRIER_BYTES


def _is_worthwhile(queries: Size, keys: Size, total_queries: Size) -> Condition:
    """Returns whether a call is large enough for this kernel. One that names its implementation always is."""
    is_large: Condition = (host.min(queries, keys) >= _MIN_LENGTH) & (total_queries >= _MIN_TOTAL_QUERIES)
    return current().is_configured("implementation") or is_large


def _choose_config(query: SymTensor, value: SymTensor, mask_itemsize: int = 0) -> KernelConfig | None:
    """Returns the largest tiles that fit shared memory, or None if these tensors do not suit the kernel."""
    widths = [padded_head(specialize(tensor.shape[-1])) for tensor in (query, value)]
    if not host.traits().wgmma or query.itemsize != 2 or min(widths) < _SLAB:
        return None
    configs = (
        KernelConfig(2, block_n, widths[0], widths[1], stages, query_stages)
        for block_n in ((128, 64) if widths[1] <= 128 else (64,))
        for stages, query_stages in ((3, 2), (2, 2), (2, 1))
    )
    return next((it for it in configs if _shared_bytes(it, mask_itemsize) <= host.traits().shared_memory), None)


def _with_consumers(config: KernelConfig, queries: Size, total_queries: Size, options: ScoreOptions) -> KernelConfig:
    """Returns `config` with a third consumer, if that pays for sequences of `queries`.

    With narrow heads the softmax takes longer than the products, so two consumers leave the tensor cores idle. But
    taller tiles waste more at a sequence's end and along a window's edges, and there are fewer of them to share out.
    """
    if max(config.key_width, config.value_width) > _SLAB or options.left is not None:
        return config
    is_long = queries >= (1024 if options.right is None else 2048)
    has_waves = total_queries >= 3 * (3 * _ROWS) * host.multiprocessors()
    return config._replace(consumers=3) if guard(is_long & has_waves, "the sequences are long and many") else config


def _section_heads(batch_heads: Size, group: Size, keys: Size, config: KernelConfig) -> Size:
    """Returns how many query heads have keys and values that fit the L2 cache together."""
    head_bytes = host.max(keys, 1) * 2 * (config.key_width + config.value_width)
    heads: Size = host.min(host.max(_L2_BYTES // head_bytes, 1) * group, batch_heads)
    return heads


def _launch(arguments: tuple[object, ...], items: Size, options: ScoreOptions, config: KernelConfig) -> None:
    hopper_attention[(host.min(items, host.multiprocessors()),)](
        *arguments,
        typed_options(options),
        KernelConfig(*map(gl.constexpr, config)),
        num_warps=4,
        maxnreg=65536 // (128 * (config.consumers + 1)) // 8 * 8,
        launch_pdl=True,
    )


def _unbroadcast(mask: SymTensor) -> SymTensor:
    """Returns a view in which the batches and the heads that only repeat have size 1."""
    for dim in (0, 1):
        mask = mask.narrow(dim, 0, select(mask.stride(dim) == 0, 1, mask.shape[dim]))
    return mask


def dense_config(
    query: SymTensor, key: SymTensor, value: SymTensor, out: SymTensor, mask: SymTensor | None, options: ScoreOptions
) -> KernelConfig | None:
    """Returns the config for a call of `launch_dense`, or None if the kernel cannot serve it."""
    if query.ndim != 4 or (config := _choose_config(query, value)) is None:
        return None
    tensors = [query, key, value, out]
    whole_mask = None if mask is None or is_padding(mask) else _unbroadcast(mask)
    suits = all_of(map(suits_tma, tensors if whole_mask is None else [*tensors, whole_mask]))
    few_items = math.prod(query.shape[:2]) * triton.cdiv(query.shape[2], _ROWS) <= 2**30
    worthwhile = _is_worthwhile(query.shape[2], key.shape[2], math.prod(query.shape[:3]))
    if not guard(suits & few_items & worthwhile, "the tensors are large and suit TMA"):
        return None
    if whole_mask is not None:
        return _choose_config(query, value, whole_mask.itemsize)
    return _with_consumers(config, query.shape[2], math.prod(query.shape[:3]), options)


def launch_dense(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    out: SymTensor,
    lse: SymTensor | None,
    mask: SymTensor | None,
    options: ScoreOptions,
    config: KernelConfig,
) -> None:
    """Launches the kernel on tensors of (batch, heads, positions, head size)."""
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    group, tiles = group_size(heads, key.shape[1]), triton.cdiv(queries, config.consumers * _ROWS)
    section_heads, items = _section_heads(batch * heads, group, keys, config), batch * heads * tiles
    whole_mask = padding = spans = None
    if mask is not None and is_padding(mask):
        spans, counter = find_key_spans(mask, options)
        padding, is_dynamic = (mask, (int64(mask.stride(0)), int64(mask.stride(1)))), True
    else:
        # Tiles that are dealt out in advance stay balanced if they cost the same, or are all sorted in one section.
        is_uniform = options.left is None and options.right is None
        is_dynamic = False if is_uniform else (section_heads < batch * heads) & (items > host.multiprocessors())
        section_heads = 1 if is_uniform else section_heads
        counter = host.zeros((select(is_dynamic, 1, 0),), "int32")  # an empty one costs no launch
        if mask is not None:
            elements = _unbroadcast(mask if mask.is_floating_point() else mask.view("uint8"))
            whole_mask = dense_descriptor(elements, _ROWS, config.block_n)
    sizes = map(int32, (heads, group, queries, keys, tiles, batch * heads, section_heads))
    arguments = (
        dense_descriptor(query, _ROWS, config.key_width),
        dense_descriptor(key, config.block_n, config.key_width),
        dense_descriptor(value, config.block_n, config.value_width),
        dense_descriptor(out, _ROWS, min(config.value_width, _RESULT_COLUMNS)),
        None if lse is None else (lse, int64(lse.stride(0)), int64(lse.stride(1))),
        whole_mask,
        padding,
        None,
        Problem._make((*sizes, is_dynamic, counter, None, spans)),
    )
    _launch(arguments, items, options, config)


def _page_pitch(cache: SymTensor) -> Size:
    """Returns how many rows apart the pages of a cache are."""
    pitch: Size = select(cache.shape[0] == 1, cache.shape[1], cache.stride(0) // host.max(cache.stride(1), 1))
    return pitch


def packed_config(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    out: SymTensor,
    sequences: Sequences,
    longest: tuple[Size, Size],
    options: ScoreOptions,
) -> KernelConfig | None:
    """Returns the config for a call of `launch_packed`, or None. `longest` has `max_q` and `max_k`."""
    if (config := _choose_config(query, value)) is None:
        return None
    conditions = [suits_tma(tensor) for tensor in (query, key, value, out)]
    conditions.append(_is_worthwhile(*longest, query.shape[0] * query.shape[1]))
    conditions.append(sequences.count_tiles(query.shape[0], _ROWS) * query.shape[1] <= 2**30)
    if sequences.block_table is None:
        conditions.append(key.shape[0] <= _RAGGED_ROWS)
    else:
        config = config._replace(page_rows=math.gcd(page_size(key), config.block_n))
        # Keys that have left a window may be anything, and TMA cannot leave out the start of a page.
        if config.page_rows < _MIN_PAGE_ROWS or options.left is not None:
            return None
        for cache in (key, value):
            conditions.append((cache.shape[0] == 1) | (_page_pitch(cache) * cache.stride(1) == cache.stride(0)))
            conditions.append((cache.shape[0] - 1) * _page_pitch(cache) + cache.shape[1] <= _RAGGED_ROWS)
    if not guard(all_of(conditions), "the tensors are large and suit TMA"):
        return None
    if sequences.block_table is not None:  # loading pages takes registers that a third consumer would need
        return config
    mean_length = query.shape[0] // host.max(sequences.query_starts.shape[0] - 1, 1)
    return _with_consumers(config, mean_length, query.shape[0] * query.shape[1], options)


def launch_packed(
    query: SymTensor,
    key: SymTensor,
    value: SymTensor,
    out: SymTensor,
    lse: SymTensor | None,
    sequences: Sequences,
    max_keys: Size,
    options: ScoreOptions,
    config: KernelConfig,
) -> None:
    """Launches the kernel on packed queries. `max_keys` is a hint that only bears on the order of the work."""
    (tokens, heads, _), table, pages = query.shape, sequences.block_table, None
    key_blocks = [(config.block_n, config.key_width), (config.block_n, config.value_width)]
    if table is not None:
        strides = int64(table.stride(0)), int64(table.stride(1))
        pitches = int32(_page_pitch(key)), int32(_page_pitch(value))
        pages = Pages(table, strides, gl.constexpr(page_size(key)), int32(key.shape[0]), *pitches)
        key_blocks = [(config.page_rows, _SLAB)] * 2
    tiles, counter = describe_tiles(sequences, tokens, sequences.key_rows(key), config.consumers * _ROWS)
    group = group_size(heads, key.shape[-2])
    section_heads = _section_heads(heads, group, host.min(max_keys, _RAGGED_ROWS), config)
    sizes = map(int32, (heads, group, 0, 0, tiles.shape[0], heads, section_heads))
    arguments = (
        ragged_descriptor(query, _ROWS, config.key_width),
        ragged_descriptor(key, *key_blocks[0]),
        ragged_descriptor(value, *key_blocks[1]),
        ragged_descriptor(out, _ROWS, min(config.value_width, _RESULT_COLUMNS)),
        None if lse is None else (lse, int64(1), int64(lse.stride(0))),
        None,
        None,
        pages,
        Problem._make((*sizes, True, counter, tiles, None)),
    )
    _launch(arguments, heads * tiles.shape[0], options, config)
