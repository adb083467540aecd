"""The Hopper kernel for matrix products, in Gluon.

There is one program on each multiprocessor, and it loops over the items of `schedule.py`. One warp, the producer, has
TMA load each step's operands into a ring of stages in shared memory. Warp groups, the consumers, multiply them with
wgmma. Each stage has two mbarriers: `full` says that its operands have arrived, and `empty` that they have been used.
The producer runs ahead into the next tile while the consumers finish this one, which they store through TMA.

Every function's `spec` is the `Spec` of `launch.py`.
"""

# Gluon has no lists, so kernels grow tuples in loops, which mypy cannot type.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment, misc"

from __future__ import annotations

from ....backends.triton_compat.gluon import (
    constexpr_function,
    fence_async_shared,
    gdc_launch_dependents,
    gdc_wait,
    gl,
    jit,
    mbarrier,
    tma_store,
    tma_store_wait,
    waits_first,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ..product import SCALE_BLOCK
from .epilogue import indices, load_operands, part_pointers
from .schedule import item_steps, tile_origin
from .transfers import as_matrix, cut_into_chunks, fetch_addend, load_block, store_held, store_results

_SCALE_BLOCK = gl.constexpr(SCALE_BLOCK)


@constexpr_function
def _mma_layout(width, bits):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // bits])


@jit
def _allocate(descriptor, COUNT: gl.constexpr):
    shape: gl.constexpr = descriptor.block_shape
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, 1, shape[1], shape[2]], descriptor.layout)


@jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@jit
def _produce(left, rights, ring, out, out_buffers, work, spec):
    left_stages, right_stages, full, empty = ring
    shares: gl.constexpr = spec.block_m // spec.rows
    stage_bytes: gl.constexpr = (spec.block_m + spec.block_n) * spec.block_k * left.dtype.primitive_bitwidth // 8
    stage = 0
    phase = 1  # a new mbarrier counts as having completed this phase, so the first round does not wait
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        tile, first, end = item_steps(work, item)
        batch, row, column = tile_origin(work, tile, spec)
        left_batch, right_batch = batch * work.left_batch_step, batch * work.right_batch_step
        for k in range(first * spec.block_k, end * spec.block_k, spec.block_k):
            mbarrier.wait(empty.index(stage), phase)
            arrived = full.index(stage)
            mbarrier.expect(arrived, stage_bytes)
            for i in gl.static_range(shares):
                buffer = left_stages.index(stage * shares + i)
                load_block(left, left_batch, row + i * spec.rows, k, arrived, buffer, spec.left_transposed)
            start = column
            for i in gl.static_range(len(rights)):
                into = right_stages[i].index(stage)
                load_block(rights[i], right_batch, start, k, arrived, into, spec.right_transposed)
                start += as_matrix(into, spec.right_transposed).shape[0]
            stage, phase = _advance(stage, phase, 1, spec)
    if work.warm > 0:
        # A store that is wholly out of bounds writes nothing, but has TMA fetch the descriptor before it is needed.
        tma_store(out, [2**30, 0, 0], out_buffers.index(0))
        tma_store_wait(0)


@jit
def _advance(stage, phase, steps, spec):
    """Moves along the ring. The phase flips with each round."""
    stage += steps
    return stage % spec.stages, phase ^ (stage // spec.stages & 1)


@jit
def _previous(stage, spec):
    # A loop cannot keep this in a variable: Triton 3.6 takes `previous = stage` for no change, and does not carry it.
    return gl.where(stage == 0, spec.stages, stage) - 1


@jit
def _zeros(right_stage, DTYPE: gl.constexpr, spec):
    width: gl.constexpr = right_stage.shape[3 if spec.right_transposed else 2]
    return gl.zeros([spec.rows, width], DTYPE, _mma_layout(width, right_stage.dtype.primitive_bitwidth))


@jit
def _wait_for_products(totals, PENDING: gl.constexpr):
    finished = warpgroup_mma_wait(PENDING, deps=totals)
    if len(totals) == 1:
        finished = (finished,)
    return finished


@jit
def _load_block_scales(block_scales, totals, work, row, column, step, spec):
    """Loads one step's scales: those of the consumer's rows, and one for the columns of each accumulator."""
    loaded = ()
    if spec.block_scaled:
        left, right = block_scales
        layout: gl.constexpr = totals[0].type.layout
        rows, _ = indices(row, 0, spec.rows, 1, layout)
        step = gl.minimum(step, work.steps - 1).to(gl.int64)
        loaded += (gl.load(left.pointer + step * left.stride_n + rows.to(gl.int64) * left.stride_m, rows < work.m),)
        for i in gl.static_range(len(totals)):
            block = gl.minimum(column + i * totals[0].shape[1], work.n - 1) // _SCALE_BLOCK
            loaded += (gl.load(right.pointer + step * right.stride_n + block.to(gl.int64) * right.stride_m),)
    return loaded


@jit
def _multiply_step(totals, left, right_stages, stage, scales, spec):
    """Adds a stage's products to the accumulators. Unless they are promoted, that is still under way on return."""
    updated = ()
    for i in gl.static_range(len(totals)):
        right = as_matrix(right_stages[i].index(stage), not spec.right_transposed)
        if spec.promoted:
            # The tensor cores keep few bits of a float8 sum, so only one step is summed there.
            product = warpgroup_mma(left, right, gl.zeros_like(totals[i]), use_acc=False, is_async=True)
            product = warpgroup_mma_wait(0, deps=(product,))
            if spec.block_scaled:
                product *= scales[0] * scales[1 + i]
            updated += (totals[i] + product,)
        else:
            updated += (warpgroup_mma(left, right, totals[i], is_async=True),)
    if not spec.promoted:
        updated = _wait_for_products(updated, len(totals))
    return updated


@jit
def _consume(ring, turns, results, buffers, work, epilogue, INDEX: gl.constexpr, spec):
    left_stages, right_stages, full, empty = ring
    out, addend, addend_arrived, parts = results
    shares: gl.constexpr = spec.block_m // spec.rows
    share: gl.constexpr = INDEX % shares
    takers: gl.constexpr = spec.consumers // shares  # of whole items, in turn
    layout: gl.constexpr = _mma_layout(spec.chunk, left_stages.dtype.primitive_bitwidth)
    programs = gl.num_programs(0)
    stage = 0
    phase = 0
    item_phase = 0
    held = ()
    for _ in gl.static_range(spec.held):
        held += (gl.zeros([spec.rows, spec.chunk], out.dtype, layout),)
    held_tile = -1
    for item in range(gl.program_id(0) + INDEX // shares * programs, work.items, takers * programs):
        tile, first, end = item_steps(work, item)
        batch, row, column = tile_origin(work, tile, spec)
        row += share * spec.rows
        rows, columns = indices(row, column, spec.rows, spec.chunk, layout)
        operands = load_operands(epilogue, work, batch, rows, columns, spec)
        totals = ()
        for i in gl.static_range(len(right_stages)):
            totals += (_zeros(right_stages[i], parts.dtype.element_ty, spec),)
        if spec.ping_pong:
            if item >= programs:  # the other consumer has the item before
                _, other_first, other_end = item_steps(work, item - programs)
                stage, phase = _advance(stage, phase, other_end - other_first, spec)
            mbarrier.wait(turns.index(INDEX), item_phase ^ (1 - INDEX))

        # By these steps the last tile's results have left the buffers, so waiting for that stalls nothing.
        fetch_step = gl.where(item < work.whole_tiles, gl.minimum(2, end - 1), -1)
        drain_step = gl.where(held_tile >= 0, gl.minimum(first + 3, end - 1), -1)
        next_scales = _load_block_scales(epilogue.block_scales, totals, work, row, column, first, spec)
        for step in range(first, end):
            scales = next_scales
            next_scales = _load_block_scales(epilogue.block_scales, totals, work, row, column, step + 1, spec)
            mbarrier.wait(full.index(stage), phase)
            left = as_matrix(left_stages.index(stage * shares + share), spec.left_transposed)
            totals = _multiply_step(totals, left, right_stages, stage, scales, spec)
            if spec.promoted:
                mbarrier.arrive(empty.index(stage))
            else:
                mbarrier.arrive(empty.index(_previous(stage, spec)), pred=step > first)
            stage, phase = _advance(stage, phase, 1, spec)
            if spec.addend is not None and step == fetch_step:
                fetch_addend(addend, buffers, addend_arrived.index(INDEX), batch, row, column, spec)
            if spec.held > 0 and step == drain_step:
                store_held(held, out, buffers, work, held_tile, share * spec.rows, spec)
        if spec.ping_pong:
            mbarrier.arrive(turns.index(1 - INDEX))
        if not spec.promoted:
            totals = _wait_for_products(totals, 0)
            mbarrier.arrive(empty.index(_previous(stage, spec)))

        chunks = ()
        for i in gl.static_range(len(totals)):
            chunks += cut_into_chunks(totals[i], spec.chunk, layout)
        if item < work.whole_tiles:
            if spec.addend is not None:
                mbarrier.wait(addend_arrived.index(INDEX), item_phase)
            held = store_results(chunks, operands, out, buffers, work, epilogue, batch, row, column, spec)
        else:
            rows, columns = indices(share * spec.rows, 0, spec.rows, spec.chunk, layout)
            pointers = part_pointers(parts, item - work.whole_tiles, rows, columns, spec)
            for i in gl.static_range(len(chunks)):
                gl.store(pointers + i * spec.chunk * (spec.block_m if spec.out_transposed else 1), chunks[i])
        item_phase ^= 1
        held_tile = gl.where(item < work.whole_tiles, tile, -1)
    if spec.held > 0 and held_tile >= 0:
        store_held(held, out, buffers, work, held_tile, share * spec.rows, spec)
    tma_store_wait(0)


@waits_first
@jit(do_not_specialize_on_alignment=["epilogue"])
def wgmma_product(left, rights, out, addend, parts, work, epilogue, spec):
    """`rights` has a descriptor of the right matrix for each accumulator, with a block of that one's width."""
    shares: gl.constexpr = spec.block_m // spec.rows
    right_stages = ()
    for i in gl.static_range(len(rights)):
        right_stages += (_allocate(rights[i], spec.stages),)
    ring = (
        _allocate(left, spec.stages * shares),
        right_stages,
        _barriers(spec.stages, 1),
        _barriers(spec.stages, shares),
    )
    turns = _barriers(2 if spec.ping_pong else 1, 1)
    results = out, addend, _barriers(1 if spec.addend is None else spec.consumers, 1), parts
    buffers = ()
    for _ in gl.static_range(spec.consumers):
        buffers += (_allocate(out, spec.out_buffers),)
    fence_async_shared()
    gdc_wait()
    gdc_launch_dependents()

    # The numbers are the warps and the registers of each partition but the first, which has the registers left over.
    if spec.consumers == 1:
        gl.warp_specialize(
            [
                (_consume, (ring, turns, results, buffers[0], work, epilogue, 0, spec)),
                (_produce, (left, rights, ring, out, buffers[0], work, spec)),
            ],
            [1],
            [40],
        )
    elif spec.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, turns, results, buffers[0], work, epilogue, 0, spec)),
                (_consume, (ring, turns, results, buffers[1], work, epilogue, 1, spec)),
                (_produce, (left, rights, ring, out, buffers[0], work, spec)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, turns, results, buffers[0], work, epilogue, 0, spec)),
                (_consume, (ring, turns, results, buffers[1], work, epilogue, 1, spec)),
                (_consume, (ring, turns, results, buffers[2], work, epilogue, 2, spec)),
                (_produce, (left, rights, ring, out, buffers[0], work, spec)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
