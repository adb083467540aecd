"""The Gluon kernel that streams a quantized matrix past a few tokens, on NVIDIA's tensor cores.

The weights are the left operand of `mma.sync`, so that a tile has as few as 8 tokens. `cp.async` brings the packed
words and the tokens into a ring of stages. The warps of a program divide K as well as the rows, which gives a narrow
matrix enough warps with no second launch. A warp multiplies exact integers, and scales each step's sums in float32.

Loads return in order, so a scale that a step loaded for itself would wait behind all the stages that are in flight.
Scales and zero points are therefore loaded a whole turn of the ring ahead, and kept in tables beside it.
The first of them are prefetched before a dependent launch waits. Prefetching weights too gained nothing on an H200.

A thread's word has neighbours along K, where `mma.sync` expects pairs that lie 8 apart. The order of a sum's terms is
free, so both operands are renumbered alike and no value moves. Every `spec` is the `Spec` of `mma_launch.py`.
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
from ..hopper.epilogue import activate
from .mma_unpacking import offset_pairs, shortfall, unpack


@constexpr_function
def _coalesced(columns, vector, warps):
    """Returns the layout in which neighbouring threads have neighbouring vectors of a row."""
    lanes = min(columns // vector, 32)
    across = min(columns // vector // lanes, warps)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps // across, across], [1, 0])


@constexpr_function
def _in_pairs(layout):
    """Returns a layout of two dimensions with a third, whose two elements a thread has."""
    return gl.BlockedLayout([1, 1, 2], [*layout.threads_per_warp, 1], [*layout.warps_per_cta, 1], [2, 1, 0])


@constexpr_function
def _swizzled(row_bytes, itemsize, run_bytes):
    """Returns the shared layout in which runs at the same place in neighbouring rows lie in different banks."""
    phases = max(min(row_bytes, 128) // run_bytes, 1)
    return gl.SwizzledSharedLayout(run_bytes // itemsize, max(128 // row_bytes, 1), phases, [1, 0])


@constexpr_function
def _fragments(rows, share, vector, warps_k, warps_n, is_left):
    """Returns the layout of an operand's stage in which a warp has `share` columns, and a thread runs of `vector`."""

    def steps(dim, start, end):
        return [[1 << bit, 0] if dim == 0 else [0, 1 << bit] for bit in range(16) if start <= 1 << bit < end]

    tile = 16 if is_left else 8
    registers = steps(1, 1, vector) + steps(0, 8, tile) + steps(1, 4 * vector, share)
    registers += steps(0, tile * warps_n if is_left else tile, rows)
    lanes = steps(1, vector, 4 * vector) + (steps(0, 1, 8) if rows > 1 else [[0, 0]] * 3)
    warps = [base if is_left else [0, 0] for base in steps(0, 16, 16 * warps_n)] + steps(1, share, share * warps_k)
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, share * warps_k])


@jit
def _renumbered(tile, spec):
    """Returns (warps along K, rows, depth), with the columns that a thread holds numbered as `mma.sync` has them."""
    rows: gl.constexpr = tile.shape[0]
    run: gl.constexpr = 32 // spec.bits
    pairs = tile.reshape(rows, spec.warps_k, spec.depth // (4 * run), 4, run // 2, 2)
    return pairs.permute(1, 0, 2, 4, 3, 5).reshape(spec.warps_k, rows, spec.depth)


@jit
def _matrix_rows(places, width, spec):
    """Returns the matrix's row for each place in the tile. Places past the end repeat the last, and are not stored."""
    outputs: gl.constexpr = spec.block_n // 2 if spec.gated else spec.block_n
    rows = gl.minimum(gl.program_id(0) * outputs + places % outputs, width - 1)
    return (rows + places // outputs * width).to(gl.int64)


@jit
def _zero_rows(rows, spec):
    return rows >> 1 if spec.bits == 4 else rows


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
def _load_groups(matrix, lines, shares, depth, first, spec):
    """Loads the element for each warp's share of each step of a turn. Past the end it is the row's last one."""
    found = ()
    for stage in gl.static_range(spec.stages):
        group = 0 * shares
        if spec.group_size > 0:
            place = gl.minimum(((first + stage) * spec.warps_k + shares) * spec.depth, depth - 1)
            group = place.to(gl.uint32) // spec.group_size
        found += (gl.load(matrix.pointer + lines * matrix.row_stride + group * matrix.column_stride),)
    return found


@jit
def _load_turn(scales, zeros, rows, shares, depth, first, spec):
    found = _load_groups(scales, rows, shares, depth, first, spec)
    if spec.has_zeros:
        found += _load_groups(zeros, _zero_rows(rows, spec), shares, depth, first, spec)
    return found


@jit
def _fill_tables(tables, turn, rows, STORED: gl.constexpr, DTYPE: gl.constexpr, spec):
    """Stores what `_load_turn` found, in the form in which a step uses it."""
    for stage in gl.static_range(spec.stages):
        tables[0].index(stage).store(turn[stage].to(gl.float32) * shortfall(STORED, DTYPE))
        if spec.has_zeros:
            zero = turn[spec.stages + stage].to(gl.int32)
            if spec.bits == 4:
                zero = zero >> (rows.to(gl.int32) & 1) * 4 & 15
            tables[1].index(stage).store(offset_pairs(zero, STORED, DTYPE))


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


@jit
def _store(total, out, bias, residual, count, width, spec):
    """Finishes and stores a program's sums, which are (rows, tokens)."""
    outputs: gl.constexpr = spec.block_n // 2 if spec.gated else spec.block_n
    layout: gl.constexpr = _coalesced(outputs, 1, spec.warps_k * spec.warps_n)
    if spec.gated:
        pairs = total.reshape(2, outputs, total.shape[1]).permute(2, 1, 0)
        value, up = gl.split(gl.convert_layout(pairs, _in_pairs(layout)))
        value = gl.convert_layout(activate(value, spec.activation) * up, layout)
    else:
        value = gl.convert_layout(total.permute(1, 0), layout)
    tokens = gl.program_id(1) * spec.block_m + gl.arange(0, total.shape[1], gl.SliceLayout(1, layout))[:, None]
    columns = gl.program_id(0) * outputs + gl.arange(0, outputs, gl.SliceLayout(0, layout))[None, :]
    inside = (tokens < gl.minimum(count, (gl.program_id(1) + 1) * spec.block_m)) & (columns < width)
    tokens, columns = tokens.to(gl.int64), columns.to(gl.int64)
    if bias is not None:
        value += gl.load(bias.pointer + columns * bias.column_stride, columns < width).to(gl.float32)
    if not spec.gated:
        value = activate(value, spec.activation)
    if residual is not None:
        places = residual.pointer + tokens * residual.row_stride + columns * residual.column_stride
        value += gl.load(places, inside).to(gl.float32)
    gl.store(out.pointer + tokens * out.row_stride + columns * out.column_stride, value, inside)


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
    word_layout: gl.constexpr = _coalesced(block_k // run, 4, warps)
    token_layout: gl.constexpr = _coalesced(block_k, 8, warps)
    group_layout: gl.constexpr = gl.BlockedLayout([1, 1], [spec.warps_k, 32 // spec.warps_k], [1, warps], [0, 1])
    table_layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
    stored: gl.constexpr = levels.dtype.element_ty

    # Rows are whole vectors of 16 bytes. Rounding shows the compiler that.
    depth = depth // (4 * run) * (4 * run)
    word_rows = _matrix_rows(gl.arange(0, spec.block_n, gl.SliceLayout(1, word_layout)), width, spec)[:, None]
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
    rows = _matrix_rows(gl.arange(0, spec.block_n, gl.SliceLayout(0, group_layout)), width, spec)[None, :]
    shares = gl.arange(0, spec.warps_k, gl.SliceLayout(1, group_layout))[:, None]
    tables = (gl.allocate_shared_memory(gl.float32, [spec.stages, spec.warps_k, spec.block_n], table_layout),)
    if spec.has_zeros:
        tables += (gl.allocate_shared_memory(gl.int32, [spec.stages, spec.warps_k, spec.block_n], table_layout),)

    if spec.dependent:
        prefetch(scales.pointer + rows * scales.row_stride + 0 * shares, shares == 0)
        if spec.has_zeros:
            prefetch(zeros.pointer + _zero_rows(rows, spec) * zeros.row_stride + 0 * shares, shares == 0)
        gdc_wait()
        gdc_launch_dependents()
    turn = _load_turn(scales, zeros, rows, shares, depth, 0, spec)
    for step in gl.static_range(spec.stages - 1):
        _fetch(rings, starts, lengths, step, step)
        async_copy.commit_group()
    total = gl.zeros([spec.warps_k, spec.block_n, 8 if spec.block_m == 1 else spec.block_m], gl.float32, mma)
    square_layout: gl.constexpr = _coalesced(block_k, spec.depth // 32, warps)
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
    _store(summed, out, bias, residual, count, width, spec)
