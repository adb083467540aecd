"""The table of the operators' gradients. The other files of this folder fill it, and `jit/gradient.py` runs a rule.

A rule is host code. Its first parameter is the gradient of the result, or a tuple with None for the results that were
not used. It picks the others by name, and returns the gradients in a dict, where a lambda runs only if it is needed.
A gradient may have the broadcast shape and any dtype: it is summed and cast to those of its argument.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from ... import ops
from ...jit.gradient import Gradient

_Body = TypeVar("_Body", bound=Callable[..., Any])
Gradients = dict[str, Any]
_RULES: dict[str, Gradient] = {}


def rule(*names: str, **options: Any) -> Callable[[_Body], _Body]:
    """Enters a rule for these operators. The options, such as `forward`, are the fields of a `Gradient`."""

    def enter(body: _Body) -> _Body:
        _RULES.update(dict.fromkeys(" ".join(names).split(), Gradient(body, **options)))
        return body

    return enter


def saving_indices(name: str) -> Callable[..., Any]:
    """Returns a `forward` that saves only the indices of a result of (values, indices), and any other result whole.

    The caller may then write to the values, as when it normalizes those of `topk` in place.
    """

    def forward(**arguments: Any) -> tuple[Any, Any]:
        result = getattr(ops, name)(**arguments)
        return result, result[1] if isinstance(result, tuple) else result

    return forward


def constant(*names: str) -> None:
    """Enters operators whose results are integers or bools, which have no gradient."""
    _RULES.update(dict.fromkeys(" ".join(names).split(), Gradient(None)))


def find(name: str) -> Gradient | None:
    package = importlib.import_module(__package__)
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{__package__}.{module.name}")
    return _RULES.get(name)
