"""Ahead-of-time tracing: follows every path that ranges of arguments allow, and compiles them all.

`explore` runs the host code once for each path, with a `RangeOracle` that gives different answers each time. A nested
function is explored in the same way, once for all the calls that give it equal ranges.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Hashable, Sequence

from ..backends import compiler
from ..errors import CompileError, TraceError
from ..log import Report
from ..plan.binary import Target
from ..plan.tree import Path
from ..plan.tuning import TuningResult
from .caller import Caller
from .facts import Facts
from .growth import Growth
from .host_code import HostCode
from .intervals import Impossible
from .lower import Lowering, finish_compiling, start_compiling
from .nesting import Nesting, Site
from .oracle import MustInline
from .outcomes import Explored, Question
from .range_oracle import RangeOracle, Script
from .record import Trace, with_callees
from .run import is_fault, trace

_MOST_INLINED_CALLS = 8  # on one path. With more, tracing equal calls once is worth the call steps.


class _StartAgain(BaseException):
    """The exploration has changed its mind about which calls to inline. Host code must not catch this."""


class Explorer:
    """Explores one function for one target and signature.

    It inlines every call for as long as plans cannot multiply, since such a bundle needs nothing of the runtime.
    """

    def __init__(self, code: HostCode, tuning: Sequence[TuningResult], report: Report) -> None:
        self.tuning, self._report = tuning, report
        self.nesting = Nesting(code, flat=True, on_call=self._count_call)
        self.probed: set[tuple[Hashable, type]] = set()  # where a callee's refusal was raised in its caller
        self.caught: set[Hashable] = set()  # the places where the caller handled it
        self._branching: set[int] = set()  # the calls in which paths have parted
        self._callees: dict[Hashable, Explored | None] = {}  # None for one that must be inlined

    def _start_again(self, operators_only: bool = False) -> _StartAgain:
        self.nesting = Nesting(self.nesting.top, operators_only=operators_only or self.nesting.operators_only)
        self.probed.clear()
        self._callees.clear()
        return _StartAgain()

    def _count_call(self) -> None:
        if self.nesting.count > _MOST_INLINED_CALLS:
            raise self._start_again()

    def branch(self) -> None:
        """Is told of each new question that has several answers."""
        self._branching.add(self.nesting.place)
        if self.nesting.flat and len(self._branching) > 1:
            raise self._start_again()

    def _paths(self, name: str, run: Callable[[RangeOracle], Trace], facts: Facts) -> list[Trace]:
        traces: list[Trace] = []
        # The shortest script first: it has the most branches left, so too many paths are found out soonest.
        pending, growth = [Script([], {})], Growth(name, self._report)
        while pending:
            oracle = RangeOracle(self, pending.pop(0), facts, growth)
            traced = None
            try:
                traced = run(oracle)
            except Impossible:
                pass
            except TraceError:
                if not (oracle.model or oracle.probe):  # with a model, the path with the defaults serves these inputs
                    raise
            if oracle.probe and not (traced and traced.refusal is oracle.probe[1]):
                self.caught.add(oracle.probe[0])
                raise self._start_again()
            traces += [traced] if traced and not oracle.probe else []
            for script in oracle.alternatives:
                bisect.insort(pending, script, key=lambda script: len(script.answers))
            growth.check(len(traces), len(pending))
        return traces

    def callee(self, site: Site, question: Question) -> Explored:
        """Returns the paths that a nested function can take in a call. It may raise `MustInline`."""

        def run(oracle: RangeOracle) -> Trace:
            traced = site.trace(oracle, question.inputs, question.last_strides)
            if not site.is_repeatable():  # each of its paths would change the state once more
                raise self._start_again(operators_only=True)
            if traced.refusal and is_fault(traced.refusal):
                raise traced.refusal if isinstance(traced.refusal, TraceError) else MustInline
            return traced

        if question.key not in self._callees:
            self._callees[question.key] = None
            try:
                self._callees[question.key] = Explored(question, self._paths(site.code.name, run, question.facts))
            except TraceError:
                raise MustInline from None
        if (explored := self._callees[question.key]) is None or not explored.outcomes:
            raise MustInline
        return explored

    def function(self, run: Callable[[RangeOracle, Nesting], Trace]) -> list[Trace]:
        def run_once(oracle: RangeOracle) -> Trace:
            self.nesting.count = 0
            return run(oracle, self.nesting)

        while True:
            try:
                return self._paths(self.nesting.top.name, run_once, Facts())
            except _StartAgain:
                pass
            except TraceError:
                # A nested function may have left a tensor or a size in a variable, which works only if it is inlined.
                if not self.nesting.has_functions:
                    raise
                self._start_again(operators_only=True)


def explore(
    code: HostCode,
    configuration: str,
    values: Sequence[object],
    target: Target,
    tuning: Sequence[TuningResult],
    caller: Caller,
    report: Report,
) -> list[Trace]:
    """Returns a trace for each path that the ranges in `values` allow, after those of the functions that they call.

    If every path refuses, it raises that error.
    """
    traces = Explorer(code, tuning, report).function(
        lambda oracle, nesting: trace(code, configuration, values, target, oracle, caller=caller, nesting=nesting)
    )
    if refusal := all(made.refusal for made in traces) and traces[0].refusal:
        raise refusal
    return with_callees(traces)


def compile_all(traces: Sequence[Trace], report: Report) -> dict[Trace, Path]:
    """Compiles the launches of all the traces in parallel, and returns their paths. Callees come first in both."""
    report(f"listing the binaries of {len(traces):,} paths")
    with compiler.batch():
        work = [[(r, start_compiling(t.tracer, r)) for r in t.requests] for t in traces]
    futures = {future for launches in work for _, pending in launches for _, future in pending}
    finished = itertools.count(1)
    report(f"compiling {len(futures):,} binaries")
    for future in futures:
        future.add_done_callback(lambda _: report(f"compiled {next(finished):,} of {len(futures):,} binaries"))
    lowering = Lowering()
    for traced, launches in zip(traces, work, strict=True):
        try:
            lowering.add(traced, [finish_compiling(*launch, prepared=True) for launch in launches])
        except CompileError:
            if not traced.tuned:  # the path with the defaults serves these inputs
                raise
    return lowering.paths
