"""How the producer and the consumers of the Hopper kernel count their way round its ring of stages."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

from __future__ import annotations

from ....backends.triton_compat.gluon import gl, jit
from .schedule import quotient


@jit
def skip_stages(work, stage, phase, count, spec):
    rounds = quotient(stage + count, work.stages) if spec.elastic else (stage + count) // spec.stages
    return stage + count - rounds * stage_count(work, spec), phase ^ (rounds & 1)


@jit
def stage_count(work, spec):
    return work.stages if spec.elastic else spec.stages


@jit
def previous_stage(work, stage, spec):
    # A loop cannot keep this in a variable: Triton 3.6 takes `previous = stage` for no change, and does not carry it.
    return gl.where(stage == 0, stage_count(work, spec), stage) - 1
