"""How the Hopper kernel moves blocks through TMA, and how a tile's results leave a consumer's registers.

Results go in chunks of a few columns, each through a buffer in shared memory.
"""

# Gluon has no lists, so kernels grow tuples in loops, which mypy cannot type.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from __future__ import annotations

from ....backends.triton_compat.gluon import (
    barrier,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_load,
    tma_store,
    tma_store_wait,
)
from .epilogue import apply_epilogue, indices, load_operands
from .schedule import tile_origin


@jit
def as_matrix(buffer, TRANSPOSED: gl.constexpr):
    """Views a descriptor's block, which has a batch of one, as a matrix."""
    matrix = buffer.reshape([buffer.shape[1], buffer.shape[2]])
    if TRANSPOSED:
        matrix = matrix.permute([1, 0])
    return matrix


@jit
def load_block(descriptor, batch, row, column, arrived, buffer, TRANSPOSED: gl.constexpr):
    if TRANSPOSED:
        tma_load(descriptor, [batch, column, row], arrived, buffer)
    else:
        tma_load(descriptor, [batch, row, column], arrived, buffer)


@jit
def cut_into_chunks(total, CHUNK: gl.constexpr, LAYOUT: gl.constexpr):
    """Cuts an accumulator into blocks of CHUNK columns. Every element stays in its register."""
    if total.shape[1] == CHUNK:
        return (gl.convert_layout(total, LAYOUT, assert_trivial=True),)
    else:
        first, second = total.reshape([total.shape[0], 2, total.shape[1] // 2]).permute(0, 2, 1).split()
        return cut_into_chunks(first, CHUNK, LAYOUT) + cut_into_chunks(second, CHUNK, LAYOUT)


@jit
def fetch_addend(addend, buffers, arrived, batch, row, column, spec):
    """Loads a tile of the addend into the buffers from which its results will be stored."""
    tma_store_wait(0)
    barrier()
    mbarrier.expect(arrived, spec.out_buffers * addend.block_type.nbytes)
    for i in gl.static_range(spec.out_buffers):
        load_block(addend, batch, row, column + i * spec.chunk, arrived, buffers.index(i), spec.out_transposed)


@jit
def _store_chunk(results, out, buffers, batch, row, column, INDEX: gl.constexpr, spec):
    """Stores one of a tile's chunks, once TMA has read what its buffer held before."""
    buffer = buffers.index(INDEX % spec.out_buffers)
    if spec.addend is None and (INDEX == 0 or spec.out_buffers <= INDEX):
        tma_store_wait(0 if INDEX == 0 else spec.out_buffers - 1)
        barrier()
    as_matrix(buffer, spec.out_transposed).store(results)
    fence_async_shared()
    barrier()
    if spec.out_transposed:
        tma_store(out, [batch, column + INDEX * spec.chunk, row], buffer)
    else:
        tma_store(out, [batch, row, column + INDEX * spec.chunk], buffer)


@jit
def store_results(chunks, operands, out, buffers, work, epilogue, batch, row, column, spec):
    """Applies the epilogue to each chunk, and stores all but the last `spec.held`, which it returns.

    `operands` are those of the first chunk.
    """
    layout: gl.constexpr = chunks[0].type.layout
    held = ()
    for i in gl.static_range(len(chunks)):
        current = operands
        if i + 1 < len(chunks):
            rows, columns = indices(row, column + (i + 1) * spec.chunk, spec.rows, spec.chunk, layout)
            operands = load_operands(epilogue, work, batch, rows, columns, spec)
        addend = 0 if spec.addend is None else as_matrix(buffers.index(i), spec.out_transposed).load(layout)
        results = apply_epilogue(chunks[i], epilogue, current, addend, spec).to(out.dtype)
        if i < len(chunks) - spec.held:
            _store_chunk(results, out, buffers, batch, row, column, i, spec)
        else:
            held += (results,)
    return held


@jit
def store_held(held, out, buffers, work, tile, first_row, spec):
    """Stores the chunks that `store_results` returned. `first_row` is where the consumer's share of the tile starts."""
    batch, row, column = tile_origin(work, tile, spec)
    stored: gl.constexpr = spec.block_n // spec.chunk - spec.held
    for i in gl.static_range(spec.held):
        _store_chunk(held[i], out, buffers, batch, row + first_row, column, stored + i, spec)
