"""The table of calls in host code that need a kernel, such as `copy_`. Later stages fill it, when first asked to."""

from __future__ import annotations

import importlib
from collections.abc import Callable

_PROVIDER = "tilewright.ops.pointwise.engine"
TABLE: dict[str, Callable[..., None]] = {}


def implementation_of(name: str) -> Callable[..., None]:
    if name not in TABLE:
        importlib.import_module(_PROVIDER)
    return TABLE[name]
