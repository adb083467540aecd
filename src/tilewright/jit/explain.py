"""A call's path, launches and tuning as text."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping

from ..backends.source import Constant
from ..backends.triton_compat.kernels import parameters
from ..plan.tree import Launch, Path, Plan, Step
from ..plan.tuning import TuningKey, TuningResult, show_labels
from ..trace.launches import Request
from ..trace.run import Trace


def _step(step: Step) -> str:
    guard, value = step.guard, step.value or 0
    if guard.kind == "condition":
        return f"{guard.text if value else f'not ({guard.text})'}  ({guard.origin})"
    shown = struct.unpack("<d", struct.pack("<q", value))[0] if guard.kind == "float" else value
    return f"{guard.text} is {shown}  ({guard.origin})"


def _launch(request: Request, launch: Launch, trace: Trace) -> Iterator[str]:
    kernel = request.source.kernel
    settings = [
        (p.name, a.value)
        for p, a in zip(parameters(kernel), request.source.arguments, strict=True)
        if p.is_constexpr and isinstance(a, Constant)
    ]
    shown = ", ".join(
        f"{name}={getattr(value, '__name__', value)}" for name, value in (*settings, *request.source.options)
    )
    yield f"  {launch.kernel}[{tuple(map(trace.evaluate, launch.grid))}]({shown})  ({request.origin})"
    for variant in launch.variants:
        metadata = variant.binary.metadata
        written = dict.fromkeys(trace.tracer.tensors[request.operands[at].memory].memory.name for at in metadata.writes)
        registers = f"{metadata.registers} registers, " if metadata.registers else ""
        yield f"    {metadata.threads} threads, {registers}{metadata.shared_bytes} bytes of shared memory"
        yield f"    writes {', '.join(written) or 'nothing'}"


def describe(name: str, trace: Trace, path: Path, results: Mapping[TuningKey, TuningResult | None]) -> str:
    lines = [f"{name}({', '.join(map(str, path.root.signature))}) on {path.root.target}", "path:"]
    lines += [f"  {_step(step)}" for step in path.steps if step.guard.kind != "preference"] or ["  no guards"]
    if not isinstance(path.leaf, Plan):
        return "\n".join([*lines, f"refused: {path.leaf.type}: {path.leaf.message}"])
    lines.append("launches:")
    for request, launch in zip(trace.tracer.requests, path.leaf.launches, strict=True):
        lines += _launch(request, launch, trace)
    lines.append(f"workspace: {trace.evaluate(path.leaf.workspace)} bytes")
    scopes = [scope for scope in trace.tracer.scopes if scope.choices]
    for scope in {(scope.subject(), scope.preference): scope for scope in scopes}.values():
        key = scope.preference and scope.preference.key
        result = results.get(key) if key else None
        how = "configured" if scope.fixed is not None else "not tuned"
        if key and result and result.table:
            how = f"tuned on {key.model} for sizes up to {key.bucket}"
        taken = tuple((choice, made.taken) for choice, made in scope.choices.items())
        lines.append(f"choices of {scope.subject().name}: {show_labels(taken)} ({how})")
        for row in result.table if result else ():
            outcome = "dropped" if row.seconds is None else f"{row.seconds * 1e6:.1f} µs"
            reason = row.problem and f": {row.problem.splitlines()[0]}"
            lines.append(f"  {outcome:>12}  {show_labels(row.labels)}{reason}")
    return "\n".join(lines)
