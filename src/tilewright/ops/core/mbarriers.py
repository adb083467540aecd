"""The mbarriers with which Hopper's Gluon kernels pass a ring of buffers between a producer and its consumers."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from __future__ import annotations

from ...backends.triton_compat.gluon import gl, jit, mbarrier


@jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    """Returns mbarriers whose phases each end with so many arrivals. For a COUNT of 0, it returns a placeholder."""
    if COUNT == 0:
        return 0
    else:
        barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
        for i in gl.static_range(COUNT):
            mbarrier.init(barriers.index(i), count=ARRIVALS)
        return barriers


@jit
def advance(stage, phase, stages):
    """Moves along a ring. The phase flips with each round."""
    wraps = stage + 1 == stages
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
