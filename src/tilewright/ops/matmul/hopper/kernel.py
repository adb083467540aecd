"""The Hopper kernel for matrix products, in Gluon.

There is one program on each multiprocessor, and it loops over the items of `schedule.py`. One warp, in `producer.py`,
has TMA load each step's operands into a ring of stages in shared memory. Warp groups, the consumers, multiply them with
wgmma. Each stage has two mbarriers: `full` says that its operands have arrived, and `empty` that they have been used.
The producer runs ahead into the next tile while the consumers finish this one, which they store through TMA.
If the left matrix is gathered, as `gather.py` describes, the producer is a warp group that copies its rows.
An elastic tiling has a ring of its own, in `elastic.py`, which works in the same way.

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
    tma_store_wait,
    waits_first,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ...core.mbarriers import advance, make_barriers
from .block_scales import allocate_scales, load_scales
from .elastic import (
    allocate_ring,
    finish_products,
    join_cluster,
    multiply_steps,
    ring_address,
)
from .gather import load_destinations, scatter_results, without_unused_blocks
from .partial_sums import hand_over, with_helpers_sums
from .producer import produce, start_loads
from .schedule import first_item, item_steps, next_item, part_of, tile_origin, width_at
from .stages import previous_stage, skip_stages, stage_count
from .transfers import (
    allocate_vectors,
    as_matrix,
    cut_into_chunks,
    fetch_addend,
    preload_operands,
    share_vectors,
    store_held,
    store_results,
)


@constexpr_function
def _mma_layout(width, bits, warps):
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, width, 256 // bits])


@jit
def _allocate(descriptor, COUNT: gl.constexpr):
    shape: gl.constexpr = descriptor.block_shape
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, 1, shape[1], shape[2]], descriptor.layout)


@jit
def _allocate_plain(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr):
    """Allocates blocks of 64 columns of 16 bits, which no descriptor describes."""
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, 64], gl.NVMMASharedLayout(128, 16))


@jit
def _zeros(right_stage, DTYPE: gl.constexpr, spec):
    width: gl.constexpr = right_stage.shape[3 if spec.right_transposed else 2]
    return gl.zeros([spec.rows, width], DTYPE, _mma_layout(width, right_stage.dtype.primitive_bitwidth, spec.warps))


@jit
def _wait_for_products(totals, PENDING: gl.constexpr):
    finished = warpgroup_mma_wait(PENDING, deps=totals)
    if len(totals) == 1:
        finished = (finished,)
    return finished


@jit
def _multiply_step(totals, ring, stage, SHARE: gl.constexpr, spec):
    """Adds a stage's products to the accumulators. It frees the stage, unless they are still under way on return."""
    left_stages, right_stages, scale_stages, _, empty = ring
    left = as_matrix(left_stages.index(stage * (spec.block_m // spec.rows) + SHARE), spec.left_transposed)
    updated = ()
    for i in gl.static_range(len(totals)):
        right = as_matrix(right_stages[i].index(stage), not spec.right_transposed)
        if spec.promoted:
            # The tensor cores keep few bits of a float8 sum, so only one step is summed there.
            product = warpgroup_mma(left, right, gl.zeros_like(totals[i]), use_acc=False, is_async=True)
            scales = load_scales(scale_stages, stage, SHARE, totals[i], spec) if spec.block_scaled else 1.0
            product = warpgroup_mma_wait(0, deps=(product,))
            if i == len(totals) - 1:
                mbarrier.arrive(empty.index(stage))
            updated += (totals[i] + product * scales,)
        else:
            updated += (warpgroup_mma(left, right, totals[i], is_async=True),)
    if not spec.promoted:
        updated = _wait_for_products(updated, len(totals))
    return updated


@jit
def _pass_over(work, item, stage, phase, spec):
    """Moves past an item that the other consumer takes."""
    _, first, end = item_steps(work, item)
    stage, phase = skip_stages(work, stage, phase, end - first, spec)
    return next_item(work, item, spec), stage, phase


@jit
def _consume(ring, turns, results, memory, work, epilogue, INDEX: gl.constexpr, spec):
    left_stages, right_stages, _, full, empty = ring
    outs, addend, addend_arrived, scratch = results
    buffers, vectors = memory[INDEX]
    shares: gl.constexpr = spec.block_m // spec.rows
    share: gl.constexpr = INDEX % shares
    bits: gl.constexpr = 1024 // spec.block_k if spec.elastic else left_stages.dtype.primitive_bitwidth
    layout: gl.constexpr = _mma_layout(spec.chunk, bits, spec.warps)
    base = ring_address(spec)
    stage = 0
    phase = 0
    item_phase = 0
    held = ()
    for _ in gl.static_range(spec.held):
        held += (gl.zeros([spec.rows, spec.chunk], buffers.dtype, layout),)
    held_tile = -1
    item = first_item(spec)
    if spec.ping_pong and INDEX == 1:
        item, stage, phase = _pass_over(work, item, stage, phase, spec)
    join_cluster(spec)
    gdc_wait()
    gdc_launch_dependents()
    while item < work.items:
        tile, first, end = item_steps(work, item)
        batch, row, column = tile_origin(work, tile, spec)
        row += share * spec.rows
        width = width_at(work, column, spec)
        if spec.routed:
            operands = load_destinations(outs[0], row, layout, spec)
        else:
            operands = preload_operands(epilogue, work, batch, row, column, layout, spec)
        totals = ()
        if spec.elastic:
            for _i in gl.static_range(spec.block_n // spec.chunk):
                totals += (gl.zeros([spec.rows, spec.chunk], scratch.sums.dtype.element_ty, layout),)
        else:
            for i in gl.static_range(len(right_stages)):
                totals += (_zeros(right_stages[i], scratch.sums.dtype.element_ty, spec),)
        if spec.ping_pong:
            if spec.addend is not None and first == 0:
                fetch_addend(addend, buffers, addend_arrived.index(INDEX), batch, row, column, width, spec)
            mbarrier.wait(turns.index(INDEX), item_phase ^ (1 - INDEX))

        # By these steps the last tile's results have left the buffers, so waiting for that stalls nothing.
        fetch_step = gl.where(first > 0, -1, gl.where(held_tile >= 0, gl.minimum(3, end - 1), 0))
        drain_step = gl.where(held_tile >= 0, gl.minimum(first + 3, end - 1), -1)
        fetches: gl.constexpr = spec.addend is not None and not spec.ping_pong
        if spec.elastic:
            # Its PTX takes many steps at once, and pauses for whichever of those there is.
            pause = fetch_step if fetches else drain_step + 1 if spec.held > 0 else 0
            step = first
            while step < end:
                if fetches and step == pause:
                    fetch_addend(addend, buffers, addend_arrived.index(INDEX), batch, row, column, width, spec)
                count = gl.where(step < pause, pause, end) - step
                running = gl.where(step > first, previous_stage(work, stage, spec), -1)
                totals = multiply_steps(totals, base, work, count, stage, phase, width, running, share, spec)
                stage, phase = skip_stages(work, stage, phase, count, spec)
                step += count
                if spec.held > 0 and step == pause:
                    store_held(held, outs, buffers, work, held_tile, share * spec.rows, spec)
        else:
            for step in range(first, end):
                if fetches and step == fetch_step:
                    fetch_addend(addend, buffers, addend_arrived.index(INDEX), batch, row, column, width, spec)
                mbarrier.wait(full.index(stage), phase)
                totals = _multiply_step(totals, ring, stage, share, spec)
                if not spec.promoted:
                    mbarrier.arrive(empty.index(previous_stage(work, stage, spec)), pred=step > first)
                stage, phase = advance(stage, phase, stage_count(work, spec))
                if spec.held > 0 and step == drain_step:
                    store_held(held, outs, buffers, work, held_tile, share * spec.rows, spec)
        if spec.ping_pong:
            mbarrier.arrive(turns.index(1 - INDEX))
        share_vectors(operands, vectors, spec)
        if spec.elastic and not spec.promoted:
            totals = finish_products(totals, base, previous_stage(work, stage, spec), spec)
        elif not spec.promoted:
            totals = _wait_for_products(totals, 0)
            mbarrier.arrive(empty.index(previous_stage(work, stage, spec)))

        chunks = ()
        for i in gl.static_range(len(totals)):
            chunks += cut_into_chunks(totals[i], spec.chunk, layout)
        if spec.routed:
            scatter_results(chunks, operands, outs[0], buffers, work, column, spec)
        elif first > 0:
            hand_over(chunks, scratch, part_of(work, item), width, share, spec)
        else:
            if item >= work.whole_tiles:
                chunks = with_helpers_sums(chunks, scratch, work, tile - work.whole_tiles, width, share, spec)
            if spec.addend is not None:
                mbarrier.wait(addend_arrived.index(INDEX), item_phase)
            held = store_results(chunks, operands, vectors, outs, buffers, work, epilogue, (batch, row, column), spec)
        item_phase ^= 1
        held_tile = gl.where(first > 0, -1, tile)
        item = next_item(work, item, spec)
        if spec.ping_pong:
            item, stage, phase = _pass_over(work, item, stage, phase, spec)
    if spec.held > 0 and held_tile >= 0:
        store_held(held, outs, buffers, work, held_tile, share * spec.rows, spec)
    tma_store_wait(0)


@waits_first
@jit(do_not_specialize_on_alignment=["left", "out", "epilogue"])
def wgmma_product(left, rights, out, tiles_of_out, addend, scratch, work, epilogue, spec):
    """`rights` has a descriptor of the right matrix for each accumulator, with a block of that one's width.

    `left` is a descriptor or a `Gathered`, and `out` a descriptor or a `Scattered`. An elastic tiling has one in
    `rights` for each of its boxes, and `tiles_of_out`. `ptx/` counts on the order of the descriptors.
    """
    shares: gl.constexpr = spec.block_m // spec.rows
    if spec.elastic:
        left_stages = allocate_ring(spec)
    elif spec.gathered:
        left_stages = _allocate_plain(rights[0].dtype, spec.stages * shares, spec.rows)
    else:
        left_stages = _allocate(left, spec.stages * shares)
    right_stages = ()
    for i in gl.static_range(0 if spec.elastic else len(rights)):
        right_stages += (_allocate(rights[i], spec.stages),)
    memory = ()
    for _ in gl.static_range(spec.consumers):
        if spec.routed:
            buffers = _allocate_plain(rights[0].dtype, spec.out_buffers, spec.rows)
        else:
            buffers = _allocate(out, spec.out_buffers)
        memory += ((buffers, allocate_vectors(spec)),)
    # A stage is full once TMA's bytes have come, and those of every thread that copies.
    barriers: gl.constexpr = 0 if spec.elastic else spec.stages
    full = make_barriers(barriers, 1 + 128 * spec.gathered + 32 * spec.block_scaled)
    if not spec.elastic:
        fence_async_shared()
    if spec.routed:
        gdc_wait()
        work = without_unused_blocks(work, left.routes, spec)
    started = start_loads(left, rights, (left_stages, right_stages, 0, full, 0), work, spec.frozen, spec)
    ring = left_stages, right_stages, allocate_scales(spec), full, make_barriers(barriers, shares)
    turns = make_barriers(2 * spec.ping_pong, 1)
    results = (
        (out, tiles_of_out if spec.elastic else 0),
        addend,
        make_barriers(0 if spec.addend is None else spec.consumers, 1),
        scratch,
    )
    if spec.addend is not None:
        fence_async_shared()

    gl.warp_specialize(
        [
            (_consume, (ring, turns, results, memory, work, epilogue, i, spec))
            if i < spec.consumers
            else (produce, (left, rights, ring, work, epilogue, started, spec))
            if i == spec.consumers
            else (join_cluster, (spec,))
            for i in spec.partitions
        ],
        spec.worker_warps,
        spec.worker_registers,
    )
    if spec.elastic:
        left_stages._keep_alive()
