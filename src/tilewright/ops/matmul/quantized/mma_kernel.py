"""The Gluon kernel that streams a quantized matrix past a few tokens, on NVIDIA's tensor cores.

The weights are the left operand of `mma.sync`, so that a tile has as few as 8 tokens. `cp.async` brings the packed
words and the tokens into a ring of stages. The warps of a program divide K as well as the rows, which gives a narrow
matrix enough warps with no second launch. A warp multiplies exact integers, and scales each step's sums in float32.

Loads return in order, so a scale that a step loaded for itself would wait behind all the stages that are in flight.
Scales and zero points are therefore loaded a whole turn of the ring ahead, and kept in tables beside it.
The first of them are prefetched before a dependent launch waits. Prefetching weights too gained nothing on an H200.

A thread's word has neighbours along K, where `mma.sync` expects pairs that lie 8 apart. The order of a sum's terms is
free, so both operands are renumbered alike and no value moves. Every `spec` is the `Spec` of `launch.py`.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from __future__ import annotations

from ....backends.prefetch import prefetch
from ....backends.triton_compat.gluon import (
    async_copy,
    async_load,
    barrier,
    constexpr_function,
    gdc_launch_dependents,
    gdc_wait,
    gl,
    jit,
    mma_v2,
    waits_first,
)
from .results import bases, coalesced, matrix_rows, store_tile
from .unpacking import load_groups, offset_pairs, shortfall, stored_offsets, unpack, zero_rows


@constexpr_function
def _swizzled(row_bytes, itemsize, run_bytes):
    """Returns the shared layout in which runs at the same place in neighbouring rows lie in different banks."""
    phases = max(min(row_bytes, 128) // run_bytes, 1)
    return gl.SwizzledSharedLayout(run_bytes // itemsize, max(128 // row_bytes, 1), phases, [1, 0])


@constexpr_function
def _fragments(rows, share, vector, warps_k, warps_n, is_left):
    """Returns the layout of an operand's stage in which a warp has `share` columns, and a thread runs of `vector`."""
    tile = 16 if is_left else 8
    registers = bases(2, 1, 1, vector) + bases(2, 0, 8, tile) + bases(2, 1, 4 * vector, share)
    registers += bases(2, 0, tile * warps_n if is_left else tile, rows)
    lanes = bases(2, 1, vector, 4 * vector) + (bases(2, 0, 1, 8) if rows > 1 else [[0, 0]] * 3)
    warps = [base if is_left else [0, 0] for base in bases(2, 0, 16, 16 * warps_n)] + bases(
        2, 1, share, share * warps_k
    )
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, share * warps_k])


@jit
def _renumbered(tile, spec):
    """Returns (warps along K, rows, depth), with the columns that a thread holds numbered as `mma.sync` has them."""
    rows: gl.constexpr = tile.shape[0]
    run: gl.constexpr = 32 // spec.bits
    pairs = tile.reshape(rows, spec.warps_k, spec.depth // (4 * run), 4, run // 2, 2)
    return pairs.permute(1, 0, 2, 4, 3, 5).reshape(spec.warps_k, rows, spec.depth)


@jit
def _ring(DTYPE: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr, RUN_BYTES: gl.constexpr, spec):
    itemsize: gl.constexpr = DTYPE.primitive_bitwidth // 8
    layout: gl.constexpr = _swizzled(COLUMNS * itemsize, itemsize, RUN_BYTES)
    return gl.allocate_shared_memory(DTYPE, [spec.stages, ROWS, COLUMNS], layout)


@jit
def _fetch(rings, starts, lengths, stage, step):
    """Starts to copy a step of each operand, whose rows begin at `starts`. What lies past `lengths` reads as zeros."""
    for i in gl.static_range(len(rings)):
        columns = gl.arange(0, rings[i].shape[2], gl.SliceLayout(0, starts[i].type.layout))[None, :]
        done = step * rings[i].shape[2]
        async_load(rings[i].index(stage), starts[i] + columns + done, columns < lengths[i] - done)


@jit
def _load_turn(scales, zeros, rows, shares, depth, first, spec):
    """Loads the scales and the zero points for each warp's share of each step of a turn."""
    found = ()
    for stage in gl.static_range(spec.stages):
        found += (
            load_groups(scales, zeros, rows, ((first + stage) * spec.warps_k + shares) * spec.depth, depth, spec),
        )
    return found


@jit
def _fill_tables(tables, turn, rows, STORED: gl.constexpr, DTYPE: gl.constexpr, spec):
    """Stores what `_load_turn` found, in the form in which a step uses it."""
    for stage in gl.static_range(spec.stages):
        tables[0].index(stage).store(turn[stage][0].to(gl.float32) * shortfall(STORED, DTYPE))
        if spec.has_zeros:
            tables[1].index(stage).store(stored_offsets(turn[stage][1], rows, STORED, DTYPE, spec))


@jit
def _left_operand(ring, tables, stage, STORED: gl.constexpr, DTYPE: gl.constexpr, MMA: gl.constexpr, spec):
    """Returns a stage's weights less their zero points."""
    share: gl.constexpr = spec.depth * spec.bits // 32
    words = ring.index(stage).load(_fragments(spec.block_n, share, 1, spec.warps_k, spec.warps_n, True))
    words = words.reshape(spec.block_n, spec.warps_k, share).permute(1, 0, 2)
    layout: gl.constexpr = gl.SliceLayout(2, words.type.layout)
    if spec.has_zeros:
        offsets = tables[1].index(stage).load(layout)
    else:
        offsets = offset_pairs(gl.full([spec.warps_k, spec.block_n], spec.middle, gl.int32, layout), STORED, DTYPE)
    weights = unpack(words, offsets[:, :, None], STORED, DTYPE, spec).permute(1, 0, 2)
    return gl.convert_layout(_renumbered(weights, spec), gl.DotOperandLayout(0, MMA, 2), True)


@jit
def _token_fragments(stage, spec):
    """Loads a stage of tokens, or a single row that stands for all of them."""
    run: gl.constexpr = 32 // spec.bits
    return stage.load(_fragments(stage.shape[0], spec.depth, run, spec.warps_k, spec.warps_n, False))


@jit
def _right_operand(rings, stage, MMA: gl.constexpr, spec):
    """Returns a stage's tokens, multiplied by the norm's gain if there is one."""
    columns: gl.constexpr = MMA.instr_shape[2] if spec.block_m == 1 else spec.block_m
    tokens = _token_fragments(rings[1].index(stage), spec)
    if len(rings) == 3:
        tokens *= _token_fragments(rings[2].index(stage), spec)
    layout: gl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    tokens = _renumbered(tokens, spec).permute(0, 2, 1)
    return gl.convert_layout(tokens, layout, True).broadcast_to(spec.warps_k, spec.depth, columns)


@waits_first
@jit(
    do_not_specialize=["count", "width"],
    do_not_specialize_on_alignment=["scales", "zeros", "out", "bias", "residual"],
)
def quantized_product(x, levels, gain, scales, zeros, out, bias, residual, eps, count, width, depth, pitches, spec):
    """`x` is (count, depth), and `out` is (count, width). `pitches` has the row strides of `x` and of `levels`."""
    dtype: gl.constexpr = x.dtype.element_ty
    warps: gl.constexpr = spec.warps_k * spec.warps_n
    block_k: gl.constexpr = spec.warps_k * spec.depth
    run: gl.constexpr = 32 // spec.bits
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [spec.warps_k, spec.warps_n, 1], [1, 16, 8])
    word_layout: gl.constexpr = coalesced(block_k // run, 4, warps)
    token_layout: gl.constexpr = coalesced(block_k, 8, warps)
    group_layout: gl.constexpr = gl.BlockedLayout([1, 1], [spec.warps_k, 32 // spec.warps_k], [1, warps], [0, 1])
    table_layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
    stored: gl.constexpr = levels.dtype.element_ty

    # Rows are whole vectors of 16 bytes. Rounding shows the compiler that.
    depth = depth // (4 * run) * (4 * run)
    word_rows = matrix_rows(gl.program_id(0), gl.arange(0, spec.block_n, gl.SliceLayout(1, word_layout)), width, spec)[
        :, None
    ]
    tokens = gl.program_id(1) * spec.block_m + gl.arange(0, spec.block_m, gl.SliceLayout(1, token_layout))[:, None]
    rings = _ring(gl.int32, spec.block_n, block_k // run, 16, spec), _ring(dtype, spec.block_m, block_k, 8 * run, spec)
    starts = (
        levels.to(gl.pointer_type(gl.int32)) + word_rows * (pitches[1] // 16 * 4),
        x + tokens.to(gl.int64) * (pitches[0] // 8 * 8),
    )
    lengths = depth // (4 * run) * 4, (tokens < count).to(gl.int32) * depth
    if gain is not None:
        rings += (_ring(dtype, 1, block_k, 8 * run, spec),)
        starts += (gain + 0 * tokens,)
        lengths += (depth,)
    rows = matrix_rows(gl.program_id(0), gl.arange(0, spec.block_n, gl.SliceLayout(0, group_layout)), width, spec)[
        None, :
    ]
    shares = gl.arange(0, spec.warps_k, gl.SliceLayout(1, group_layout))[:, None]
    tables = (gl.allocate_shared_memory(gl.float32, [spec.stages, spec.warps_k, spec.block_n], table_layout),)
    if spec.has_zeros:
        tables += (gl.allocate_shared_memory(gl.int32, [spec.stages, spec.warps_k, spec.block_n], table_layout),)

    if spec.dependent:
        prefetch(scales.pointer + rows * scales.row_stride + 0 * shares, shares == 0)
        if spec.has_zeros:
            prefetch(zeros.pointer + zero_rows(rows, spec) * zeros.row_stride + 0 * shares, shares == 0)
        gdc_wait()
        gdc_launch_dependents()
    turn = _load_turn(scales, zeros, rows, shares, depth, 0, spec)
    for step in gl.static_range(spec.stages - 1):
        _fetch(rings, starts, lengths, step, step)
        async_copy.commit_group()
    total = gl.zeros([spec.warps_k, spec.block_n, 8 if spec.block_m == 1 else spec.block_m], gl.float32, mma)
    square_layout: gl.constexpr = coalesced(block_k, spec.depth // 32, warps)
    squares, steps = gl.zeros([1, block_k], gl.float32, square_layout), gl.cdiv(depth, block_k)
    for first in range(0, steps, spec.stages):
        barrier()  # none still reads the tables
        _fill_tables(tables, turn, rows, stored, dtype, spec)
        if first + spec.stages < steps:
            turn = _load_turn(scales, zeros, rows, shares, depth, first + spec.stages, spec)
        for stage in range(gl.minimum(spec.stages, steps - first)):
            async_copy.wait_group(spec.stages - 2)
            barrier()  # this step has arrived for all threads, and none still reads the stage that is filled next
            free = gl.where(stage == 0, spec.stages, stage) - 1
            _fetch(rings, starts, lengths, free, first + stage + spec.stages - 1)
            async_copy.commit_group()
            left = _left_operand(rings[0], tables, stage, stored, dtype, mma, spec)
            sums = mma_v2(left, _right_operand(rings, stage, mma, spec), gl.zeros_like(total))
            total += sums * tables[0].index(stage).load(gl.SliceLayout(2, mma))[:, :, None]
            if gain is not None:
                values = rings[1].index(stage).load(square_layout).to(gl.float32)
                squares += values * values
    async_copy.wait_group(0)
    barrier()  # the stages are free for the sums below

    summed = gl.sum(total, 0)
    if gain is not None:
        summed *= gl.rsqrt(gl.sum(gl.sum(squares, 1), 0) / depth + eps)
    store_tile(summed, gl.program_id(0), out, bias, residual, count, width, spec)
