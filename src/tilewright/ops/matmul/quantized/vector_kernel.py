"""The Gluon kernel that multiplies a matrix of 4 bits by one token, on NVIDIA's tensor cores.

Such a launch takes a few microseconds, so it is the time to start and end a program that counts. A program therefore
stays for several tiles of 16 rows, and its weights go straight to registers, a step ahead, with no barrier on the way.

In a step, each warp takes four runs of 128 along K. `mma.sync` has 8 columns for the one token, so each pair of them
gets one of the runs. The sum for run r then lands in the r-th of the four threads that share a row, which is the one
that has loaded its scale. Every `spec` is the `Spec` of `launch.py`.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment, var-annotated"

from __future__ import annotations

from ....backends.triton_compat.gluon import (
    constexpr_function,
    gdc_launch_dependents,
    gdc_wait,
    gl,
    jit,
    mma_v2,
    waits_first,
)
from ..hopper.epilogue import activate
from .results import bases, element, finished, load_addend, matrix_rows
from .unpacking import from_lane, load_groups, shortfall, stored_offsets, unpack


@constexpr_function
def _quads(warps, vector):
    """Returns the layout of (warps, rows, columns) in which four threads share a row, with `vector` columns each."""
    registers, lanes = bases(3, 2, 1, vector) + bases(3, 1, 8, 16), bases(3, 2, vector, 4 * vector) + bases(3, 1, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, bases(3, 0, 1, warps), [], [warps, 16, 4 * vector])


@constexpr_function
def _token_layout(warps):
    """Returns the layout of (quarters of runs, two columns, 32 elements) that the right operand has."""
    lanes = bases(3, 0, 1, 4) + bases(3, 1, 1, 2) + bases(3, 0, 4, 16)
    return gl.DistributedLinearLayout(bases(3, 2, 1, 32), lanes, bases(3, 0, 16, 16 * warps), [], [16 * warps, 2, 32])


@constexpr_function
def _results_layout(warps, gated):
    """Returns the layout of (rows, warps) in which a thread has all the sums for one result."""
    rows, halves = bases(2, 0, 1, 8), bases(2, 0, 8, 16)
    registers, lanes = bases(2, 1, 1, warps) + halves * gated, rows + ([[0, 0]] if gated else halves) + [[0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 0]] * (warps.bit_length() - 1), [], [16, warps])


@jit
def _indices(VECTOR: gl.constexpr, spec):
    """Returns the warp, the row and the column of each element of `_quads`."""
    layout: gl.constexpr = _quads(spec.warps_k, VECTOR)
    warps = gl.arange(0, spec.warps_k, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None][:, :, None]
    rows = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    return warps, rows, gl.arange(0, 4 * VECTOR, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]


@jit
def _load_step(matrix, tile, k, depth, width, spec):
    """Returns a step's words for each run, its scales and its stored zero points. No word past the end is read."""
    levels, pitch, scales, zeros, tiles = matrix
    warps, places, columns = _indices(4, spec)
    columns += 64 * warps
    words = levels + matrix_rows(tile, places, width, spec) * pitch + columns + k // 32 * 4
    left = gl.where(tile < tiles, depth - k, 0) // 32 * 4
    runs = ()
    for run in gl.static_range(4):
        runs += (gl.load(words + 16 * run, columns < left - 16 * run, eviction_policy="evict_first"),)
    warps, places, columns = _indices(1, spec)
    rows = matrix_rows(gl.minimum(tile, tiles - 1), places, width, spec)
    return runs, load_groups(scales, zeros, rows, k + 512 * warps + 128 * columns, depth, spec)


@jit
def _share_token(token, x, gain, eps, depth, spec):
    """Puts the token times the gain in shared memory, and returns the factor that completes its norm."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [spec.warps_k, 1], [1, 0])
    places = 32 * gl.arange(0, 16 * spec.warps_k, gl.SliceLayout(1, layout))[:, None]
    places += gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]
    loaded = ()
    for step in gl.static_range(spec.stages):
        own = places + step * 512 * spec.warps_k
        gains = 1 if gain is None else gl.load(gain + own, own < depth, 0.0)
        loaded += ((gl.load(x + own, own < depth, 0.0), gains),)
    squares = gl.zeros(places.shape, gl.float32, layout)
    for step in gl.static_range(spec.stages):
        values, gains = loaded[step]
        squares += values.to(gl.float32) * values.to(gl.float32)
        token.index(step).store(values if gain is None else values * gains)
    return 1.0 if gain is None else gl.rsqrt(gl.sum(gl.sum(squares, 1), 0) / depth + eps)


@jit
def _renumbered(runs):
    """Numbers the 32 neighbours that a thread has of each run as `mma.sync` does. Both operands are treated alike."""
    return runs.reshape(runs.shape[0], runs.shape[1], 4, 16, 2).permute(0, 1, 3, 2, 4).reshape(runs.shape)


@jit
def _multiply_step(runs, offsets, token, spec):
    """Returns the sums for (warps, rows, runs)."""
    warps: gl.constexpr = spec.warps_k
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])
    values = token.load(gl.SliceLayout(1, _token_layout(warps)))[:, None, :].broadcast_to(16 * warps, 2, 32)
    values = values.reshape(warps, 4, 4, 2, 32).permute(0, 1, 3, 2, 4).reshape(warps, 8, 128)
    right = gl.convert_layout(_renumbered(values).permute(0, 2, 1), gl.DotOperandLayout(1, mma, 2), True)
    found = gl.zeros([warps, 16, 4], gl.float32, _quads(warps, 1))
    for run in gl.static_range(4):
        own = from_lane(offsets, run)
        own = gl.join(own, own)
        own = gl.convert_layout(gl.join(own, own).reshape(warps, 16, 16), _quads(warps, 4), True)
        weights = _renumbered(unpack(runs[run], own, gl.uint8, token.dtype, spec))
        left = gl.convert_layout(weights, gl.DotOperandLayout(0, mma, 2), True)
        sums = gl.split(mma_v2(left, right, gl.zeros([warps, 16, 8], gl.float32, mma)).reshape(warps, 16, 4, 2))[0]
        found = gl.where(_indices(1, spec)[2] == run, gl.convert_layout(sums, _quads(warps, 1), True), found)
    return found


@jit
def _by_result(values, spec):
    """Returns the values for the rows that have results, and with a gate those for their partners."""
    return gl.split(values.reshape(2, 8).permute(1, 0)) if spec.gated else (values, values)


@waits_first
@jit(
    do_not_specialize=["width", "depth", "pitch"],
    do_not_specialize_on_alignment=["scales", "zeros", "out", "bias", "residual"],
)
def quantized_vector_product(x, levels, gain, scales, zeros, out, bias, residual, eps, width, depth, pitch, spec):
    """`x` has `depth` elements, in at most `spec.stages` steps. `pitch` is the row stride of `levels`."""
    dtype: gl.constexpr = x.dtype.element_ty
    outputs: gl.constexpr = 8 if spec.gated else 16
    layout: gl.constexpr = _results_layout(spec.warps_k, spec.gated)
    token_layout: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [1, 0])
    token = gl.allocate_shared_memory(dtype, [spec.stages, 16 * spec.warps_k, 32], token_layout)
    shared_sums = gl.allocate_shared_memory(gl.float32, [16, spec.warps_k], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    depth = depth // 32 * 32  # which shows the compiler that rows are whole vectors
    tiles = gl.cdiv(width, outputs)
    matrix = levels.to(gl.pointer_type(gl.int32)), pitch // 16 * 4, scales, zeros, tiles
    places = _by_result(gl.arange(0, 16, gl.SliceLayout(1, layout)), spec)[0]

    if spec.dependent:
        gdc_wait()
        gdc_launch_dependents()
    ahead = _load_step(matrix, gl.program_id(0), 0, depth, width, spec)
    factor = gl.to_tensor(shortfall(gl.uint8, dtype))
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        if tile < gl.num_programs(0):  # ahead of the loop, ptxas would wait for the token before it asked for weights
            factor *= _share_token(token, x, gain, eps, depth, spec)
        columns = tile * outputs + places
        biases = load_addend(bias, 0 * columns, columns, columns < width)
        residuals = load_addend(residual, 0 * columns, columns, columns < width)
        rows = matrix_rows(tile, _indices(1, spec)[1], width, spec)
        total = gl.zeros([spec.warps_k, 16, 4], gl.float32, _quads(spec.warps_k, 1))
        for step in range(gl.cdiv(depth, 512 * spec.warps_k)):
            runs, groups = ahead
            k = (step + 1) * 512 * spec.warps_k
            next_tile = gl.where(k < depth, tile, tile + gl.num_programs(0))
            ahead = _load_step(matrix, next_tile, gl.where(k < depth, k, 0), depth, width, spec)
            offsets = stored_offsets(groups[1], rows, gl.uint8, dtype, spec)
            if step < depth:  # always so, but without a branch here ptxas puts off the loads above
                total += _multiply_step(runs, offsets, token.index(step), spec) * groups[0].to(gl.float32)
        shared_sums.store(gl.sum(total, 2).permute(1, 0))
        sums, up = _by_result(gl.sum(shared_sums.load(layout), 1) * factor, spec)
        value = activate(sums, spec.activation) * up if spec.gated else finished(sums, biases, residuals, spec)
        gl.store(element(out, 0 * columns, columns), value, columns < width)
