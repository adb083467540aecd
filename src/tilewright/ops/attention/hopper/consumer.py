"""A consumer warp group of the Hopper kernel. It computes attention for 64 of the queries in each piece of work.

Each step issues Q·K for one tile of keys and P·V for the tile before, and then takes the softmax of the first product.
The consumers issue in turn, so that the tensor cores work for one while the others are in their softmax.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from __future__ import annotations

from ....backends.triton_compat.gluon import (
    fence_async_shared,
    gl,
    jit,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ..online_softmax import MASKED
from .pipeline import (
    ROWS,
    coordinates,
    product_layout,
    read_record,
    release,
    ring_slot,
    split_columns,
    store_tile,
    wait_full,
)
from .records import WORK_FIELDS, Work, key_tiles
from .softmax import final_log_sum_exp, normalize, start_softmax, unpack_weights, update_softmax

_MASKED = gl.constexpr(MASKED)
_TURNS = gl.constexpr(8)  # the first of the named barriers that order the consumers; Triton uses the lowest ones


@jit
def _receive(shared, count):
    """Waits for the program's work number `count` and its queries, and returns the work."""
    fields = read_record(shared.work, wait_full(shared.query, count), WORK_FIELDS)
    return Work(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6], fields[7])


@jit
def _issue_scores(queries, keys, config):
    unused = gl.zeros([ROWS, config.block_n], gl.float32, product_layout(config.block_n))
    return warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@jit
def _loaded(ring, step):
    return ring.buffers.index(wait_full(ring, step))


@jit
def _apply_mask(scores, mask):
    if mask.dtype.is_floating():
        bias = mask.to(gl.float32)
        return gl.where(bias == _MASKED, _MASKED, scores + bias)
    else:
        return gl.where(mask != 0, scores, _MASKED)


@jit
def _finish_scores(scores, shared, padding, work, step, tile, options, index: gl.constexpr, config):
    """Turns q·k into masked scores, and releases a whole mask. Only tiles at an edge pay for comparisons."""
    layout: gl.constexpr = scores.type.layout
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
def _as_operand(pairs, dtype: gl.constexpr, config):
    return gl.convert_layout(
        unpack_weights(pairs, dtype), gl.DotOperandLayout(0, product_layout(config.value_width), 2)
    )


@jit
def _store_results(shared, out, lse, work, accumulator, softmax, options, index: gl.constexpr):
    """Normalizes and stores a consumer's rows, and their log-sum-exp if it is wanted."""
    results = normalize(softmax, accumulator).to(out.dtype)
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
        rows = row + gl.arange(0, ROWS, softmax.base.type.layout)
        pointer += work.head.to(gl.int64) * head_stride
        # Packed rows have a batch stride of 1, and their `batch` is the row at which the sequence ends.
        pointer += work.batch.to(gl.int64) * batch_stride
        if len(out.block_shape) == 5:
            pointer -= work.queries
        gl.store(pointer + rows, final_log_sum_exp(softmax, options.log2_scale), rows < work.queries)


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
def _wait_for_scores(shared, step, pending, later_products: gl.constexpr):
    """Returns q·k, and releases the tile of keys unless a mask that travels with it has yet to be read."""
    products = warpgroup_mma_wait(later_products, deps=[pending])
    if shared.masks is None:
        release(shared.key, step)
    return products


@jit
def consume(shared, out, lse, padding, options, index: gl.constexpr, config):
    """Computes rows 64 * index onward of each piece of work that the producer sends."""
    received, step = 0, 0
    if index == config.consumers - 1:
        _pass_turn(index, config)
    work = _receive(shared, received)
    while work.row >= 0:
        first, stop = key_tiles(work, options, config)
        query_stage, _ = ring_slot(shared.query, received)
        queries = shared.query.buffers.index(query_stage * config.consumers + index)
        products = _wait_for_scores(shared, step, _issue_scores(queries, _loaded(shared.key, step), config), 0)
        scores = _finish_scores(products, shared, padding, work, step, first, options, index, config)
        softmax, pairs = start_softmax(scores, options.log2_scale, out.dtype)
        accumulator = gl.zeros([ROWS, config.value_width], gl.float32, product_layout(config.value_width))
        for tile in range(first + 1, stop):
            operand = _as_operand(pairs, out.dtype, config)
            keys, values = _loaded(shared.key, step + 1), _loaded(shared.value, step)
            _take_turn(index)
            pending_scores = _issue_scores(queries, keys, config)
            pending_values = warpgroup_mma(operand, values, accumulator, is_async=True)
            _pass_turn(index, config)
            products = _wait_for_scores(shared, step + 1, pending_scores, 1)
            accumulator, _operand = warpgroup_mma_wait(0, deps=[pending_values, operand])
            release(shared.value, step)
            step += 1
            scores = _finish_scores(products, shared, padding, work, step, tile, options, index, config)
            softmax, pairs, accumulator = update_softmax(softmax, scores, accumulator, options.log2_scale, out.dtype)
        operand = _as_operand(pairs, out.dtype, config)
        pending_values = warpgroup_mma(operand, _loaded(shared.value, step), accumulator, is_async=True)
        release(shared.query, received)
        received += 1
        accumulator, _operand = warpgroup_mma_wait(0, deps=[pending_values, operand])
        release(shared.value, step)
        step += 1
        _store_results(shared, out, lse, work, accumulator, softmax, options, index)
        work = _receive(shared, received)
    tma_store_wait(0)
