"""Lets a child that is forked during another thread's first call make calls of its own.

That thread does not exist in the child, so nothing there would release the locks that it held. Our own locks are
renewed where they are defined. These are Python's: those of modules being imported, and of `cached_property`.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator

_PATIENCE_SECONDS = 10
_working: list[int] = []  # the threads that are tracing, compiling or tuning


@contextlib.contextmanager
def working() -> Iterator[None]:
    _working.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _working.remove(thread)


def _imports_elsewhere() -> list[str]:
    """Returns the modules that other threads are importing."""
    locks = vars(sys.modules["_frozen_importlib"])["_module_locks"].copy()
    return [name for name, lock in locks.items() if getattr(lock(), "owner", None) not in (None, threading.get_ident())]


def _is_busy_elsewhere() -> bool:
    is_ours = any(name.startswith("tilewright") for name in _imports_elsewhere())
    return is_ours or bool(set(_working) - {threading.get_ident()})


def _wait_for_imports() -> None:
    """Lets imports finish, since a module that was half run may not survive being run again."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _is_busy_elsewhere() and _imports_elsewhere() and time.monotonic() < deadline:
        time.sleep(0.001)


def _release_locks() -> None:
    was_busy = _is_busy_elsewhere()
    _working[:] = [thread for thread in _working if thread == threading.get_ident()]
    for name in _imports_elsewhere():  # the child would wait for them for ever, so it starts them again
        sys.modules.pop(name, None)
        del vars(sys.modules["_frozen_importlib"])["_module_locks"][name]
    if was_busy and sys.version_info < (3, 12):  # from then on it has no lock
        for found in gc.get_objects():
            if type(found) is functools.cached_property:
                vars(found)["lock"] = threading.RLock()


os.register_at_fork(before=_wait_for_imports, after_in_child=_release_locks)
