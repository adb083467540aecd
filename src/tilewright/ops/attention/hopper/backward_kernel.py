"""The backward kernel for Hopper. A piece of work is 128 keys, past which go all the tiles of queries that see one.

The programs are persistent, and load the keys of their next work during the present one.

A producer warp issues the loads. Each of two consumer warp groups owns 64 keys, works on their transposed scores, and
keeps their gradients in registers. The gradient of the queries needs the scores' gradients for all 128 keys, so the
consumers exchange those through shared memory. Each then computes half of the product, one step later so that it
need not wait for the other, and adds it to float32 sums in global memory.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from __future__ import annotations

import math
from typing import NamedTuple

from ....backends.triton_compat.gluon import (
    barrier,
    fence_async_shared,
    gdc_launch_dependents,
    gdc_wait,
    gl,
    jit,
    mbarrier,
    tma_load,
    tma_store_wait,
    waits_first,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ...core.checks import Tile
from ...core.mbarriers import make_barriers
from .pipeline import (
    ROWS,
    Ring,
    allocate_records,
    allocate_tiles,
    coordinates,
    end_basic_block,
    make_ring,
    product_layout,
    read_record,
    release,
    ring_slot,
    split_columns,
    store_tile,
    uniform,
    wait_empty,
    wait_full,
    write_record,
)

KEYS = gl.constexpr(128)  # in a piece of work
HALF = gl.constexpr(64 * 64)  # the elements of a tile's query gradients that one consumer computes
_LN_2, _NEVER = gl.constexpr(math.log(2)), gl.constexpr(2**30 + 2**29)


class BackwardConfig(NamedTuple):
    """What shapes the kernel's code. block_m * width is 2 * HALF."""

    block_m: int  # queries in a tile
    width: int  # the padded head size
    stages: int
    overlaps: bool  # whether the queries' product is issued with the others, which takes more registers, or after them


class BackwardProblem(NamedTuple):
    """The sizes of a call. Packed sequences make one batch, and each one's sizes are in `packed_tiles`."""

    key_heads: Tile
    group: Tile
    queries: Tile
    keys: Tile
    query_tiles: Tile  # in each head
    key_tiles: Tile
    batch_heads: Tile  # of keys, in all batches
    section_heads: Tile  # heads of keys whose tiles are handed out together
    counter: Tile  # from which programs take their next work
    packed_tiles: Tile


class _Work(NamedTuple):
    query_batch: Tile  # or the row at which a packed sequence ends
    key_batch: Tile
    key_head: Tile
    first_key: Tile
    queries: Tile
    keys: Tile
    shift: Tile  # the position of the first query, among the keys
    first: Tile  # tile of queries
    stop: Tile
    steps: Tile  # tiles of queries, in all the heads of the group; negative once there is no more work
    slot: Tile  # where the statistics and the sums of the group's first head begin, in tiles


_WORK_FIELDS = gl.constexpr(len(_Work._fields))


class _Shared(NamedTuple):
    key: Ring
    value: Tile  # these and the work travel in the ring of the keys
    work: Tile
    query: Ring
    grads: Tile  # of the results; these and the statistics travel in the ring of the queries
    statistics: Tile
    exchange: Ring  # a consumer arrives at `full` when it has written its half of a buffer and has left the other one


@jit
def _find_work(problem, item, options, config):
    """Heads go in sections that fit the L2 cache, and in each the first keys go first: they cost the most if causal."""
    first_head = item // (problem.section_heads * problem.key_tiles) * problem.section_heads
    heads_here = gl.minimum(problem.section_heads, problem.batch_heads - first_head)
    in_section = item - first_head * problem.key_tiles
    tile, batch_head = in_section // heads_here, first_head + in_section % heads_here
    slot = batch_head * problem.group * problem.query_tiles
    if problem.packed_tiles is not None:
        fields = problem.packed_tiles + tile * 8
        key_batch, first_key, keys = gl.load(fields), gl.load(fields + 1), gl.load(fields + 2)
        queries, query_batch = gl.load(fields + 3), gl.load(fields + 4)
        shift = keys - queries
        slot += (query_batch - queries) // config.block_m + gl.load(fields + 5)
    else:
        key_batch, first_key, keys = batch_head // problem.key_heads, tile * KEYS, problem.keys
        queries, query_batch, shift = problem.queries, key_batch, gl.to_tensor(0)
    begin, end = gl.to_tensor(0), queries
    if options.right is not None:
        begin = gl.maximum(first_key - shift - options.right, 0)
    if options.left is not None:
        end = gl.minimum(gl.maximum(first_key + KEYS - shift + options.left, 0), end)
    first, stop = begin // config.block_m, gl.cdiv(end, config.block_m)
    steps = gl.maximum(stop - first, 0) * problem.group
    key_head = batch_head % problem.key_heads
    return _Work(query_batch, key_batch, key_head, first_key, queries, keys, shift, first, stop, steps, slot)


@jit
def _advance(first, stop, head, tile):
    """Returns the head in the group and the tile of queries, of the step after this one."""
    wraps = tile + 1 == stop
    return head + wraps.to(gl.int32), gl.where(wraps, first, tile + 1)


@jit
def _send_keys(shared, key, value, work, sent):
    """Sends the work with its keys and values. If no query sees those, it takes one step, in which all is zeros."""
    stage = wait_empty(shared.key, sent)
    write_record(shared.work, stage, work)
    full, first_key = shared.key.full.index(stage), gl.where(work.steps > 0, work.first_key, work.keys)
    mbarrier.expect(full, 2 * key.block_type.nbytes)
    at = coordinates(key, work.key_batch, work.key_head, first_key, work.keys, 0)
    tma_load(key, at, full, shared.key.buffers.index(stage).reshape(key.block_shape))
    for index in gl.static_range(2):
        at = coordinates(value, work.key_batch, work.key_head, first_key + index * ROWS, work.keys, 0)
        tma_load(value, at, full, shared.value.index(2 * stage + index).reshape(value.block_shape))


@jit
def _produce(shared, query, key, value, grad_out, statistics, problem, options, config):
    """Feeds the consumers until no work is left, and then tells them so."""
    item, sent, step = gl.program_id(0), 0, 0
    while item < problem.batch_heads * problem.key_tiles:
        work = _find_work(problem, item, options, config)
        if work.first_key < work.keys:  # packed sequences leave some tiles empty
            _send_keys(shared, key, value, work, sent)
            sent += 1
            head, tile = gl.to_tensor(0), work.first
            for _ in range(gl.maximum(work.steps, 1)):
                stage = wait_empty(shared.query, step)
                full = shared.query.full.index(stage)
                mbarrier.expect(full, 2 * (query.block_type.nbytes + statistics.block_type.nbytes))
                row = gl.where(work.steps > 0, tile * config.block_m, work.queries)
                at = coordinates(query, work.query_batch, work.key_head * problem.group + head, row, work.queries, 0)
                tma_load(query, at, full, shared.query.buffers.index(stage).reshape(query.block_shape))
                tma_load(grad_out, at, full, shared.grads.index(stage).reshape(grad_out.block_shape))
                slot = gl.where(work.steps > 0, work.slot + head * problem.query_tiles + tile, -1)
                for part in gl.static_range(2):
                    buffer = shared.statistics.index(2 * stage + part)
                    tma_load(statistics, [(2 * slot + part) * config.block_m], full, buffer)
                head, tile = _advance(work.first, work.stop, head, tile)
                step += 1
        item = gl.num_programs(0) + gl.atomic_add(problem.counter, 1, sem="relaxed")
    stage = wait_empty(shared.key, sent)
    write_record(shared.work, stage, _Work(0, 0, 0, 0, 0, 0, 0, 0, 0, -1, 0))
    mbarrier.arrive(shared.key.full.index(stage))


@jit
def _read_work(shared, stage):
    it = read_record(shared.work, stage, _WORK_FIELDS)
    return _Work(it[0], it[1], it[2], it[3], it[4], it[5], it[6], it[7], it[8], it[9], it[10])


@jit
def _zero(step):
    """Returns 0, which the compiler cannot know. It would otherwise hold each product's addresses in registers."""
    return step >> 30


@jit
def _issue_transposed(own, streamed):
    """Starts the product of a consumer's keys or values with a tile of queries or of the results' gradients."""
    columns: gl.constexpr = streamed.shape[0]
    unused = gl.zeros([ROWS, columns], gl.float32, product_layout(columns))
    return warpgroup_mma(own, streamed.permute((1, 0)), unused, use_acc=False, is_async=True)


@jit
def _issue_query_gradients(shared, step, key_stage, index: gl.constexpr, config):
    """Starts this consumer's half of the query gradients of `step`. Step -1 waits for nothing, and gives junk."""
    grad_scores = shared.exchange.buffers.index(wait_full(shared.exchange, step))
    keys = shared.key.buffers.index(key_stage)
    if config.block_m == ROWS:
        keys = keys.slice(index * ROWS, ROWS, 1)
    else:
        grad_scores = grad_scores.slice(index * ROWS, ROWS, 1)
    unused = gl.zeros([ROWS, ROWS], gl.float32, product_layout(ROWS))
    return warpgroup_mma(grad_scores.permute((1, 0)), keys, unused, use_acc=False, is_async=True)


@jit
def _add_query_gradients(sums, slot, rows, half, index: gl.constexpr, config):
    """Adds in the order of the registers, so that a warp's instruction covers 512 adjacent bytes.

    A warp with none of the tile's first `rows` rows adds to its program's spare slot, which stays in the L2 cache.
    A predicate would become a branch, on which ptxas 12.8 crashes.
    """
    layout: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    flat = half.reshape([4, 2, 8, 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([HALF])
    offsets = gl.arange(0, HALF, layout)
    warp_row = (offsets & 384) // 8 + index * (config.block_m - ROWS)
    slots = gl.where(warp_row < rows, slot, -1 - gl.program_id(0))
    pointers = sums + (slots.to(gl.int64) * 2 + index) * HALF + offsets
    gl.inline_asm_elementwise(
        "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11};",
        "=r,=r,=r,=r,l,l,l,l,f,f,f,f",
        [pointers.to(gl.int64), gl.convert_layout(flat, layout, assert_trivial=True)],
        gl.int32,
        False,
        4,
    )


@jit
def _as_operand(tile, config):
    return gl.convert_layout(tile, gl.DotOperandLayout(0, product_layout(config.width), 2), assert_trivial=True)


@jit
def _consume(shared, grad_key, grad_value, sums, padding, query_tiles, options, index: gl.constexpr, config):
    block_m: gl.constexpr = config.block_m
    dtype: gl.constexpr = grad_key.dtype
    by_query: gl.constexpr = gl.SliceLayout(0, product_layout(block_m))
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(block_m)))
    received, step = 0, 0
    # Of the step before. Were the stage to start as `key_stage` itself, Triton would not see that the loop changes it.
    last_slot, last_rows, last_key_stage = 0, 0, 0
    key_stage = wait_full(shared.key, received)
    work = _read_work(shared, key_stage)
    while work.steps >= 0:
        first_key = work.first_key + index * ROWS
        diagonal = first_key - work.shift  # the query that stands at the first of these keys
        kept = first_key + rows < work.keys
        hides_keys = first_key + ROWS > work.keys
        if padding is not None:
            pointer, stride = padding
            kept = gl.load(pointer + work.key_batch.to(gl.int64) * stride + first_key + rows, kept, other=0) != 0
            hides_keys = uniform(gl.min(kept.to(gl.int32), 0)) == 0
        # The first query that sees each key.
        lowest = gl.where(kept, 0 if options.right is None else diagonal + rows - options.right, _NEVER)

        key_total = gl.zeros([ROWS, config.width], gl.float32, product_layout(config.width))
        value_total = gl.zeros([ROWS, config.width], gl.float32, product_layout(config.width))
        head, tile = gl.to_tensor(0), work.first
        for _ in range(gl.maximum(work.steps, 1)):
            stage = wait_full(shared.query, step)
            queries, grads = shared.query.buffers.index(stage), shared.grads.index(stage)
            own = key_stage + _zero(step)
            pending_scores = _issue_transposed(shared.key.buffers.index(own).slice(index * ROWS, ROWS, 0), queries)
            pending_grads = _issue_transposed(shared.value.index(2 * own + index), grads)
            scores = warpgroup_mma_wait(1, deps=[pending_scores])
            row = tile * block_m
            at_edge = hides_keys
            if options.right is not None:
                at_edge |= row < diagonal + (ROWS - 1) - options.right
            if options.left is not None:
                at_edge |= row + (block_m - 1) - options.left > diagonal
            if at_edge:
                constants, in_thread = split_columns(gl.arange(0, block_m, by_query))
                visible = constants >= lowest[:, None] - (row + in_thread)
                if options.left is not None:
                    visible = visible & (constants - options.left <= (diagonal + rows)[:, None] - (row + in_thread))
                scores = gl.where(visible, scores, -float("inf"))
            weights = gl.exp2(scores * options.log2_scale - shared.statistics.index(2 * stage).load(by_query)[None, :])
            end_basic_block(step)
            grad_weights = warpgroup_mma_wait(0, deps=[pending_grads])
            delta = shared.statistics.index(2 * stage + 1).load(by_query)
            grad_scores = (weights * (grad_weights - delta[None, :])).to(dtype)
            rounded_weights, operand = _as_operand(weights.to(dtype), config), _as_operand(grad_scores, config)
            # Nothing here branches on the step: ptxas 12.8 crashes on that while these products are in flight.
            if sums is not None and config.overlaps:
                pending_queries = _issue_query_gradients(shared, step - 1, last_key_stage, index, config)
            elif sums is not None:
                wait_full(shared.exchange, step - 1)
            pending_values = warpgroup_mma(rounded_weights, grads, value_total, is_async=True)
            pending_keys = warpgroup_mma(operand, queries, key_total, is_async=True)
            if sums is not None:
                buffer, _parity = ring_slot(shared.exchange, step)
                shared.exchange.buffers.index(buffer).slice(index * ROWS, ROWS, 0).store(grad_scores)
                fence_async_shared()
                if config.overlaps:
                    half = warpgroup_mma_wait(2, deps=[pending_queries])
                    mbarrier.arrive(shared.exchange.full.index(buffer))
                    _add_query_gradients(sums, last_slot, last_rows, half, index, config)
                    end_basic_block(step)
            key_total, value_total, _operand, _weights = warpgroup_mma_wait(
                0, deps=[pending_keys, pending_values, operand, rounded_weights]
            )
            release(shared.query, step)
            if sums is not None and not config.overlaps:
                pending_queries = _issue_query_gradients(shared, step - 1, last_key_stage, index, config)
                half = warpgroup_mma_wait(0, deps=[pending_queries])
                mbarrier.arrive(shared.exchange.full.index(buffer))
                _add_query_gradients(sums, last_slot, last_rows, half, index, config)
            if last_key_stage != key_stage:  # the work before is done only now, and its results have had time to leave
                tma_store_wait(0)
                barrier()
                mbarrier.arrive(shared.key.empty.index(last_key_stage))
            last_slot, last_key_stage = work.slot + head * query_tiles + tile, key_stage
            last_rows = gl.where(work.steps > 0, work.queries - row, 0)
            head, tile = _advance(work.first, work.stop, head, tile)
            step += 1

        work = _read_work(shared, key_stage)  # again, so that the loop holds fewer registers
        at = coordinates(grad_key, work.key_batch, work.key_head, work.first_key + index * ROWS, work.keys, 0)
        staging = shared.value.index(2 * key_stage + index)
        store_tile(grad_value, at, staging, value_total.to(dtype))
        store_tile(grad_key, at, staging, (key_total * (options.log2_scale * _LN_2)).to(dtype))
        received += 1
        key_stage = wait_full(shared.key, received)
        work = _read_work(shared, key_stage)
    if sums is not None:
        half = warpgroup_mma_wait(0, deps=[_issue_query_gradients(shared, step - 1, last_key_stage, index, config)])
        _add_query_gradients(sums, last_slot, last_rows, half, index, config)
    tma_store_wait(0)


@waits_first
@jit(do_not_specialize=["problem", "padding"])
def hopper_attention_backward(
    query, key, value, grad_out, grad_key, grad_value, statistics, sums, padding, problem, options, config
):
    """Computes the gradients of keys and values, and adds those of the queries to `sums` unless that is None.

    For each tile of queries, `statistics` has their log-sum-exp in base 2 and then their sums of grad_out * out.
    `padding` is None, or a mask of bools for each batch's keys and its stride.
    """
    stages: gl.constexpr = config.stages
    exchanged = None if sums is None else allocate_tiles(key, 2, KEYS, config.block_m)
    shared = _Shared(
        make_ring(allocate_tiles(key, 2, KEYS, config.width), 2, 2),
        allocate_tiles(value, 4, ROWS, config.width),
        allocate_records(2, _WORK_FIELDS),
        make_ring(allocate_tiles(query, stages, config.block_m, config.width), stages, 2),
        allocate_tiles(grad_out, stages, config.block_m, config.width),
        gl.allocate_shared_memory(gl.float32, [2 * stages, config.block_m], statistics.layout),
        Ring(exchanged, make_barriers(2, 2), None),
    )
    fence_async_shared()
    gdc_wait()
    gdc_launch_dependents()
    gl.warp_specialize(
        [
            (_consume, (shared, grad_key, grad_value, sums, padding, problem.query_tiles, options, 0, config)),
            (_consume, (shared, grad_key, grad_value, sums, padding, problem.query_tiles, options, 1, config)),
            (_produce, (shared, query, key, value, grad_out, statistics, problem, options, config)),
        ],
        [4, 1],
        [240, 24],
    )
