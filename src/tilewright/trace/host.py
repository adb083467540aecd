"""What host code calls, apart from kernels and the methods of its tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from ..errors import ArgumentError, RefusedError
from ..plan.binary import Target
from ..plan.dtypes import as_dtype
from ..plan.expr import Input, leaf
from ..plan.traits import Traits
from ..plan.values import MULTIPROCESSORS
from .layouts import sizes_from
from .numbers import extreme, wrap
from .recorder import current

_Option = TypeVar("_Option")


def empty(shape: Any, dtype: Any = "float32") -> Any:
    """A new row-major tensor on the call's device. Unless it is returned, it lives in the call's workspace."""
    return current().allocate(sizes_from((shape,)), as_dtype(dtype))


def empty_like(tensor: Any, dtype: Any = None) -> Any:
    """A new dense tensor with the shape of another, and its dimensions in the same order in memory."""
    return current().own(tensor).like(dtype)


def zeros(shape: Any, dtype: Any = "float32") -> Any:
    """`empty`, and a launch that clears it."""
    return empty(shape, dtype).zero_()


def zeros_like(tensor: Any, dtype: Any = None) -> Any:
    """`empty_like`, and a launch that clears it."""
    return empty_like(tensor, dtype).zero_()


def require(condition: Any, message: str) -> None:
    """Refuses the call unless the condition holds, in Python and in C."""
    if not condition:
        raise RefusedError(message)


def choose(name: str, options: Iterable[_Option]) -> _Option:
    """The fastest of options that all give the same results. The first is the default."""
    listed = list(options)
    if not isinstance(name, str) or not name.isidentifier() or not listed:
        raise ArgumentError(f"tw.choose takes a name like a variable's and at least one option, not {name!r}, {listed}")
    option: _Option = current().choose(name, listed)
    return option


def target() -> Target:
    """The target that the host code is being traced for."""
    traced: Target = current().target
    return traced


def traits() -> Traits:
    """What the hardware of that target offers."""
    return target().traits


def multiprocessors() -> Any:
    """How many multiprocessors the device has, or threads on a CPU. It is symbolic, like a size."""
    return wrap(leaf(Input(MULTIPROCESSORS, "tw.multiprocessors()", natural=True)))


def min(first: Any, *others: Any) -> Any:
    """The least of some numbers. Unlike Python's, it does not branch, so one plan serves every outcome."""
    return extreme("min", (first, *others))


def max(first: Any, *others: Any) -> Any:
    """The greatest of some numbers, with no branch."""
    return extreme("max", (first, *others))
