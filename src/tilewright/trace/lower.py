"""Turns a finished trace into a path: compiles its launches, and places its temporaries in one workspace."""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from ..backends import compiler
from ..backends.triton_compat.kernels import python_function
from ..errors import CompileError
from ..plan.binary import Binary, Property
from ..plan.expr import ZERO, Expr, build, constant
from ..plan.tree import Call, Launch, Operand, Path, Plan, Refusal, Variant
from ..plan.values import Form, Layout
from ..store.identity import identity
from .launches import Request
from .oracle import Needs
from .placement import place_temporaries
from .record import Trace, with_callees
from .tracer import Tracer

Pending = list[tuple[Needs, Future[Binary]]]  # the specializations of one launch, while they compile


def start_compiling(tracer: Tracer, request: Request) -> Pending:
    """Submits each specialization of a launch that the oracle wants to the compiler's threads."""
    wanted = tracer.oracle.specializations(request, tracer.addresses)
    return [(needs, compiler.submit(request.source.specialized(needs), tracer.target)) for needs in wanted]


def finish_compiling(request: Request, pending: Pending, prepared: bool = False) -> Launch:
    """Waits for a launch's binaries, and returns it with them as its variants."""

    def int32_count(needs: Needs) -> int:
        return sum(bool(need & Property.FITS_32_BITS) for need in needs)

    variants = []
    for needs, future in pending:
        try:
            variants.append(Variant(future.result(), needs, prepared))
        except CompileError as error:
            # Some kernels cannot take 64-bit integers. A call that has one then finds no binary.
            if int32_count(needs) == int32_count(pending[0][0]):
                raise type(error)(f"{request.origin}: {error}") from None
    launch = Launch(request.source.name, request.grid, request.operands, (), identity(request.source), request.label)
    return launch.with_variants(tuple(variants))


def compile_launches(tracer: Tracer, requests: Sequence[Request]) -> list[Launch]:
    """Compiles launches in parallel, and returns them in order."""
    pending = [start_compiling(tracer, request) for request in requests]
    return list(map(finish_compiling, requests, pending))


def _size_in_bytes(layout: Layout) -> Expr:
    return functools.reduce(lambda a, b: build("mul", a, b), (*layout.shape, constant(layout.dtype.itemsize)))


def _starts_early(request: Request, launch: Launch) -> bool:
    """Whether a launch may touch memory while those before it still run.

    A dependent launch may, unless its kernel is known to wait first.
    """
    dependent = any(variant.binary.metadata.dependent for variant in launch.variants)
    return dependent and not getattr(python_function(request.source.kernel), "waits_first", False)


def _lower(trace: Trace, launches: Sequence[Launch], provisional: bool, exclusive_callee: bool) -> Path:
    """Returns the path for a trace and its compiled launches. It ends in a plan, or in the trace's refusal."""
    tracer = trace.tracer
    if trace.result is None:
        refusal = Refusal(type(trace.refusal).__name__, str(trace.refusal) or _raised_at(trace.refusal))
        return Path(trace.root, tuple(tracer.steps), refusal)

    # A plan numbers the arguments, then the returned buffers, then the workspace, which holds all other buffers.
    arguments = len(tracer.addresses)
    numbers = {index: number for number, index in enumerate([*range(arguments), *trace.returned])}
    temporaries = {index: _size_in_bytes(layout) for index, layout in enumerate(trace.layouts) if index not in numbers}
    uses = [[operand.memory for operand in launch.operands if operand.kind == "pointer"] for launch in launches]
    overlaps = list(map(_starts_early, trace.requests, launches))
    # A kernel that follows addresses from data may reach a temporary that it is not given.
    indirect = any(variant.binary.metadata.indirect for launch in launches for variant in launch.variants)
    exclusive = bool(trace.nested or trace.outputs) and (indirect or any(overlaps) or exclusive_callee)
    for call in reversed(trace.nested):
        uses.insert(call.position, list(call.memories))
        overlaps.insert(call.position, False)
    offsets, workspace = place_temporaries(temporaries, uses, overlaps, not (indirect or exclusive))

    def moved(operand: Operand) -> Operand:
        if operand.kind != "pointer":
            return operand
        if operand.memory in numbers:
            return replace(operand, memory=numbers[operand.memory])
        return replace(operand, memory=len(numbers), value=build("add", offsets[operand.memory], operand.value))

    def renumbered(form: Form) -> Form:
        if form.kind == "tensor":
            return replace(form, value=replace(form.value, memory=numbers[form.value.memory]))
        return replace(form, items=tuple(map(renumbered, form.items)))

    placed = tuple(replace(launch, operands=tuple(map(moved, launch.operands))) for launch in launches)
    calls = tuple(
        Call(
            call.position, tuple(moved(Operand("pointer", ZERO, memory=memory)) for memory in call.memories), call.label
        )
        for call in trace.nested
    )
    buffers = tuple(trace.returned.values())
    plan = Plan(buffers, workspace, placed, renumbered(trace.result), provisional, calls, exclusive)
    if read := tracer.pending and tracer.pending.read:
        plan = replace(plan, read=replace(read, source=moved(read.source)))
    if trace.outputs:
        plan = replace(plan, outputs=(*trace.outputs.exprs, workspace), form=trace.outputs.form)
    return Path(trace.root, tuple(tracer.steps), plan)


class Lowering:
    """Collects the paths of some traces. Each is added after those of its callees."""

    def __init__(self, provisional: bool = False) -> None:
        self.paths: dict[Trace, Path] = {}
        self._provisional = provisional
        self._exclusive: set[Trace] = set()

    def add(self, trace: Trace, launches: Sequence[Launch]) -> None:
        has_exclusive = any(not self._exclusive.isdisjoint(call.traces) for call in trace.nested)
        path = self.paths[trace] = _lower(trace, launches, self._provisional, has_exclusive)
        self._exclusive.update([trace] * (isinstance(path.leaf, Plan) and path.leaf.exclusive))


def compiled(trace: Trace, provisional: bool = False) -> dict[Trace, Path]:
    """Compiles the launches of a call's trace and of its callees, and returns their paths. Its own is the last."""
    traces = [trace] if trace.refusal else with_callees([trace])
    work = [[(r, start_compiling(t.tracer, r)) for r in t.requests] for t in traces]
    lowering = Lowering(provisional)
    for traced, launches in zip(traces, work, strict=True):
        lowering.add(traced, [finish_compiling(*launch) for launch in launches])
    return lowering.paths


def _raised_at(error: BaseException | None) -> str:
    """Returns the line that raised an error, as the message for a bare `assert`."""
    assert error
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{os.path.basename(place.filename)}:{place.lineno}: {place.line}"
