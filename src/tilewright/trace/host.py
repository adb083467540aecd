"""The functions that host code calls while it is traced: `tw.empty`, `tw.choose`, `tw.require` and the rest."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from ..errors import ArgumentError, RefusedError
from ..plan.binary import Target
from ..plan.dtypes import DTypeLike, as_dtype
from ..plan.expr import Input, leaf
from ..plan.traits import Traits
from ..plan.values import MULTIPROCESSORS
from .layouts import sizes_from
from .numbers import Condition, Scalar, Size, extreme, wrap
from .recorder import current
from .tensor import SymTensor

_Option = TypeVar("_Option")


def empty(shape: Size | Sequence[Size], dtype: DTypeLike = "float32") -> SymTensor:
    """Returns a new row-major tensor on the call's device. It lives in the call's workspace unless it is a result."""
    tensor: SymTensor = current().allocate(sizes_from((shape,)), as_dtype(dtype))
    return tensor


def empty_like(tensor: SymTensor, dtype: DTypeLike | None = None) -> SymTensor:
    """Returns a new dense tensor with the shape of another, and its dimensions in the same order in memory."""
    checked: SymTensor = current().own(tensor)
    return checked.like(dtype)


def zeros(shape: Size | Sequence[Size], dtype: DTypeLike = "float32") -> SymTensor:
    """Returns `empty(shape, dtype)` after a launch that clears it."""
    return empty(shape, dtype).zero_()


def zeros_like(tensor: SymTensor, dtype: DTypeLike | None = None) -> SymTensor:
    """Returns `empty_like(tensor, dtype)` after a launch that clears it."""
    return empty_like(tensor, dtype).zero_()


def require(condition: Condition, message: str) -> None:
    """Refuses the call unless the condition holds, in Python and in C."""
    if not condition:
        raise RefusedError(message)


def choose(name: str, options: Iterable[_Option]) -> _Option:
    """Returns the option that tuning finds fastest. All must give the same results, and the first is the default."""
    listed = list(options)
    if not isinstance(name, str) or not name.isidentifier() or not listed:
        raise ArgumentError(f"tw.choose takes a name like a variable's and at least one option, not {name!r}, {listed}")
    option: _Option = current().choose(name, listed)
    return option


def target() -> Target:
    """Returns the target that the host code is being traced for."""
    traced: Target = current().target
    return traced


def traits() -> Traits:
    """Returns what the hardware of that target offers."""
    return target().traits


def multiprocessors() -> Size:
    """Returns how many multiprocessors the device has, or threads on a CPU. It is symbolic, like a size."""
    count: Size = wrap(leaf(Input(MULTIPROCESSORS, "tw.multiprocessors()", natural=True)))
    return count


def min(first: Scalar, *others: Scalar) -> Any:
    """Returns the least of some numbers. Unlike Python's, it does not branch, so one plan serves every outcome."""
    return extreme("min", (first, *others))


def max(first: Scalar, *others: Scalar) -> Any:
    """Returns the greatest of some numbers, without a branch."""
    return extreme("max", (first, *others))
