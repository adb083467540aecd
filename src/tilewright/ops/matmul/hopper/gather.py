"""The left matrices that TMA cannot load, because their rows lie all over a tensor. The producer copies them itself.

In a convolution, a row is the window of the input under one pixel of the result: the channels of each tap in turn. In a
mixture of experts, it is the token that was routed to that place, and the results are scattered by the same routes.
Rows are copied in vectors of 8 elements of 16 bits, and the pitches here count those vectors.
"""

# Gluon has no lists, so kernels grow tuples in loops, which mypy cannot type.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from __future__ import annotations

from typing import NamedTuple

from ....backends.triton_compat.gluon import async_copy, async_load, constexpr_function, gl, jit
from ....trace.launches import Typed
from ....trace.tensor import SymTensor
from .schedule import Work, quotient

VECTOR = 8
MOST_TAPS = 31  # each has a bit that says whether it lies inside the input
_VECTOR, _MOST_TAPS = gl.constexpr(VECTOR), gl.constexpr(MOST_TAPS)


class Axis(NamedTuple):
    """One spatial dimension of a convolution."""

    length: Typed  # of the input
    count: Typed  # of the windows
    pitch: Typed
    stride: Typed
    dilation: Typed
    padding: Typed
    size: gl.constexpr  # of the window
    span: gl.constexpr  # the taps in one step along it


class Routes(NamedTuple):
    """The arguments of `grouped_matmul` that say where each row comes from. A block of rows is a tile high."""

    positions: SymTensor  # token * top_k + choice, for each row
    experts: SymTensor  # for each block
    used: SymTensor  # the rows that count
    rows: Typed  # the length of `positions`
    position_count: Typed
    expert_count: Typed
    top_k: Typed


class Gathered(NamedTuple):
    """The left matrix of a convolution, which has `axes`, or that of a mixture of experts, which has `routes`."""

    pointer: SymTensor
    pitch: Typed  # between images or tokens
    depth: Typed  # the vectors in one tap
    axes: tuple[Axis, ...]  # the last dimension first
    routes: Routes | None


class Scattered(NamedTuple):
    """The results of a mixture of experts, with a row for each position."""

    pointer: SymTensor
    pitch: Typed
    factors: SymTensor | None  # for each position
    routes: Routes


@constexpr_function
def _by_vectors(warps):
    return gl.BlockedLayout([1, VECTOR], [4, 8], [warps, 1], [1, 0])


@jit
def _vectors_at(pointer, offsets):
    """Returns the pointers of a block, given the offset of the vector that each element lies in."""
    within = gl.arange(0, offsets.shape[1], gl.SliceLayout(0, offsets.type.layout)) % _VECTOR
    pointers = pointer + offsets.to(gl.int64) * _VECTOR + within[None, :]
    return gl.max_contiguous(gl.multiple_of(pointers, [16, 16]), [1, _VECTOR])


@jit
def without_unused_blocks(work, routes, spec):
    """Returns the work less the blocks past `routes.used`, which only the device knows."""
    used = gl.minimum(gl.maximum(gl.load(routes.used), 0), routes.rows).to(gl.int32)
    tiles_m = (used + spec.block_m - 1) // spec.block_m
    tiles = tiles_m * work.tiles_n
    sizes = work.m, work.n, tiles_m, work.tiles_n, work.steps
    split = tiles, work.split_tiles, work.helpers, work.part_steps, work.helping, tiles
    ring = work.width, work.stages, work.stage_bytes, work.left_policy, work.right_policy
    return Work(*sizes, *split, work.left_batch_step, work.right_batch_step, work.band, *ring)


@jit
def expert_of(routes, row, spec):
    """Returns the expert of a row's block, or `expert_count` if it has none. TMA reads that one's weights as zeros."""
    expert = gl.load(routes.experts + row // spec.block_m)
    return gl.where((expert >= 0) & (expert < routes.expert_count), expert, routes.expert_count).to(gl.int32)


@jit
def _positions(routes, rows):
    """Returns the position of each row, or -1 for padding."""
    positions = gl.load(routes.positions + rows, rows < routes.rows, -1)
    return gl.where((positions >= 0) & (positions < routes.position_count), positions, -1).to(gl.int32)


@jit
def _locate_along(axis, pixels, offsets, inner_taps):
    """Takes one dimension off the numbers of the pixels, and adds it to their offsets and to the bits of their taps."""
    start = pixels % axis.count * axis.stride - axis.padding
    taps = gl.zeros_like(pixels)
    for tap in gl.static_range(axis.size):
        at = start + tap * axis.dilation
        taps |= gl.where((at >= 0) & (at < axis.length), inner_taps << (tap * axis.span), 0)
    return pixels // axis.count, offsets + start * axis.pitch, taps


@jit
def _shift_along(axis, tap):
    return tap // axis.span % axis.size * (axis.dilation * axis.pitch)


@jit
def locate_rows(left, work, row, spec):
    """Returns, for each consumer's share of a tile, where each row starts and a bit for each tap that exists."""
    by_rows: gl.constexpr = gl.SliceLayout(1, _by_vectors(4))
    sources = ()
    for share in gl.static_range(spec.block_m // spec.rows):
        # Each thread works out one row, and then gets those that it copies.
        rows = row + share * spec.rows + gl.arange(0, spec.rows, gl.BlockedLayout([1], [32], [4], [0]))
        offsets = gl.zeros_like(rows)
        if spec.routed:
            positions = _positions(left.routes, rows)
            has_expert = expert_of(left.routes, row, spec) < left.routes.expert_count
            taps = ((positions >= 0) & has_expert).to(gl.int32)
            rows = positions // left.routes.top_k
        else:
            taps = (rows < work.m).to(gl.int32)
            for i in gl.static_range(len(left.axes)):
                rows, offsets, taps = _locate_along(left.axes[i], rows, offsets, taps)
        offsets += rows * left.pitch
        sources += ((gl.convert_layout(offsets, by_rows), gl.convert_layout(taps, by_rows)),)
    return sources


@jit
def copy_rows(left, sources, k, buffers, first_buffer, arrived, spec):
    """Starts to copy one step of the rows that `locate_rows` has found. Taps that do not exist give zeros."""
    vectors = (k + gl.arange(0, spec.block_k, gl.SliceLayout(0, _by_vectors(4)))) // _VECTOR
    tap = quotient(vectors, left.depth)
    shift = vectors - tap * left.depth
    for i in gl.static_range(len(left.axes)):
        shift += _shift_along(left.axes[i], tap)
    bit = 1 << gl.minimum(tap, _MOST_TAPS)
    for share in gl.static_range(len(sources)):
        offsets, taps = sources[share]
        exists = gl.max_constancy(taps[:, None] & bit[None, :] != 0, [1, _VECTOR])
        pointers = _vectors_at(left.pointer, offsets[:, None] + shift[None, :])
        async_load(buffers.index(first_buffer + share), pointers, exists)
    async_copy.mbarrier_arrive(arrived, increment_count=False)


@jit
def load_destinations(out, row, LAYOUT: gl.constexpr, spec):
    """Returns the positions of a consumer's rows, and their factors."""
    positions = _positions(out.routes, row + gl.arange(0, spec.rows, gl.SliceLayout(1, _by_vectors(spec.warps))))
    factors = 0
    if out.factors is not None:
        own = _positions(out.routes, row + gl.arange(0, spec.rows, gl.SliceLayout(1, LAYOUT)))
        factors = gl.load(out.factors + own, own >= 0)
    return positions, factors


@jit
def scatter_results(chunks, destinations, out, buffers, work, column, spec):
    """Stores each row of a tile at its position. Shared memory turns the accumulators' layout into vectors."""
    positions, factors = destinations
    layout: gl.constexpr = _by_vectors(spec.warps)
    columns = column + gl.arange(0, spec.chunk, gl.SliceLayout(0, layout))
    for i in gl.static_range(len(chunks)):
        results = chunks[i] if out.factors is None else chunks[i] * factors.to(gl.float32)[:, None]
        buffer = buffers.index(i % spec.out_buffers)
        buffer.store(results.to(buffers.dtype))
        offsets = positions[:, None] * out.pitch + (columns // _VECTOR)[None, :]
        inside = gl.max_constancy((positions >= 0)[:, None] & (columns < work.n)[None, :], [1, _VECTOR])
        gl.store(_vectors_at(out.pointer, offsets), buffer.load(layout), inside)
        columns += spec.chunk
