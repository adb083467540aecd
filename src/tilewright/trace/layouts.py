"""The arithmetic of shapes and strides. It branches only where the answer changes what is launched."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

from ..errors import RefusedError
from ..plan.values import dense_strides
from .numbers import expr_of, extreme, guard, is_integer, select

Shape = tuple[Any, ...]


def statically_equal(a: Any, b: Any) -> bool:
    """Whether two numbers are equal for every call that gets here. It adds no guard."""
    return expr_of(a) is expr_of(b)


def all_of(conditions: Iterable[Any]) -> Any:
    result = True
    for condition in conditions:
        result = result & condition
    return result


def sizes_from(given: tuple[Any, ...]) -> Shape:
    """Takes both `f(2, 3)` and `f((2, 3))`."""
    sizes = tuple(given[0]) if len(given) == 1 and not is_integer(given[0]) and hasattr(given[0], "__len__") else given
    for size in sizes:
        if not is_integer(size):
            raise TypeError(f"a size must be an int, not {type(size).__name__}")
    return tuple(size * 1 if hasattr(size, "_traced") else int(size) for size in sizes)


def axis(dim: Any, rank: int) -> int:
    if not -rank <= (index := int(dim)) < rank:
        raise IndexError(f"dimension {index} is out of range for {rank} dimensions")
    return index % rank


def is_contiguous(shape: Shape, strides: Shape, name: str) -> bool:
    """As in PyTorch, the stride of a dimension of size 1 does not matter, and none of an empty tensor's do."""
    dense = dense_strides(shape)
    fits = all_of((stride == wanted) | (size == 1) for size, stride, wanted in zip(shape, strides, dense, strict=True))
    return guard(fits | (math.prod(shape) == 0), f"{name}.is_contiguous()")


def strides_like(shape: Shape, strides: Shape, name: str) -> Shape:
    """Dense strides in the same order. An expanded tensor has no order, and gives row-major ones."""
    dense = dense_strides(shape)
    if len(shape) < 2 or is_contiguous(shape, strides, name):
        return dense
    steps = [abs(stride) for stride in strides]
    ordered = all_of((step != 0) | (size == 1) for step, size in zip(steps, shape, strict=True))

    def stride(dim: int) -> Any:
        inner = (
            steps[other] < steps[dim] if other <= dim else steps[other] <= steps[dim] for other in range(len(shape))
        )
        return math.prod(select(is_inner, size, 1) for is_inner, size in zip(inner, shape, strict=True))

    return tuple(select(ordered, stride(dim), dense[dim]) for dim in range(len(shape)))


def complete_shape(shape: Shape, wanted: Shape) -> Shape:
    """Fills in a size of -1, and checks the number of elements."""
    old = list(shape)
    unknown = [dim for dim, size in enumerate(wanted) if size < 0]
    new = []
    for size in (size for dim, size in enumerate(wanted) if dim not in unknown):
        matches = [index for index, other in enumerate(old) if statically_equal(size, other)]
        old.pop(matches[0]) if matches else new.append(size)
    have, asked = math.prod(old), math.prod(new)
    if len(unknown) == 1 and wanted[unknown[0]] == -1 and asked != 0 and have % asked == 0:
        return (*wanted[: unknown[0]], have // asked, *wanted[unknown[0] + 1 :])
    if not unknown and (have == asked or math.prod(shape) == math.prod(wanted)):
        return wanted
    raise RefusedError(f"a tensor of shape {shape} cannot be given the shape {wanted}")


def view_strides(shape: Shape, strides: Shape, wanted: Shape) -> Shape | None:
    """The strides under which the same memory has another shape, if there are any."""
    old = [(size, stride) for size, stride in zip(shape, strides, strict=True) if not statically_equal(size, 1)]
    new = list(wanted)
    head: list[Any] = []
    tail: list[Any] = []
    while old and new and statically_equal(old[0][0], new[0]):
        head.append(old.pop(0)[1])
        new.pop(0)
    while old and new and statically_equal(old[-1][0], new[-1]):
        tail.insert(0, old.pop()[1])
        new.pop()
    if all_of(outer[1] == inner[0] * inner[1] for outer, inner in itertools.pairwise(old)):
        unit = old[-1][1] if old else math.prod(wanted[len(wanted) - len(tail) :])
        return (*head, *(stride * unit for stride in dense_strides(tuple(new))), *tail)
    if math.prod(shape) == 0:
        return dense_strides(wanted)
    middle = _regroup([(size, stride) for size, stride in old if size != 1], new)
    return None if middle is None else (*head, *middle, *tail)


def _regroup(old: list[tuple[Any, Any]], new: list[Any]) -> list[Any] | None:
    """Deals out each evenly spaced run of old dimensions to the new ones, from the innermost."""
    strides: list[Any] = []
    while old:
        count, unit = old.pop()
        while old and old[-1][1] == count * unit:
            count = count * old.pop()[0]
        dealt = 1
        while new and dealt < count:
            strides.insert(0, dealt * unit)
            dealt = dealt * new.pop()
        if dealt != count:
            return None
    return [1] * len(new) + strides


def slice_range(index: slice, size: Any) -> tuple[Any, Any, Any]:
    """The start, length and step."""
    step = 1 if index.step is None else index.step
    if step <= 0:
        raise RefusedError("the step of a slice must be positive")

    def bound(value: Any, default: Any) -> Any:
        if value is None:
            return default
        return select(value < 0, extreme("max", (value + size, 0)), extreme("min", (value, size)))

    start, stop = bound(index.start, 0), bound(index.stop, size)
    return start, (extreme("max", (stop - start, 0)) + step - 1) // step, step
