"""Oracles, which answer the questions that host code asks about symbolic numbers during a trace.

`CallOracle` answers from a real call's arguments. `RangeOracle`, in `prepare.py`, answers from ranges.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..plan.binary import Property
from ..plan.expr import Evaluator, Expr, Number, next_power_of_2, signed
from ..plan.tree import Guard, Operand
from ..plan.tuning import Labels, Subject, TuningKey, TuningResult

Needs = tuple[Property, ...]  # what one binary assumes of each operand of a launch


@dataclass(frozen=True, slots=True)
class Preference:
    """The tuning result that one function's choices follow on a path."""

    key: TuningKey | None = None  # None on the path that serves every bucket
    labels: Labels | None = None  # None if nothing is tuned under the key
    result: TuningResult | None = None  # in `prepare`, the entry of a tuning file that the labels come from


class Oracle(abc.ABC):
    """Decides the guards, the tuning results and the kernel specializations of one trace."""

    device_index: int | None = None  # known in a call only

    @abc.abstractmethod
    def start(self, inputs: Sequence[Number | Expr], last_strides: set[Expr]) -> None:
        """Receives what was passed for each register after the device's, and the registers of innermost strides."""

    @abc.abstractmethod
    def answer(self, guard: Guard) -> Number:
        """Returns the value that the guard's expression has on this path."""

    def is_single(self, expr: Expr) -> bool:
        """Whether the expression has only one possible value."""
        return True

    @abc.abstractmethod
    def prefer(self, subject: Subject, sizes: tuple[Expr, ...]) -> Preference:
        """Returns the tuning result for a subject whose bucket is made from these sizes."""

    @abc.abstractmethod
    def specializations(
        self, grid: Sequence[Expr], operands: Sequence[Operand], addresses: Sequence[Expr]
    ) -> list[Needs]:
        """Returns the specializations to compile a launch for. `addresses` are those of the tensor arguments."""


class CallOracle(Oracle):
    """Answers from one call's arguments. `tuned` looks up winners; without it, every choice takes its default."""

    def __init__(
        self,
        device_index: int,
        model: str,
        multiprocessors: int,
        tuned: Callable[[TuningKey], Labels | None] | None,
    ) -> None:
        self.device_index = device_index
        self._model, self._multiprocessors, self._tuned = model, multiprocessors, tuned

    def start(self, inputs: Sequence[Number | Expr], last_strides: set[Expr]) -> None:
        self.evaluate = Evaluator([self._multiprocessors, None, *inputs])

    def answer(self, guard: Guard) -> Number:
        value: Number = self.evaluate(guard.expr)
        return value

    def prefer(self, subject: Subject, sizes: tuple[Expr, ...]) -> Preference:
        if not self._tuned:
            return Preference()
        key = TuningKey(subject, self._model, tuple(next_power_of_2(self.evaluate(size)) for size in sizes))
        return Preference(key, self._tuned(key))

    def specializations(
        self, grid: Sequence[Expr], operands: Sequence[Operand], addresses: Sequence[Expr]
    ) -> list[Needs]:
        if min(map(self.evaluate, grid)) <= 0:
            return []

        def properties(operand: Operand) -> Property:
            value = self.evaluate(operand.value)
            if operand.kind == "pointer" and operand.memory < len(addresses):
                value = signed(value + self.evaluate(addresses[operand.memory]))
            return Property.of(value) & operand.watched if operand.watched else Property.NONE

        return [tuple(map(properties, operands))]
