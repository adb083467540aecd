"""Short ways to declare a rule.

A rule that launches a kernel itself is an `operator`, so that its choice of tiles adds no plans to its caller's.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from ... import ops
from ...ops.core.registry import operator
from ...ops.pointwise.engine import elementwise_body
from ...plan.dtypes import DataType
from ...trace.calls import Autocast, rule

_Body = TypeVar("_Body", bound=Callable[..., Any])


def without_out(body: Callable[..., Any]) -> Callable[..., Any]:
    """Hides the `out` of a function whose result may have another dtype than its operands, or may not be one."""
    signature, hidden = inspect.signature(body), functools.partial(body)
    parameters = [parameter for name, parameter in signature.parameters.items() if name != "out"]
    vars(hidden)["__signature__"] = signature.replace(parameters=parameters)
    return hidden


def library_rules(names: str, *, writes_out: bool = False, autocast: Autocast | None = None) -> None:
    """Enters operators that have PyTorch's own signature. Aliases follow a name, as in "abs/absolute"."""
    for group in names.split():
        body = getattr(ops, group.partition("/")[0])
        rule(*group.split("/"), autocast=autocast)(body if writes_out else without_out(body))


def scalar_rule(
    names: str, *, to_float: bool = True, dtype: DataType | None = None, autocast: Autocast | None = None
) -> Callable[[_Body], _Body]:
    """Enters a function of scalars as one kernel. Its parameters are the operator's, and all take part in promotion."""

    def enter(function: _Body) -> _Body:
        body = operator(elementwise_body(names.split()[0], function, to_float, dtype))
        rule(*names.split(), autocast=autocast)(body if dtype is None else without_out(body))
        return function

    return enter
