"""Lets host code use PyTorch's factories and views on traced tensors. Imported only if PyTorch has been."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from .. import _native
from ..log import warn
from ..plan.dtypes import as_dtype
from .layouts import format_strides, sizes_from
from .numbers import is_integer, specialize
from .recorder import current, origin, untraceable
from .tensor import SymTensor

_FILLS = {"empty": None, "zeros": 0, "ones": 1, "full": ...}
_RANDOM = ("rand", "randn", "randint", "randperm", "normal")
_IGNORED = {"requires_grad": False, "pin_memory": False, "layout": torch.strided, "out": None}
_NOTHING = torch.empty(0, device="meta")


class TorchTensor(SymTensor, torch.Tensor):  # type: ignore[misc]
    """Passes `isinstance(x, torch.Tensor)`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> TorchTensor:
        tensor: TorchTensor = torch.Tensor._make_subclass(cls, _NOTHING)
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", str(function))
        name = function.__self__.__name__ if name == "__get__" else name
        if name == "layout":
            return torch.strided
        if args and isinstance(args[0], cls) and not name.startswith("_") and hasattr(SymTensor, name):
            return getattr(args[0], name)(*args[1:], **kwargs or {})
        raise untraceable(
            f"PyTorch's {name} needs a tensor's elements",
            "Host code can allocate, take views and launch kernels: do this in a kernel, or outside the function.",
        )


def _create(name: str, args: list[Any], options: dict[str, Any]) -> SymTensor:
    kind = name.removesuffix("_like")
    value = _FILLS[kind]
    if value is ...:
        value = options.pop("fill_value") if "fill_value" in options else args.pop()
    dtype, device = options.pop("dtype", None), options.pop("device", None)
    layout = options.pop("memory_format", torch.preserve_format)
    args = args or [options.pop("size" if kind == name else "input")]
    unknown = [key for key, given in options.items() if given is not None and given is not _IGNORED.get(key)]
    if unknown:
        raise untraceable(f"torch.{name} cannot take {unknown[0]} here", "Leave it out.")
    if device is not None or kind == name:
        current().check_device(torch.get_default_device() if device is None else device)
    if kind != name:
        like: SymTensor = current().own(args[0])
        tensor = like.like(dtype, layout)
    else:
        if dtype is None and kind == "full" and is_integer(value):
            dtype = "bool" if isinstance(value, bool) else "int64"
        shape, dtype = sizes_from(tuple(args)), dtype or current().caller.ask(torch.get_default_dtype)
        tensor = current().allocate(shape, as_dtype(dtype), format_strides(layout, shape))
    return tensor if value is None else tensor.fill_(value)


def _tensors(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def leave_abandoned_modes() -> None:
    """Pops the modes of traces that have ended. A KeyboardInterrupt can land before a mode has popped itself."""
    while isinstance(mode := _get_current_function_mode(), Mode) and not mode.is_running():
        mode.__exit__(None, None, None)


class Mode(TorchFunctionMode):  # type: ignore[misc]
    """Sees the calls of PyTorch's functions during one trace."""

    def __init__(self, tracer: object) -> None:
        super().__init__()
        self.tracer = tracer
        self._constants: dict[int, Any] = {}  # the real tensors that the host code has made from numbers

    def is_running(self) -> bool:
        return getattr(_native.recorder.get(), "outermost", None) is self.tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_running():
            return function(*args, **kwargs or {})
        name, options = getattr(function, "__name__", ""), dict(kwargs or {})
        if name.removesuffix("_like") in _FILLS:
            return _create(name, list(args), options)
        tensors = list(_tensors((*args, *options.values())))
        if any(isinstance(tensor, SymTensor) for tensor in tensors):
            return TorchTensor.__torch_function__(function, types, args, options)
        for tensor in tensors:
            if id(tensor) not in self._constants:
                current().own(tensor)  # whatever is read from it would go stale
        if name in _RANDOM:
            warn(
                f"{origin()}: torch.{name} is drawn once for each plan, not for each call. Pass a seed as an argument."
            )
        current().caller.ask(torch.get_default_dtype)
        result = function(*specialize(args), **{key: specialize(value) for key, value in options.items()})
        self._constants |= {id(tensor): tensor for tensor in _tensors((result,))}
        return result
