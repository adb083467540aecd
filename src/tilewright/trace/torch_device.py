"""Brings host code's calls of `torch.cuda` to `device.py`. Imported only if PyTorch has been.

PyTorch's function mode does not see these calls. So each function gets new code, which runs the old outside a trace.
The function stays the same object, as `from torch.cuda import ...` and the tables of `torch.compile` need.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from ..plan.binary import Target
from . import device
from .recorder import current


def _target() -> Target:
    target: Target = current().target
    return target


def _is_gpu() -> bool:
    return not _target().traits.is_cpu


def _has_bfloat16(including_emulation: bool = True) -> bool:
    return including_emulation or "bfloat16" in _target().traits.tensor_core_dtypes


def _select_nothing(guard: Any, *_: object, **__: object) -> None:
    guard.idx = guard.prev_idx = -1  # which PyTorch takes as "leave the device alone"


def _forward(*args: object, _tilewright: Callable[..., object], **kwargs: object) -> object:
    return _tilewright(*args, **kwargs)


def _divert(function: Any, answer: Callable[..., object]) -> None:
    """Has a function give `answer` to host code. One that someone else has replaced is left alone."""
    if type(function) is not types.FunctionType or function.__closure__:
        return
    original = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__, original.__annotations__ = function.__kwdefaults__, function.__annotations__

    def choose(*args: object, **kwargs: object) -> object:
        return (answer if device.is_for_the_target() else original)(*args, **kwargs)

    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_tilewright": choose}
    function.__code__ = _forward.__code__.replace(co_name=function.__name__)
    vars(function)["__wrapped__"] = original


def _properties(*_: object, **__: object) -> device.Properties:
    return device.Properties(_target(), lambda: torch.cuda._get_device_properties(device.index()))


_ANSWERS: dict[Any, Callable[..., object]] = {
    torch.cuda.is_available: _is_gpu,
    torch.cuda.device_count: lambda: device.index() + 1 if _is_gpu() else 0,
    torch.cuda.current_device: device.index,
    torch.cuda.get_device_properties: _properties,
    torch.cuda.get_device_name: lambda *_, **__: device.name(_target()),
    torch.cuda.get_device_capability: lambda *_, **__: device.capability(_target()),
    torch.cuda.is_bf16_supported: _has_bfloat16,
    # A plan runs on the device of its arguments, and its launches are in order.
    torch.cuda.set_device: lambda *_, **__: None,
    torch.cuda.synchronize: lambda *_, **__: None,
    torch.cuda.device.__init__: _select_nothing,
    torch.cuda.device.__enter__: lambda _: None,
    torch.cuda.device.__exit__: lambda *_: False,
}


class _Version(types.ModuleType):
    """The class of `torch.version`, once a target has been traced that this build of PyTorch is not for."""

    def __getattribute__(self, name: str) -> object:
        value = super().__getattribute__(name)
        if name == "hip" and device.is_for_the_target():
            return (value or "6.0.0") if _target().backend == "hip" else None
        return value


for _function, _answer in _ANSWERS.items():
    _divert(_function, _answer)


def answer_for(target: Target) -> None:
    """Makes sure that `torch.version.hip` will answer for this target while it is traced."""
    if (target.backend == "hip") != bool(vars(torch.version).get("hip")):
        torch.version.__class__ = _Version
