"""The integration with PyTorch: custom operators, and the lowering of its operators to ours."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .registration import register

__all__ = ["register"]


def __getattr__(name: str) -> Any:
    """Imports PyTorch only when it is needed, since host code on other arrays uses `lowering/` too."""
    if name not in __all__:
        raise AttributeError(f"module 'tilewright.torch' has no attribute {name!r}")
    from . import registration

    return getattr(registration, name)
