"""What functions, methods and kernels can read: globals, imports, closure cells, defaults and modes."""

from __future__ import annotations

import collections
import contextlib
import importlib.util
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from ..._native import MISSING
from .. import torch_state
from ..bytecode import reads_of
from ..packages import is_library, package_of
from ..snapshot import Check
from .walk import PLAIN, Walk

# Where Triton's wrappers of a kernel keep the user's code and values.
_TRITON_FIELDS = ("fn", "value", "values", "configs", "early_config_prune", "perf_model", "pre_hook", "post_hook")


def guard_code(walk: Walk, code: types.CodeType, scope: dict[str, Any]) -> None:
    """Follows the globals and the imports of some code."""
    reads = reads_of(code)
    if code not in walk.known_code:
        walk.known_code.add(code)
        walk.reads.update(reads)
    for name in sorted(reads.globals):
        if name in scope or name in reads.optional:
            walk.item(scope, name, name, name)
    walk.counters(scope, "", reads.counters)
    for level, module in sorted(reads.imports):
        with contextlib.suppress(ImportError):  # a relative import outside a package
            parts = importlib.util.resolve_name("." * level + module, scope.get("__package__")).split(".")
            for path in (parts[0], ".".join(parts)):
                if path not in sys.modules:  # so that the state is taken again once it is imported
                    walk.check("item", sys.modules, path, MISSING)
                walk.follow(sys.modules.get(path), path)
    if {"environ", "getenv"} & (reads.globals | reads.attributes):
        variables = vars(os.environ)["_data"]
        for name in sorted(filter(str.isidentifier, reads.strings)):
            walk.item(variables, os.fsencode(name), f"os.environ[{name!r}]")


def guard_function(walk: Walk, function: types.FunctionType, text: str, name: str | None) -> None:
    code, cells = function.__code__, function.__closure__ or ()
    contents = [_cell_contents(cell) for cell in cells]
    if not walk.is_followed(function):
        # It may be a decorator's wrapper around the user's function.
        guard_modes(
            walk, code.co_names if cells and package_of(function.__globals__.get("__name__")) == "torch" else []
        )
        for inner in (*contents, vars(function).get("__wrapped__")):
            if callable(inner) and not isinstance(inner, type):
                walk.follow(inner, text)
        return
    walk.check("function", function, function.__defaults__, code)
    walk.record(function.__defaults__, f"the defaults of {function.__name__}")
    walk.snapshot.values.append((f"the code of {function.__name__}", code))
    walk.follow(function.__kwdefaults__, f"the defaults of {function.__name__}")
    guard_code(walk, code, function.__globals__)
    reads = reads_of(code)
    loaded = reads.escaping | {owner for owner, _ in reads.attributes_of | reads.keys_of}
    # Such a decorator remembers results by their arguments' identities and versions. Traced tensors bypass it.
    is_cache_of_tensors = "__wrapped__" in vars(function) and {"_version", "is_inference"} <= reads.attributes
    for variable, cell, value in zip(code.co_freevars, cells, contents, strict=True):
        if variable in loaded and not (is_cache_of_tensors and type(value) is collections.deque):
            walk.check("cell", cell, None, value)
            walk.record(value, variable, variable, Check("cell", cell, None, None))
    guard_function_attributes(walk, function, text, name)


def guard_function_attributes(walk: Walk, function: object, text: str, name: str | None) -> None:
    for attribute in sorted(walk.attributes(name) & vars(function).keys()):
        if not attribute.startswith("_"):
            walk.item(vars(function), attribute, f"{text}.{attribute}", attribute)


def guard_method(walk: Walk, function: object, owner: object, text: str) -> None:
    """Follows a method, and its object under the name of the method's first parameter."""
    walk.follow(function, text)
    if type(function) is not types.FunctionType:
        walk.follow(owner, text)
    elif walk.is_followed(function):
        first = function.__code__.co_varnames[0] if function.__code__.co_argcount else None
        walk.follow(owner, first or text, first)
    elif "__wrapped__" in vars(function):  # a decorator's wrapper, which may be around the user's method
        walk.follow(owner, "self")
    if type(function) is types.FunctionType and not walk.is_followed(function):
        _guard_plain_attributes(walk, owner, text)


def _guard_plain_attributes(walk: Walk, owner: object, text: str) -> None:
    """Guards the numbers and strings of an object whose methods are not followed, such as a model's config."""
    if type(owner).__dictoffset__ and not isinstance(owner, type) and not is_library(type(owner).__module__):
        own = object.__getattribute__(owner, "__dict__")
        for attribute in [key for key, value in own.items() if type(value) in PLAIN]:
            walk.item(own, attribute, f"{text}.{attribute}")


def guard_triton_object(walk: Walk, value: object, text: str) -> None:
    """Follows a kernel, an autotuner or a constexpr to the user's code and values. Configs count as constants."""
    fields = getattr(value, "__dict__", {})
    for name in _TRITON_FIELDS:
        if name == "configs" and name in fields:
            walk.item(fields, name, f"{text}.configs")
        else:
            walk.follow(fields.get(name), f"{text}.{name}")


def guard_modes(walk: Walk, names: Iterable[str]) -> None:
    for name in sorted(names):
        for text, getter in torch_state.mode_getters(name):
            walk.call(getter, text)


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return MISSING
