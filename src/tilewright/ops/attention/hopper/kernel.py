"""The entry of the Hopper kernel. It lays out shared memory, and starts the producer and the consumers."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from __future__ import annotations

from ....backends.triton_compat.gluon import fence_async_shared, gdc_launch_dependents, gdc_wait, gl, jit, waits_first
from .consumer import consume
from .pipeline import ROWS, allocate_records, allocate_tiles, make_ring
from .producer import produce
from .records import WORK_FIELDS, Shared


@waits_first
@jit(do_not_specialize=["problem", "pages", "lse", "padding"])
def hopper_attention(query, key, value, out, lse, mask, padding, pages, problem, options, config):
    """Computes attention from TMA descriptors of (batch, head, row, column), or from ragged ones.

    `mask` is a descriptor too. `padding` is a mask that all queries share, and `lse` takes the log-sum-exp: each is a
    pointer with the strides of its batches and heads. Whatever a call does not have is None.
    """
    consumers: gl.constexpr = config.consumers
    queries = allocate_tiles(query, config.query_stages * consumers, ROWS, config.key_width)
    keys = allocate_tiles(key, config.stages, config.block_n, config.key_width)
    values = allocate_tiles(value, config.stages, config.block_n, config.value_width)
    shared = Shared(
        make_ring(queries, config.query_stages, consumers),
        make_ring(keys, config.stages, consumers),
        make_ring(values, config.stages, consumers),
        allocate_records(config.query_stages, WORK_FIELDS),
        None if mask is None else allocate_tiles(mask, config.stages * consumers, ROWS, config.block_n),
        allocate_tiles(out, consumers, ROWS, out.block_shape[-1]),
    )
    fence_async_shared()
    gdc_wait()
    gdc_launch_dependents()
    # The registers that the producer gives up go to the consumers.
    if consumers == 2:
        gl.warp_specialize(
            [
                (consume, (shared, out, lse, padding, options, 0, config)),
                (consume, (shared, out, lse, padding, options, 1, config)),
                (produce, (shared, query, key, value, mask, pages, problem, options, config)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (shared, out, lse, padding, options, 0, config)),
                (consume, (shared, out, lse, padding, options, 1, config)),
                (consume, (shared, out, lse, padding, options, 2, config)),
                (produce, (shared, query, key, value, mask, pages, problem, options, config)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
