"""Finds the tuning buckets that prepared ranges reach, and for each some values of the Dims that lead there.

It tries sizes around each power of two, and not all sizes. A bucket that it misses takes the defaults.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import ArgumentError
from ..plan.expr import OPERATIONS, ZERO, Expr, Number, next_power_of_2, postorder
from ..plan.tuning import Labels, TuningKey
from ..trace.choices import Scope
from ..trace.intervals import Range
from ..trace.range_oracle import RangeOracle
from ..trace.record import Trace, with_callees

_MOST_TRIED = 4096  # combinations of values, for one scope on one path
_MOST_KEPT = 4  # for one bucket. Only the first is used if it leads there.

Sizes = dict[str, int]  # a value for each Dim
_Given = Mapping[Expr, Range]  # what the guards on a path say


@dataclass
class Bucket:
    """What is known of a bucket before it is tuned."""

    sizes: list[Sizes] = field(default_factory=list)
    defaults: set[Labels] = field(default_factory=set)  # what each path into it takes if it is not tuned


def _oracle(trace: Trace) -> RangeOracle:
    assert isinstance(trace.tracer.oracle, RangeOracle)
    return trace.tracer.oracle


def _variables(*roots: Expr) -> set[Expr]:
    return {expr for expr in postorder(roots) if expr.op == "leaf"}


def _around_powers_of_2(within: Range) -> list[int]:
    """Returns the ends of a range and its values on both sides of each power of two, the largest first."""
    step = within.multiple or 1
    if within.high - within.low < 32 * step:
        return list(range(within.high, within.low - 1, -step))
    near = ((1 << bits) // step * step + offset for bits in range(63) for offset in (0, step))
    values = {within.low, within.high, *near} - {math.inf}
    return sorted((value for value in values if within.low <= value <= within.high), reverse=True)


def _evaluated(order: Sequence[Expr], given: Mapping[Expr, int], facts: _Given) -> dict[Expr, Number] | None:
    """Returns the values of expressions, which come in postorder, or None if they contradict the facts."""
    values: dict[Expr, Number] = dict(given)
    for expr in order:
        if expr.op != "leaf":
            try:
                operands = [values[operand] for operand in expr.operands]
                values[expr] = OPERATIONS[expr.op](*operands) if operands else expr.value
            except (ArithmeticError, ValueError):
                return None
        if (fact := facts.get(expr)) and not fact.has(values[expr]):
            return None
    return values


def _points(sizes: Sequence[Expr], facts: _Given, dims: Mapping[Expr, str]) -> Iterator[tuple[tuple[int, ...], Sizes]]:
    """Yields values of the Dims for which the facts hold, the largest first, each after the bucket of `sizes`."""
    in_sizes = _variables(*sizes)
    relations = [expr for expr in facts if len(_variables(expr)) > 1]
    related, options = _variables(*relations), []
    for dim, name in dims.items():
        if not (within := facts.get(dim, dim.value.range)).bounded and dim in in_sizes:
            raise ArgumentError(f"Dim({name!r}) has no end, and so neither have the sizes to tune for. Give it max=.")
        order = list(postorder(expr for expr in facts if _variables(expr) == {dim}))
        values = [value for value in _around_powers_of_2(within) if _evaluated(order, {dim: value}, facts)]
        # A Dim that has no part in the bucket had best be small, but not 0, which may leave nothing to do.
        values = values if dim in in_sizes else sorted(values, key=lambda value: (value <= 0, abs(value)))
        options.append(values if dim in in_sizes else values[: 32 if dim in related else 1])

    combinations: Iterator[tuple[int, ...]] = itertools.product(*options)
    if math.prod(map(len, options)) > _MOST_TRIED:
        draw = random.Random(0)
        combinations = (tuple(map(draw.choice, options)) for _ in range(_MOST_TRIED))
    order = list(postorder((*relations, *sizes)))
    for combination in combinations:
        if (found := _evaluated(order, dict(zip(dims, combination, strict=True)), facts)) is not None:
            bucket = tuple(next_power_of_2(int(found[size])) for size in sizes)
            yield bucket, dict(zip(dims.values(), combination, strict=True))


def _defaults(scope: Scope) -> Labels:
    return tuple((name, choice.options[0]) for name, choice in scope.choices.items())


class Buckets:
    """Collects the buckets in the traces of one target and signature. `dims` has the name of each Dim's variable."""

    def __init__(self, dims: Mapping[Expr, str], model: str) -> None:
        self.found: dict[TuningKey, Bucket] = {}
        self._dims, self._model = dims, model
        self._seen: set[object] = set()

    def _is_known(self, expr: Expr) -> bool:
        """Whether the Dims alone decide it. The example decides the rest, such as an `int`."""
        return _variables(expr) <= self._dims.keys()

    def add(self, traces: Sequence[Trace]) -> None:
        for top in (trace for trace in traces if not trace.root.callee):
            for trace in with_callees([top]):
                for scope in trace.tracer.scopes:
                    if scope.preference and not scope.preference.labels:
                        self._add(scope, _oracle(trace), _oracle(top).facts.given)

    def _add(self, scope: Scope, oracle: RangeOracle, outer: _Given) -> None:
        facts = {expr: within for expr, within in {**outer, **oracle.facts.given}.items() if self._is_known(expr)}
        sizes = tuple(size if self._is_known(size) else ZERO for size in map(oracle.substitute, scope.sizes))
        subject = scope.subject()
        if (question := (subject, sizes, frozenset(facts.items()), _defaults(scope))) in self._seen:
            return
        self._seen.add(question)
        largest: dict[tuple[int, ...], Sizes] = {}
        for bucket, point in _points(sizes, facts, self._dims):
            largest.setdefault(bucket, point)
        for bucket, point in largest.items():
            entry = self.found.setdefault(TuningKey(subject, self._model, bucket), Bucket())
            entry.defaults.add(_defaults(scope))
            entry.sizes += [point] * (point not in entry.sizes and len(entry.sizes) < _MOST_KEPT)
