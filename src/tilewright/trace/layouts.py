"""The arithmetic of shapes and strides behind `views.py`, on plain or symbolic sizes.

Each branch on a symbolic size is a guard, and can double the number of plans. So this code uses `select`, `&` and `|`
where it can, and branches only where the answer changes what is launched.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import Any

from ..errors import RefusedError
from ..plan.values import dense_strides
from .numbers import Condition, Scalar, Size, Symbolic, expr_of, extreme, guard, is_integer, select

Shape = tuple[Size, ...]  # sizes, or strides in elements


def statically_equal(a: Scalar, b: Scalar) -> bool:
    """Whether two numbers are equal for every call that gets here. It adds no guard."""
    return expr_of(a) is expr_of(b)


def all_of(conditions: Iterable[Condition | Symbolic]) -> Condition:
    """Returns the conjunction of conditions. It adds no guard, where `all` would add one for each."""
    result: Condition = True
    for condition in conditions:
        result = result & condition
    return result


def _is_scalar_tensor(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__") and value.ndim == 0


def as_number(value: Any) -> Any:
    """Returns the value of a 0-D tensor that stands for a size, as PyTorch allows, and anything else as it is."""
    return value.item() if _is_scalar_tensor(value) else value


def sizes_from(given: tuple[Any, ...]) -> Shape:
    """Returns the sizes in a `*args`, which may be written `f(2, 3)` or `f((2, 3))`."""
    is_one = len(given) == 1 and not is_integer(given[0]) and not _is_scalar_tensor(given[0])
    sizes = tuple(map(as_number, given[0] if is_one and hasattr(given[0], "__len__") else given))
    for size in sizes:
        if not is_integer(size):
            raise TypeError(f"a size must be an int, not {type(size).__name__}")
    return tuple(size * 1 if hasattr(size, "_traced") else int(size) for size in sizes)


def axis(dim: Size, rank: int) -> int:
    """Returns a dimension's index from 0, given one that may be negative."""
    if not -rank <= (index := int(dim)) < rank:
        raise IndexError(f"dimension {index} is out of range for {rank} dimensions")
    return index % rank


def is_contiguous(shape: Shape, strides: Shape, name: str, format_text: object = "") -> bool:
    """Whether a layout is row-major and dense, as one guard that names the tensor.

    As in PyTorch, the stride of a dimension of size 1 does not matter, and none of an empty tensor's do.
    """
    dense = dense_strides(shape)
    fits = all_of((stride == wanted) | (size == 1) for size, stride, wanted in zip(shape, strides, dense, strict=True))
    return guard(fits | (math.prod(shape) == 0), f"{name}.is_contiguous({format_text})")


def strides_like(shape: Shape, strides: Shape, name: str) -> Shape:
    """Returns dense strides that order the dimensions as `strides` does, as `torch.empty_like` would.

    An expanded tensor has no order, and gives row-major strides.
    """
    dense = dense_strides(shape)
    if len(shape) < 2 or is_contiguous(shape, strides, name):
        return dense
    magnitudes = [abs(stride) for stride in strides]
    ordered = all_of((stride != 0) | (size == 1) for stride, size in zip(magnitudes, shape, strict=True))

    def stride(dim: int) -> Size:
        inner = (
            magnitudes[other] < magnitudes[dim] if other <= dim else magnitudes[other] <= magnitudes[dim]
            for other in range(len(shape))
        )
        return math.prod(select(is_inner, size, 1) for is_inner, size in zip(inner, shape, strict=True))

    return tuple(select(ordered, stride(dim), dense[dim]) for dim in range(len(shape)))


def complete_shape(shape: Shape, wanted: Shape) -> Shape:
    """Returns `wanted` with its size of -1 filled in, and checks that it has as many elements as `shape`."""
    old = list(shape)
    unknown = [dim for dim, size in enumerate(wanted) if size < 0]
    new = []
    # Sizes that are on both sides cancel, which keeps them out of the guards.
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
    """Returns the strides under which the same memory has the shape `wanted`, or None if that needs a copy."""
    old = [(size, stride) for size, stride in zip(shape, strides, strict=True) if not statically_equal(size, 1)]
    new = list(wanted)
    head: list[Size] = []
    tail: list[Size] = []
    # Dimensions that stay as they are, at either end, keep their strides without a guard.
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


def _regroup(old: list[tuple[Size, Size]], new: list[Size]) -> list[Size] | None:
    """Returns strides for the sizes `new`, given the (size, stride) pairs `old`, or None if there are none.

    From the innermost, it merges old dimensions while they are evenly spaced, and splits each such run among new ones.
    """
    strides: list[Size] = []
    while old:
        count, unit = old.pop()
        while old and old[-1][1] == count * unit:
            count = count * old.pop()[0]
        covered: Size = 1
        while new and covered < count:
            strides.insert(0, covered * unit)
            covered = covered * new.pop()
        if covered != count:
            return None
    return [1] * len(new) + strides


def slice_range(index: slice, size: Size) -> tuple[Size, Size, Size]:
    """Returns the start, length and step of a slice of a dimension, clamped as Python does."""
    step = 1 if index.step is None else index.step
    if step <= 0:
        raise RefusedError("the step of a slice must be positive")

    def bound(value: Any, default: Size) -> Any:
        if value is None:
            return default
        value = as_number(value)
        return select(value < 0, extreme("max", (value + size, 0)), extreme("min", (value, size)))

    start, stop = bound(index.start, 0), bound(index.stop, size)
    return start, (extreme("max", (stop - start, 0)) + step - 1) // step, step


def reach(shape: Shape, strides: Shape) -> tuple[Size, Size]:
    """Returns the offsets of the lowest and highest elements of a tensor that is not empty, from its first."""
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(extreme("min", (span, 0)) for span in spans), sum(extreme("max", (span, 0)) for span in spans)


# ---- PyTorch's memory formats. They are known by their text, so that PyTorch need not be imported.

_CHANNELS_LAST_RANKS = {"torch.channels_last": 4, "torch.channels_last_3d": 5}


def preserves(memory_format: object) -> bool:
    """Whether a `memory_format` argument asks to keep the order of the dimensions."""
    return memory_format is None or str(memory_format) == "torch.preserve_format"


def format_order(memory_format: object, rank: int) -> list[int] | None:
    """Returns a memory format's dimensions from the outermost, or None if it is for another rank."""
    if preserves(memory_format) or str(memory_format) == "torch.contiguous_format":
        return list(range(rank))
    if str(memory_format) not in _CHANNELS_LAST_RANKS:
        raise TypeError(f"memory_format must be one of PyTorch's, not {memory_format!r}")
    return [0, *range(2, rank), 1] if rank == _CHANNELS_LAST_RANKS[str(memory_format)] else None


def format_strides(memory_format: object, shape: Shape) -> Shape:
    """Returns the strides of a new tensor in a memory format."""
    if (order := format_order(memory_format, len(shape))) is None:
        wanted = _CHANNELS_LAST_RANKS[str(memory_format)]
        raise RefusedError(f"{memory_format} needs a tensor of {wanted} dimensions, not {len(shape)}")
    strides = dense_strides(tuple(shape[dim] for dim in order))
    return tuple(strides[order.index(dim)] for dim in range(len(shape)))


def suggests_format(memory_format: object, shape: Shape, strides: Shape) -> Condition:
    """Whether this is the format that PyTorch's `suggest_memory_format` finds, under which `to` makes no copy.

    Strides that are not ordered as channels-last count as `contiguous_format`, dense or not.
    """
    order = format_order(memory_format, len(shape))
    if order is None or len(shape) not in _CHANNELS_LAST_RANKS.values():
        return order is not None
    least: Size = 0
    conditions = [strides[1] != 0]
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        conditions += [shape[dim] != 0, strides[dim] >= least, dim != 0 or least != strides[1]]
        least = strides[dim] * shape[dim]
    return all_of(conditions) == (str(memory_format) in _CHANNELS_LAST_RANKS)
