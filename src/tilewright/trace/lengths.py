"""Makes `len(x)` symbolic. Python's own `len` can only return an int, so another takes its place during a trace."""

from __future__ import annotations

import builtins
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .. import _native
from .packages import is_library

_ORIGINAL = len
_lock = threading.RLock()
_traces: set[object] = set()  # those that are running, in any thread


class _Len:
    """Is `len` for everything but a tensor in host code, and equals it, for code that has a table of builtins."""

    __name__ = __qualname__ = "len"

    def __call__(self, value: Any, /) -> Any:
        is_tensor = hasattr(value, "is_cuda") if hasattr(type(value), "__dlpack__") else False
        if is_tensor and _native.recorder.get() and not is_library(sys._getframe(1).f_globals.get("__name__")):
            return value.shape[0] if value.ndim else _ORIGINAL(value)
        return _ORIGINAL(value)

    def __eq__(self, other: object) -> bool:
        return other is self or other is _ORIGINAL

    def __hash__(self) -> int:
        return hash(_ORIGINAL)


_SYMBOLIC = _Len()


@contextlib.contextmanager
def symbolic_len() -> Iterator[None]:
    token = object()
    try:
        with _lock:
            _traces.add(token)
            builtins.len = _SYMBOLIC
        yield
    finally:
        with _lock:
            _traces.discard(token)
            if not _traces:
                builtins.len = _ORIGINAL
