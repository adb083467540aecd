"""A traced tensor's shape and strides, and PyTorch's view methods, which launch nothing.

`tensor.py` adds the methods that allocate or copy, and `layouts.py` has the arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

from ..errors import RefusedError
from ..plan.dtypes import DataType, DTypeLike, find_dtype
from ..plan.values import MAX_RANK, Layout
from . import layouts
from .layouts import Shape, axis, sizes_from
from .numbers import Size, extreme, guard, is_integer, last_known, select
from .recorder import Recorder, current, untraceable

if TYPE_CHECKING:
    from typing_extensions import Self


def is_basic_index(index: Any) -> bool:
    """Whether an index gives a view: it has only ints, slices, None and an ellipsis."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(p is None or p is ... or type(p) is slice or (is_integer(p) and not isinstance(p, bool)) for p in parts)


@dataclass(frozen=True, eq=False)
class Memory:
    """An argument's storage, or a buffer that the host code allocated. Views of it share this object."""

    index: int  # the tensor arguments come first, then the buffers in the order of allocation
    name: str
    tracer: Recorder
    address: Size | None = None  # of an argument; a buffer has none until the call
    own: bool = False  # a Spec has promised that it overlaps no other


class Strided:
    """A view of a `Memory`. `element` is its dtype, and `steps` are its strides in elements."""

    def __init__(
        self, memory: Memory, element: DataType, sizes: Shape, steps: Shape, offset: Size = 0, whole: bool = False
    ) -> None:
        if len(sizes) > MAX_RANK:
            raise RefusedError(f"a tensor has at most {MAX_RANK} dimensions, not {len(sizes)}")
        self.memory, self.element, self.sizes, self.steps = memory, element, sizes, steps
        self.offset = offset  # in bytes
        self.whole = whole  # it has each element of a buffer exactly once

    def _with(self, sizes: Sequence[Size], steps: Sequence[Size], shift: Size = 0, whole: bool = False) -> Self:
        """Returns another view of the same memory, which starts `shift` elements further on."""
        offset = self.offset + shift * self.element.itemsize
        return type(self)(self.memory, self.element, tuple(sizes), tuple(steps), offset, whole and self.whole)

    def described(self) -> Layout:
        """Returns the dtype, shape and strides as a plan holds them."""
        return Layout(self.element, tuple(map(last_known, self.sizes)), tuple(map(last_known, self.steps)))

    def is_same_view(self, other: Strided) -> bool:
        """Whether the two have the same elements in the same places, whatever the call."""
        if (self.memory, self.element, self.ndim) != (other.memory, other.element, other.ndim):
            return False
        numbers = ((view.offset, *view.sizes, *view.steps) for view in (self, other))
        return all(map(layouts.statically_equal, *numbers))

    @property
    def shape(self) -> Shape:
        # Multiplying by 1 gives a plain int for a size that the guards have fixed since the view was made.
        return tuple(size * 1 for size in self.sizes)

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def dim(self) -> int:
        return len(self.sizes)

    @overload
    def size(self, dim: int) -> Size: ...
    @overload
    def size(self, dim: None = None) -> Shape: ...
    def size(self, dim: int | None = None) -> Shape | Size:
        return self.shape if dim is None else self.shape[axis(dim, self.ndim)]

    @overload
    def stride(self, dim: int) -> Size: ...
    @overload
    def stride(self, dim: None = None) -> Shape: ...
    def stride(self, dim: int | None = None) -> Shape | Size:
        return tuple(step * 1 for step in self.steps) if dim is None else self.steps[axis(dim, self.ndim)] * 1

    def numel(self) -> Size:
        return math.prod(self.sizes)

    nelement = numel

    def is_contiguous(self, memory_format: object = None) -> bool:
        if (order := layouts.format_order(memory_format, self.ndim)) is None:
            return False
        sizes, steps = (tuple(numbers[dim] for dim in order) for numbers in (self.sizes, self.steps))
        return layouts.is_contiguous(sizes, steps, self.memory.name, "" if order == sorted(order) else memory_format)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return int(self.size(0))

    # ---- Views

    def view(self, *shape: Size | Sequence[Size] | DTypeLike) -> Self:
        if len(shape) == 1 and (dtype := find_dtype(shape[0])):
            return self._reinterpreted(dtype)
        wanted = layouts.complete_shape(self.shape, sizes_from(shape))
        if (strides := layouts.view_strides(self.sizes, self.steps, wanted)) is None:
            raise RefusedError(f"the strides of {self.memory.name} allow no such view. Use reshape().")
        return self._with(wanted, strides, whole=True)

    def _reinterpreted(self, dtype: DataType) -> Self:
        """Returns a view of the same bytes as another dtype. A change of width resizes the last dimension."""
        old, new = self.element.itemsize, dtype.itemsize
        sizes, steps = self.sizes, self.steps
        if old != new:
            spans = (self.offset, *(count * old for count in sizes[-1:] + steps[:-1]))
            if not sizes or steps[-1] != 1 or not layouts.all_of(span % new == 0 for span in spans):
                raise RefusedError(f"{self.memory.name} cannot be viewed as {dtype}: its rows do not divide evenly")
            if self.memory.address is not None and self.memory.address % new != 0:
                raise RefusedError(f"{self.memory.name} is not aligned for {dtype}")
            sizes, steps = (*sizes[:-1], sizes[-1] * old // new), (*(step * old // new for step in steps[:-1]), 1)
        return type(self)(self.memory, dtype, sizes, steps, self.offset, self.whole)

    def as_strided(self, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None = None) -> Self:
        """Returns any view that stays between the first and last bytes of the argument or buffer under this one."""
        sizes, steps, name = sizes_from((size,)), sizes_from((stride,)), self.memory.name
        if len(sizes) != len(steps) or not layouts.all_of(number >= 0 for number in (*sizes, *steps)):
            raise RefusedError(f"as_strided needs a stride for each size, and none negative, not {sizes} and {steps}")
        view = self._with(sizes, steps)
        if storage_offset is not None:
            if self.memory.address is not None:
                raise untraceable(
                    f"as_strided cannot take a storage_offset for {name}, whose place in its storage is not known",
                    "Slice it so that it starts where the view should.",
                )
            view.offset = storage_offset * self.element.itemsize
        base = current().base_of(self)
        low, high = layouts.reach(base.sizes, base.steps)
        end = view.offset + (layouts.reach(sizes, steps)[1] + 1) * self.element.itemsize
        inside = (view.offset >= low * base.element.itemsize) & (end <= (high + 1) * base.element.itemsize)
        if not guard((inside & (base.numel() > 0)) | (view.numel() == 0), f"as_strided stays within {name}"):
            raise RefusedError(f"as_strided with the sizes {sizes} and strides {steps} reaches outside {name}")
        return view

    def view_as(self, other: Strided) -> Self:
        return self.view(other.shape)

    def unflatten(self, dim: int, sizes: Shape) -> Self:
        dim = axis(dim, self.ndim)
        return self.view((*self.sizes[:dim], *sizes, *self.sizes[dim + 1 :]))

    def permute(self, *dims: int | Sequence[int]) -> Self:
        order = [axis(dim, self.ndim) for dim in sizes_from(dims)]
        if sorted(order) != list(range(self.ndim)):
            raise RefusedError(f"{tuple(order)} is not an order of {self.ndim} dimensions")
        return self._with(tuple(self.sizes[d] for d in order), tuple(self.steps[d] for d in order), whole=True)

    def transpose(self, dim0: int, dim1: int) -> Self:
        a, b = axis(dim0, self.ndim), axis(dim1, self.ndim)
        return self.permute([{a: b, b: a}.get(dim, dim) for dim in range(self.ndim)])

    def t(self) -> Self:
        return self.permute(range(self.ndim)[::-1])

    T = property(t)
    mT = property(lambda self: self.transpose(-2, -1))

    def unsqueeze(self, dim: int) -> Self:
        at, sizes, steps = axis(dim, self.ndim + 1), self.sizes, self.steps
        step = sizes[at] * steps[at] if at < self.ndim else 1
        return self._with((*sizes[:at], 1, *sizes[at:]), (*steps[:at], step, *steps[at:]), whole=True)

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Self:
        named = range(self.ndim) if dim is None else [axis(d, self.ndim) for d in sizes_from((dim,))]
        kept = [d for d in range(self.ndim) if d not in named or self.sizes[d] != 1]
        return self._with(tuple(self.sizes[d] for d in kept), tuple(self.steps[d] for d in kept), whole=True)

    def expand(self, *shape: Size | Sequence[Size]) -> Self:
        wanted = sizes_from(shape)
        added = len(wanted) - self.ndim
        if added < 0 or not layouts.all_of(size >= 0 for size in wanted[:added]):
            raise RefusedError(f"a tensor of shape {self.shape} cannot be expanded to {wanted}")
        sizes = list(wanted[:added])
        steps: list[Size] = [0] * added
        for size, step, new in zip(self.sizes, self.steps, wanted[added:], strict=True):
            new = size if new == -1 else new
            if not ((size == new) | ((size == 1) & (new >= 0))):
                raise RefusedError(f"a tensor of shape {self.shape} cannot be expanded to {wanted}")
            sizes.append(new)
            steps.append(select(size == new, step, 0))
        return self._with(tuple(sizes), tuple(steps))

    broadcast_to = expand

    def expand_as(self, other: Strided) -> Self:
        return self.expand(other.shape)

    def __getitem__(self, index: Any) -> Self:
        """Returns a view by basic indexing: ints, slices, None and an ellipsis."""
        parts = list(index) if isinstance(index, tuple) else [index]
        ellipses = [at for at, part in enumerate(parts) if part is ...] or [len(parts)]
        rest = self.ndim - sum(part is not None and part is not ... for part in parts)
        if rest < 0 or len(ellipses) > 1:
            raise IndexError(f"too many indices for a tensor of {self.ndim} dimensions")
        parts[ellipses[0] : ellipses[0] + 1] = [slice(None)] * rest
        dims = iter(zip(self.sizes, self.steps, strict=True))
        sizes: list[Size] = []
        steps: list[Size] = []
        shift: Size = 0
        for part in parts:
            size, step = (1, 1) if part is None else next(dims)
            if is_integer(part):
                if not (-size <= part) & (part < size):
                    raise IndexError(f"index {part} is out of range for size {size}")
                shift += select(part < 0, part + size, part) * step
                continue
            start, length, stride = layouts.slice_range(part or slice(None), size)
            sizes.append(length)
            steps.append(step * stride)
            shift += start * step
        return self._with(tuple(sizes), tuple(steps), shift)

    def select(self, dim: int, index: Size) -> Self:
        return self[(slice(None),) * axis(dim, self.ndim) + (index,)]

    def narrow(self, dim: int, start: Size, length: Size) -> Self:
        dim = axis(dim, self.ndim)
        start = select(start < 0, start + self.sizes[dim], start)
        if not (start >= 0) & (length >= 0) & (start + length <= self.sizes[dim]):
            raise IndexError(f"{length} elements from {start} are out of range for size {self.sizes[dim]}")
        return self._with((*self.sizes[:dim], length, *self.sizes[dim + 1 :]), self.steps, start * self.steps[dim])

    def split(self, sizes: Any, dim: int = 0) -> tuple[Self, ...]:
        """Splits into parts of one size, or of each size in a sequence."""
        total = self.size(dim)
        if is_integer(sizes):
            if (sizes < 0) | ((sizes == 0) & (total != 0)):
                raise RefusedError(f"a tensor cannot be split into parts of {sizes}")
            count = int(extreme("max", ((total + sizes - 1) // sizes, 1))) if sizes else 1
            sizes = [*[sizes] * (count - 1), total - sizes * (count - 1)]
        elif sum(sizes) != total:
            raise RefusedError(f"the sizes {sizes} do not add up to {total}")
        return tuple(self.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        if chunks <= 0:
            raise RefusedError(f"a tensor cannot be split into {chunks} chunks")
        size = (self.size(dim) + chunks - 1) // chunks
        return self.split(size or [0] * chunks, dim)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        return tuple(self.select(dim, index) for index in range(self.size(dim)))

    def __iter__(self) -> Iterator[Self]:
        return iter(self.unbind())
