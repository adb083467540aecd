"""The host code of Hopper's backward pass, and the small kernels that run before and after `backward_kernel.py`."""

from __future__ import annotations

import functools

from .... import language as ntl
from ....arrange.frontend.tensor import Tensor
from ....backends.triton_compat.gluon import TensorDescriptor, gl
from ....trace import host
from ....trace.layouts import all_of
from ....trace.numbers import guard, select, specialize
from ....trace.tensor import SymTensor
from ...core.checks import Tile
from ..backward import Backward, count_tiles, declare_rows, find_tile, launch_query_gradients, launch_tiles, load_rows
from ..online_softmax import MASKED
from ..options import LOG2_E, group_size
from ..padding import is_padding
from ..ragged import Sequences
from ..tiles import padded_head
from .backward_kernel import HALF, KEYS, BackwardConfig, BackwardProblem, hopper_attention_backward
from .descriptors import dense_descriptor, int32, int64, ragged_descriptor, suits_tma, typed_options
from .packed_tiles import describe_tiles
from .pipeline import ROWS

_ROWS, _KEYS, _TILE = ROWS.value, KEYS.value, 2 * HALF.value
_L2_BYTES = 2**24  # of queries, of the results' gradients and of sums, that can be expected to stay in the L2 cache


def _holds_rows(block_m: int, rows: Tile) -> Tile:
    """Marks the sums of a tile that belong to a warp with any of its first `rows` rows. The others are not used."""
    index = ntl.arange(0, _TILE)
    return index // 128 % 4 * 16 + index // (_TILE // 2) * (block_m - _ROWS) < rows


def _prepare_application(
    block_m: int, grad_out: Tile, out: Tile, lse: Tile, starts: Tile, statistics: Tile, sums: Tile, counter: Tile
) -> None:
    """Rows past the end and rows that see no key get a log-sum-exp of +inf, which makes all their weights 0."""
    slot = ntl.num_programs(0) - 1 - ntl.program_id(0)  # what is needed first will still be in the L2 cache
    in_tile = ntl.arange(0, block_m)
    batch, head, _, start, count, first = find_tile(out, starts, slot, block_m)
    rows, used = start + first + in_tile, first + in_tile < count
    found = lse.source[batch, head, rows].load(where=used)
    grads, results = load_rows(grad_out, batch, head, rows, used), load_rows(out, batch, head, rows, used)
    statistics.source[slot, in_tile] = ntl.where(used & (found != MASKED), found * LOG2_E, -MASKED)
    statistics.source[slot, block_m + in_tile] = ntl.sum(grads.to(ntl.float32) * results.to(ntl.float32), 1)
    if sums is not None:
        zeros = ntl.zeros((_TILE,), ntl.float32)
        sums.source[slot, ntl.arange(0, _TILE)].store(zeros, where=_holds_rows(block_m, count - first))
    counter.source[ntl.arange(0, 1)].store(ntl.zeros((1,), ntl.int32), where=slot == 0)


def _finish_application(block_m: int, grad_query: Tile, starts: Tile, sums: Tile, scale: Tile) -> None:
    """Takes a tile of sums out of the order of the consumers' registers, and rounds it."""
    slot = ntl.num_programs(0) - 1 - ntl.program_id(0)  # the last sums are still in the L2 cache
    batch, head, _, start, count, first = find_tile(grad_query, starts, slot, block_m)
    found = sums.source[slot, ntl.arange(0, _TILE)].load(where=_holds_rows(block_m, count - first))
    flat = (found * scale).to(grad_query.source.dtype)
    # These are the consumer, the group of 8 columns, the warp, the row in 8, the pair of columns, the upper or lower
    # 8 rows, and the column in its pair. Consumers share out the rows of a tall tile, and the columns of a wide one.
    digits = ntl.reshape(flat, (2, 8, 4, 8, 4, 2, 2))
    ordered = ntl.permute(digits, (2, 5, 3, 0, 1, 4, 6) if block_m == _ROWS else (0, 2, 5, 3, 1, 4, 6))
    rows, columns = first + ntl.arange(0, block_m)[:, None], ntl.arange(0, _TILE // block_m)[None, :]
    tile = ntl.reshape(ordered, (block_m, _TILE // block_m))
    grad_query.source[batch, head, start + rows, columns].store(tile, where=rows < count)


def _described(call: Backward) -> list[SymTensor]:
    """Returns the tensors that the kernel takes as descriptors, in its order and theirs."""
    tensors = [call.query, call.key, call.value, call.grad_out, call.grad_key, call.grad_value]
    return tensors if call.query_starts is None else [tensor[0].transpose(0, 1) for tensor in tensors]


def backward_config(call: Backward) -> BackwardConfig | None:
    """Returns the config for `launch_backward`, or None if the kernel cannot serve this call."""
    width, value_width = (padded_head(specialize(tensor.shape[3])) for tensor in (call.key, call.value))
    if not host.traits().wgmma or call.query.itemsize != 2 or width != value_width or width not in (64, 128):
        return None
    if any(option is not None for option in (call.dropout.seed, call.options.tanh_scale, call.options.scale)):
        return None
    config = BackwardConfig(_TILE // width, width, stages=2, overlaps=width == 128)
    batch, heads = call.query.shape[:2]
    conditions = [suits_tma(tensor) for tensor in _described(call)]
    conditions.append(batch * heads * count_tiles(call.query, call.query_starts, config.block_m) < 2**23)
    conditions.append(batch * heads * count_tiles(call.key, call.key_starts, _KEYS) < 2**30)
    if call.mask is not None:
        if not is_padding(call.mask):
            return None
        conditions.append((call.mask.stride(1) == 0) | (heads == 1))
    return config if guard(all_of(conditions), "the tensors suit TMA") else None


def launch_backward(call: Backward, config: BackwardConfig, deterministic: bool) -> None:
    """Fills all three gradients. If `deterministic`, the portable kernel gives the queries', with no atomic sums."""
    (batch, heads, queries, _), (_, key_heads, keys, _) = call.query.shape, call.key.shape
    block_m, group = config.block_m, group_size(heads, key_heads)
    query_tiles = count_tiles(call.query, call.query_starts, block_m)
    slots = batch * heads * query_tiles
    spare = host.multiprocessors()  # slots before the first, for what programs add to rows that do not exist
    sums = None if deterministic else host.empty((spare + slots, _TILE))[spare:]
    statistics, counter = host.empty((slots, 2 * block_m)), host.empty((1,), "int32")
    declared_starts = None if call.query_starts is None else Tensor(1, other=-1)
    declared_sums = None if sums is None else Tensor(shape=("slots", _TILE))
    launch_tiles(
        "prepare_attention_backward",
        functools.partial(_prepare_application, block_m),
        [
            *declare_rows("query", call.grad_out, call.out),
            Tensor(shape=("batch", "query_heads", "query_rows")),
            declared_starts,
            Tensor(shape=("slots", 2 * block_m)),
            declared_sums,
            Tensor(shape=(1,)),
        ],
        [call.grad_out, call.out, call.lse, call.query_starts, statistics, sums, counter],
        slots,
    )

    describe, packed_tiles, key_tiles = dense_descriptor, None, count_tiles(call.key, call.key_starts, _KEYS)
    if call.query_starts is not None and call.key_starts is not None:
        swapped = Sequences(call.key_starts, call.query_starts, None, None)  # here it is the keys that are tiled
        describe, (packed_tiles, _) = ragged_descriptor, describe_tiles(swapped, keys, queries, _KEYS)
    heights = block_m, _KEYS, _ROWS, block_m, _ROWS, _ROWS
    is_uniform = call.options.left is None and call.options.right is None
    fitting = host.max(_L2_BYTES // (queries * config.width * 8), 1)
    section_heads = select(is_uniform, 1, host.min(fitting, batch * key_heads))
    sizes = key_heads, group, queries, keys, query_tiles, key_tiles, batch * key_heads, section_heads
    flat = statistics.view(-1)
    hopper_attention_backward[(host.min(batch * key_heads * key_tiles, host.multiprocessors()),)](
        *(describe(tensor, rows, config.width) for tensor, rows in zip(_described(call), heights, strict=True)),
        TensorDescriptor(flat, [flat.shape[0]], [1], [block_m], gl.NVMMASharedLayout(0, 32, rank=1)),
        sums,
        None if call.mask is None else (call.mask.view("uint8"), int64(call.mask.stride(0))),
        BackwardProblem._make((*map(int32, sizes), counter, packed_tiles)),
        typed_options(call.options),
        BackwardConfig(*map(gl.constexpr, config)),
        num_warps=4,
        maxnreg=168,
        launch_pdl=True,
    )

    if sums is None:
        launch_query_gradients(call)
        return
    launch_tiles(
        "finish_attention_backward",
        functools.partial(_finish_application, block_m),
        [*declare_rows("query", call.grad_query), declared_starts, declared_sums, Tensor(0)],
        [call.grad_query, call.query_starts, sums, call.options.log2_scale / LOG2_E],
        slots,
    )
