"""Interval arithmetic: the range of an operation's result, given those of its operands. `facts.py` builds on it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..plan.expr import Number, next_power_of_2

INFINITY: Any = math.inf
PRACTICALLY_UNBOUNDED, _WIDEN_PAST = 2**61, 2**256


class Range(NamedTuple):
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
        return bool(self.high - self.low < PRACTICALLY_UNBOUNDED)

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

    def has(self, value: Number) -> bool:
        is_multiple = self.multiple == 1 or not (value % self.multiple if self.multiple else value)
        return bool(self.low <= value <= self.high and is_multiple)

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


def sum_of(a: Range, b: Range) -> Range:
    return Range(a.low + b.low, a.high + b.high, math.gcd(a.multiple, b.multiple))


def product_of(a: Range, b: Range) -> Range:
    corners = [x and y and x * y for x in (a.low, a.high) for y in (b.low, b.high)]
    low, high = min(corners), max(corners)
    # Widened, since an int past the range of floats cannot be added to infinity.
    low, high = (
        -INFINITY if low < -_WIDEN_PAST else min(low, _WIDEN_PAST),
        INFINITY if high > _WIDEN_PAST else max(high, -_WIDEN_PAST),
    )
    return Range(low, high, a.multiple * b.multiple)


def difference_of(a: Range, b: Range) -> Range:
    return sum_of(a, product_of(b, Range.of(-1)))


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


def _rounded(function: Callable[[Any], Number], a: Range) -> Range:
    low, high = (function(end) if abs(end) < INFINITY else end for end in (a.low, a.high))
    return Range(low, high)


def _float_quotient(a: Range, b: Range) -> Range:
    """Rounding never reverses an order, so the ends are exact. It serves `math.ceil(rows / programs)`."""
    return Range(a.low / b.high, a.high / b.low) if 0 <= a.low < INFINITY and 1 <= b.low < INFINITY else Range()


def union(a: Range, b: Range) -> Range:
    """Returns a range that holds both."""
    return Range(min(a.low, b.low), max(a.high, b.high), math.gcd(a.multiple, b.multiple))


# The range of each operation's result, from those of its operands.
RULES: dict[str, Callable[..., Range]] = {
    "add": sum_of,
    "sub": difference_of,
    "mul": product_of,
    "floordiv": _quotient,
    "mod": _remainder,
    "min": lambda a, b: Range(min(a.low, b.low), min(a.high, b.high), union(a, b).multiple),
    "max": lambda a, b: Range(max(a.low, b.low), max(a.high, b.high), union(a, b).multiple),
    "bit_and": _bit_and,
    "bit_or": _bit_or,
    "shift_left": lambda a, b: product_of(a, _power_of_2(b)),
    "shift_right": lambda a, b: _quotient(a, _power_of_2(b)),
    "next_power_of_2": lambda a: _monotonic(next_power_of_2, a),
    "bit_length": lambda a: _monotonic(int.bit_length, a) if a.low >= 0 else Range(0, 64),
    "to_float": lambda a: _rounded(float, a),
    "fdiv": _float_quotient,
    "floor": lambda a: _rounded(math.floor, a),
    "ceil": lambda a: _rounded(math.ceil, a),
    "select": lambda condition, a, b: (a if condition.low else b) if condition.single else union(a, b),
}
