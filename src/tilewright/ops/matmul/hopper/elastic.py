"""The ring of an elastic tiling, whose tiles have any width up to block_n. `ptx/` has its instructions.

The host picks the width at which the tiles fill their waves, and the ring has as many stages as fit at that width. So
one binary serves where a library has dozens. Each tile branches to a loop of wgmmas of its width.

In a cluster, the two blocks take turns to load the operand that they share, and TMA multicasts it to both. That spares
the L2 cache up to a third of its reads. A stage is then empty only when the consumers of both blocks have used it.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from __future__ import annotations

from ....backends.triton_compat.gluon import constexpr_function, gl, jit
from . import ptx
from .schedule import cluster_rank, width_at


@constexpr_function
def _printed(name, ring, *arguments):
    """Calls a function of `ptx/`. Triton refuses a kernel that refers to a plain function other than by its name."""
    return getattr(ptx, name)(ring, *arguments)


@jit
def _run(TEXT: gl.constexpr, operands):
    gl.inline_asm_elementwise(TEXT, "=&r" + ",r" * len(operands), operands, gl.int32, False, 1)


@jit
def _result_of(TEXT: gl.constexpr):
    return gl.inline_asm_elementwise(TEXT, "=r", (), gl.int32, False, 1)


@jit
def _update(TEXT: gl.constexpr, totals, scalars, spec):
    constraints: gl.constexpr = _printed("constraints", spec.ring, len(scalars))
    dtypes: gl.constexpr = _repeated(totals[0].dtype, len(totals))
    return gl.inline_asm_elementwise(TEXT, constraints, totals + scalars, dtypes, False, spec.ring.registers)


@constexpr_function
def _repeated(value, count):
    return (value,) * count


@jit
def allocate_ring(spec):
    """Returns the ring, with its mbarriers ready for the first warp. The kernel must keep it alive."""
    _run(_printed("setup", spec.ring), ())
    shape: gl.constexpr = [(spec.ring.stage_room + ptx.BARRIER_BYTES) // 1024, 1024]
    return gl.allocate_shared_memory(gl.int8, shape, gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def ring_address(spec):
    return _result_of(_printed("address", spec.ring)) if spec.elastic else 0


@jit
def join_cluster(spec):
    """Waits until the other block's mbarriers are ready. Every warp of both blocks must call it, once."""
    if spec.blocks > 1:
        _run(_printed("join", spec.ring), ())


@jit
def load_steps(base, work, place, first, count, stage, phase, EARLY: gl.constexpr, ONLY: gl.constexpr, spec):
    """EARLY loads are those of `start_loads`. They come before `join_cluster`, so they are not shared."""
    batch, right_batch, row, column = place
    box: gl.constexpr = spec.ring.right_boxes[len(spec.ring.right_boxes) - 1]
    loaded = (width_at(work, column, spec) + box - 1) & -box
    cursor = base, work.stages, work.stage_bytes, stage, phase, count
    source = first * spec.block_k, batch * work.left_batch_step, row, right_batch, column, loaded
    sharing = work.left_policy, work.right_policy, first + cluster_rank(spec)
    _run(_printed("load", spec.ring, EARLY, ONLY, spec.frozen), cursor + source + sharing)


@jit
def wait_until_empty(base, stage, phase, spec):
    _run(_printed("wait_until_empty", spec.ring), (base + 8 * stage, phase))


@jit
def multiply_steps(totals, base, work, count, stage, phase, width, running, SHARE: gl.constexpr, spec):
    """Adds the products of the next stages. `running` is the stage whose products are still under way, or negative.

    Unless the sums are promoted, the last stage's are under way on return.
    """
    cursor = base, work.stages, work.stage_bytes, stage, phase, count
    group = _result_of(_printed("warp_group", spec.ring)) if spec.warps > 4 else SHARE
    tile = group * spec.ring.rows, width, gl.where(running < 0, -1, base + 8 * running)
    return _update(_printed("multiply", spec.ring), totals, cursor + tile, spec)


@jit
def finish_products(totals, base, freed, spec):
    return _update(_printed("finish", spec.ring), totals, (base + 8 * freed,), spec)
