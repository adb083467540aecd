"""A consumer warp group of the Hopper kernel. It computes attention for 64 of the queries in each piece of work.

The tensor cores run asynchronously. Each step issues Q·K for one tile of keys and P·V for the tile before, and takes
the softmax of the first product while the second still runs.
"""

# Gluon has no lists, so kernels grow tuples in loops, which mypy cannot type.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment, misc"

from __future__ import annotations

from ....backends.triton_compat.gluon import (
    fence_async_shared,
    gl,
    jit,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from .. import online_softmax
from ..online_softmax import log_sum_exp, softmax_weights
from .pipeline import (
    ROWS,
    coordinates,
    end_basic_block,
    product_layout,
    release,
    ring_slot,
    split_columns,
    store_tile,
    uniform,
    wait_full,
)
from .records import WORK_FIELDS, Work, key_tiles

_MASKED, _LOWEST = gl.constexpr(online_softmax.MASKED), gl.constexpr(online_softmax.LOWEST)
_TURNS = gl.constexpr(8)  # the first of the named barriers that order the consumers; Triton uses the lowest ones


@jit
def _field(shared, stage, field: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    return uniform(gl.max(shared.work.index(stage * WORK_FIELDS + field).load(layout), 0))


@jit
def _receive(shared, count):
    """Waits for the program's work number `count` and its queries, and returns the work."""
    stage = wait_full(shared.query, count)
    fields = ()
    for field in gl.static_range(WORK_FIELDS):
        fields = fields + (_field(shared, stage, field),)  # noqa: RUF005
    return Work(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6], fields[7])


@jit
def _issue_scores(shared, received, step, index: gl.constexpr, config):
    query_stage, _ = ring_slot(shared.query, received)
    queries = shared.query.buffers.index(query_stage * config.consumers + index)
    keys = shared.key.buffers.index(wait_full(shared.key, step))
    unused = gl.zeros([ROWS, config.block_n], gl.float32, product_layout(config.block_n))
    return warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@jit
def _issue_values(shared, step, weights, accumulator):
    values = shared.value.buffers.index(wait_full(shared.value, step))
    return warpgroup_mma(weights, values, accumulator, is_async=True)


@jit
def _apply_mask(scores, mask):
    if mask.dtype.is_floating():
        bias = mask.to(gl.float32)
        return gl.where(bias == _MASKED, _MASKED, scores + bias)
    else:
        return gl.where(mask != 0, scores, _MASKED)


@jit
def _finish_scores(scores, shared, padding, work, step, tile, options, index: gl.constexpr, config):
    """Turns q·k into masked scores, and releases the tile of keys. Only tiles at an edge pay for comparisons."""
    layout: gl.constexpr = scores.type.layout
    if shared.masks is None:
        release(shared.key, step)
    if options.tanh_scale is not None:
        arguments = scores * options.tanh_scale
        scores = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [arguments], gl.float32, True, 1)
    if options.scale is not None:
        scores = scores * options.scale
    if shared.masks is not None:
        stage, _ = ring_slot(shared.key, step)
        scores = _apply_mask(scores, shared.masks.index(stage * config.consumers + index).load(layout))
        fence_async_shared()
        release(shared.key, step)

    first_key, position = tile * config.block_n, work.position + index * ROWS
    last_key = first_key + config.block_n - 1
    columns = gl.arange(0, config.block_n, gl.SliceLayout(0, layout))
    if padding is not None:  # noqa: SIM102
        if (first_key < work.key_start) | (gl.minimum(last_key, work.key_end - 1) >= work.plain_end):
            pointer, strides = padding
            pointer += work.batch.to(gl.int64) * strides[0] + work.head.to(gl.int64) * strides[1] + first_key
            scores = _apply_mask(scores, gl.load(pointer + columns, columns < work.key_end - first_key)[None, :])

    at_edge = last_key >= work.key_end
    if options.right is not None:
        at_edge |= last_key > position + options.right
    if options.left is not None:
        at_edge |= first_key < position + (ROWS - 1) - options.left
    if at_edge:
        constants, in_thread = split_columns(columns)
        origin = first_key + in_thread
        positions = position + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        if options.right is None:
            visible = constants < work.key_end - origin
        else:
            visible = constants < gl.minimum(positions + options.right + 1, work.key_end) - origin
        if options.left is not None:
            visible = visible & (constants >= positions - options.left - origin)
        scores = gl.where(visible, scores, _MASKED)
    return scores


@jit
def _thread_sums(weights):
    """Returns four partial sums for each row, one in each thread that holds part of it. That takes no shuffle."""
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 1), 2)


@jit
def _scale_rows(tile, factors):
    return tile * gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@jit
def _pack(weights, dtype: gl.constexpr):
    """Rounds the weights to `dtype`, and returns each pair of them in the first of two int32s.

    LLVM would carry 16-bit values around the loop one to a register, and spend an instruction on joining each pair.
    """
    convert: gl.constexpr = "cvt.rn.bf16x2.f32" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32"
    return gl.inline_asm_elementwise(
        convert + " $0, $3, $2; mov.b32 $1, 0;", "=r,=r,f,f", [weights], gl.int32, False, 2
    )


@jit
def _as_operand(pairs, dtype: gl.constexpr, config):
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], dtype.value, True, 2)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, product_layout(config.value_width), 2))


@jit
def _store_results(shared, out, lse, work, accumulator, row_max, sums, options, index: gl.constexpr):
    """Normalizes and stores a consumer's rows, and their log-sum-exp if it is wanted."""
    row_sum = gl.convert_layout(gl.sum(sums, 1), row_max.type.layout, assert_trivial=True)
    results = _scale_rows(accumulator, 1 / gl.where(row_sum == 0, 1.0, row_sum)).to(out.dtype)
    buffer, row = shared.results.index(index), work.row + index * ROWS
    width: gl.constexpr = buffer.shape[1]
    if results.shape[1] == width:
        store_tile(out, coordinates(out, work.batch, work.head, row, work.queries, 0), buffer, results)
    else:  # shared memory has room for only half of the widest heads
        left, right = gl.split(results.reshape([ROWS, 2, width]).permute([0, 2, 1]))
        store_tile(out, coordinates(out, work.batch, work.head, row, work.queries, 0), buffer, left)
        store_tile(out, coordinates(out, work.batch, work.head, row, work.queries, width), buffer, right)
    if lse is not None:
        pointer, batch_stride, head_stride = lse
        rows = row + gl.arange(0, ROWS, row_max.type.layout)
        pointer += work.head.to(gl.int64) * head_stride
        # Packed rows have a batch stride of 1, and their `batch` is the row at which the sequence ends.
        pointer += work.batch.to(gl.int64) * batch_stride
        if len(out.block_shape) == 5:
            pointer -= work.queries
        gl.store(pointer + rows, log_sum_exp(row_max, row_sum, options.log2_scale), rows < work.queries)


@jit
def _take_turn(index: gl.constexpr):
    """Waits until the consumer before has issued its products, so that its softmax runs beside this one's."""
    gl.inline_asm_elementwise(
        "bar.sync $1, 256; mov.b32 $0, 0;", "=r,r", [gl.to_tensor(_TURNS + index)], gl.int32, False, 1
    )


@jit
def _pass_turn(index: gl.constexpr, config):
    after = gl.to_tensor(_TURNS + (index + 1) % config.consumers)
    gl.inline_asm_elementwise("bar.arrive $1, 256; mov.b32 $0, 0;", "=r,r", [after], gl.int32, False, 1)


@jit
def consume(shared, out, lse, padding, options, index: gl.constexpr, config):
    """Computes rows 64 * index onward of each piece of work that the producer sends."""
    received, step = 0, 0
    if config.takes_turns and index == config.consumers - 1:
        _pass_turn(index, config)
    work = _receive(shared, received)
    while work.row >= 0:
        first, stop = key_tiles(work, options, config)
        products = warpgroup_mma_wait(0, deps=[_issue_scores(shared, received, step, index, config)])
        scores = _finish_scores(products, shared, padding, work, step, first, options, index, config)
        row_max = gl.maximum(gl.max(scores, 1), _LOWEST)
        weights = softmax_weights(scores, row_max, options.log2_scale, False)
        sums, pairs = _thread_sums(weights), _pack(weights, out.dtype)
        accumulator = gl.zeros([ROWS, config.value_width], gl.float32, product_layout(config.value_width))
        for tile in range(first + 1, stop):
            operand = _as_operand(pairs, out.dtype, config)
            if config.takes_turns:
                _take_turn(index)
            pending_scores = _issue_scores(shared, received, step + 1, index, config)
            pending_values = _issue_values(shared, step, operand, accumulator)
            if config.takes_turns:
                _pass_turn(index, config)
            scores = warpgroup_mma_wait(1, deps=[pending_scores])
            scores = _finish_scores(scores, shared, padding, work, step + 1, tile, options, index, config)
            new_max = gl.maximum(row_max, gl.max(scores, 1))
            weights = softmax_weights(scores, new_max, options.log2_scale, False)
            rescale = gl.exp2((row_max - new_max) * options.log2_scale)
            sums, row_max = _scale_rows(sums, rescale) + _thread_sums(weights), new_max
            if config.waits_late:
                end_basic_block(tile)
            accumulator, _operand = warpgroup_mma_wait(0, deps=[pending_values, operand])
            release(shared.value, step)
            pairs, accumulator = _pack(weights, out.dtype), _scale_rows(accumulator, rescale)
            step += 1
        operand = _as_operand(pairs, out.dtype, config)
        pending_values = _issue_values(shared, step, operand, accumulator)
        release(shared.query, received)
        received += 1
        accumulator, _operand = warpgroup_mma_wait(0, deps=[pending_values, operand])
        release(shared.value, step)
        step += 1
        _store_results(shared, out, lse, work, accumulator, row_max, sums, options, index)
        work = _receive(shared, received)
    tma_store_wait(0)
