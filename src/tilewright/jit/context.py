"""Carries the `ctx` of an `autograd.Function` into a plan and back.

The plan gets what the context holds as a dict. It returns what the host code did to a stand-in, beside the results,
and that is then done to the real one.
"""

from __future__ import annotations

import enum
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

from ..trace.numbers import is_number
from ..trace.recorder import untraceable

_METHODS = ("save_for_backward", "save_for_forward", "mark_dirty", "mark_non_differentiable", "set_materialize_grads")
_PLAIN = frozenset((types.NoneType, bool, int, float, str))
# A constant that a plan cannot hold, such as a device, crosses as text: this prefix and its number.
_PREFIX, _OTHER = "\x01constant ", "\x01other "
_constants: list[object] = []
_texts: dict[tuple[type, str, object], str] = {}
_lock = threading.Lock()


def _is_constant(value: Any) -> bool:
    if isinstance(value, types.FunctionType | type):
        return "<locals>" not in value.__qualname__
    home = type(value).__module__
    is_torch_s = home == "torch" and type(value).__name__ in ("dtype", "device", "layout", "memory_format")
    return is_torch_s or isinstance(value, enum.Enum) or home.startswith(("triton.", "tilewright.plan."))


def _encoded(value: Any, name: str = "") -> Any:
    """With a name, a value that cannot cross is an error. Without, it is one only if the host code reads it."""
    kind = type(value)
    if kind in _PLAIN or hasattr(kind, "__dlpack__"):
        return value
    if kind is list or (issubclass(kind, tuple) and not hasattr(kind, "_fields")):
        items = [_encoded(item, name) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if kind is dict and all(type(key) is str for key in value):
        return {key: _encoded(item, name) for key, item in value.items()}
    if _is_constant(value):
        key = kind, repr(value), id(value) * callable(value)
        with _lock:
            if key not in _texts:
                _texts[key] = f"{_PREFIX}{len(_constants)}"
                _constants.append(value)
        return _texts[key]
    if name and not is_number(value):
        raise _cannot_cross(name, kind.__name__)
    return value if is_number(value) else f"{_OTHER}{kind.__name__}"


def _cannot_cross(name: str, kind: str) -> Exception:
    remedy = "Keep tensors, numbers, strings, dtypes, devices, enums and functions there, or containers of them."
    return untraceable(f"ctx.{name} holds a {kind}, which a plan cannot", remedy)


def _decoded(value: Any, name: str) -> Any:
    kind = type(value)
    if kind is str and value.startswith(_OTHER):
        raise _cannot_cross(name, value.removeprefix(_OTHER))
    if kind is str and value.startswith(_PREFIX):
        return _constants[int(value.removeprefix(_PREFIX))]
    if kind in (tuple, list):
        return kind(_decoded(item, name) for item in value)
    return {key: _decoded(item, name) for key, item in value.items()} if kind is dict else value


class _StandIn:
    """What host code gets as `ctx`. Its `__dict__` has what the code has set."""

    __slots__ = ("__dict__", "_calls", "_deleted", "_given")

    def __init__(self, given: dict[str, Any]) -> None:
        self._given, self._calls, self._deleted = dict(given), list[tuple[str, Any]](), list[str]()

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args: self._calls.append((name, args))
        if name not in self._given:
            raise AttributeError(f"ctx has no attribute {name!r}")
        return _decoded(self._given[name], name)

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        vars(self).pop(name, None)
        self._deleted += [name] * (name in self._given)
        self._given.pop(name, None)


def with_stand_in(body: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(body)
    def step(given: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        result = body(ctx := _StandIn(given), *args, **kwargs)
        return result, ctx._calls, ctx._deleted, {name: _encoded(value, name) for name, value in vars(ctx).items()}

    return step


def run_step(step: Callable[..., Any], ctx: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function that was made of `with_stand_in`, for a real context."""
    given = {name: value if type(value) in _PLAIN else _encoded(value) for name, value in vars(ctx).items()}
    given["saved_tensors"], given["needs_input_grad"] = ctx.saved_tensors, ctx.needs_input_grad
    result, calls, deleted, attributes = step(given, *args, **kwargs)
    for method, values in calls:
        getattr(ctx, method)(*values)
    for name in deleted:
        delattr(ctx, name)
    for name, value in attributes.items():
        setattr(ctx, name, _decoded(value, name))
    return result
