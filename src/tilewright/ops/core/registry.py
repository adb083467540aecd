"""Declares operators, and the implementations that each has."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ... import _native
from ...backends.registry import parse_target
from ...errors import ArgumentError, RefusedError
from ...jit.function import Function
from ...jit.gradient import Rule
from ...plan.binary import Target
from ...trace import host
from ...trace.recorder import current

Serves = Callable[[Target], bool]  # whether a target has an implementation
_DLPACK_TYPES = {"cpu": 1, "cuda": 2, "hip": 10}
# What `torch.autocast` does to a direct call: it casts these parameters to its own dtype, or to float32.
_FACTORS = "input other mat1 mat2 mat vec a b c weight bias residual query key value attn_mask".split()
_AUTOCAST: dict[str, tuple[str, Sequence[str]]] = {
    **dict.fromkeys("matmul mm bmm addmm addmv gemm linear norm_linear gated_linear".split(), ("lower", _FACTORS)),
    **dict.fromkeys("conv1d conv2d conv3d scaled_dot_product_attention varlen_attn".split(), ("lower", _FACTORS)),
    "linear_cross_entropy": ("lower", ["input", "linear_weight", "linear_bias"]),
    "cross_entropy": ("float32", ["input"]),
}


def anywhere(target: Target) -> bool:
    return True


def on_gpus(target: Target) -> bool:
    return not target.traits.is_cpu


def with_tma(target: Target) -> bool:
    return target.traits.tma


_GENERIC = {"generic": anywhere}


class Operator(Function):
    """A function of the library. It has the one implementation "generic", unless `offered` lists others."""

    _has_gradient = True

    def __init__(self, body: Callable[..., Any], offered: Mapping[str, Serves] | None = None, later: str = "") -> None:
        @functools.wraps(body)
        def named(*args: Any, **kwargs: Any) -> Any:
            try:
                if not offered:
                    pick_implementation(_GENERIC, "generic")
                return body(*args, **kwargs)
            except RefusedError as error:
                raise RefusedError(f"{body.__name__}: {error}") from None

        self._autocast = _AUTOCAST.get(body.__name__)
        super().__init__(named)
        self._code = dataclasses.replace(self._code, library=True, later=tuple(later.split()))
        self._implementations = offered or _GENERIC

    @functools.cached_property
    def _rule(self) -> Rule | None:
        from ..gradients.table import find

        gradient = find(self.__name__)
        return None if gradient is None else Rule(self.__name__, self._code.signature, gradient)

    def configured(self, /, **choices: object) -> Operator:
        """`implementation=` takes one of the names that `ops.implementations` lists."""
        wanted = choices.get("implementation")
        if wanted is not None and wanted not in self._implementations:
            raise ArgumentError(
                f"{self.__name__} has no implementation {wanted!r}. It has: {', '.join(self._implementations)}."
            )
        return super().configured(**choices)


def operator(body: Callable[..., Any]) -> Operator:
    """Declares an operator that has one implementation."""
    return Operator(body)


def operator_with(offered: Mapping[str, Serves], later: str = "") -> Callable[[Callable[..., Any]], Operator]:
    """Declares an operator with several implementations, among which its body calls `pick_implementation`.

    `later` names the parameters that it has gained since its first release, which users' tuning files lack.
    """
    return lambda body: Operator(body, offered, later)


def pick_implementation(offered: Mapping[str, Serves], best: str, *others: str) -> str:
    """Returns `best`, or if the target lacks it the first of `others` that it has. All must be able to take this call.

    Only `configured(implementation=...)` gets any other, so implementations are never tuned against each other.
    """
    able = [name for name in dict.fromkeys((best, *others)) if offered[name](host.target())]
    return host.choose("implementation", able) if current().is_configured("implementation") else able[0]


def implementations(name: str, device: Any) -> list[str]:
    """Lists the implementations that an operator has for a device, such as "cuda" or a tensor's, or on a target."""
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
    return [label for label, serves in found._implementations.items() if serves(target)]
