"""Keeps traces and the `functools.cache`s of host code from misleading each other.

Libraries cache what they learn of the device. A trace must not find the machine's answer there, nor leave its target's.
So a cache whose function asks about the device is emptied before and after each trace. `state/` finds such caches by
the names in their code, and `device.py` finds more among the callers of a question.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Iterable, Iterator, Set
from types import FrameType
from typing import Any

Cache: Any = type(functools.cache(len))
_QUESTIONS = frozenset(
    "get_device_properties get_device_capability get_device_name get_current_target get_current_device "
    "get_active_torch_device current_device device_count is_bf16_supported multiprocessors".split()
)
_QUESTIONS_BY_PARTS = ({"cuda", "is_available"}, {"version", "hip"})  # each of these names alone is too common
_MAX_DEPTH = 4  # of the containers in which a traced value is looked for

_asks: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # each known cache: is it about the device?
_lock = threading.RLock()


def is_new(cache: object) -> bool:
    """Returns True the first time that it is given a cache."""
    with _lock:
        known = cache in _asks
        _asks.setdefault(cache, False)
    return not known


def note_names(cache: object, names: Set[str]) -> None:
    if names & _QUESTIONS or any(parts <= names for parts in _QUESTIONS_BY_PARTS):
        with _lock:
            _asks[cache] = True


def note_askers(frames: Iterable[FrameType]) -> None:
    """Takes note of the cached functions that are running in these frames, which are asking about the device."""
    for frame in frames:
        if type(cache := frame.f_globals.get(frame.f_code.co_name)) is Cache:
            with _lock:
                _asks[cache] = True


def is_traced(value: object, depth: int = _MAX_DEPTH) -> bool:
    """Returns whether the value is a symbolic number or tensor, or a container of one."""
    if type(value) in (tuple, list, dict):
        items = list(value.values() if isinstance(value, dict) else value)  # type: ignore[call-overload]
        return depth > 0 and any(is_traced(item, depth - 1) for item in items)
    return hasattr(type(value), "_traced")


def _known() -> list[tuple[Any, bool]]:
    with _lock:
        return list(_asks.items())


@contextlib.contextmanager
def kept_apart() -> Iterator[None]:
    """Surrounds a trace. Afterwards it also empties any cache that holds a tensor or a size of the trace."""
    misses = {}
    for cache, asks in _known():
        if asks:
            cache.cache_clear()
        misses[cache] = cache.cache_info().misses
    try:
        yield
    finally:
        for cache, asks in _known():
            if cache.cache_info().misses != misses.get(cache) and (asks or is_traced(gc.get_referents(cache))):
                cache.cache_clear()
