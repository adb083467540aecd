"""Traces, checks and times the candidates of one scope on a device, for `search.py`."""

from __future__ import annotations

from collections.abc import Callable

from .. import _native
from ..errors import Error, OutOfMemoryError
from ..log import warn
from ..plan.tuning import Labels, TuningKey, show_labels
from ..plan.values import TensorInfo
from ..trace.lower import Pending, compile_launches, finish_compiling, start_compiling
from ..trace.numbers import last_known
from ..trace.record import Trace
from ..trace.tracer import Trial
from .compare import Comparer
from .sandbox import Sandbox, Unsafe, tensor_at
from .search import Candidate

REFUSED = "the host code refuses: "
_PARTIAL_SUMS = (
    "If they are meant to differ, as partial sums do, make the choice with tw.choose, in place of any triton.autotune, "
    "in a @tw.function that also combines them."
)


class DeviceBench:
    """The `Bench` for a real device. Candidates run in a sandbox, and must agree with the first that works."""

    def __init__(
        self, sandbox: Sandbox, key: TuningKey, trace_with: Callable[[Trial], Trace], before: Trace, start: int
    ) -> None:
        """Runs the first `start` launches of the trace `before`, which precede the scope and make its inputs."""
        self._sandbox, self._session, self._key, self._trace_with = sandbox, sandbox.session, key, trace_with
        self._traces: dict[Candidate, tuple[Trace, list[Pending]]] = {}
        self._loaded: dict[Candidate, _native.Function] = {}
        # The first working candidate's outputs: by memory for what it wrote, and from -1 down for its results.
        self._expected: dict[int, TensorInfo] | None = None
        self._comparer = Comparer(sandbox, before.tracer.target)
        self._flush_bytes = 4 * self._session.cache_bytes
        self._flush = sandbox.allocate(self._flush_bytes)

        launches = compile_launches(before.tracer, before.tracer.requests[:start])
        done = max(cut.launches for cut in before.tracer.cuts if cut.launches <= start)
        if any(memory < len(before.tracer.addresses) for memory in sandbox.protect(launches[:done], restorable=False)):
            raise Unsafe("the call has written to an argument before a read, so its start cannot be repeated")
        sandbox.protect(launches, restorable=False)
        if launches:
            self._session.run(sandbox.load(before, launches))

    def propose(self, labels: Labels) -> Candidate:
        try:
            traced = self._trace_with(Trial(self._key, labels))
        except Error as error:
            return Candidate(labels, {name: (label,) for name, label in labels}, [], str(error))
        tracer, scope = traced.tracer, traced.tracer.tried
        if scope is None:
            raise Unsafe("its host code takes different paths for the same arguments")
        taken = tuple((name, choice.taken) for name, choice in scope.choices.items())
        candidate = Candidate(taken, {name: choice.options for name, choice in scope.choices.items()}, [])
        if traced.refusal:
            candidate.problem = f"{REFUSED}{traced.refusal!r}"
            return candidate
        try:
            pending = [start_compiling(tracer, request) for request in tracer.requests[scope.first_launch :]]
        except Error as error:
            candidate.problem = str(error)
            return candidate
        candidate.compiling = [future for futures in pending for _, future in futures]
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
            snapshots = {tensor: self._sandbox.snapshot(tensor) for tensor in set(outputs.values())}
            self._expected = {key: snapshots[tensor] for key, tensor in outputs.items()}
        elif not all(self._agrees(key, outputs.get(key)) for key in self._expected.keys() | outputs.keys()):
            candidate.problem = f"its output differs from that of {show_labels(self._reference.labels)}"
            name = self._key.subject.name
            warn(f"{name}: {show_labels(candidate.labels)} is dropped, since {candidate.problem}. {_PARTIAL_SUMS}")

    def _run(self, candidate: Candidate) -> dict[int, TensorInfo]:
        """Runs a candidate once on restored inputs, and returns its outputs, keyed as `_expected` is."""
        sandbox, (traced, pending) = self._sandbox, self._traces.pop(candidate)
        scope = traced.tracer.tried
        assert scope
        launches = list(map(finish_compiling, traced.tracer.requests[scope.first_launch :], pending))
        outputs = {memory: sandbox.tensor(memory) for memory in sandbox.protect(launches, restorable=True)}
        for position, tensor in enumerate(scope.results):
            address = sandbox.address_of(traced, tensor.memory.index) + traced.evaluate(last_known(tensor.offset))
            outputs[-1 - position] = tensor_at(traced, tensor.described(), address)
        self._loaded[candidate] = sandbox.load(traced, launches)
        sandbox.restore(clear_inner=True)
        self._session.run(self._loaded[candidate])
        self._session.synchronize()
        return outputs

    def _agrees(self, key: int, found: TensorInfo | None) -> bool:
        """Whether one output matches. Memory that the reference did not write must be as it was."""
        assert self._expected is not None
        expected = self._expected.get(key)
        if key >= 0:
            return self._comparer.agree(self._sandbox.tensor(key), expected or self._sandbox.pristine(key))
        return bool(found and expected and self._comparer.agree(found, expected))

    def time(self, candidate: Candidate) -> float:
        self._sandbox.restore()
        # Besides emptying the cache, this keeps a GPU busy while the launches are queued behind it.
        self._session.clear(self._flush, self._flush_bytes)
        return self._session.time(self._loaded[candidate])
