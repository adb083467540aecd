"""Settles the choices of one call: takes stored results, and tunes each scope that has none.

A scope is one run of a function, or of a kernel under `triton.autotune` (`trace/choices.py`).
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from .. import _native
from ..backends.compiler import WORKERS
from ..backends.registry import backend_named
from ..backends.triton_compat.hooks import set_best_config
from ..environment import SWITCH_WORDS
from ..errors import ArgumentError, CompileError, Error, OutOfMemoryError, TraceError, TuningError
from ..log import log, progress
from ..plan.binary import Target
from ..plan.tree import Path
from ..plan.tuning import Labels, Timing, TuningKey, TuningResult, show_labels
from ..store import tuning as store
from ..trace.choices import Scope
from ..trace.host_code import HostCode
from ..trace.lower import compiled
from ..trace.nesting import Nesting
from ..trace.oracle import CallOracle
from ..trace.record import Trace, with_callees
from ..trace.tracer import Trial
from .bench import REFUSED, DeviceBench
from .sandbox import Sandbox, Unsafe
from .search import Candidate, search, winner_of

_DEFAULT_SECONDS = 10.0
_timing_lock = threading.Lock()  # two tunings at once would spoil each other's times
# The results that the disk cache could not take. One that is evicted from here is tuned again.
_unstored: dict[TuningKey, TuningResult] = {}
_MAX_UNSTORED = 4096


def _reset_lock() -> None:
    global _timing_lock
    _timing_lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_lock)


class _AllRefused(Exception):
    """The host code refuses the call under every candidate, so there is nothing to store."""


class OutOfTime(Exception):
    """The deadline of a whole job has passed. The search that it cut short has stored nothing."""


def budget() -> float:
    """Returns the seconds that TILEWRIGHT_TUNE allows for one function and bucket. 0 turns tuning off."""
    text = os.environ.get("TILEWRIGHT_TUNE", "").strip().lower() or "on"
    try:
        seconds = _DEFAULT_SECONDS * SWITCH_WORDS[text] if text in SWITCH_WORDS else float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e6:
        raise ArgumentError(f"TILEWRIGHT_TUNE is {text!r}. Give on, off, or a budget in seconds.")
    return seconds


def _reasons(failed: list[Candidate]) -> str:
    """Returns a line for each distinct problem of the candidates."""
    by_problem: dict[str, list[Candidate]] = {}
    for candidate in failed:
        by_problem.setdefault(candidate.problem, []).append(candidate)
    return "".join(
        f"\n  {show_labels(first.labels)}{f' and {len(others)} more' if others else ''}: {problem}"
        for problem, (first, *others) in list(by_problem.items())[:16]
    )


class Tuner:
    """Tunes one call. `trace` runs its host code with an oracle, and for a candidate with a trial.

    Without `code`, which is that host code, every nested call is inlined. `read` has the values that the call has read.
    """

    def __init__(
        self,
        session: _native.Session,
        target: Target,
        trace: Callable[..., Trace],
        code: HostCode | None,
        read: Sequence[int] = (),
    ) -> None:
        self._session, self._target, self._trace, self._code = session, target, trace, code
        self.results: dict[TuningKey, TuningResult | None] = {}
        self._provisional, self._deadline, self._read = False, math.inf, read

    def _toolchain(self) -> str:
        return backend_named(self._target.backend).toolchain(self._target)

    def stored(self, key: TuningKey) -> TuningResult | None:
        return store.stored(key, self._toolchain()) or _unstored.get(key)

    def _labels(self, key: TuningKey) -> Labels | None:
        if key not in self.results:
            self.results[key] = self.stored(key)
        return result.winner if (result := self.results[key]) else None

    def trace(self, trial: Trial | None = None, defaults: bool = False, flat: bool = False) -> Trace:
        """Traces the call with the winners known so far, or with `defaults` as if nothing were tuned."""
        session, tuned = self._session, None if defaults else self._labels

        def run(nesting: Nesting | None) -> Trace:
            oracle = CallOracle(session.index, session.model, session.multiprocessors, tuned, self._read)
            return self._trace(oracle, trial, nesting=nesting)

        if trial or flat or not self._code:  # a sandbox runs launches, and no calls
            return run(None)
        nesting = Nesting(self._code, inlines_first=True)
        try:
            return run(nesting)
        except TraceError:
            # A nested function may have left a tensor or a size in a variable, which works only if it is inlined.
            if not nesting.has_functions:
                raise
        return run(Nesting(self._code, inlines_first=True, operators_only=True))

    def tune(self, deadline: float) -> None:
        """Fills `results`, and compiles nothing but candidates. `deadline` is a time of `time.monotonic`."""
        self._deadline = deadline
        self._tuned_trace()

    def settle(self) -> tuple[Trace, dict[Trace, Path]]:
        """Tunes what has no result, and returns the call's trace, and the compiled paths of that and its callees."""
        traced, paths = self._usable_paths(self._tuned_trace())
        for made in paths:
            for kernel, config in made.tracer.best_configs.items():
                set_best_config(kernel, config)
        return traced, paths

    def _usable_paths(self, traced: Trace) -> tuple[Trace, dict[Trace, Path]]:
        """Returns the trace and paths with the winners, or with the defaults if the winners cannot serve this call."""
        # After a read, the plans before it have run, and the call cannot start again with the defaults.
        failure, is_tuned = None, not self._read and any(made.tuned for made in with_callees([traced]))
        try:
            paths = compiled(traced, self._provisional)
            if not (traced.refusal and is_tuned):
                return traced, paths
        except CompileError as error:
            if not is_tuned:
                raise
            failure = error
        if traced.tracer.nested:  # the steps of two traces can be joined only if they have the same registers
            return self._usable_paths(self.trace(flat=True))
        # A winner need not accept, or compile for, every call of its bucket. The others go on to the defaults.
        untuned = self.trace(defaults=True, flat=True)
        if untuned.refusal and failure:
            raise failure
        if untuned.refusal:
            return traced, paths
        path = compiled(untuned)[untuned]
        steps = (*traced.tracer.steps, *(step for step in path.steps if step.guard.kind != "preference"))
        return untuned, {untuned: replace(path, steps=steps)}

    def _tuned_trace(self) -> Trace:
        """Tunes one scope after another, and returns the trace with all their winners.

        Inner scopes end first, so each is tuned alone, before the one that encloses it.
        """
        failures: dict[TuningKey, Error] = {}
        while True:
            traced = self.trace()
            untuned = [
                scope.preference.key
                for scope in traced.scopes()
                if scope.preference and scope.preference.key and scope.preference.labels is None
                # A refusal is worth tuning around only if a choice may have caused it.
                if not (traced.refusal and scope.completed)
            ]
            if not untuned or not budget():
                return traced
            if self._session.capturing():
                self._provisional = True
                return traced
            if (key := next((key for key in untuned if key not in failures), None)) is None:
                raise failures[untuned[0]]
            try:
                self.results[key] = self._result(key, traced)
                failures.clear()  # they may have come from a default that is now replaced
            except Error as error:  # another choice of an enclosing scope may do without this one
                failures[key] = error

    def _result(self, key: TuningKey, traced: Trace) -> TuningResult:
        """Returns a scope's result, tuned here or by another process. It has no winner if no trial can be made."""
        if traced.tracer.nested:
            traced = self.trace(Trial(key, ()))  # which inlines everything, and ends with the scope
        if not (scope := traced.tracer.first_with.get(key)) or scope.has_read:
            return TuningResult(key, ())
        requests = traced.tracer.requests[scope.first_launch : scope.end_launch]
        if scope.completed and requests and all(min(map(traced.evaluate, r.grid)) <= 0 for r in requests):
            return TuningResult(key, ())  # nothing would be compiled or compared, so any candidate could win
        try:
            with _timing_lock:
                result = _unstored.get(key) or store.fetch(
                    key, self._toolchain(), lambda: self._tune(key, traced, scope)
                )
        except _AllRefused:
            return TuningResult(key, ())
        except (OutOfMemoryError, Unsafe) as cause:
            log(f"tune {key.subject.name}: the defaults stand, since no trial can be made: {cause}")
            return TuningResult(key, ())
        if not store.stored(key, self._toolchain()):
            _unstored[key] = result
            for oldest in list(_unstored)[:-_MAX_UNSTORED]:
                _unstored.pop(oldest, None)
        return result

    def _tune(self, key: TuningKey, traced: Trace, scope: Scope) -> TuningResult:
        name, start = key.subject.name, time.perf_counter()
        showing = progress(f"tuning {name}", in_logs=False)
        with Sandbox(self._session, traced, scope.first_memory) as sandbox, showing as report:
            bench = DeviceBench(sandbox, key, self.trace, traced, scope.first_launch)
            seconds = min(budget(), self._deadline - time.monotonic())
            tried = search(bench, seconds, max(8, 3 * WORKERS), lambda done: report(f"{len(done)} candidates"))
        if time.monotonic() >= self._deadline:
            raise OutOfTime("the time is up")
        winner = winner_of(tried)
        if all(candidate.problem.startswith(REFUSED) for candidate in tried):
            raise _AllRefused
        if winner.problem:
            raise TuningError(f"{name}: none of its {len(tried)} candidates works on {key.model}:{_reasons(tried)}")
        log(
            f"tune {name} for sizes up to {key.bucket}: no stored result; {show_labels(winner.labels)} wins of "
            f"{len(tried)} with {winner.seconds * 1e6:.1f} µs, took {time.perf_counter() - start:.2f} s"
        )
        ranked = sorted(tried, key=lambda candidate: candidate.seconds)
        table = tuple(Timing(c.labels, None if c.problem else c.seconds, c.problem) for c in ranked)
        return TuningResult(key, winner.labels, table)
