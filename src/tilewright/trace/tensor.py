"""The tensors that host code is given: a shape and strides over memory that it cannot read."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ..errors import RefusedError
from ..plan.dtypes import DataType, as_dtype, find_dtype
from ..plan.values import MAX_RANK, Layout, dense_strides
from . import layouts
from .layouts import Sizes, axis, sizes_from
from .numbers import is_integer, is_number, last_known, select
from .recorder import current, untraceable

_NO_DATA = "Host code sees sizes and strides only: do this in a kernel, or outside the function."


@dataclass(frozen=True, eq=False)
class Memory:
    index: int  # the tensor arguments come first, then the buffers in the order of allocation
    name: str
    tracer: Any
    address: Any = None  # of an argument


class Device(str):
    """A backend's name."""

    @property
    def type(self) -> str:
        return str(self)


class _BufferAddress:
    """All that is known before a buffer is allocated: that it starts at a multiple of 16."""

    def __init__(self, offset: Any) -> None:
        self._offset = offset

    def __mod__(self, divisor: int) -> Any:
        return self._offset % divisor if 16 % divisor == 0 else self._unknown()

    def __and__(self, mask: int) -> Any:
        return self._offset & mask if 0 <= mask < 16 else self._unknown()

    def _unknown(self, *_: object) -> Any:
        raise untraceable(
            "a new tensor has no address yet", "Only its remainder by 16 is known; pass the tensor itself."
        )

    __index__ = __eq__ = __hash__ = __add__ = __sub__ = __lt__ = __gt__ = _unknown


def speaks_torch(scope: dict[str, Any], names: tuple[str, ...]) -> bool:
    """Whether code with these globals and names expects PyTorch's dtypes and devices."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if not torch or str(scope.get("__name__")).startswith("tilewright."):
        return False
    if "torch" in names:
        return True
    return any(value is torch for value in scope.values()) and not any(scope.get(n, 0) is numpy for n in names)


def _caller_speaks_torch(frame: FrameType) -> bool:
    return speaks_torch(frame.f_globals, frame.f_code.co_names)


class TracedTensor:
    _traced = True
    __array_ufunc__ = None
    requires_grad = False

    def __init__(
        self, memory: Memory, element: DataType, sizes: Sizes, steps: Sizes, offset: Any = 0, whole: bool = False
    ) -> None:
        if len(sizes) > MAX_RANK:
            raise RefusedError(f"a tensor has at most {MAX_RANK} dimensions, not {len(sizes)}")
        self.memory, self.element, self.sizes, self.steps = memory, element, sizes, steps
        self.offset = offset  # in bytes
        self.whole = whole  # it covers a buffer densely

    def _with(self, sizes: Sizes, steps: Sizes, shift: Any = 0, whole: bool = False) -> TracedTensor:
        offset = self.offset + shift * self.element.itemsize
        return type(self)(self.memory, self.element, tuple(sizes), tuple(steps), offset, whole and self.whole)

    def described(self) -> Layout:
        return Layout(self.element, tuple(map(last_known, self.sizes)), tuple(map(last_known, self.steps)))

    # ---- What host code can ask

    @property
    def shape(self) -> Sizes:
        return tuple(size * 1 for size in self.sizes)

    @property
    def dtype(self) -> Any:
        return (
            getattr(sys.modules["torch"], self.element.name) if _caller_speaks_torch(sys._getframe(1)) else self.element
        )

    @property
    def device(self) -> Any:
        backend = current().target.backend
        if not _caller_speaks_torch(sys._getframe(1)):
            return Device(backend)
        name = "cpu" if backend == "cpu" else f"cuda:{current().oracle.device_index or 0}"
        return sys.modules["torch"].device(name)

    @property
    def is_cuda(self) -> bool:
        return current().target.backend in ("cuda", "hip")

    @property
    def is_cpu(self) -> bool:
        return bool(current().target.backend == "cpu")

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def dim(self) -> int:
        return len(self.sizes)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[axis(dim, self.ndim)]

    def stride(self, dim: int | None = None) -> Any:
        return tuple(step * 1 for step in self.steps) if dim is None else self.steps[axis(dim, self.ndim)] * 1

    def numel(self) -> Any:
        return math.prod(self.sizes)

    def element_size(self) -> int:
        return self.element.itemsize

    def is_floating_point(self) -> bool:
        return self.element.is_floating_point

    def is_contiguous(self) -> bool:
        return layouts.is_contiguous(self.sizes, self.steps, self.memory.name)

    def data_ptr(self) -> Any:
        return _BufferAddress(self.offset) if self.memory.address is None else self.memory.address + self.offset

    itemsize = property(element_size)
    nelement = numel

    def __len__(self) -> int:
        return int(self.size(0))

    def __repr__(self) -> str:
        return f"<traced {self.ndim}-D {self.element} tensor {self.memory.name}>"

    # ---- Views

    def view(self, *shape: Any) -> TracedTensor:
        if len(shape) == 1 and (dtype := find_dtype(shape[0])):
            return self._reinterpreted(dtype)
        wanted = layouts.complete_shape(self.shape, sizes_from(shape))
        if (strides := layouts.view_strides(self.sizes, self.steps, wanted)) is None:
            raise RefusedError(f"the strides of {self.memory.name} allow no such view. Use reshape().")
        return self._with(wanted, strides, whole=True)

    def _reinterpreted(self, dtype: DataType) -> TracedTensor:
        old, new = self.element.itemsize, dtype.itemsize
        sizes, steps = self.sizes, self.steps
        if old != new:
            spans = (self.offset, *(count * old for count in sizes[-1:] + steps[:-1]))
            if not sizes or steps[-1] != 1 or not layouts.every(span % new == 0 for span in spans):
                raise RefusedError(f"{self.memory.name} cannot be viewed as {dtype}: its rows do not divide evenly")
            if self.memory.address is not None and self.memory.address % new != 0:
                raise RefusedError(f"{self.memory.name} is not aligned for {dtype}")
            sizes, steps = (*sizes[:-1], sizes[-1] * old // new), (*(step * old // new for step in steps[:-1]), 1)
        return type(self)(self.memory, dtype, sizes, steps, self.offset, self.whole)

    def reshape(self, *shape: Any) -> TracedTensor:
        wanted = layouts.complete_shape(self.shape, sizes_from(shape))
        if (strides := layouts.view_strides(self.sizes, self.steps, wanted)) is None:
            return self.new_empty(self.sizes).copy_(self)._with(wanted, dense_strides(wanted), whole=True)
        return self._with(wanted, strides, whole=True)

    def view_as(self, other: TracedTensor) -> TracedTensor:
        return self.view(other.shape)

    def reshape_as(self, other: TracedTensor) -> TracedTensor:
        return self.reshape(other.shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> TracedTensor:
        sizes = self.sizes or (1,)
        start, end = axis(start_dim, len(sizes)), axis(end_dim, len(sizes)) + 1
        return self.reshape(*sizes[:start], math.prod(sizes[start:end]), *sizes[end:])

    def unflatten(self, dim: int, sizes: Sizes) -> TracedTensor:
        dim = axis(dim, self.ndim)
        return self.view((*self.sizes[:dim], *sizes, *self.sizes[dim + 1 :]))

    def permute(self, *dims: Any) -> TracedTensor:
        order = [axis(dim, self.ndim) for dim in sizes_from(dims)]
        if sorted(order) != list(range(self.ndim)):
            raise RefusedError(f"{tuple(order)} is not an order of {self.ndim} dimensions")
        return self._with(tuple(self.sizes[d] for d in order), tuple(self.steps[d] for d in order), whole=True)

    def transpose(self, dim0: int, dim1: int) -> TracedTensor:
        a, b = axis(dim0, self.ndim), axis(dim1, self.ndim)
        return self.permute([{a: b, b: a}.get(dim, dim) for dim in range(self.ndim)])

    def t(self) -> TracedTensor:
        return self.permute(range(self.ndim)[::-1])

    T = property(t)
    mT = property(lambda self: self.transpose(-2, -1))

    def unsqueeze(self, dim: int) -> TracedTensor:
        at, sizes, steps = axis(dim, self.ndim + 1), self.sizes, self.steps
        step = sizes[at] * steps[at] if at < self.ndim else 1
        return self._with((*sizes[:at], 1, *sizes[at:]), (*steps[:at], step, *steps[at:]), whole=True)

    def squeeze(self, dim: Any = None) -> TracedTensor:
        named = range(self.ndim) if dim is None else [axis(d, self.ndim) for d in sizes_from((dim,))]
        kept = [d for d in range(self.ndim) if d not in named or self.sizes[d] != 1]
        return self._with(tuple(self.sizes[d] for d in kept), tuple(self.steps[d] for d in kept), whole=True)

    def expand(self, *shape: Any) -> TracedTensor:
        wanted = sizes_from(shape)
        added = len(wanted) - self.ndim
        if added < 0 or not layouts.every(size >= 0 for size in wanted[:added]):
            raise RefusedError(f"a tensor of shape {self.shape} cannot be expanded to {wanted}")
        sizes, steps = list(wanted[:added]), [0] * added
        for size, step, new in zip(self.sizes, self.steps, wanted[added:], strict=True):
            new = size if new == -1 else new
            if not ((size == new) | ((size == 1) & (new >= 0))):
                raise RefusedError(f"a tensor of shape {self.shape} cannot be expanded to {wanted}")
            sizes.append(new)
            steps.append(select(size == new, step, 0))
        return self._with(tuple(sizes), tuple(steps))

    broadcast_to = expand

    def expand_as(self, other: TracedTensor) -> TracedTensor:
        return self.expand(other.shape)

    def __getitem__(self, index: Any) -> TracedTensor:
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(p is None or p is ... or type(p) is slice or (is_integer(p) and type(p) is not bool) for p in parts):
            raise untraceable("only ints, slices, None and ... can index a tensor here", _NO_DATA)
        ellipses = [at for at, part in enumerate(parts) if part is ...] or [len(parts)]
        rest = self.ndim - sum(part is not None and part is not ... for part in parts)
        if rest < 0 or len(ellipses) > 1:
            raise IndexError(f"too many indices for a tensor of {self.ndim} dimensions")
        parts[ellipses[0] : ellipses[0] + 1] = [slice(None)] * rest
        dims = iter(zip(self.sizes, self.steps, strict=True))
        sizes, steps, shift = [], [], 0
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

    def select(self, dim: int, index: Any) -> TracedTensor:
        return self[(slice(None),) * axis(dim, self.ndim) + (index,)]

    def narrow(self, dim: int, start: Any, length: Any) -> TracedTensor:
        dim = axis(dim, self.ndim)
        start = select(start < 0, start + self.sizes[dim], start)
        if not (start >= 0) & (length >= 0) & (start + length <= self.sizes[dim]):
            raise IndexError(f"{length} elements from {start} are out of range for size {self.sizes[dim]}")
        return self._with((*self.sizes[:dim], length, *self.sizes[dim + 1 :]), self.steps, start * self.steps[dim])

    def split(self, sizes: Any, dim: int = 0) -> tuple[TracedTensor, ...]:
        total = self.size(dim)
        if is_integer(sizes):
            count = max(int((total + sizes - 1) // sizes), 1)
            sizes = [*[sizes] * (count - 1), total - sizes * (count - 1)]
        elif sum(sizes) != total:
            raise RefusedError(f"the sizes {sizes} do not add up to {total}")
        return tuple(self.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[TracedTensor, ...]:
        return self.split((self.size(dim) + chunks - 1) // chunks, dim)

    def unbind(self, dim: int = 0) -> tuple[TracedTensor, ...]:
        return tuple(self.select(dim, index) for index in range(self.size(dim)))

    def __iter__(self) -> Any:
        return iter(self.unbind())

    def detach(self) -> TracedTensor:
        return self

    # ---- New tensors and copies

    def new_empty(self, *shape: Any, dtype: Any = None, device: Any = None) -> TracedTensor:
        tensor: TracedTensor = current().allocate(sizes_from(shape), self.element if dtype is None else as_dtype(dtype))
        return tensor

    def new_zeros(self, *shape: Any, dtype: Any = None, device: Any = None) -> TracedTensor:
        return self.new_empty(*shape, dtype=dtype).zero_()

    def new_full(self, shape: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> TracedTensor:
        return self.new_empty(shape, dtype=dtype).fill_(fill_value)

    def like(self, dtype: Any = None) -> TracedTensor:
        strides = layouts.strides_like(self.sizes, self.steps, self.memory.name)
        tensor: TracedTensor = current().allocate(
            self.sizes, self.element if dtype is None else as_dtype(dtype), strides
        )
        return tensor

    def contiguous(self) -> TracedTensor:
        return self if self.is_contiguous() else self.new_empty(self.sizes).copy_(self)

    def clone(self) -> TracedTensor:
        return self.like().copy_(self)

    def to(self, *args: Any, dtype: Any = None, device: Any = None) -> TracedTensor:
        dtype = next(filter(None, map(find_dtype, (dtype, *args))), self.element)
        for place in (device, *args):
            if isinstance(place, TracedTensor):
                dtype = place.element
            elif place is not None and not find_dtype(place):
                current().check_device(place)
        return self if dtype is self.element else self.like(dtype).copy_(self)

    def float(self) -> TracedTensor:
        return self.to("float32")

    def copy_(self, source: TracedTensor) -> TracedTensor:
        current().copy(self, current().own(source).expand(self.sizes))
        return self

    def fill_(self, value: Any) -> TracedTensor:
        if not is_number(value):
            raise untraceable(f"a tensor is filled with a number, not a {type(value).__name__}", "Use copy_().")
        current().fill(self, value)
        return self

    def zero_(self) -> TracedTensor:
        return self.fill_(0)

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index].fill_(value) if is_number(value) else self[index].copy_(value)

    # ---- What a plan cannot hold

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        error = untraceable(f"a traced tensor has no .{name}", _NO_DATA)
        raise type("TraceError", (type(error), AttributeError), {})(*error.args)  # hasattr() must still work

    def _needs_data(self, *args: Any, **kwargs: Any) -> Any:
        raise untraceable(f"this would read or compute with the elements of {self.memory.name}", _NO_DATA)

    __hash__ = object.__hash__


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_READS = (
    "bool",
    "int",
    "float",
    "index",
    "neg",
    "abs",
    "invert",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "array",
    "dlpack",
)
for _name in (*_READS, *(prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i"))):
    setattr(TracedTensor, f"__{_name}__", TracedTensor._needs_data)
