"""Attention over dense tensors."""

from __future__ import annotations

import functools
import math
from typing import Any

from ... import language as ntl
from ...arrange.frontend.algebra import Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...errors import RefusedError
from ...plan import dtypes
from ...plan.values import MAX_RANK
from ...trace import host
from ...trace.layouts import all_of
from ...trace.numbers import select
from ..core import checks
from ..core.broadcasting import broadcast_argument
from ..core.checks import Tile
from ..core.registry import anywhere, operator_with, pick_implementation, with_tma
from .online_softmax import (
    LOG2_E,
    LONGEST,
    LOWEST,
    MASKED,
    Rules,
    Tiling,
    attend,
    group_of,
    head_sizes,
    rules_of,
    scores_of,
    tilings,
    width_of,
)

_WAYS = {"tma": with_tma, "generic": anywhere}
_CACHED_BYTES = 2**24  # of keys and values, that can be expected to stay in the L2 cache
_GROUP, _TOGETHER = Symbol("group"), Symbol("together")


def _arrangement(
    tiling: Tiling, query: Tensor, key: Tensor, value: Tensor, out: Tensor, mask: Tensor | None, *rules: Any
) -> tuple[Any, ...]:
    """Under a causal mask the last queries cost the most, so they go first, in `together` heads at a time."""
    blocks = query.tile((*[1] * (query.ndim - 2), tiling.rows, -1)).shape[-2]

    def tiled(tensor: Tensor, rows: int, columns: int) -> Tensor:
        tiles = tensor.flatten(end_dim=-3).tile((1, 1, rows, columns))
        tiles.dtype = tiles.dtype.squeeze((0, 1))
        return tiles

    def along(tiles: Tensor, dim: int) -> Tensor:
        lines = tiles.tile([-1 if axis == dim else 1 for axis in range(4)]).squeeze(dim)
        lines.dtype = lines.dtype.squeeze([axis for axis in range(4) if axis != dim])
        return lines

    def ordered(tiles: Tensor) -> Tensor:
        sections = tiles[:, :, ::-1].tile((1, _TOGETHER, 1), floor_mode=True)
        inner, sections.dtype.dtype = sections.dtype.dtype, None
        programs = sections.ravel().squeeze((3, 5))
        programs.dtype = inner
        return programs

    def queries(tensor: Tensor) -> Tensor:
        return ordered(tiled(tensor, tiling.rows, width_of(tensor.size(-1))).squeeze(3))

    def keys(tensor: Tensor) -> Tensor:
        lines = along(tiled(tensor, tiling.keys, width_of(tensor.size(-1))), 2).squeeze(2)
        return ordered(lines[:, :, None, None].expand((-1, -1, _GROUP, blocks)).flatten(1, 3))

    masks = mask and ordered(along(tiled(mask, tiling.rows, tiling.keys), 3))
    return queries(query), keys(key), keys(value), queries(out), masks, *rules


def _application(
    tiling: Tiling, additive: bool, query: Tile, key: Tile, value: Tile, out: Tile, mask: Tile, *rules: Tile
) -> None:
    queries = query

    def read(i: Tile, _: Tile) -> Tile:
        scores = scores_of(queries, key[i], rules)
        if mask is None:
            return scores, value[i]
        if not additive:
            return ntl.where(mask[i], scores, MASKED), value[i]
        # The least finite number is a common mask. It must stay finite, since PyTorch averages a row of them.
        bias = mask[i].to(ntl.float32)
        return ntl.where(bias == MASKED, MASKED, scores + ntl.where(bias < LOWEST / 2, LOWEST, bias * LOG2_E)), value[i]

    first = query[0, 0].offsets(-2).to(ntl.int32)
    length = ntl.cast(key.source.shape[-2], ntl.int32)
    out = attend(read, first, first + tiling.rows - 1, length, rules, tiling, out.shape[1])


def launch(query: Any, key: Any, value: Any, out: Any, mask: Any, rules: Rules, tiling: Tiling, schedule: str) -> None:
    """The tensors have the same batch dimensions, and at least one."""
    size, value_size = head_sizes(query, key, value)
    batch = [f"batch_{dim}" for dim in range(query.ndim - 3)]
    key_heads = Symbol("key_heads")
    kernel = make(
        functools.partial(_arrangement, tiling),
        functools.partial(_application, tiling, mask is not None and mask.is_floating_point()),
        (
            Tensor(shape=(*batch, key_heads * _GROUP, "queries", size)),
            Tensor(shape=(*batch, key_heads, "keys", size)),
            Tensor(shape=(*batch, key_heads, "keys", value_size)),
            Tensor(shape=(*batch, key_heads * _GROUP, "queries", value_size)),
            None if mask is None else Tensor(shape=(*batch, key_heads * _GROUP, "queries", "keys")),
            *rules.declared(),
        ),
        kernel_name="attention",
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        schedule=schedule,
    )
    heads = query.shape[-3]
    fits = math.prod(key.shape[-3:-1]) * (size + value_size) * key.itemsize <= _CACHED_BYTES
    together = select(fits, heads, host.min(heads & -heads, 8))
    masks = [] if mask is None else [mask]
    kernel(query, key, value, out, *masks, *rules.given(), group=group_of(heads, key.shape[-3]), together=together)


@operator_with(_WAYS)
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    out: Any = None,
) -> Any:
    """PyTorch's, on (..., heads, positions, head size up to 256) and with no dropout. Query i sees the keys from
    i - left to i + right of `window_size`, where -1 is no limit; one that sees none gives zeros.
    `softcap` turns a score s into softcap * tanh(s / softcap), before the mask is added.
    """
    checks.tensor("query", query, range(2, MAX_RANK))
    checks.tensor("key", key, range(2, MAX_RANK))
    checks.tensor("value", value, range(2, MAX_RANK))
    sizes = head_sizes(query, key, value)
    host.require(dropout_p == 0, "dropout_p must be 0, since dropout is not supported")
    if attn_mask is not None:
        checks.tensor("attn_mask", attn_mask, dtypes=(dtypes.as_dtype("bool"), *checks.FLOATS))
    biased = attn_mask is not None and attn_mask.is_floating_point()
    rules = rules_of(sizes[0], scale, softcap, window_size, is_causal, biased)
    out = checks.output(out, (*query.shape[:-1], sizes[1]), query.element, (query, key, value, attn_mask))

    raised = (None,) * max(4 - query.ndim, 0)
    *batch, heads, length, _ = query[raised].shape
    key_heads, keys = key[None].shape[-3:-1]
    group_of(heads, key_heads, enable_gqa)
    host.require(host.max(length, keys) <= LONGEST, "a sequence may have at most 2**30 positions")
    if value.shape[-2] != keys:
        raise RefusedError(f"there are {keys} keys but {value.shape[-2]} values")
    key = broadcast_argument("key", key, (*batch, key_heads, keys, sizes[0]))
    value = broadcast_argument("value", value, (*batch, key_heads, keys, sizes[1]))
    mask = None if attn_mask is None else broadcast_argument("attn_mask", attn_mask, (*batch, heads, length, keys))

    # One guard for all three keeps `prepare` from compiling every mixture of descriptors and pointers.
    suits = query.itemsize == 2 and mask is None and with_tma(host.target())
    suits = suits and all_of(tensor.data_ptr() % 16 == 0 for tensor in (query, key, value))
    way = pick_implementation(_WAYS, *(("tma", "generic") if suits else ("generic", "tma")))
    if out.numel() > 0:
        lean = way == "tma" and rules.cap is None and rules.left is None
        options = tilings(sizes, query.itemsize, length, math.prod(query.shape[:-1]), mask is not None, lean)
        schedule = "descriptors" if way == "tma" else "pointers"
        launch(query[raised], key, value, out[raised], mask, rules, host.choose("tiling", options), schedule)
    return out
