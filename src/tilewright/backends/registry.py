"""Finds backends and targets by name: the built-in ones, and those of the entry point `tilewright.backends`."""

from __future__ import annotations

import functools
import importlib

from ..errors import ArgumentError, CompileError
from ..plan.binary import Target
from .backend import Backend

_BUILT_IN = {"cpu": ".cpu.backend", "cuda": ".cuda", "hip": ".hip"}


@functools.cache
def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group="tilewright.backends")}


def backend_names() -> list[str]:
    return list(_BUILT_IN | _installed())


@functools.cache
def backend_named(name: str) -> Backend:
    """Returns a backend, which is imported at its first use."""
    places = _BUILT_IN | _installed()
    if name not in places:
        raise ArgumentError(f"there is no backend {name!r}. These are installed: {', '.join(places)}.")
    module, _, attribute = places[name].partition(":")
    try:
        backend: Backend = getattr(importlib.import_module(module, __package__), attribute or "BACKEND")
    except Exception as error:  # a broken package must not take the other backends with it
        raise CompileError(f"the {name} backend is not available: {error}") from None
    return backend


def parse_target(target: str | Target) -> Target:
    """Returns the target that a string such as "cuda:90" names, with its traits."""
    if not isinstance(target, str | Target):
        raise ArgumentError(f"a target is a string such as 'cuda:90', 'hip:gfx942' or 'cpu', not {target!r}")
    name, _, architecture = str(target).partition(":")
    backend = backend_named(name)
    try:
        return backend.target(architecture)
    except ValueError:
        examples = ", ".join(f"{name}:{known}" for known in backend.architectures)
        raise ArgumentError(f"{str(target)!r} is not a target. This backend has {examples}.") from None


def absence(name: str) -> str:
    """Returns why this machine cannot compile for a backend, or an empty string."""
    try:
        return backend_named(name).missing()
    except CompileError as error:
        return str(error)


def targets() -> list[Target]:
    """The targets that this machine can compile for. It need not be able to run them."""
    present = [backend_named(name) for name in backend_names() if not absence(name)]
    return [backend.target(architecture) for backend in present for architecture in backend.architectures]
