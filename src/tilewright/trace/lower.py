"""From a trace to a path: compiles its launches and places its temporaries."""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from ..backends import compiler
from ..errors import CompileError
from ..plan.binary import Binary, Property
from ..plan.expr import ZERO, Expr, build, constant
from ..plan.tree import Launch, Operand, Path, Plan, Refusal, Variant
from ..plan.values import Form, Layout
from ..store.identity import identity
from .launches import Request
from .oracle import Needs
from .run import Trace
from .tracer import Tracer

_ALIGNMENT = 256
Pending = list[tuple[Needs, Future[Binary]]]


def start_compiling(tracer: Tracer, request: Request) -> Pending:
    wanted = tracer.oracle.specializations(request.grid, request.operands, tracer.addresses)
    return [(needs, compiler.submit(request.source.specialized(needs), tracer.target)) for needs in wanted]


def finish_compiling(request: Request, pending: Pending, prepared: bool = False) -> Launch:
    def width(needs: Needs) -> int:
        return sum(bool(need & Property.FITS_32_BITS) for need in needs)

    variants = []
    for needs, future in pending:
        try:
            variants.append(Variant(future.result(), needs, prepared))
        except CompileError as error:
            # Some kernels cannot take 64-bit integers. A call that has one then finds no binary.
            if width(needs) == width(pending[0][0]):
                raise type(error)(f"{request.origin}: {error}") from None
    launch = Launch(request.source.name, request.grid, request.operands, (), identity(request.source))
    return launch.with_variants(tuple(variants))


def compile_launches(tracer: Tracer, requests: Sequence[Request]) -> list[Launch]:
    pending = [start_compiling(tracer, request) for request in requests]
    return list(map(finish_compiling, requests, pending))


def bytes_of(layout: Layout) -> Expr:
    return functools.reduce(lambda a, b: build("mul", a, b), (*layout.shape, constant(layout.dtype.itemsize)))


def _starts_early(request: Request, launch: Launch) -> bool:
    """A dependent launch may touch memory while those before it still run, unless its kernel is known to wait first."""
    dependent = any(variant.binary.metadata.dependent for variant in launch.variants)
    return dependent and not getattr(request.source.kernel.fn, "waits_first", False)


def _place(
    sizes: dict[int, Expr], requests: Sequence[Request], launches: Sequence[Launch]
) -> tuple[dict[int, Expr], Expr]:
    """Each temporary's offset, and the workspace's size. Those whose lives do not overlap share a slot."""
    lives: dict[int, list[int]] = {}
    for index, launch in enumerate(launches):
        for operand in launch.operands:
            if operand.kind == "pointer" and operand.memory in sizes:
                lives.setdefault(operand.memory, [index, index])[1] = index
    overlaps = list(map(_starts_early, requests, launches))
    # A kernel that follows addresses from data may reach a temporary that it is not given.
    shared = not any(variant.binary.metadata.indirect for launch in launches for variant in launch.variants)
    slots: list[list[int]] = []
    for memory, life in lives.items():
        while life[1] + 1 < len(launches) and overlaps[life[1] + 1]:
            life[1] += 1
        free = [slot for slot in slots if shared and lives[slot[-1]][1] < life[0]]
        free.sort(key=lambda slot: all(sizes[other] is not sizes[memory] for other in slot))
        free[0].append(memory) if free else slots.append([memory])

    offsets: dict[int, Expr] = {}
    total = ZERO
    for slot in slots:
        offsets |= dict.fromkeys(slot, total)
        size = functools.reduce(lambda a, b: build("max", a, b), dict.fromkeys(sizes[memory] for memory in slot))
        total = build(
            "add", total, build("bit_and", build("add", size, constant(_ALIGNMENT - 1)), constant(-_ALIGNMENT))
        )
    return offsets, total


def lower(trace: Trace, launches: Sequence[Launch], provisional: bool = False) -> Path:
    tracer = trace.tracer
    if trace.result is None:
        refusal = Refusal(type(trace.refusal).__name__, str(trace.refusal) or _raised_at(trace.refusal))
        return Path(trace.root, tuple(tracer.steps), refusal)

    arguments = len(tracer.addresses)
    numbers = {index: number for number, index in enumerate([*range(arguments), *trace.returned])}
    temporaries = {index: bytes_of(layout) for index, layout in enumerate(trace.layouts) if index not in numbers}
    offsets, workspace = _place(temporaries, tracer.requests, launches)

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
    plan = Plan(tuple(trace.returned.values()), workspace, placed, renumbered(trace.result), provisional)
    return Path(trace.root, tuple(tracer.steps), plan)


def compiled(trace: Trace, provisional: bool = False) -> Path:
    return lower(trace, compile_launches(trace.tracer, [] if trace.refusal else trace.tracer.requests), provisional)


def _raised_at(error: BaseException | None) -> str:
    """A message for a bare `assert`."""
    assert error
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{os.path.basename(place.filename)}:{place.lineno}: {place.line}"
