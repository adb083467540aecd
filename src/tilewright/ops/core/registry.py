"""Declares operators, and the ways in which each can be carried out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ... import _native
from ...backends.registry import parse_target
from ...errors import ArgumentError, RefusedError
from ...jit.function import Function
from ...plan.binary import Target
from ...trace import host
from ...trace.recorder import current

Serves = Callable[[Target], bool]
_DLPACK_TYPES = {"cpu": 1, "cuda": 2, "hip": 10}


def anywhere(target: Target) -> bool:
    return True


def on_gpus(target: Target) -> bool:
    return not target.traits.is_cpu


def with_tma(target: Target) -> bool:
    return target.traits.tma


# Of a Hopper device. With the real count, which is symbolic, `prepare` would meet every choice for every shape.
HOPPER_MULTIPROCESSORS = 132
_GENERIC = {"generic": anywhere}


class Operator(Function):
    """A function of the library. It has the one implementation "generic", unless `ways` lists others."""

    def __init__(self, body: Callable[..., Any], ways: Mapping[str, Serves] | None = None) -> None:
        @functools.wraps(body)
        def named(*args: Any, **kwargs: Any) -> Any:
            try:
                if not ways:
                    pick_implementation(_GENERIC, "generic")
                return body(*args, **kwargs)
            except RefusedError as error:
                raise RefusedError(f"{body.__name__}: {error}") from None

        super().__init__(named)
        self._ways = ways or _GENERIC

    def configured(self, /, **choices: object) -> Operator:
        """`implementation=` takes one of the names that `ops.implementations` lists."""
        wanted = choices.get("implementation")
        if wanted is not None and wanted not in self._ways:
            raise ArgumentError(f"{self.__name__} has no implementation {wanted!r}. It has: {', '.join(self._ways)}.")
        return super().configured(**choices)


def operator(body: Callable[..., Any]) -> Operator:
    return Operator(body)


def operator_with(ways: Mapping[str, Serves]) -> Callable[[Callable[..., Any]], Operator]:
    return lambda body: Operator(body, ways)


def pick_implementation(ways: Mapping[str, Serves], best: str, *others: str) -> str:
    """One of the ways that can take this call. Only `configured(implementation=...)` gets any but the first."""
    able = [way for way in dict.fromkeys((best, *others)) if ways[way](host.target())]
    return host.choose("implementation", able) if current().is_configured("implementation") else able[0]


def implementations(name: str, device: Any) -> list[str]:
    """The ways in which an operator can run on a device, such as "cuda" or a tensor's, or on a target."""
    from ... import ops

    if not isinstance(found := getattr(ops, name, None), Operator):
        raise ArgumentError(f"there is no operator {name!r}")
    backend, _, number = str(device).partition(":")
    is_device = (
        backend in _DLPACK_TYPES
        and not isinstance(device, Target)
        and (not number or (number.isdigit() and int(number) < 64))
    )
    target = parse_target(_native.Session(_DLPACK_TYPES[backend], int(number or 0), 0).target if is_device else device)
    return [way for way, serves in found._ways.items() if serves(target)]
