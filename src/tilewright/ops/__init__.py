"""Operators. Each is a `tw.function`, with PyTorch's name and meaning where PyTorch has it, and vLLM's otherwise."""

import importlib
from typing import Any

# A family is imported when one of its operators is first used.
_FAMILIES = {
    "registry": "implementations",
}

__all__ = sorted(name for names in _FAMILIES.values() for name in names.split())


def __getattr__(name: str) -> Any:
    for family, names in _FAMILIES.items():
        if name in names.split():
            return globals().setdefault(name, getattr(importlib.import_module(f".{family}", __name__), name))
    raise AttributeError(f"module 'tilewright.ops' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
