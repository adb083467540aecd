"""Ahead-of-time tracing: follows every path that ranges of arguments allow.

`explore` runs the host code once for each path, with a `RangeOracle` that gives different answers each time.
`intervals.py` tells which answers are possible.
"""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..errors import CompileError, LimitError, TraceError
from ..plan.binary import Property, Target
from ..plan.expr import ZERO, Expr, Number, build, constant, leaf, postorder
from ..plan.tree import Guard, Operand, Path
from ..plan.tuning import Subject, TuningKey, TuningResult, results_for
from ..plan.values import DEVICE_INPUTS
from .caller import Caller
from .intervals import Facts, Impossible, Range, Variable, assume, range_of, values_of
from .lower import finish_compiling, lower, start_compiling
from .oracle import Needs, Oracle, Preference
from .run import Trace, trace
from .tracer import HostCode

MAX_PATHS = 4096  # for one target and one combination of dtypes
MAX_BRANCHES = 128  # on one path, that the ranges leave open
_INT32 = Range(-(2**31), 2**31 - 1)
_MULTIPROCESSORS = leaf(Variable("tw.multiprocessors()", Range(1, 2**16)))

_VARIANTS = 5  # the most specializations of one launch

# An answer to one question, and the facts after it once they have been worked out.
_Answer = tuple[Any, Facts | None]
_T = TypeVar("_T")


class RangeOracle(Oracle):
    """Answers for one path through ranges of arguments.

    It first repeats the answers in `script`. Past its end it takes the first possible answer to each question, and adds
    to `alternatives` a script for each other one.
    """

    def __init__(self, script: list[_Answer], tuning: Sequence[TuningResult]) -> None:
        self._script, self._position, self._tuning = script, 0, tuning
        self._facts: Facts = {}
        self._substituted: dict[Expr, Expr] = {}
        self._preferences: dict[tuple[Subject, tuple[Expr, ...]], Preference] = {}
        self._branches = 0
        self.model = ""  # whose tuning results this path takes, if any
        self.alternatives: list[list[_Answer]] = []
        self.widest_guard = (0, "")  # the most values that one guard had, and its text

    def start(self, inputs: Sequence[Number | Expr], last_strides: set[Expr]) -> None:
        self._inputs = [_MULTIPROCESSORS, *[ZERO] * (DEVICE_INPUTS - 1)]
        self._inputs += [value if isinstance(value, Expr) else constant(value) for value in inputs]
        self._last_strides = last_strides

    def _substitute(self, root: Expr) -> Expr:
        """Rewrites an expression over registers as one over the specs' variables."""
        done = self._substituted
        for expr in postorder((root,), done):
            if expr.operands:
                done[expr] = self._simplified(build(expr.op, *(done[operand] for operand in expr.operands)))
            else:
                done[expr] = expr if expr.op == "constant" else self._inputs[expr.value.register]
        return done[root]

    def _simplified(self, expr: Expr) -> Expr:
        """Drops a `min`, `max` or `select` whose outcome is known, so that equal sizes are seen to be equal."""
        if expr.op not in ("min", "max", "select"):
            return expr
        a, b = expr.operands[-2:]
        first = (
            {"min": build("lt", a, b), "max": build("lt", b, a)}[expr.op] if expr.op != "select" else expr.operands[0]
        )
        outcome = range_of(first, self._facts)
        return expr if not outcome.single else a if outcome.low else b

    def _range(self, expr: Expr) -> Range:
        return range_of(self._substitute(expr), self._facts)

    def is_single(self, expr: Expr) -> bool:
        return self._range(expr).single

    def _fork(self, options: Callable[[], list[_T]], learn: Callable[[_T], Facts]) -> _T:
        """Answers the next question. `options` lists the possible answers; `learn` gives the facts after one."""
        if self._position == len(self._script):
            if not (answers := options()):
                raise Impossible
            self.alternatives += [[*self._script, (other, None)] for other in answers[1:]]
            self._script.append((answers[0], self._facts if len(answers) == 1 else None))
        answer: _T
        answer, facts = self._script[self._position]
        self._facts = learn(answer) if facts is None else facts
        self._script[self._position] = answer, self._facts
        self._position += 1
        return answer

    def answer(self, guard: Guard) -> Number:
        expr = self._substitute(guard.expr)

        def options() -> list[Any]:
            if guard.kind == "condition":
                return self._possible_truths(guard, expr)
            if (values := values_of(expr, self._facts, MAX_PATHS)) is None:
                raise self._too_many_values(guard, expr)
            self.widest_guard = max(self.widest_guard, (len(values), f"{guard.text} ({guard.origin})"))
            return values

        value: Number = self._fork(options, lambda answer: assume(self._facts, expr, Range.of(answer)))
        return value

    def _possible_truths(self, guard: Guard, expr: Expr) -> list[int]:
        outcome = range_of(expr, self._facts)
        self._branches += not outcome.single
        if self._branches > MAX_BRANCHES:
            names = " and ".join(part.value.label for part in postorder((expr,)) if part.op == "leaf")
            raise LimitError(
                f"{guard.origin}: the host code branches more than {MAX_BRANCHES} times on one path, last on "
                f"{guard.text}. Narrow {names}, or move the loop into a kernel."
            )
        return [truth for truth in (1, 0) if outcome.admits(Range.of(truth))]

    def _too_many_values(self, guard: Guard, expr: Expr) -> TraceError:
        variables = [part for part in postorder((expr,)) if part.op == "leaf"]
        unbounded = [part for part in variables if not range_of(part, self._facts).bounded]
        names = " and ".join(part.value.label for part in unbounded or variables)
        remedy = f"Bound {names} with max=" if unbounded else f"Narrow {names}"
        if not all(part.value.label.startswith("Dim(") for part in unbounded or variables):
            remedy = f"Give {names} as a fixed value, or an int as a bounded Dim"
        if _MULTIPROCESSORS in variables:
            remedy = "Bound it with tw.min"
        return TraceError(
            f"{guard.origin}: the host code needs the exact value of {guard.text}, as a constexpr, a count or in "
            f"text, and it has more than {MAX_PATHS} here. {remedy}, or keep the value symbolic."
        )

    def prefer(self, subject: Subject, sizes: tuple[Expr, ...]) -> Preference:
        if (subject, sizes) not in self._preferences:
            self._preferences[subject, sizes] = self._preference(subject, sizes)
        return self._preferences[subject, sizes]

    def _preference(self, subject: Subject, sizes: tuple[Expr, ...]) -> Preference:
        """Forks on the buckets that have a tuning result, and once on each path on the device model."""
        powers = [build("next_power_of_2", self._substitute(size)) for size in sizes]
        results = [result for result in results_for(subject, self._tuning) if len(result.key.bucket) == len(sizes)]

        def within(bucket: tuple[int, ...] | None) -> Facts:
            facts = self._facts
            for power, value in zip(powers, bucket or (), strict=False):
                facts = assume(facts, power, Range.of(value))
            return facts

        def buckets() -> list[Any]:
            possible = []
            for bucket in sorted({result.key.bucket for result in results}):
                with contextlib.suppress(Impossible):
                    within(bucket)
                    possible.append(bucket)
            # Some path must take the defaults throughout, for inputs that a winner refuses.
            settled = self.model and all(range_of(power, self._facts).single for power in powers)
            return possible if possible and settled else [None, *possible]

        if (bucket := self._fork(buckets, within)) is None:
            return Preference()
        models = sorted({result.key.model for result in self._tuning if result.key.subject.target == subject.target})
        self.model = self.model or self._fork(lambda: models, lambda _: self._facts)
        matching = (result for result in results if result.key.bucket == bucket)
        best = min(matching, key=lambda result: (result.key.model != self.model, result.key.model))
        return Preference(TuningKey(subject, self.model, bucket), best.winner, best)

    def specializations(
        self, grid: Sequence[Expr], operands: Sequence[Operand], addresses: Sequence[Expr]
    ) -> list[Needs]:
        if any(self._range(size).high <= 0 for size in grid):
            return []
        properties = [self._properties_by_variant(operand, addresses) for operand in operands]
        wanted = [tuple(by_variant[variant] for by_variant in properties) for variant in range(_VARIANTS)]
        return list(dict.fromkeys(wanted))

    def _properties_by_variant(self, operand: Operand, addresses: Sequence[Expr]) -> list[Property]:
        """Returns what each specialization of a launch assumes of one operand, from the fastest to the most general.

        Three take 32-bit ints, and assume all that the ranges allow, only aligned pointers and unit strides, or only
        what is certain. The last two are the first and the third with 64-bit ints.
        """
        if not operand.watched:
            return [Property.NONE] * _VARIANTS
        pointer = operand.kind == "pointer"
        base = addresses[operand.memory] if pointer and operand.memory < len(addresses) else ZERO
        values = self._range(build("add", operand.value, base))
        one, fits = Property.ONE | Property.FITS_32_BITS, Property.FITS_32_BITS
        certain = Property.of(values.low) if values.single else Property(values.multiple % 16 == 0)
        certain |= fits * (_INT32.low <= values.low and values.high <= _INT32.high)
        if operand.value in self._last_strides and values.admits(Range.of(1)) and operand.watched & Property.ONE:
            best = usual = certain | one
        else:
            best = certain | Property(values.admits(Range(multiple=16)))
            usual = best if pointer else certain
        narrow = fits * values.admits(_INT32)
        properties = (best | narrow, usual | narrow, certain | narrow, best, certain)
        return [Property(assumed) & operand.watched for assumed in properties]


def explore(
    code: HostCode,
    configuration: str,
    values: Sequence[object],
    target: Target,
    tuning: Sequence[TuningResult],
    caller: Caller,
) -> list[Trace]:
    """Returns a trace for each path that the ranges in `values` allow. If every path refuses, it raises that error."""
    traces: list[Trace] = []
    # The shortest script first: it has the most branches left, so too many paths are found out soonest.
    pending: list[list[_Answer]] = [[]]
    widest_guard = (0, "")
    while pending:
        oracle = RangeOracle(pending.pop(0), tuning)
        try:
            traces.append(trace(code, configuration, values, target, oracle, caller=caller))
        except Impossible:
            pass
        except TraceError:
            if not oracle.model:  # otherwise the path with the defaults serves these inputs
                raise
        for script in oracle.alternatives:
            bisect.insort(pending, script, key=len)
        widest_guard = max(widest_guard, oracle.widest_guard)
        if len(traces) + len(pending) > MAX_PATHS:
            cause = f" {widest_guard[1]} alone has {widest_guard[0]} values." if widest_guard[0] > 2 else ""
            raise LimitError(f"{code.name}: these ranges need more than {MAX_PATHS} plans.{cause} Narrow the Dims.")
    if refusal := all(made.refusal for made in traces) and traces[0].refusal:
        raise refusal
    return traces


def compile_all(traces: Sequence[Trace], report: Callable[[str], None]) -> list[Path]:
    """Compiles the launches of all the traces in parallel, and returns their paths."""
    work = [[(r, start_compiling(t.tracer, r)) for r in t.tracer.requests if not t.refusal] for t in traces]
    paths = []
    for number, (traced, launches) in enumerate(zip(traces, work, strict=True), 1):
        report(f"plan {number} of {len(traces)}")
        try:
            paths.append(lower(traced, [finish_compiling(*launch, prepared=True) for launch in launches]))
        except CompileError:
            if not traced.tuned:  # as in `explore`
                raise
    return paths
