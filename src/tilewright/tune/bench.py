"""Traces, checks and times one scope's candidates in a sandbox."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from .. import _native
from ..errors import Error, OutOfMemoryError
from ..log import warn
from ..plan.tuning import Labels, TuningKey, show_labels
from ..trace.lower import Pending, finish_compiling, start_compiling
from ..trace.numbers import last_known
from ..trace.run import Trace
from ..trace.tracer import Trial
from .compare import Comparer
from .sandbox import Sandbox, Span, Unsafe, span_of
from .search import Candidate

REFUSED = "the host code refuses: "


class DeviceBench:
    def __init__(
        self, sandbox: Sandbox, key: TuningKey, trace_with: Callable[[Trial], Trace], before: Trace, start: int
    ) -> None:
        """`start` is the number of launches that come before the scope in the trace `before`."""
        self._sandbox, self._session, self._key, self._trace_with = sandbox, sandbox.session, key, trace_with
        self._traces: dict[Candidate, tuple[Trace, list[Pending]]] = {}
        self._loaded: dict[Candidate, _native.Function] = {}
        self._expected: dict[int, Span] | None = None  # by memory, and below 0 by result
        self._comparer = Comparer(sandbox, before.tracer.target)
        self._flush_bytes = 4 * self._session.cache_bytes
        self._flush = sandbox.allocate(self._flush_bytes)

        requests = before.tracer.requests[:start]
        pending = [start_compiling(before.tracer, request) for request in requests]
        launches = list(map(finish_compiling, requests, pending))
        sandbox.protect(launches, restorable=False)
        if launches:
            self._session.run(sandbox.load(before, launches))

    def propose(self, labels: Labels) -> Candidate:
        try:
            traced = self._trace_with(Trial(self._key, labels))
            tracer, scope = traced.tracer, traced.tracer.tried
            if scope is None:
                raise Unsafe("its host code takes different paths for the same arguments")
            requests = [] if traced.refusal else tracer.requests[scope.first_launch :]
            pending = [start_compiling(tracer, request) for request in requests]
        except Error as error:
            return Candidate(labels, {name: (label,) for name, label in labels}, [], str(error))
        candidate = Candidate(
            tuple((name, choice.taken) for name, choice in scope.choices.items()),
            {name: choice.options for name, choice in scope.choices.items()},
            [future for futures in pending for _, future in futures],
            f"{REFUSED}{traced.refusal!r}" if traced.refusal else "",
        )
        self._traces[candidate] = traced, pending
        return candidate

    def check(self, candidate: Candidate) -> None:
        try:
            outputs = self._run(candidate)
        except Error as error:
            if isinstance(error, OutOfMemoryError) and self._expected is None:
                raise
            candidate.problem = str(error)
            return
        if self._expected is None:
            self._reference = candidate
            self._expected = {
                key: replace(span, address=self._sandbox.duplicate(span.address, span.size))
                for key, span in outputs.items()
            }
        elif not all(self._agrees(key, outputs.get(key)) for key in self._expected.keys() | outputs.keys()):
            candidate.problem = f"its output differs from that of {show_labels(self._reference.labels)}"
            warn(f"{self._key.subject.name}: {show_labels(candidate.labels)} is dropped, since {candidate.problem}")

    def _run(self, candidate: Candidate) -> dict[int, Span]:
        sandbox, (traced, pending) = self._sandbox, self._traces.pop(candidate)
        scope = traced.tracer.tried
        assert scope
        launches = list(map(finish_compiling, traced.tracer.requests[scope.first_launch :], pending))
        outputs = {memory: sandbox.span(memory) for memory in sandbox.protect(launches, restorable=True)}
        for position, tensor in enumerate(scope.results):
            if tensor.memory.index >= scope.first_memory:
                offset = traced.tracer.oracle.evaluate(last_known(tensor.offset))  # type: ignore[attr-defined]
                address = sandbox.address_of(traced, tensor.memory.index) + offset
                outputs[-1 - position] = span_of(traced, tensor.described(), address)
        self._loaded[candidate] = sandbox.load(traced, launches)
        sandbox.restore(clear_inner=True)
        self._session.run(self._loaded[candidate])
        self._session.synchronize()
        return outputs

    def _agrees(self, key: int, found: Span | None) -> bool:
        assert self._expected is not None
        expected = self._expected.get(key)
        if key >= 0:
            address = expected.address if expected else self._sandbox.pristine_address(key)
            return self._comparer.agree(self._sandbox.span(key), address)
        if not found or not expected or replace(found, address=expected.address) != expected:
            return False
        return self._comparer.agree(found, expected.address)

    def time(self, candidate: Candidate) -> float:
        self._sandbox.restore()
        # Besides emptying the cache, this keeps a GPU busy while the launches are queued behind it.
        self._session.clear(self._flush, self._flush_bytes)
        return self._session.time(self._loaded[candidate])
