"""The Gluon kernel that streams a large matrix of 4 bits past tens of tokens, on Hopper.

One warp has TMA load steps of 128 along K into a ring, as in `hopper/kernel.py`. Two warp groups unpack their tiles of
64 rows into registers, as the left operand of wgmma. That reads the tokens from shared memory itself, where with
`mma.sync` every warp would load them all. So the order of K is fixed, and a thread takes one byte of every word.

The four threads that share a row load the scales of four steps, a turn ahead, and then pass them round.
Every `spec` is the `Spec` of `launch.py`.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from __future__ import annotations

from ....backends.triton_compat.gluon import (
    constexpr_function,
    fence_async_shared,
    gdc_launch_dependents,
    gdc_wait,
    gl,
    jit,
    mbarrier,
    tma_load,
    waits_first,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from ...core.mbarriers import advance, make_barriers
from .results import bases, matrix_rows, store_tile
from .unpacking import from_lane, load_groups, shortfall, stored_offsets, unpack_byte


@constexpr_function
def _bytes_layout():
    """Returns the layout of a step's (rows, words, bytes) in which a thread has the pairs that wgmma wants of it."""
    registers, lanes = bases(3, 1, 1, 16) + bases(3, 0, 8, 16), bases(3, 2, 1, 4) + bases(3, 0, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, bases(3, 0, 16, 64), [], [64, 16, 4])


@jit
def _produce(x, levels, ring, width, depth, spec):
    words, tokens, full, empty = ring
    tiles: gl.constexpr = 2 * spec.tiles
    rows: gl.constexpr = levels.block_shape[0]
    stage = 0
    phase = 1  # a new mbarrier counts as having completed this phase
    gdc_wait()
    gdc_launch_dependents()
    for k in range(0, depth, 128):
        mbarrier.wait(empty.index(stage), phase)
        mbarrier.expect(full.index(stage), tiles * 64 * 64 + spec.block_m * 256)
        for i in gl.static_range(tiles):
            for half in gl.static_range(64 // rows):  # the gate's, and then up's
                into = words.index(stage * tiles + i).slice(half * rows, rows)
                tma_load(
                    levels, [(gl.program_id(0) * tiles + i) * rows + half * width, k // 8], full.index(stage), into
                )
        tma_load(x, [gl.program_id(1) * spec.block_m, k], full.index(stage), tokens.index(stage))
        stage, phase = advance(stage, phase, spec.stages)


@jit
def _load_turn(scales, zeros, rows, first, depth, spec):
    places = first + 128 * gl.arange(0, 4, gl.SliceLayout(0, rows[0].type.layout))[None, :]
    found = ()
    for i in gl.static_range(spec.tiles):
        found += (load_groups(scales, zeros, rows[i], places, depth, spec),)
    return found


@jit
def _multiply_step(totals, ring, stage, factors, offsets, lane, INDEX: gl.constexpr, spec):
    """Adds a stage's scaled products to the totals, and frees the stage."""
    words, tokens, _, empty = ring
    mma: gl.constexpr = totals[0].type.layout
    byte = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, _bytes_layout())))[None, :][:, None, :]
    sums = ()
    for i in gl.static_range(spec.tiles):
        own = words.index((2 * stage + INDEX) * spec.tiles + i).load(gl.SliceLayout(2, _bytes_layout()))
        weights = unpack_byte(own[:, :, None], byte, from_lane(offsets[i], lane)[:, None, :], tokens.dtype)
        left = gl.convert_layout(weights.reshape(64, 128), gl.DotOperandLayout(0, mma, 2), True)
        right = tokens.index(stage).permute((1, 0))
        sums += (warpgroup_mma(left, right, gl.zeros_like(totals[i]), use_acc=False, is_async=True),)
    updated = ()
    for i in gl.static_range(spec.tiles):
        scale = from_lane(factors[i], lane)[:, None, :].broadcast_to(64, spec.block_m // 8, 4)
        scale = gl.convert_layout(gl.join(scale, scale).reshape(64, spec.block_m), mma, True)
        product = warpgroup_mma_wait(spec.tiles - 1 - i, deps=(sums[i],))
        if i == spec.tiles - 1:
            mbarrier.arrive(empty.index(stage))
        updated += (totals[i] + product * scale,)
    return updated


@jit
def _consume(ring, tensors, count, width, depth, INDEX: gl.constexpr, spec):
    _, tokens, full, _ = ring
    scales, zeros, out, bias, residual = tensors
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, spec.block_m, 16])
    places = gl.arange(0, 64, gl.SliceLayout(1, gl.SliceLayout(1, _bytes_layout())))[:, None]
    tile = (2 * gl.program_id(0) + INDEX) * spec.tiles
    rows = ()
    totals = ()
    for i in gl.static_range(spec.tiles):
        rows += (matrix_rows(tile + i, places, width, spec),)
        totals += (gl.zeros([64, spec.block_m], gl.float32, mma),)
    stage = 0
    phase = 0
    gdc_wait()
    turn = _load_turn(scales, zeros, rows, 0, depth, spec)
    for first in range(0, depth, 512):
        factors = ()
        offsets = ()
        for i in gl.static_range(spec.tiles):
            factors += (turn[i][0].to(gl.float32) * shortfall(gl.uint8, tokens.dtype),)
            offsets += (stored_offsets(turn[i][1], rows[i], gl.uint8, tokens.dtype, spec),)
        turn = _load_turn(scales, zeros, rows, first + 512, depth, spec)
        for lane in range(gl.minimum(4, gl.cdiv(depth - first, 128))):
            mbarrier.wait(full.index(stage), phase)
            totals = _multiply_step(totals, ring, stage, factors, offsets, lane, INDEX, spec)
            stage, phase = advance(stage, phase, spec.stages)
    for i in gl.static_range(spec.tiles):
        store_tile(totals[i], tile + i, out, bias, residual, count, width, spec)


@waits_first
@jit(do_not_specialize=["count", "width", "depth"], do_not_specialize_on_alignment=["tensors"])
def quantized_wgmma_product(x, levels, tensors, count, width, depth, REGISTERS: gl.constexpr, spec):
    """`x` and `levels` are descriptors. `tensors` are the scales, the zeros, the result, the bias and the residual."""
    words = gl.allocate_shared_memory(gl.int32, [spec.stages * 2 * spec.tiles, 64, 16], levels.layout)
    tokens = gl.allocate_shared_memory(x.dtype, [spec.stages, spec.block_m, 128], x.layout)
    ring = words, tokens, make_barriers(spec.stages, 1), make_barriers(spec.stages, 2)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (ring, tensors, count, width, depth, 0, spec)),
            (_consume, (ring, tensors, count, width, depth, 1, spec)),
            (_produce, (x, levels, ring, width, depth, spec)),
        ],
        [4, 1],
        [REGISTERS, 24],
    )
