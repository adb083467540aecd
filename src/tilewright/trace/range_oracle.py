"""The oracle of `prepare`, which answers from ranges of arguments. `facts.py` tells which answers are possible."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..errors import LimitError, TraceError
from ..plan.binary import Property
from ..plan.dtypes import DataType
from ..plan.expr import ZERO, Expr, Number, build, constant, leaf, postorder
from ..plan.tree import Guard, Operand
from ..plan.tuning import Subject, TuningKey, results_for
from ..plan.values import DEVICE_INPUTS
from .enumeration import possible_values
from .facts import Facts, values_of
from .growth import MAX_PATHS, Growth
from .intervals import Impossible, Range, Variable
from .launches import Request
from .nesting import Site
from .oracle import MustInline, Needs, Oracle, Preference
from .outcomes import Outcome, Question
from .record import Trace

if TYPE_CHECKING:
    from .prepare import Explorer

MAX_BRANCHES = 128  # on one path, that the ranges leave open
_INT32 = Range(-(2**31), 2**31 - 1)
_MULTIPROCESSORS = leaf(Variable("tw.multiprocessors()", Range(1, 2**16)))
_WORKSPACE = leaf(Variable("a workspace", Range(0)))
_READ = "read"  # in the serial of a variable for a value that is read

_VARIANTS = 5  # the most specializations of one launch

# An answer to one question, and the facts after it once they have been worked out.
Answer = tuple[Any, Facts | None]
_T = TypeVar("_T")


class Script(NamedTuple):
    """The start of a path, with the substitutions that were made along it."""

    answers: list[Answer]
    substituted: Mapping[Expr, Expr]


class RangeOracle(Oracle):
    """Answers for one path through ranges of arguments.

    It first repeats the answers in `script`. Past its end it takes the first possible answer to each question, and adds
    to `alternatives` a script for each other one.
    """

    def __init__(self, explorer: Explorer, script: Script, facts: Facts, growth: Growth) -> None:
        self._explorer, self._script, self._position, self._tuning = explorer, script.answers, 0, explorer.tuning
        self.facts = facts
        self._substituted = dict(script.substituted)
        self._preferences: dict[tuple[Subject, tuple[Expr, ...]], Preference] = {}
        self._branches = 0
        self.model = ""  # whose tuning results this path takes, if any
        self.alternatives: list[Script] = []
        self._growth = growth

    def start(self, inputs: Sequence[Number | Expr], last_strides: set[Expr]) -> None:
        self._inputs = [_MULTIPROCESSORS, *[ZERO] * (DEVICE_INPUTS - 1)]
        self._inputs += [value if isinstance(value, Expr) else constant(value) for value in inputs]
        self._last_strides = last_strides

    def substitute(self, root: Expr) -> Expr:
        """Rewrites an expression over registers as one over the specs' variables."""
        done = self._substituted
        for expr in postorder((root,), done):
            if expr.operands:
                done[expr] = self.facts.simplified(build(expr.op, *(done[operand] for operand in expr.operands)))
            else:
                done[expr] = expr if expr.op == "constant" else self._inputs[expr.value.register]
        return done[root]

    def _range(self, expr: Expr) -> Range:
        return self.facts.range_of(self.substitute(expr))

    def is_single(self, expr: Expr) -> bool:
        return self._range(expr).single

    def _fork(self, options: Callable[[], list[_T]], learn: Callable[[_T], Facts], text: str, *about: Expr) -> _T:
        """Answers the next question. `options` lists the possible answers; `learn` gives the facts after one."""
        if self._position == len(self._script):
            if not (answers := options()):
                raise Impossible
            if len(answers) > 1:
                self._growth.note(len(answers), text, about)
                self._explorer.branch()
                substituted = dict(self._substituted)
                self.alternatives += [Script([*self._script, (other, None)], substituted) for other in answers[1:]]
            self._script.append((answers[0], self.facts if len(answers) == 1 else None))
        answer: _T
        answer, facts = self._script[self._position]
        self.facts = learn(answer) if facts is None else facts
        self._script[self._position] = answer, self.facts
        self._position += 1
        return answer

    def answer(self, guard: Guard) -> Number:
        expr = self.substitute(guard.expr)

        def options() -> list[Any]:
            if guard.kind == "condition":
                return self._possible_truths(guard, expr)
            if (values := values_of(expr, self.facts, MAX_PATHS)) is None:
                raise self._too_many_values(guard, expr)
            return values

        value: Number = self._fork(options, lambda found: self.facts.assuming(expr, Range.of(found)), guard.text, expr)
        return value

    def _possible_truths(self, guard: Guard, expr: Expr) -> list[int]:
        outcome = self.facts.range_of(expr)
        exact = None if outcome.single else possible_values(expr, expr, self.facts.given)
        truths = [truth for truth in (1, 0) if outcome.admits(Range.of(truth)) and (exact is None or truth in exact)]
        self._branches += len(truths) > 1
        if self._branches > MAX_BRANCHES:
            names = " and ".join(part.value.label for part in postorder((expr,)) if part.op == "leaf")
            raise LimitError(
                f"{guard.origin}: the host code branches more than {MAX_BRANCHES} times on one path, last on "
                f"{guard.text}. Narrow {names}, or move the loop into a kernel."
            )
        return truths

    def _too_many_values(self, guard: Guard, expr: Expr) -> TraceError:
        variables = [part for part in postorder((expr,)) if part.op == "leaf"]
        unbounded = [part for part in variables if not self.facts.range_of(part).bounded]
        names = " and ".join(part.value.label for part in unbounded or variables)
        remedy = f"Bound {names} with max=" if unbounded else f"Narrow {names}"
        if not all(part.value.label.startswith("Dim(") for part in unbounded or variables):
            remedy = f"Give {names} as a fixed value, or an int as a bounded Dim"
        if any(isinstance(part.value.serial, tuple) and _READ in part.value.serial for part in variables):
            remedy = "Bound what is read with tw.require"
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
        powers = [build("next_power_of_2", self.substitute(size)) for size in sizes]
        results = [result for result in results_for(subject, self._tuning) if len(result.key.bucket) == len(sizes)]

        def within(bucket: tuple[int, ...] | None) -> Facts:
            facts = self.facts
            for power, value in zip(powers, bucket or (), strict=False):
                facts = facts.assuming(power, Range.of(value))
            return facts

        def buckets() -> list[Any]:
            possible = []
            for bucket in sorted({result.key.bucket for result in results}):
                with contextlib.suppress(Impossible):
                    within(bucket)
                    possible.append(bucket)
            # Some path must take the defaults throughout, for inputs that a winner refuses.
            settled = self.model and all(self.facts.range_of(power).single for power in powers)
            return possible if possible and settled else [None, *possible]

        if (bucket := self._fork(buckets, within, f"the tuned bucket of {subject.name}", *powers)) is None:
            return Preference()
        models = sorted({result.key.model for result in self._tuning if result.key.subject.target == subject.target})
        self.model = self.model or self._fork(lambda: models, lambda _: self.facts, "the device model")
        matching = (result for result in results if result.key.bucket == bucket)
        best = min(matching, key=lambda result: (result.key.model != self.model, result.key.model))
        return Preference(TuningKey(subject, self.model, bucket), best.winner, best)

    def call(self, site: Site) -> tuple[Trace, Sequence[Trace]]:
        last_strides = [at for at, argument in enumerate(site.arguments) if argument in self._last_strides]
        inputs = list(map(self.substitute, site.arguments))
        question = Question(site, inputs, _MULTIPROCESSORS, self.facts, last_strides)
        explored = self._explorer.callee(site, question)
        # A callee's tree refuses a call by itself, which is right unless its caller would catch the exception. To find
        # out, each kind is raised once at each place, on a path that is then dropped.
        place = _stack() if explored.refusals else None
        if place in self._explorer.caught:
            raise MustInline

        def options() -> list[Outcome | Exception]:
            refusals = [error for error in explored.refusals if (place, type(error)) not in self._explorer.probed]
            self._explorer.probed.update((place, type(error)) for error in refusals)
            return [*explored.outcomes, *refusals]

        outcome = self._fork(options, lambda _: self.facts, f"the form of {site.code.name}(...)", *inputs)
        if isinstance(outcome, Exception):
            self.probe = place, outcome
            raise outcome
        outputs, ranges = explored.for_caller(outcome, question)
        for variable, within in ranges.items():
            self.facts = self.facts.with_range(variable, self.facts.range_of(variable).meet(within))
        self._inputs += [*outputs, _WORKSPACE]
        return outcome.trace, explored.traces

    def read(self, dtype: DataType, labels: Sequence[str]) -> bool:
        """Forks into the plan that ends here and the paths that go on, on which a value may be any of its dtype."""
        if not self._fork(lambda: [False, True], lambda _: self.facts, "a read"):
            return False
        within = Range() if dtype.is_floating_point or dtype.bits == 64 else Range(-(2**dtype.bits), 2**dtype.bits)
        first = len(self._inputs)
        for at, label in enumerate(labels):
            self._inputs.append(leaf(Variable(label, within, dtype.is_floating_point, serial=(_READ, first + at))))
        return True

    def specializations(self, request: Request, addresses: Sequence[Expr]) -> list[Needs]:
        if any(self._range(size).high <= 0 for size in request.grid):
            return []
        by_size = not self._rows_are_aligned(request)
        properties = [self._properties_by_variant(operand, addresses, by_size) for operand in request.operands]
        wanted = [tuple(by_variant[variant] for by_variant in properties) for variant in range(_VARIANTS)]
        return list(dict.fromkeys(wanted))

    def _rows_are_aligned(self, request: Request) -> bool:
        """Whether a launch's rows are whole vectors in every call, so that it gains nothing from knowing more sizes.

        A row that is always shorter than a vector gains nothing either.
        """

        def is_settled(size: Range, stride: Range) -> bool:
            if stride == Range.of(1):
                return size.high < 16 or size.multiple % 16 == 0
            return size.high <= 1 or stride.multiple % 16 == 0

        return all(is_settled(self._range(size), self._range(stride)) for size, stride in request.dims)

    def _properties_by_variant(self, operand: Operand, addresses: Sequence[Expr], by_size: bool) -> list[Property]:
        """Returns what each specialization of a launch assumes of one operand, from the fastest to the most general.

        Three take 32-bit ints, and assume all that the ranges allow, only aligned pointers and unit strides, or only
        what is certain. The last two are the first and the third with 64-bit ints. Without `by_size`, none assumes that
        a size is a multiple of 16 unless it always is.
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
            best = certain | Property((pointer or by_size) and values.admits(Range(multiple=16)))
            usual = best if pointer else certain
        narrow = fits * values.admits(_INT32)
        properties = (best | narrow, usual | narrow, certain | narrow, best, certain)
        return [Property(assumed) & operand.watched for assumed in properties]


def _stack() -> Hashable:
    """Returns the instruction that each running function is at."""
    frame: FrameType | None = sys._getframe(2)
    places = []
    while frame:
        places.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(places)
