"""`tw.save`: gathers the plans, binaries and captured tensors of some functions into a bundle."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

from ..errors import ArgumentError
from ..store.bundle import Contents
from ..store.files import write_whole
from .function import Function
from .weights import constants_of, to_save


def contents_of(functions: Iterable[Function]) -> Contents:
    named: dict[str, Function] = {}
    for given in [functions] if isinstance(functions, Function) else functions:
        if not isinstance(given, Function):
            raise ArgumentError(f"only functions made by @tw.function can be saved, not {given!r}")
        if named.setdefault(given.__name__, given)._code is not given._code:
            raise ArgumentError(f"two different functions are named {given.__name__}; a bundle needs distinct names")
    entries, capturing = [], {}
    for at, function in enumerate(named.values()):
        interface, paths, places = function._saved()
        if places is not None:
            capturing[at] = to_save(interface.name, paths, places)
            paths = capturing[at].paths
        entries.append((interface, paths))
    contents, (lists, constants) = Contents.of(entries), constants_of(list(capturing.values()))
    for at, captured in zip(capturing, lists, strict=True):
        contents.functions[at]["captured"] = captured
    return replace(contents, constants=constants)


def save(path: str | os.PathLike[str], functions: Iterable[Function]) -> None:
    """Writes a bundle with every plan that the functions have been called or prepared for, in any configuration.

    The tensors that they capture, such as a module's weights, are written as they are now.
    """
    write_whole(path, contents_of(functions).checked_pieces())
