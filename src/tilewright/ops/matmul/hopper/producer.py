"""The producer of the Hopper kernel, which fills the ring's stages with the operands of each step.

The kernel may start while the one before it still runs, and must wait for that one before it reads what may be its
results. A frozen matrix, such as an exported model's weight, cannot be. Its first steps are loaded before the wait.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from __future__ import annotations

from ....backends.triton_compat.gluon import gdc_wait, gl, jit, mbarrier
from ...core.mbarriers import advance
from .block_scales import copy_scales
from .elastic import join_cluster, load_steps, ring_address, wait_until_empty
from .gather import copy_rows, expert_of, locate_rows
from .schedule import first_item, item_steps, next_item, tile_origin
from .stages import skip_stages, stage_count
from .transfers import as_matrix, load_block


@jit
def _load_step(left, rights, ring, work, place, k, stage, ONLY: gl.constexpr, spec):
    """Has TMA load one step's operands into a stage, or ONLY the "left" or the "right" one."""
    left_stages, right_stages, _, full, _ = ring
    batch, right_batch, row, column = place
    shares: gl.constexpr = spec.block_m // spec.rows
    loaded_rows: gl.constexpr = spec.block_n + (0 if spec.gathered else spec.block_m)
    arrived = full.index(stage)
    if ONLY is None or spec.frozen == ONLY:
        mbarrier.expect(arrived, loaded_rows * spec.block_k * left_stages.dtype.primitive_bitwidth // 8)
    if not spec.gathered and ONLY != "right":
        for i in gl.static_range(shares):
            into = left_stages.index(stage * shares + i)
            load_block(left, batch * work.left_batch_step, row + i * spec.rows, k, arrived, into, spec.left_transposed)
    for i in gl.static_range(0 if ONLY == "left" else len(rights)):
        into = right_stages[i].index(stage)
        load_block(rights[i], right_batch, column, k, arrived, into, spec.right_transposed)
        column += as_matrix(into, spec.right_transposed).shape[0]


@jit
def start_loads(left, rights, ring, work, ONLY: gl.constexpr, spec):
    """Loads the first steps before the partitions start, which takes half a microsecond. Returns how many.

    If a matrix is frozen, that call loads ONLY its half of each step, and the producer calls again for the other half.
    """
    count = gl.program_id(0) * 0
    if not spec.gathered and not spec.block_scaled:
        tile, first, end = item_steps(work, first_item(spec))
        batch, row, column = tile_origin(work, tile, spec)
        place = batch, batch * work.right_batch_step, row, column
        if ONLY is None:
            count = gl.minimum(end - first, gl.minimum(work.stages - 1, 6) if spec.elastic else min(spec.stages - 1, 3))
        else:
            count = gl.minimum(end - first, gl.minimum(stage_count(work, spec), spec.frozen_steps))
        base = ring_address(spec)
        if ONLY is None or spec.frozen != ONLY:
            gdc_wait()
        if spec.elastic:
            load_steps(base, work, place, first, count, 0, 0, True, ONLY, spec)
        else:
            for stage in range(count):
                _load_step(left, rights, ring, work, place, (first + stage) * spec.block_k, stage, ONLY, spec)
    return count


@jit
def produce(left, rights, ring, work, epilogue, started, spec):
    left_stages, _, scale_stages, full, empty = ring
    base = ring_address(spec)
    stage = started
    phase = 1  # a new mbarrier counts as having completed this phase, so the first round does not wait
    if spec.frozen is not None:
        start_loads(left, rights, ring, work, "left" if spec.frozen == "right" else "right", spec)
        stage, phase = skip_stages(work, 0, 1, started, spec)
    item = first_item(spec)
    join_cluster(spec)
    while item < work.items:
        tile, first, end = item_steps(work, item)
        batch, row, column = tile_origin(work, tile, spec)
        right_batch = expert_of(left.routes, row, spec) if spec.routed else batch * work.right_batch_step
        sources = locate_rows(left, work, row, spec) if spec.gathered else 0
        place = batch, right_batch, row, column
        gdc_wait()
        first += gl.where(item == first_item(spec), started, 0)
        if spec.elastic:
            load_steps(base, work, place, first, end - first, stage, phase, False, None, spec)
            stage, phase = skip_stages(work, stage, phase, end - first, spec)
        else:
            for step in range(first, end):
                k, arrived = step * spec.block_k, full.index(stage)
                mbarrier.wait(empty.index(stage), phase)
                _load_step(left, rights, ring, work, place, k, stage, None, spec)
                if spec.gathered:
                    copy_rows(left, sources, k, left_stages, stage * (spec.block_m // spec.rows), arrived, spec)
                if spec.block_scaled:
                    copy_scales(epilogue.block_scales, scale_stages, work, row, column, step, stage, arrived, spec)
                stage, phase = advance(stage, phase, stage_count(work, spec))
        item = next_item(work, item, spec)
    if spec.blocks > 1:
        # The block must not end while the other one's consumers may still arrive at its mbarriers.
        for _ in range(work.stages):
            wait_until_empty(base, stage, phase, spec)
            stage, phase = advance(stage, phase, stage_count(work, spec))
