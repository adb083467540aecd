"""The integration with PyTorch: whole models, custom operators, and the lowering of its operators to ours."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .difference import first_difference
    from .export import from_export
    from .optim import AdamW
    from .registration import register

__all__ = ["AdamW", "first_difference", "from_export", "register"]
_MODULES = {"AdamW": "optim", "first_difference": "difference", "from_export": "export", "register": "registration"}


def __getattr__(name: str) -> Any:
    """Imports PyTorch only when it is needed, since host code on other arrays uses `lowering/` too."""
    if name not in _MODULES:
        raise AttributeError(f"module 'tilewright.torch' has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
