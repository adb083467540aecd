"""Interval analysis: the values that an expression can take, given the ranges of its variables.

`range_oracle.py` uses it to skip the branches that no input reaches. It may overestimate, which costs a plan that is
never used. It never underestimates, which would lose a plan.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ..plan.expr import INT64_MAX, INT64_MIN, ONE, OPERATIONS, Expr, Number, next_power_of_2, postorder

INFINITY: Any = math.inf
_PRACTICALLY_UNBOUNDED, _WIDEN_PAST = 2**61, 2**256


@dataclass(frozen=True, slots=True)
class Range:
    """The multiples of `multiple` from `low` to `high`, inclusive. An end with no bound is infinite."""

    low: Any = -INFINITY
    high: Any = INFINITY
    multiple: int = 1

    @staticmethod
    def of(value: Number) -> Range:
        return Range(value, value, abs(value) if isinstance(value, int) else 1)

    @property
    def single(self) -> bool:
        return bool(self.low == self.high)

    @property
    def bounded(self) -> bool:
        return bool(self.high - self.low < _PRACTICALLY_UNBOUNDED)

    def meet(self, other: Range) -> Range:
        """Returns the intersection. Raises `Impossible` if it is empty."""
        low, high, step = max(self.low, other.low), min(self.high, other.high), math.lcm(self.multiple, other.multiple)
        if step == 0:
            low, high = max(low, 0), min(high, 0)
        elif step > 1:
            low = low + -low % step if isinstance(low, int) else low
            high = high - high % step if isinstance(high, int) else high
        if low > high:
            raise Impossible
        return Range.of(low) if low == high else Range(low, high, step)

    def admits(self, other: Range) -> bool:
        """Whether the two ranges share a value."""
        try:
            return bool(self.meet(other))
        except Impossible:
            return False


class Impossible(BaseException):
    """Raised on a path that no input takes. It is no `Exception`, so that host code does not catch it."""


@dataclass(frozen=True, slots=True)
class Variable:
    """A leaf of the expressions that `prepare` puts in the place of registers."""

    label: str
    range: Range
    real: bool = False
    serial: object = None  # tells apart variables with one label

    @property
    def natural(self) -> bool:
        return bool(self.range.low >= 0)


Facts = dict[Expr, Range]  # what the guards so far say about some expressions
_TRUE_OR_FALSE = Range(0, 1)


def _sum(a: Range, b: Range) -> Range:
    return Range(a.low + b.low, a.high + b.high, math.gcd(a.multiple, b.multiple))


def _product(a: Range, b: Range) -> Range:
    corners = [x and y and x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    low, high = min(corners), max(corners)
    # Widened, since an int past the range of floats cannot be added to infinity.
    low, high = (
        -INFINITY if low < -_WIDEN_PAST else min(low, _WIDEN_PAST),
        INFINITY if high > _WIDEN_PAST else max(high, -_WIDEN_PAST),
    )
    return Range(low, high, a.multiple * b.multiple)


def _difference(a: Range, b: Range) -> Range:
    return _sum(a, _product(b, Range.of(-1)))


def _quotient(a: Range, b: Range) -> Range:
    if b.low < 0 or b.high == 0:
        return Range()
    divisors = max(b.low, 1), min(b.high, 2**64)
    corners = [x if abs(x) == INFINITY else x // y for x in (a.low, a.high) for y in divisors]
    return Range(min(corners), max(corners), a.multiple // b.low if b.single and a.multiple % b.low == 0 else 1)


def _remainder(a: Range, b: Range) -> Range:
    if b.low < 0 or b.high == 0:
        return Range()
    if b.single and a.multiple % b.low == 0:
        return Range.of(0)
    step = math.gcd(a.multiple, b.multiple)
    if b.single and _quotient(a, b).single:
        return Range(a.low % b.low, a.high % b.low, step)
    return Range(0, min(b.high - 1, a.high if a.low >= 0 else INFINITY), step)


def _monotonic(function: Callable[[int], int], a: Range) -> Range:
    """Returns the range of a function that never decreases, with negative arguments taken as 0."""
    return Range(function(max(a.low, 0)), a.high if a.high == INFINITY else function(max(a.high, 0)))


def _power_of_2(exponent: Range) -> Range:
    return _monotonic(lambda count: 1 << min(count, 64), exponent)


def _bit_and(a: Range, b: Range) -> Range:
    if b.single and b.low >= 0 and b.low & (b.low + 1) == 0 and a.high > 1:
        return _remainder(a, Range.of(b.low + 1))
    highs = [side.high for side in (a, b) if side.low >= 0]
    return Range(0, min(highs)) if highs else Range()


def _bit_or(a: Range, b: Range) -> Range:
    if min(a.low, b.low) < 0:
        return Range()
    return Range(max(a.low, b.low), _monotonic(lambda n: next_power_of_2(n + 1) - 1, union(a, b)).high)


def union(a: Range, b: Range) -> Range:
    """Returns a range that holds both."""
    return Range(min(a.low, b.low), max(a.high, b.high), math.gcd(a.multiple, b.multiple))


# The range of each operation's result, from those of its operands.
_RULES: dict[str, Callable[..., Range]] = {
    "add": _sum,
    "sub": _difference,
    "mul": _product,
    "floordiv": _quotient,
    "mod": _remainder,
    "min": lambda a, b: Range(min(a.low, b.low), min(a.high, b.high), union(a, b).multiple),
    "max": lambda a, b: Range(max(a.low, b.low), max(a.high, b.high), union(a, b).multiple),
    "bit_and": _bit_and,
    "bit_or": _bit_or,
    "shift_left": lambda a, b: _product(a, _power_of_2(b)),
    "shift_right": lambda a, b: _quotient(a, _power_of_2(b)),
    "next_power_of_2": lambda a: _monotonic(next_power_of_2, a),
    "bit_length": lambda a: _monotonic(int.bit_length, a) if a.low >= 0 else Range(0, 64),
    "select": lambda condition, a, b: (a if condition.low else b) if condition.single else union(a, b),
}


@functools.lru_cache(maxsize=4096)
def _polynomial(expr: Expr) -> dict[tuple[Expr, ...], int]:
    """Expands an expression into a sum of products: a coefficient for each tuple of factors."""
    if expr.op == "constant":
        return {(): expr.value}
    if expr.op not in ("add", "sub", "mul"):
        return {(expr,): 1}
    a, b = map(_polynomial, expr.operands)
    terms: Counter[tuple[Expr, ...]] = Counter()
    if expr.op != "mul":
        terms.update(a)
        terms.update(b) if expr.op == "add" else terms.subtract(b)
    elif len(a) * len(b) > 64:
        return {(expr,): 1}
    else:
        for left, right in itertools.product(a, b):
            terms[tuple(sorted(left + right, key=id))] += a[left] * b[right]
    return terms


def _compare(expr: Expr, known: Facts) -> Range:
    """Returns the range of a comparison. It subtracts the sides as polynomials, so that common terms cancel."""
    a, b = expr.operands
    terms = Counter(_polynomial(a))
    terms.subtract(_polynomial(b))
    products = (functools.reduce(_product, map(known.__getitem__, term), Range.of(n)) for term, n in terms.items())
    gap = functools.reduce(_sum, products, Range.of(0)).meet(_difference(known[a], known[b]))
    if expr.op == "lt":
        return _TRUE_OR_FALSE.meet(Range(int(gap.high < 0), int(gap.low < 0)))
    zero = Range.of(0)
    return _TRUE_OR_FALSE.meet(Range(int(gap == zero), int(gap.admits(zero) and known[a].admits(known[b]))))


def ranges(roots: Iterable[Expr], facts: Facts) -> Facts:
    """Returns the range of everything under the roots. Raises `Impossible` if the facts contradict each other there."""
    known: Facts = {}
    for expr in postorder(roots):
        operands = [known[operand] for operand in expr.operands]
        found = _TRUE_OR_FALSE if expr.boolean else Range(0) if expr.natural else Range()
        if not operands:
            found = Range.of(expr.value) if expr.op == "constant" else expr.value.range
        elif all(operand.single for operand in operands):
            with contextlib.suppress(ArithmeticError, ValueError):
                found = Range.of(OPERATIONS[expr.op](*(operand.low for operand in operands)))
        elif expr.op in ("eq", "lt"):
            found = _compare(expr, known)
        elif expr.op in _RULES and not expr.real:
            found = found.meet(_RULES[expr.op](*operands))
        known[expr] = found.meet(facts[expr]) if expr in facts else found
    return known


def range_of(expr: Expr, facts: Facts) -> Range:
    return ranges((expr,), facts)[expr]


def _implied(expr: Expr, truth: int, known: Facts) -> list[tuple[Expr, Range]]:
    """Returns the ranges that a condition's operands must lie in, if the condition has this truth."""
    a, b = expr.operands[:2]
    value = Range.of(truth)
    if expr.op == "bit_xor" and b is ONE:
        return [(a, Range.of(1 - truth))]
    if expr.op in ("bit_and", "bit_or"):
        both = truth == (expr.op == "bit_and")
        return [(one, value) for one, other in ((a, b), (b, a)) if both or known[other] == Range.of(1 - truth)]
    if expr.op == "lt" and truth:
        return [(a, Range(high=known[b].high - 1)), (b, Range(known[a].low + 1))]
    if expr.op == "lt":
        return [(a, Range(known[b].low)), (b, Range(high=known[a].high))]
    if expr.op == "eq" and truth:
        return [(a, known[b]), (b, known[a])]
    if expr.op == "eq" and known[b].single:
        return [
            (a, Range(known[a].low + (known[a].low == known[b].low), known[a].high - (known[a].high == known[b].low)))
        ]
    return []


def _narrow(variable: Expr, expr: Expr, facts: Facts) -> Range:
    """Bisects away the values at each end of a variable's range that the facts about an expression rule out."""

    def possible(low: int, high: int) -> bool:
        with contextlib.suppress(Impossible):
            return bool(range_of(expr, facts | {variable: whole.meet(Range(low, high))}))
        return False

    def first_possible(start: int, end: int) -> int:
        near, far, step = start, end, 1 if start <= end else -1
        while near != far and not possible(near, near):
            middle = near + (abs(far - near) // 2) * step
            near, far = (
                (near + step, middle) if middle != near and possible(*sorted((near, middle))) else (middle + step, far)
            )
        return near

    whole = range_of(variable, facts)
    low, high = max(whole.low, INT64_MIN), min(whole.high, INT64_MAX)
    # Trimming the last few values from an end that has no bound would be slow, and gain nothing.
    if low > INT64_MIN or not possible(low, -_PRACTICALLY_UNBOUNDED):
        low = first_possible(low, high)
    if high < INT64_MAX or not possible(max(low, _PRACTICALLY_UNBOUNDED), high):
        high = first_possible(high, low)
    if not possible(low, high):
        raise Impossible
    return whole.meet(Range(-INFINITY if low == INT64_MIN else low, INFINITY if high == INT64_MAX else high))


def assume(facts: Facts, expr: Expr, within: Range) -> Facts:
    """Returns the facts after learning that `expr` is `within` a range. Raises `Impossible` on a contradiction."""
    facts, pending = dict(facts), [(expr, within)]
    while pending:
        part, wanted = pending.pop()
        known = ranges((part,), facts)
        if part.real or (narrowed := known[part].meet(wanted)) == known[part]:
            continue
        facts[part] = narrowed
        if part.boolean and part.operands:
            pending += _implied(part, narrowed.low, known)
        elif part.op == "mod" and narrowed == Range.of(0) and known[part.operands[1]].single:
            pending.append((part.operands[0], Range(multiple=known[part.operands[1]].multiple)))
    for variable in postorder((expr,)):
        if variable.op == "leaf" and not variable.real:
            facts[variable] = _narrow(variable, expr, facts)
    ranges(facts, facts)  # raises if the narrower variables contradict an earlier fact
    return facts


def values_of(expr: Expr, facts: Facts, limit: int) -> list[Any] | None:
    """Returns a superset of the expression's values, or None if it is unbounded or has more than `limit`."""
    known = ranges((expr,), facts)
    found: dict[Expr, list[Any] | None] = {}
    for part, within in known.items():
        listed = [found[operand] for operand in part.operands]
        options: list[Iterable[Any]] = []
        if within.single:
            options.append([within.low])
        elif not part.real and within.high - within.low < limit * within.multiple:
            options.append(range(within.low, within.high + 1, within.multiple))
        if part.op == "next_power_of_2" and (within.high < 2**62 or part is not expr):
            options.append([0, *(1 << bits for bits in range(63))])
        if listed and math.prod(len(values) if values is not None else INFINITY for values in listed) <= 16 * limit:
            options.append(list(_results(part.op, listed)))
        sets = [{value for value in option if within.admits(Range.of(value))} for option in options]
        found[part] = sorted(set.intersection(*sets)) if sets else None
    values = found[expr]
    variables = [within for part, within in known.items() if part.op == "leaf"]
    bounded = known[expr].bounded or all(within.bounded for within in variables) or len(values or ()) < 32
    return values if values is not None and len(values) <= limit and bounded else None


def _results(op: str, listed: Iterable[list[Number] | None]) -> Iterable[Number]:
    """Yields an operation's result for each combination of its operands' values."""
    for operands in itertools.product(*(values or () for values in listed)):
        with contextlib.suppress(ArithmeticError, ValueError):
            yield OPERATIONS[op](*operands)
