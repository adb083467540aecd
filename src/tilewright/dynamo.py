"""Keeps `torch.compile` out of our own Python, which a call from compiled code would otherwise have it trace."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def outside_dynamo(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Returns the function under `torch.compiler.disable`, without importing Dynamo, which takes seconds."""
    disabled: list[Callable[_Parameters, _Result]] = []

    @functools.wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if not hasattr(sys.modules.get("torch._dynamo"), "disable"):
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return wrapper
