"""The producer warp of the Hopper kernel. It picks the program's tiles of queries, and issues every TMA load."""

# Gluon has no lists, so kernels grow tuples in loops, which mypy cannot type.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, assignment, var-annotated"

from __future__ import annotations

from ....backends.triton_compat.gluon import gl, jit, mbarrier, tma_load
from .pipeline import ROWS, SLAB, coordinates, wait_empty, write_record
from .records import Work, key_tiles


@jit
def _next_item(problem, lap):
    """Returns the number of the work that this program takes after `lap` others."""
    programs, program = gl.num_programs(0), gl.program_id(0)
    if problem.is_dynamic:
        item = programs + gl.atomic_add(problem.counter, 1, sem="relaxed")
    else:
        # Costs fall along the items, so dealing them back and forth evens the programs out.
        item = lap * programs + gl.where(lap % 2 == 0, program, programs - 1 - program)
    return item


@jit
def _find_work(problem, item, config):
    """Returns the work with the number `item`, and where its keys are: a batch, an end row or a row of the block table.

    Heads go in sections whose keys fit the L2 cache. In a section the last queries go first, since under a causal mask
    they cost the most. Counting from the end puts a short section first, and leaves a whole one to even out the finish.
    """
    from_end = problem.batch_heads * problem.query_tiles - 1 - item
    first_head = from_end // (problem.section_heads * problem.query_tiles) * problem.section_heads
    heads_here = gl.minimum(problem.section_heads, problem.batch_heads - first_head)
    in_section = from_end - first_head * problem.query_tiles
    tile, batch_head = in_section // heads_here, first_head + in_section % heads_here
    zero = gl.to_tensor(0)
    if problem.packed_tiles is not None:
        fields = problem.packed_tiles + tile * 8
        row, queries, keys = gl.load(fields + 1), gl.load(fields + 2), gl.load(fields + 3)
        work = Work(gl.load(fields), batch_head, row, queries, keys - queries + row, zero, keys, keys)
        return work, gl.load(fields + 4)
    else:
        batch, row = batch_head // problem.heads, tile * (config.consumers * ROWS)
        start, plain_end, end = zero, problem.keys, problem.keys
        if problem.key_spans is not None:
            span = problem.key_spans + batch_head.to(gl.int64) * 4
            start, plain_end, end = gl.load(span), gl.load(span + 1), gl.load(span + 2)
        return Work(batch, batch_head % problem.heads, row, problem.queries, row, start, plain_end, end), batch


@jit
def _send_queries(shared, query, work, sent, config):
    stage = wait_empty(shared.query, sent)
    write_record(shared.work, stage, work)
    full = shared.query.full.index(stage)
    mbarrier.expect(full, config.consumers * query.block_type.nbytes)
    for consumer in gl.static_range(config.consumers):
        at = coordinates(query, work.batch, work.head, work.row + consumer * ROWS, work.queries, 0)
        buffer = shared.query.buffers.index(stage * config.consumers + consumer)
        tma_load(query, at, full, buffer.reshape(query.block_shape))


@jit
def _load_pages(descriptor, buffer, full, pages, pitch, sequence, head, first_key, key_end, config):
    """Loads a tile of keys or values page by page. Rows past the sequence, and pages out of range, come as zeros."""
    rows: gl.constexpr = config.page_rows
    entries = pages.table + sequence.to(gl.int64) * pages.table_strides[0]
    found = ()
    for part in gl.static_range(config.block_n // rows):
        key = first_key + part * rows
        entry = entries + (key.to(gl.uint32) // pages.page_size).to(gl.int64) * pages.table_strides[1]
        found = found + (gl.load(entry, key < key_end, other=-1),)  # noqa: RUF005
    for part in gl.static_range(config.block_n // rows):
        key, page = first_key + part * rows, found[part]
        exists = (page >= 0) & (page < pages.count)
        used = gl.where(exists, gl.minimum(key_end - key, rows), 0)
        start = gl.where(exists, page.to(gl.int32) * pitch + (key.to(gl.uint32) % pages.page_size).to(gl.int32), 0)
        for slab in gl.static_range(buffer.shape[1] // SLAB):
            box = buffer.slice(slab * SLAB, SLAB, 1).slice(part * rows, rows, 0)
            tma_load(descriptor, coordinates(descriptor, start + used, head, 0, used, slab * SLAB), full, box)


@jit
def _send_tile(ring, descriptor, step, keys, tile, pages, pitch, extra_bytes: gl.constexpr, config):
    """Loads a tile of keys or values, and returns its stage. `keys` has their batch, their head and their number."""
    batch, head, key_end = keys
    stage = wait_empty(ring, step)
    full, buffer = ring.full.index(stage), ring.buffers.index(stage)
    mbarrier.expect(full, 2 * buffer.shape[0] * buffer.shape[1] + extra_bytes)
    if pages is None:
        at = coordinates(descriptor, batch, head, tile * config.block_n, key_end, 0)
        tma_load(descriptor, at, full, buffer.reshape(descriptor.block_shape))
    else:
        _load_pages(descriptor, buffer, full, pages, pitch, batch, head, tile * config.block_n, key_end, config)
    return stage


@jit
def _send_keys(shared, key, mask, pages, work, keys, step, tile, config):
    """Loads a tile of keys, and with it that of the mask. A mask's dimension of size 1 is broadcast."""
    if mask is None:
        _send_tile(shared.key, key, step, keys, tile, pages, None if pages is None else pages.key_pitch, 0, config)
    else:
        mask_bytes: gl.constexpr = config.consumers * mask.block_type.nbytes
        stage = _send_tile(shared.key, key, step, keys, tile, None, None, mask_bytes, config)
        batch, head = gl.minimum(work.batch, mask.shape[0] - 1), gl.minimum(work.head, mask.shape[1] - 1)
        for consumer in gl.static_range(config.consumers):
            buffer = shared.masks.index(stage * config.consumers + consumer).reshape(mask.block_shape)
            at = batch, head, work.row + consumer * ROWS, tile * config.block_n
            tma_load(mask, at, shared.key.full.index(stage), buffer)


@jit
def _send_values(shared, value, pages, keys, step, tile, config):
    _send_tile(shared.value, value, step, keys, tile, pages, None if pages is None else pages.value_pitch, 0, config)


@jit
def produce(shared, query, key, value, mask, pages, problem, options, config):
    """Feeds the consumers until no work is left, and then tells them so."""
    item, lap, sent, step = gl.program_id(0), 0, 0, 0
    while item < problem.batch_heads * problem.query_tiles:
        work, key_batch = _find_work(problem, item, config)
        lap += 1
        if work.row < work.queries:
            first, stop = key_tiles(work, options, config)
            keys = key_batch, work.head // problem.group, work.key_end
            _send_queries(shared, query, work, sent, config)
            _send_keys(shared, key, mask, pages, work, keys, step, first, config)
            # Consumers take each tile of keys together with the values of the tile before.
            for tile in range(first + 1, stop):
                _send_keys(shared, key, mask, pages, work, keys, step + 1, tile, config)
                _send_values(shared, value, pages, keys, step, tile - 1, config)
                step += 1
            item = _next_item(problem, lap)
            _send_values(shared, value, pages, keys, step, stop - 1, config)
            step += 1
            sent += 1
        else:  # packed sequences leave some tiles empty
            item = _next_item(problem, lap)
    stage = wait_empty(shared.query, sent)
    write_record(shared.work, stage, Work(0, 0, -1, 0, 0, 0, 0, 0))
    mbarrier.arrive(shared.query.full.index(stage))
