"""Notices host code that draws from Python's or NumPy's generators. PyTorch's are seen by its function mode."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..log import warn


def _states(body: Any) -> list[Callable[[], object]]:
    """Of the shared generators, and of those that the function names."""
    named = [body.__globals__.get(name) for name in body.__code__.co_names]
    for cell in body.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            named.append(cell.cell_contents)
    states: list[Callable[[], object]] = [random.getstate]
    states += [value.getstate for value in named if type(value) is random.Random]
    if numpy := sys.modules.get("numpy.random"):
        generators = [value for value in named if type(value) in (numpy.Generator, numpy.RandomState)]
        states.append(lambda: pickle.dumps((numpy.get_state(), generators)))
    return states


@contextlib.contextmanager
def warning_of_draws(who: str, function: Any) -> Iterator[None]:
    states = _states(function)
    before = [state() for state in states]
    yield
    if before != [state() for state in states]:
        warn(f"{who} draws a random number once for each plan, not for each call. Pass a seed as an argument.")
