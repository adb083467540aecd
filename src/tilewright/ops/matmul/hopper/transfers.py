"""How the Hopper kernel moves blocks through TMA, and how a tile's results leave a consumer's registers.

Results go in chunks of a few columns, each through a buffer in shared memory. The epilogue's operands are loaded before
the tile is multiplied. One with a value for each column, such as a bias, would take too many registers in the layout of
the results, so each thread loads a few of its values and shares them through shared memory.
"""

# Gluon has no lists, so kernels grow tuples in loops, which mypy cannot type.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment"

from __future__ import annotations

from ....backends.triton_compat.gluon import (
    barrier,
    constexpr_function,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_load,
    tma_store,
    tma_store_wait,
)
from .epilogue import OPERANDS, apply_epilogue, indices, load_operand
from .schedule import tile_origin, width_at


@jit
def as_matrix(buffer, TRANSPOSED: gl.constexpr):
    """Views a descriptor's block, which has a batch of one, as a matrix."""
    matrix = buffer
    if len(buffer.shape) == 3:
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
def fetch_addend(addend, buffers, arrived, batch, row, column, width, spec):
    """Loads a tile of the addend into the buffers from which its results will be stored."""
    tma_store_wait(0)
    barrier()
    count = (width + spec.chunk - 1) // spec.chunk if spec.elastic else spec.out_buffers
    for i in gl.static_range(0 if spec.elastic else spec.out_buffers - 1, spec.out_buffers):
        mbarrier.expect(arrived, (i + 1) * addend.block_type.nbytes, count == i + 1)
    for i in range(count):
        load_block(addend, batch, row, column + i * spec.chunk, arrived, buffers.index(i), spec.out_transposed)


@constexpr_function
def _spread(warps):
    return gl.BlockedLayout([1], [32], [warps], [0])


@jit
def allocate_vectors(spec):
    """Returns a consumer's shared memory for each operand of the epilogue that has one value for each column."""
    shape: gl.constexpr = [spec.block_n // spec.chunk, spec.chunk]
    vectors = ()
    for i in gl.static_range(OPERANDS):
        if spec.sides[i] == "N":
            vectors += (gl.allocate_shared_memory(gl.float32, shape, gl.SwizzledSharedLayout(1, 1, 1, [0])),)
        else:
            vectors += (0,)
    return vectors


@jit
def preload_operands(epilogue, work, batch, row, column, LAYOUT: gl.constexpr, spec):
    """Loads scale_a, scale_b, the bias and the residual for a tile, but for those that are whole matrices."""
    rows, _ = indices(row, column, spec.rows, spec.chunk, LAYOUT)
    columns = column + gl.arange(0, spec.chunk, _spread(spec.warps))
    operands = ()
    for i in gl.static_range(OPERANDS):
        if spec.sides[i] == "N":
            pieces = ()
            for j in gl.static_range(spec.block_n // spec.chunk):
                pieces += (load_operand(epilogue[i], "N", work, batch, 0, columns + j * spec.chunk),)
            operands += (pieces,)
        elif spec.sides[i] == "MN":
            operands += (0,)
        else:
            operands += (load_operand(epilogue[i], spec.sides[i], work, batch, rows, 0),)
    return operands


@jit
def share_vectors(operands, vectors, spec):
    for i in gl.static_range(OPERANDS):
        if spec.sides[i] == "N":
            for j in gl.static_range(spec.block_n // spec.chunk):
                vectors[i].index(j).store(operands[i][j].to(gl.float32))


@jit
def _operands_of_chunk(preloaded, vectors, epilogue, work, place, index, LAYOUT: gl.constexpr, spec):
    batch, row, column = place
    operands = ()
    for i in gl.static_range(OPERANDS):
        if spec.sides[i] == "N":
            operands += (vectors[i].index(index).load(gl.SliceLayout(0, LAYOUT))[None, :],)
        elif spec.sides[i] == "MN":
            rows, columns = indices(row, column + index * spec.chunk, spec.rows, spec.chunk, LAYOUT)
            operands += (load_operand(epilogue[i], "MN", work, batch, rows, columns),)
        else:
            operands += (preloaded[i],)
    return operands


@jit
def _store_block(descriptor, batch, row, column, buffer, TRANSPOSED: gl.constexpr):
    if TRANSPOSED:
        tma_store(descriptor, [batch, column, row], buffer)
    else:
        tma_store(descriptor, [batch, row, column], buffer)


@jit
def _store_chunk(results, outs, buffers, work, place, index, spec):
    if index * spec.chunk < width_at(work, place[2], spec):
        _store_through_buffer(results, outs, buffers, work, place, index, spec)


@jit
def _store_through_buffer(results, outs, buffers, work, place, index, spec):
    """Stores one of a tile's chunks, once TMA has read what its buffer held before."""
    batch, row, column = place
    out, tiles_of_out = outs
    buffer = buffers.index(index % spec.out_buffers)
    if spec.addend is None:
        if index == 0:
            tma_store_wait(0)
            barrier()
        elif index >= spec.out_buffers:
            tma_store_wait(spec.out_buffers - 1)
            barrier()
    as_matrix(buffer, spec.out_transposed).store(results)
    fence_async_shared()
    barrier()
    if spec.elastic and (work.width < (index + 1) * spec.chunk) & (work.width < work.n - column):
        _store_block(tiles_of_out, column // work.width, row, index * spec.chunk, buffer, spec.out_transposed)
    else:
        _store_block(out, batch, row, column + index * spec.chunk, buffer, spec.out_transposed)


@jit
def _finish_chunk(total, preloaded, vectors, buffers, work, epilogue, place, index, spec):
    layout: gl.constexpr = total.type.layout
    operands = _operands_of_chunk(preloaded, vectors, epilogue, work, place, index, layout, spec)
    addend = 0 if spec.addend is None else as_matrix(buffers.index(index), spec.out_transposed).load(layout)
    return apply_epilogue(total, epilogue, operands, addend, spec).to(buffers.dtype)


@jit
def store_results(chunks, preloaded, vectors, outs, buffers, work, epilogue, place, spec):
    """Applies the epilogue to each chunk, and stores all but the last `spec.held`, which it returns.

    `place` is the matrix of the batch, the row and the column at which the chunks start.
    """
    held = ()
    if spec.rolled:
        for index in range((width_at(work, place[2], spec) + spec.chunk - 1) // spec.chunk):
            total = chunks[0]
            for i in gl.static_range(1, len(chunks)):
                total = gl.where(index == i, chunks[i], total)
            results = _finish_chunk(total, preloaded, vectors, buffers, work, epilogue, place, index, spec)
            _store_through_buffer(results, outs, buffers, work, place, index, spec)
    else:
        for i in gl.static_range(len(chunks)):
            results = _finish_chunk(chunks[i], preloaded, vectors, buffers, work, epilogue, place, i, spec)
            if i < len(chunks) - spec.held:
                _store_chunk(results, outs, buffers, work, place, i, spec)
            else:
                held += (results,)
    return held


@jit
def store_held(held, outs, buffers, work, tile, first_row, spec):
    """Stores the chunks that `store_results` returned. `first_row` is where the consumer's share of the tile starts."""
    batch, row, column = tile_origin(work, tile, spec)
    stored: gl.constexpr = spec.block_n // spec.chunk - spec.held
    for i in gl.static_range(spec.held):
        _store_chunk(held[i], outs, buffers, work, (batch, row + first_row, column), stored + i, spec)
