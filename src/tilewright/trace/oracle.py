"""Who answers the host code's questions."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..plan.binary import Property
from ..plan.expr import Evaluator, Expr, Number, next_power_of_2, signed
from ..plan.tree import Guard, Operand
from ..plan.tuning import Labels, Subject, TuningKey

Needs = tuple[Property, ...]


@dataclass(frozen=True, slots=True)
class Preference:
    key: TuningKey | None = None  # None on the path that serves every bucket
    labels: Labels | None = None  # None if nothing is tuned under the key


class Oracle(abc.ABC):
    device_index: int | None = None  # known in a call only

    @abc.abstractmethod
    def start(self, inputs: list[Any], last_strides: set[Expr]) -> None:
        """Gives what was passed for each register after the device's, and the registers of innermost strides."""

    @abc.abstractmethod
    def answer(self, guard: Guard) -> Number: ...

    def is_single(self, expr: Expr) -> bool:
        """Whether the expression has one value."""
        return True

    @abc.abstractmethod
    def prefer(self, subject: Subject, sizes: tuple[Expr, ...]) -> Preference: ...

    @abc.abstractmethod
    def specializations(
        self, grid: Sequence[Expr], operands: Sequence[Operand], addresses: Sequence[Expr]
    ) -> list[Needs]:
        """What to compile a launch for. `addresses` are those of the tensor arguments."""


class CallOracle(Oracle):
    """Answers from one call's arguments. Without `tuned`, it takes the defaults for every bucket."""

    def __init__(
        self,
        device_index: int,
        model: str,
        multiprocessors: int,
        tuned: Callable[[TuningKey], Labels | None] | None,
    ) -> None:
        self.device_index = device_index
        self._model, self._multiprocessors, self._tuned = model, multiprocessors, tuned

    def start(self, inputs: list[Any], last_strides: set[Expr]) -> None:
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
