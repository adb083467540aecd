"""The questions that a trace has asked, and what their answers imply."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import _native
from ..errors import TraceError
from ..plan.binary import Target
from ..plan.expr import ONE, ZERO, Expr, Number, bits_of, constant, show
from ..plan.tree import Guard, Step
from .oracle import Oracle

_LIBRARIES = (
    "tilewright.trace.",
    "tilewright.backends.",
    "tilewright.arrange.",
    "tilewright.jit.",
    "tilewright.ops.pointwise.engine.",
    "tilewright.torch.lowering.",
    "triton.",
    "torch.",
    "numpy.",
)


def origin() -> str:
    """The innermost line of host code."""
    frame = sys._getframe()
    while frame.f_back and (module := f"{frame.f_globals.get('__name__')}.").startswith(_LIBRARIES):
        if module == "tilewright.trace.run." and (recorder := _native.recorder.get()):  # the host code has returned
            return str(recorder.definition)
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def untraceable(what: str, remedy: str) -> TraceError:
    return TraceError(f"{origin()}: {what}. {remedy}")


def current() -> Any:
    """The tracer of the host code that is running."""
    recorder = _native.recorder.get()
    if recorder is None:
        raise untraceable("this works only in host code", "Put @tw.function on the function that does it.")
    return recorder


class Recorder:
    def __init__(self, target: Target, oracle: Oracle) -> None:
        self.target = target
        self.oracle = oracle
        self.definition = ""  # the place of the outermost function
        self.steps: list[Step] = []
        self.adds_guards = True
        self._equal: dict[Expr, Expr] = {}

    def resolve(self, expr: Expr) -> Expr:
        """The simplest expression that the guards so far make equal to this one."""
        while expr in self._equal:
            expr = self._equal[expr]
        return expr

    def decide(self, condition: Expr, text: str = "", promised: bool = False) -> bool:
        """What is `promised` is taken as true without asking. It is a guard all the same, so a call is held to it."""
        condition = self.resolve(condition)
        if condition.op == "bit_xor" and condition.operands[1] is ONE and not text:
            return not self.decide(condition.operands[0])
        if condition.op == "constant":
            return bool(condition.value)
        holds = self.adds_guards and bool(self._ask("condition", condition, text, promised))
        if holds:
            self._learn(condition)
        return holds

    def pin(self, expr: Expr) -> Number:
        expr = self.resolve(expr)
        if expr.op == "constant":
            value: Number = expr.value
            return value
        return self._ask("float" if expr.real else "int", expr, "")

    def _ask(self, kind: str, expr: Expr, text: str, promised: bool = False) -> Number:
        guard = Guard(kind, expr, text or show(expr), origin())
        value = 1 if promised else self.oracle.answer(guard)
        self.steps.append(Step(guard, bits_of(value)))
        self._equal[expr] = constant(value)
        return value

    def _learn(self, truth: Expr) -> None:
        if truth.op == "bit_and":
            for part in truth.operands:
                if part.boolean and self.resolve(part) not in (ZERO, ONE):
                    self._equal[self.resolve(part)] = ONE
                    self._learn(part)
        elif truth.op == "eq":
            kept, replaced = sorted(map(self.resolve, truth.operands), key=_complexity)
            if kept is not replaced and replaced.op != "constant" and not kept.operands:
                self._equal[replaced] = kept


def _complexity(expr: Expr) -> tuple[int, int]:
    if expr.op == "leaf":
        return 1 + (not expr.natural), expr.value.register
    return 3 * bool(expr.operands), 0
