"""Keeps `torch.compile` out of our own Python, and notices when it or `torch.export` is recording a graph."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from .errors import Error

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def outside_dynamo(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Returns the function under `torch.compiler.disable`, without importing Dynamo, which takes seconds."""
    disabled: Callable[_Parameters, _Result] | None = None

    @functools.wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        nonlocal disabled
        if not hasattr(sys.modules.get("torch._dynamo"), "disable"):
            return function(*args, **kwargs)
        if disabled is None:
            disabled = sys.modules["torch"].compiler.disable(function)
        return disabled(*args, **kwargs)

    return wrapper


def is_exporting() -> bool:
    """Returns whether `torch.export` is running a model, without importing PyTorch."""
    return bool(getattr(sys.modules.get("torch.compiler"), "is_exporting", bool)())


def is_compiling() -> bool:
    """Returns whether `torch.compile` is running a graph on fake tensors, without importing PyTorch."""
    guards = sys.modules.get("torch._guards")
    return guards is not None and guards.TracingContext.try_get() is not None


@contextlib.contextmanager
def breaking_the_graph_on_errors() -> Iterator[None]:
    """Has Dynamo leave out of its graph a call that cannot be recorded. It then runs, or raises, as without Dynamo."""
    try:
        yield
    except Error as error:
        if is_compiling() and not is_exporting():
            raise NotImplementedError(str(error)) from error
        raise


def allow_in_graph(function: Callable[..., object]) -> None:
    """Has Dynamo put calls of a function in its graphs, now or once it is imported."""
    import wrapt

    reference = weakref.ref(function)
    wrapt.register_post_import_hook(lambda dynamo: reference() and dynamo.allow_in_graph(reference()), "torch._dynamo")
