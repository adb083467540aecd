"""The tensors that host code is given. It can allocate, copy and fill them, but cannot read them."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import _native
from .._native import MISSING
from ..plan.dtypes import as_dtype, find_dtype
from ..plan.values import dense_strides
from . import layouts
from .dtypes import dtype_for, frame_expects_torch
from .layouts import axis, sizes_from
from .numbers import Size, is_number
from .packages import is_library
from .recorder import current, untraceable
from .views import NO_DATA, Strided

if TYPE_CHECKING:
    from typing_extensions import Self

_IN_PLACE_OF = {"strides": "Use .stride(), in elements.", "astype": "Use .to(dtype).", "copy": "Use .clone()."}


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


class SymTensor(Strided):
    _traced = True
    tracks_gradients = False  # it is an argument, or a view of one that has not been detached

    def _with(self, sizes: Sequence[Size], steps: Sequence[Size], shift: Size = 0, whole: bool = False) -> Self:
        view = super()._with(sizes, steps, shift, whole)
        view.tracks_gradients = self.tracks_gradients
        return view

    def detach(self) -> Self:
        return super()._with(self.sizes, self.steps, whole=True) if self.tracks_gradients else self

    # ---- What host code can ask

    @property
    def dtype(self) -> Any:
        return dtype_for(self.element, sys._getframe(1))

    @property
    def requires_grad(self) -> bool:
        return self.tracks_gradients and bool(current().requires_grad(self))

    @property
    def device(self) -> Any:
        backend = current().target.backend
        if not frame_expects_torch(sys._getframe(1)):
            return Device(backend)
        name = "cpu" if backend == "cpu" else f"cuda:{current().oracle.device_index or 0}"
        return sys.modules["torch"].device(name)

    @property
    def is_cuda(self) -> bool:
        return current().target.backend in ("cuda", "hip")

    @property
    def is_cpu(self) -> bool:
        return bool(current().target.backend == "cpu")

    def element_size(self) -> int:
        return self.element.itemsize

    def is_floating_point(self) -> bool:
        return self.element.is_floating_point

    def data_ptr(self) -> Any:
        return _BufferAddress(self.offset) if self.memory.address is None else self.memory.address + self.offset

    itemsize = property(element_size)

    def __repr__(self) -> str:
        return f"<traced {self.ndim}-D {self.element} tensor {self.memory.name}>"

    # ---- New tensors and copies

    def new_empty(self, *shape: Any, dtype: Any = None, device: Any = None) -> SymTensor:
        tensor: SymTensor = current().allocate(sizes_from(shape), self.element if dtype is None else as_dtype(dtype))
        return tensor

    def new_zeros(self, *shape: Any, dtype: Any = None, device: Any = None) -> SymTensor:
        return self.new_empty(*shape, dtype=dtype).zero_()

    def new_ones(self, *shape: Any, dtype: Any = None, device: Any = None) -> SymTensor:
        return self.new_empty(*shape, dtype=dtype).fill_(1)

    def new_full(self, shape: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> SymTensor:
        return self.new_empty(shape, dtype=dtype).fill_(fill_value)

    def like(self, dtype: Any = None, memory_format: object = None) -> SymTensor:
        if layouts.preserves(memory_format):
            strides = layouts.strides_like(self.sizes, self.steps, self.memory.name)
        else:
            strides = layouts.format_strides(memory_format, self.sizes)
        tensor: SymTensor = current().allocate(self.sizes, self.element if dtype is None else as_dtype(dtype), strides)
        return tensor

    def contiguous(self, memory_format: object = "torch.contiguous_format") -> SymTensor:
        if self.is_contiguous(memory_format):
            return self
        if layouts.preserves(memory_format):
            raise TypeError("contiguous cannot preserve the memory format of a tensor that is not contiguous")
        return self.clone(memory_format=memory_format)

    def reshape(self, *shape: Any) -> SymTensor:
        wanted = layouts.complete_shape(self.shape, sizes_from(shape))
        if (strides := layouts.view_strides(self.sizes, self.steps, wanted)) is None:
            return self.new_empty(self.sizes).copy_(self)._with(wanted, dense_strides(wanted), whole=True)
        return self._with(wanted, strides, whole=True)

    def reshape_as(self, other: SymTensor) -> SymTensor:
        return self.reshape(other.shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> SymTensor:
        sizes = self.sizes or (1,)
        start, end = axis(start_dim, len(sizes)), axis(end_dim, len(sizes)) + 1
        return self.reshape(*sizes[:start], math.prod(sizes[start:end]), *sizes[end:])

    def clone(self, *, memory_format: object = None) -> SymTensor:
        return self.like(None, memory_format).copy_(self)

    def to(
        self,
        *args: Any,
        dtype: Any = None,
        device: Any = None,
        non_blocking: bool = False,
        copy: bool = False,
        memory_format: object = None,
    ) -> SymTensor:
        flags = [value for value in args if type(value) is bool]  # non_blocking, then copy
        args, copy = args[: len(args) - len(flags)], copy or any(flags[1:])
        dtype = next(filter(None, map(find_dtype, (dtype, *args))), self.element)
        for place in (device, *args):
            if isinstance(place, SymTensor):
                dtype = place.element
            elif place is not None and not find_dtype(place):
                current().check_device(place)
        if (
            dtype is self.element
            and not copy
            and (layouts.preserves(memory_format) or layouts.suggests_format(memory_format, self.sizes, self.steps))
        ):
            return self
        return self.like(dtype, memory_format).copy_(self)

    def float(self, *, memory_format: object = None) -> SymTensor:
        return self.to("float32", memory_format=memory_format)

    def half(self, *, memory_format: object = None) -> SymTensor:
        return self.to("float16", memory_format=memory_format)

    def bfloat16(self, *, memory_format: object = None) -> SymTensor:
        return self.to("bfloat16", memory_format=memory_format)

    def copy_(self, source: SymTensor, non_blocking: bool = False) -> SymTensor:
        source = current().own(source)
        if source.memory is self.memory:  # a program could overwrite what another has yet to read
            source = source.new_empty(source.sizes).copy_(source)
        current().copy(self, source.expand(self.sizes))
        return self

    def fill_(self, value: Any) -> SymTensor:
        if not is_number(value):
            raise untraceable(f"a tensor is filled with a number, not a {type(value).__name__}", "Use copy_().")
        current().fill(self, value)
        return self

    def zero_(self) -> SymTensor:
        return self.fill_(0)

    def __setitem__(self, index: Any, value: Any) -> None:
        self[index].fill_(value) if is_number(value) else self[index].copy_(value)

    # ---- What a plan cannot hold

    def __getattr__(self, name: str) -> Any:
        is_open = not name.startswith("__") and self.memory.tracer is _native.recorder.get()
        is_open &= not is_library(sys._getframe(1).f_globals.get("__name__"))
        if is_open and (value := current().attribute(self, name)) is not MISSING:
            return value
        if name.startswith("_"):
            raise AttributeError(name)
        error = untraceable(f"a traced tensor has no .{name}", _IN_PLACE_OF.get(name, NO_DATA))
        raise type("TraceError", (type(error), AttributeError), {})(*error.args)  # hasattr() must still work

    def _needs_data(self, *args: Any, **kwargs: Any) -> Any:
        raise untraceable(f"this would read or compute with the elements of {self.memory.name}", NO_DATA)

    __hash__ = object.__hash__


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_CONVERSIONS = ("bool", "int", "float", "index", "array", "array_ufunc", "array_function", "dlpack")
_OTHERS = ("neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge")
for _name in (*_CONVERSIONS, *_OTHERS, *(prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i"))):
    setattr(SymTensor, f"__{_name}__", SymTensor._needs_data)
