"""What an application computes with: all of `triton.language`, and `libdevice`.

In an application, `zeros`, `full` and `arange` pad their sizes to powers of two, and reductions take `where=`.
"""

from typing import TYPE_CHECKING, Any

from triton.language import *  # noqa: F403
from triton.language import __all__ as _tritons
from triton.language import core, extra, math, random, standard  # noqa: F401
from triton.language.extra import libdevice

__all__ = [*_tritons, "libdevice"]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
