"""The portable backward pass of dense and of packed attention. It computes the weights again, from their log-sum-exp.

One kernel takes a tile of queries and sums their gradients over the keys, and another takes a tile of keys and sums
over the queries. No two programs add to one element, so the results repeat bit for bit.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import triton

from ... import language as ntl
from ...arrange.frontend.algebra import Symbol
from ...arrange.frontend.tensor import Tensor
from ...arrange.host.kernel import make
from ...trace import host
from ...trace.numbers import Size, specialize
from ...trace.tensor import SymTensor
from ..core.checks import Application, Operand, Tile
from ..core.tiles import TileConfig
from .dropout import Dropout, dropout_factors
from .online_softmax import MASKED, apply_mask, end_of_visible, first_visible
from .options import LOG2_E, ScoreOptions
from .padding import without_repeated_rows
from .ragged import head_columns, locate_keys, locate_queries
from .tiles import backward_configs

_PROGRAMS = Symbol("programs")
_LN_2 = 1 / LOG2_E


class Backward(NamedTuple):
    """A call of the backward pass. Tensors are (batch, heads, positions, ...), and packed ones have a batch of 1."""

    grad_out: SymTensor
    query: SymTensor
    key: SymTensor
    value: SymTensor
    out: SymTensor
    lse: SymTensor
    grad_query: SymTensor
    grad_key: SymTensor
    grad_value: SymTensor
    mask: SymTensor | None
    query_starts: SymTensor | None
    key_starts: SymTensor | None
    dropout: Dropout
    options: ScoreOptions


def count_tiles(tensor: SymTensor, starts: SymTensor | None, block: int) -> Size:
    """Returns how many tiles `find_tile` needs for each head of a tensor."""
    rows = tensor.shape[2]
    tiles: Size = triton.cdiv(rows, block) if starts is None else rows // block + starts.shape[0] - 1
    return tiles


def find_tile(tensor: Tile, starts: Tile, program: Tile, block: int) -> Tile:
    """Returns a program's batch, head and sequence, the sequence's start and length, and the tile's first row in it.

    The tile is empty if that row is past the last.
    """
    batches, heads, rows = tensor.source.shape[0], tensor.source.shape[1], tensor.source.shape[2]
    tiles = ntl.num_programs(0) // (batches * heads)
    tile, batch_head = program % tiles, program // tiles
    if starts is None:
        batch = batch_head // heads
        return batch, batch_head % heads, batch, 0, ntl.cast(rows, ntl.int32), ntl.cast(tile * block, ntl.int32)
    sequence, start, count, first = locate_queries(starts, tile, rows, block)
    return 0, batch_head, sequence, start, count, ntl.where(sequence >= 0, first, count).to(ntl.int32)


def _other_side(tensor: Tile, starts: Tile, sequence: Tile) -> Tile:
    """Returns the start and the number of a sequence's rows in `tensor`."""
    if starts is None:
        return 0, ntl.cast(tensor.source.shape[2], ntl.int32)
    return locate_keys(starts, None, sequence, tensor.source.shape[2])


def load_rows(tensor: Tile, batch: Tile, head: Tile, rows: Tile, used: Tile) -> Tile:
    """Returns whole rows of one head, with zeros for those that are not `used`."""
    return tensor.source[batch, head, rows[:, None], head_columns(tensor)].load(where=used[:, None])


def store_rows(tensor: Tile, batch: Tile, head: Tile, rows: Tile, used: Tile, values: Tile) -> None:
    tensor.source[batch, head, rows[:, None], head_columns(tensor)].store(values, where=used[:, None])


def _differentiate(
    products: Tile, grad_weights: Tile, lse: Tile, delta: Tile, visible: Tile, mask: Tile, factors: Tile, options: Tile
) -> Tile:
    """Returns a tile's weights, and the gradient of its q·k but for `_gradient_scale`. The tile may be transposed.

    `delta` is each query's sum of grad_out * out, and `mask` is None or a tile of it and whether that is a bias.
    """
    tanh_scale, scale, _, _, log2_scale = options
    capped = products if tanh_scale is None else ntl.libdevice.tanh(products * tanh_scale)
    scores = (capped if scale is None else capped * scale) * (log2_scale * _LN_2)
    masked = scores if mask is None else apply_mask(scores, *mask)
    # No weight is over 1. Without the limit, the rounding of a huge score could make one infinite.
    exponents = ntl.minimum((masked - lse) * LOG2_E, 0.0, propagate_nan=ntl.PropagateNan.ALL)
    weights = ntl.where(visible, ntl.exp2(exponents), 0.0)
    grad_scores = weights * ((grad_weights if factors is None else grad_weights * factors) - delta)
    grad_products = grad_scores if tanh_scale is None else grad_scores * (1 - capped * capped)
    return weights if factors is None else weights * factors, grad_products


def _gradient_scale(options: Tile) -> Tile:
    tanh_scale, scale, _, _, log2_scale = options
    return log2_scale * _LN_2 * (1.0 if scale is None else scale) * (1.0 if tanh_scale is None else tanh_scale)


def _load_lse(lse: Tile, batch: Tile, head: Tile, rows: Tile, used: Tile) -> Tile:
    """A query that sees no key gets +inf, which makes all its weights 0."""
    found = lse.source[batch, head, rows].load(where=used)
    return ntl.where(used & (found != MASKED), found, -MASKED)


def _load_mask(mask: Tile, batch: Tile, head: Tile, rows: Tile, columns: Tile) -> Tile:
    return mask.source[batch, head, columns] if mask.source.ndim == 3 else mask.source[batch, head, rows, columns]


def _is_visible(positions: Tile, keys: Tile, length: Tile, options: Tile) -> Tile:
    before_end = keys < end_of_visible(positions, length, options)
    return before_end if options[2] is None else before_end & (keys >= positions - options[2])


def _query_application(
    config: TileConfig,
    is_bias: bool,
    query: Tile,
    key: Tile,
    value: Tile,
    grad_out: Tile,
    out: Tile,
    grad_query: Tile,
    lse: Tile,
    deltas: Tile,
    mask: Tile,
    query_starts: Tile,
    key_starts: Tile,
    seed: Tile,
    threshold: Tile,
    kept_scale: Tile,
    *options: Tile,
) -> None:
    block_m, block_n = config.block_m, config.block_n
    program = ntl.num_programs(0) - 1 - ntl.program_id(0)  # the last queries cost the most, so they go first
    batch, head, sequence, start, count, first = find_tile(query, query_starts, program, block_m)
    if first < count:
        key_start, length = _other_side(key, key_starts, sequence)
        shift = 0 if query_starts is None else length - count
        key_head, rows = head // (query.source.shape[1] // key.source.shape[1]), first + ntl.arange(0, block_m)
        at = batch, head, start + rows, rows < count
        queries, grads, row_lse = load_rows(query, *at), load_rows(grad_out, *at), _load_lse(lse, *at)
        delta = ntl.sum(grads.to(ntl.float32) * load_rows(out, *at).to(ntl.float32), 1)
        deltas.source[batch, head, start + rows].store(delta, where=rows < count)
        total = ntl.zeros((block_m, max(query.source.shape[3], 16)), ntl.float32)
        begin = first_visible(shift + first, options) // block_n * block_n
        for first_key in range(begin, end_of_visible(shift + first + block_m - 1, length, options), block_n):
            columns = first_key + ntl.arange(0, block_n)
            keys = load_rows(key, batch, key_head, key_start + columns, columns < length)
            values = load_rows(value, batch, key_head, key_start + columns, columns < length)
            _, grad_products = _differentiate(
                ntl.dot(queries, ntl.trans(keys), input_precision="ieee"),
                ntl.dot(grads, ntl.trans(values), input_precision="ieee"),
                row_lse[:, None],
                delta[:, None],
                _is_visible(shift + rows[:, None], columns[None, :], length, options),
                None if mask is None else (_load_mask(mask, batch, head, rows[:, None], columns[None, :]), is_bias),
                None
                if seed is None
                else dropout_factors(seed, threshold, kept_scale, sequence, head, rows, first_key, block_n),
                options,
            )
            total = ntl.dot(grad_products.to(keys.dtype), keys, total, input_precision="ieee")
        store_rows(grad_query, *at, total * _gradient_scale(options))


def _key_application(
    config: TileConfig,
    is_bias: bool,
    query: Tile,
    key: Tile,
    value: Tile,
    grad_out: Tile,
    grad_key: Tile,
    grad_value: Tile,
    lse: Tile,
    deltas: Tile,
    mask: Tile,
    query_starts: Tile,
    key_starts: Tile,
    seed: Tile,
    threshold: Tile,
    kept_scale: Tile,
    *options: Tile,
) -> None:
    """Works on transposed scores, which have a row for each key."""
    block_m, block_n = config.block_m, config.block_n
    _, _, left, right, _ = options
    batch, key_head, sequence, key_start, length, first_key = find_tile(key, key_starts, ntl.program_id(0), block_n)
    if first_key < length:
        start, count = _other_side(query, query_starts, sequence)
        shift = 0 if query_starts is None else length - count
        group, columns = query.source.shape[1] // key.source.shape[1], first_key + ntl.arange(0, block_n)
        keys_at = batch, key_head, key_start + columns, columns < length
        keys, values = load_rows(key, *keys_at), load_rows(value, *keys_at)
        key_total = ntl.zeros((block_n, max(key.source.shape[3], 16)), ntl.float32)
        value_total = ntl.zeros((block_n, max(value.source.shape[3], 16)), ntl.float32)
        begin = 0 if right is None else ntl.maximum(first_key - shift - right, 0) // block_m * block_m
        end = count if left is None else ntl.minimum(first_key + block_n - shift + left, count)
        for head in range(key_head * group, (key_head + 1) * group):
            for first in range(begin, end, block_m):
                rows = first + ntl.arange(0, block_m)
                at = batch, head, start + rows, rows < count
                queries, grads = load_rows(query, *at), load_rows(grad_out, *at)
                weights, grad_products = _differentiate(
                    ntl.dot(keys, ntl.trans(queries), input_precision="ieee"),
                    ntl.dot(values, ntl.trans(grads), input_precision="ieee"),
                    _load_lse(lse, *at)[None, :],
                    deltas.source[batch, head, start + rows].load(where=rows < count)[None, :],
                    _is_visible(shift + rows[None, :], columns[:, None], length, options),
                    None if mask is None else (_load_mask(mask, batch, head, rows[None, :], columns[:, None]), is_bias),
                    None
                    if seed is None
                    else ntl.trans(
                        dropout_factors(seed, threshold, kept_scale, sequence, head, rows, first_key, block_n)
                    ),
                    options,
                )
                value_total = ntl.dot(weights.to(grads.dtype), grads, value_total, input_precision="ieee")
                key_total = ntl.dot(grad_products.to(queries.dtype), queries, key_total, input_precision="ieee")
        store_rows(grad_key, *keys_at, key_total * _gradient_scale(options))
        store_rows(grad_value, *keys_at, value_total)


def _arrangement(first: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    """Only sets the number of programs. Each finds its own rows with `find_tile`."""
    return first.flatten().tile((1,)).expand((_PROGRAMS,)), *others


def declare_rows(name: str, *tensors: SymTensor) -> list[Tensor]:
    """Declares tensors of (batch, heads, positions, head size) that differ only in the head size, a constant."""
    return [Tensor(shape=("batch", f"{name}_heads", f"{name}_rows", specialize(it.shape[3]))) for it in tensors]


def launch_tiles(
    name: str,
    application: Application,
    declared: list[Tensor | None],
    arguments: list[Operand | None],
    programs: Size,
    num_warps: int = 4,
    num_stages: int = 1,
) -> None:
    """Makes and launches a kernel whose programs find their own rows."""
    options: dict[str, Any] = {"num_warps": num_warps, "num_stages": num_stages, "schedule": "pointers"}
    kernel = make(_arrangement, application, tuple(declared), kernel_name=name, **options)
    kernel(*(argument for argument in arguments if argument is not None), programs=programs)


def _launch(call: Backward, deltas: SymTensor, of_keys: bool) -> None:
    is_bias = call.mask is not None and call.mask.is_floating_point()
    head_size = max(specialize(tensor.shape[3]) for tensor in (call.key, call.value))
    config = backward_configs(head_size, call.query.itemsize, 0 if call.mask is None else call.mask.itemsize)[of_keys]
    application: Application
    if of_keys:
        name, application, others = "key", _key_application, (call.grad_key, call.grad_value)
        tiled, tiles = call.key, count_tiles(call.key, call.key_starts, config.block_n)
    else:
        name, application, others = "query", _query_application, (call.out, call.grad_query)
        tiled, tiles = call.query, count_tiles(call.query, call.query_starts, config.block_m)
    starts, mask = (call.query_starts, call.key_starts), without_repeated_rows(call.mask)
    declared = [
        *declare_rows("query", call.query),
        *declare_rows("key", call.key, call.value),
        *declare_rows("query", call.grad_out),
        *declare_rows(name, *others),
        *(Tensor(shape=("batch", "query_heads", "query_rows")) for _ in (call.lse, deltas)),
        None if mask is None else Tensor(shape=("batch", "query_heads", *["query_rows"] * (mask.ndim - 3), "key_rows")),
        *(None if indices is None else Tensor(1, other=-1) for indices in starts),
        *call.dropout.parameters(),
        *call.options.parameters(),
    ]
    tensors = call.query, call.key, call.value, call.grad_out, *others, call.lse, deltas, mask, *starts
    launch_tiles(
        f"attention_{name}_gradients",
        functools.partial(application, config, is_bias),
        declared,
        [*tensors, *call.dropout, *call.options],
        tiled.shape[0] * tiled.shape[1] * tiles,
        config.num_warps,
        config.num_stages,
    )


def launch_query_gradients(call: Backward) -> SymTensor:
    """Fills `grad_query`, and returns each query's sum of grad_out * out."""
    deltas = host.empty(call.lse.shape)
    _launch(call, deltas, of_keys=False)
    return deltas


def launch_backward(call: Backward) -> None:
    """Fills all three gradients."""
    _launch(call, launch_query_gradients(call), of_keys=True)
