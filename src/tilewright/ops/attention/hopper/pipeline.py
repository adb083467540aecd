"""The pieces of Gluon that the forward and the backward kernel share: rings of buffers, layouts and TMA stores."""

# Gluon has no lists, so kernels grow tuples in loops, which mypy cannot type.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from __future__ import annotations

from typing import NamedTuple

from ....backends.triton_compat.gluon import (
    barrier,
    constexpr_function,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_store,
    tma_store_wait,
)
from ...core.checks import Tile
from ...core.mbarriers import make_barriers

ROWS = gl.constexpr(64)  # of a consumer's tile, which is the height of a wgmma
SLAB = gl.constexpr(64)  # the columns of a 16-bit tile that lie together in shared memory, under the widest swizzle
RAGGED_ROWS = gl.constexpr(2**30)


class Ring(NamedTuple):
    """Buffers that are used in turn. `full` tells consumers that one is loaded, and `empty` that it may be reused."""

    buffers: Tile
    full: Tile
    empty: Tile


@constexpr_function
def product_layout(columns):
    """Returns the layout of a warp group's accumulator."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@constexpr_function
def _matrix_layout(layout):
    """Returns a descriptor's layout without the leading dimensions, along which its blocks have one element."""
    return gl.NVMMASharedLayout(layout.swizzle_byte_width, layout.element_bitwidth, rank=2)


@jit
def allocate_tiles(descriptor, count: gl.constexpr, rows: gl.constexpr, columns: gl.constexpr):
    return gl.allocate_shared_memory(descriptor.dtype, [count, rows, columns], _matrix_layout(descriptor.layout))


@jit
def make_ring(buffers, stages: gl.constexpr, consumers: gl.constexpr):
    return Ring(buffers, make_barriers(stages, 1), make_barriers(stages, consumers))


@jit
def ring_slot(ring, count):
    """Returns the stage that the ring's use number `count` takes, and the parity of that lap."""
    stages: gl.constexpr = ring.full.shape[0]
    unsigned = gl.to_tensor(count).to(gl.uint32)
    return (unsigned % stages).to(gl.int32), (unsigned // stages % 2).to(gl.int32)


@jit
def wait_empty(ring, count):
    """Waits until the consumers have left the stage for use number `count`, and returns that stage."""
    stage, parity = ring_slot(ring, count)
    mbarrier.wait(ring.empty.index(stage), parity ^ 1)
    return stage


@jit
def wait_full(ring, count):
    """Waits until the ring's use number `count` is loaded, and returns its stage."""
    stage, parity = ring_slot(ring, count)
    mbarrier.wait(ring.full.index(stage), parity)
    return stage


@jit
def release(ring, count):
    stage, _ = ring_slot(ring, count)
    mbarrier.arrive(ring.empty.index(stage))


@jit
def uniform(value):
    """Returns an int32 on which the warp agrees. The shuffle tells ptxas so, and it then uses uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, True, 1)


@jit
def allocate_records(count: gl.constexpr, fields: gl.constexpr):
    """Returns room for `count` tuples of int32s, with which a producer tells the consumers their work."""
    return gl.allocate_shared_memory(gl.int32, [count * fields, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def write_record(records, index, record):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    for field in gl.static_range(len(record)):
        records.index(index * len(record) + field).store(gl.full([1], record[field], gl.int32, layout))


@jit
def read_record(records, index, fields: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    record = ()
    for field in gl.static_range(fields):
        record = record + (uniform(gl.max(records.index(index * fields + field).load(layout), 0)),)  # noqa: RUF005
    return record


@jit
def end_basic_block(non_negative):
    """Emits a loop that never repeats. Without it, ptxas moves the next wait for a product above the work before it."""
    loop: gl.constexpr = (
        "{ .reg .pred p; again: setp.lt.s32 p, $1, 0; @p nanosleep.u32 1; @p bra.uni again; mov.b32 $0, 0; }"
    )
    gl.inline_asm_elementwise(loop, "=r,r", [non_negative], gl.int32, False, 1)


@jit
def split_columns(columns):
    """Returns the part of an accumulator's column numbers that belongs to the register, and that of the thread.

    With the latter moved to the other side, a comparison is with a constant, and no register has to hold a column.
    """
    return (columns & ~6)[None, :], (columns & 6)[None, :]


@jit
def coordinates(descriptor, batch, head, row, rows, column):
    """Returns the TMA coordinates of an element, in a sequence of `rows` rows.

    For a ragged descriptor, `batch` is the row at which the sequence ends. See `descriptors.ragged_descriptor`.
    """
    if len(descriptor.block_shape) == 5:
        return RAGGED_ROWS, batch, head, RAGGED_ROWS - rows + row, column
    else:
        return batch, head, row, column


@jit
def store_tile(descriptor, at, buffer, tile):
    """Starts to store a tile through `buffer`, once the last store has left it."""
    tma_store_wait(0)
    barrier()
    buffer.store(tile)
    fence_async_shared()
    barrier()
    tma_store(descriptor, at, buffer.reshape(descriptor.block_shape))
