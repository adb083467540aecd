"""Keeps track of why a range needs as many plans as it does, so that `prepare` can say which `Dim` to narrow."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..errors import LimitError
from ..log import Report, notice
from ..plan.expr import Expr, postorder

MAX_PATHS = 4096  # for one function, target and combination of dtypes
_MANY_PATHS = 500  # so many are announced as soon as they are foreseen
_LISTED = 4  # the most lines, or Dims, that one message names
_MACHINERY = ("tilewright.", "triton.", "torch.", "numpy.", "contextlib.")


def _users_line() -> str:
    """Returns the innermost line outside the libraries, such as the one that has called an operator."""
    frame = sys._getframe()
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_MACHINERY):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@dataclass
class _Line:
    """The places where paths have parted under one line of the user's."""

    paths: int = 0  # that they have added
    widest: tuple[int, str] = (0, "")  # the most answers that one question had, and its text
    variables: dict[str, None] = field(default_factory=dict)

    def __str__(self) -> str:
        names = [*self.variables][:_LISTED] + ["more"] * (len(self.variables) > _LISTED)
        cause = f"paths part on {' and '.join(names)}; " if names else ""
        return f"{cause}{self.widest[1]} has {self.widest[0]} values"


class Growth:
    """Counts the paths of one function as they are found."""

    def __init__(self, name: str, report: Report) -> None:
        self._name, self._report = name, report
        self._lines: dict[str, _Line] = {}
        self._is_announced = False

    def note(self, answers: int, text: str, about: Iterable[Expr]) -> None:
        """Is told of a new question with several answers, and of the expressions that it is about."""
        line = self._lines.setdefault(_users_line(), _Line())
        line.paths += answers - 1
        line.widest = max(line.widest, (answers, text), key=lambda widest: widest[0])
        line.variables |= {expr.value.label: None for expr in postorder(about) if expr.op == "leaf"}

    def _causes(self) -> str:
        ranked = sorted(self._lines.items(), key=lambda entry: -entry[1].paths)[:_LISTED]
        return "".join(f"\n  {place}: {line}" for place, line in ranked)

    def check(self, done: int, pending: int) -> None:
        """Reports progress, and fails if there will be too many paths."""
        self._report(f"tracing {self._name}, path {done:,} of {done + pending:,} so far")
        if done + pending > MAX_PATHS:
            raise LimitError(
                f"{self._name}: these ranges need more than {MAX_PATHS} plans. Narrow the Dims, or move independent "
                f"parts into functions of their own, whose plans add instead of multiplying.{self._causes()}"
            )
        if done + pending > _MANY_PATHS and not self._is_announced:
            self._is_announced = True
            notice(f"{self._name} needs {done + pending:,} plans or more, which will take a while:{self._causes()}")
