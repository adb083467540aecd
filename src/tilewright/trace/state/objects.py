"""What code can read of modules, containers, instances and classes."""

from __future__ import annotations

import collections
import contextvars
import functools
import gc
import inspect
import os
import threading
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..._native import MISSING
from .. import torch_state
from ..packages import is_library
from .code import guard_method, guard_modes
from .walk import CONTAINERS, PLAIN, Walk, is_a

_WRITING_METHODS = frozenset(("append", "extend", "add"))
# Python calls a value's special methods without their names appearing in the code. These it does not call in host code.
_UNCALLED = frozenset(
    f"__{name}__" for name in "repr del reduce reduce_ex getstate setstate copy deepcopy setattr init_subclass".split()
)
_CONSTRUCTORS = frozenset(("__init__", "__new__", "__post_init__"))


def guard_module(walk: Walk, module: types.ModuleType, text: str, name: str | None) -> None:
    attributes, members = walk.attributes(name), vars(module)
    if not is_library(module.__name__):
        if walk.is_opened(module, name):
            attributes |= {key for key in members if not key.startswith("__")}
        for attribute in sorted((attributes | {"__getattr__"}) & (members.keys() | walk.reads.optional)):
            walk.item(members, attribute, f"{text}.{attribute}", attribute)
    elif module.__name__.partition(".")[0] == "torch":
        guard_modes(walk, attributes)
        _guard_backend_flags(walk, module, text, attributes)
        for attribute in sorted(attributes & members.keys()):
            member = members[attribute]
            if type(member) is types.ModuleType or torch_state.holds_flags(member) or is_a(member, "torch", "dtype"):
                walk.follow(member, f"{text}.{attribute}", attribute)


def _guard_backend_flags(walk: Walk, holder: object, text: str, attributes: Collection[str]) -> None:
    for flag, getter in torch_state.flag_getters(holder, attributes):
        walk.call(getter, f"{text}.{flag}")


def guard_contents(walk: Walk, value: Any, text: str, name: str | None) -> None:
    """Guards the items of a container: those with constant keys, or all of them if the code may read others."""
    kind = type(value)
    if kind is types.MappingProxyType:
        return walk.follow(gc.get_referents(value)[0], text, name)
    keys = walk.keys(name)
    whole = name is None or bool(walk.attributes(name) - _WRITING_METHODS)
    if not (whole or keys):
        return
    if issubclass(kind, dict):
        if whole:
            walk.check("size", value, None, dict.__len__(value))
        for key in list(dict.keys(value)) if whole else keys:
            walk.record(key, f"a key of {text}")
            walk.item(value, key, f"{text}[{key!r}]" if type(key) in PLAIN else f"an item of {text}")
    elif issubclass(kind, tuple | list | frozenset):
        items = tuple(next(base for base in kind.__mro__ if base in CONTAINERS).__iter__(value))
        if issubclass(kind, list):
            walk.check("list", value, None, items)
        walk.snapshot.values.append((f"len({text})", len(items)))
        for index, item in enumerate(items):
            walk.record(item, f"{text}[{index}]")
    elif issubclass(kind, set | collections.deque):
        walk.call(functools.partial(frozenset if issubclass(kind, set) else tuple, value), text)
    elif issubclass(kind, bytearray) or is_a(value, "array", "array") or is_a(value, "numpy", "ndarray"):
        walk.call(functools.partial(_array_contents, value), text)
    elif kind is contextvars.ContextVar:
        walk.call(functools.partial(value.get, MISSING), f"{text}.get()")


def guard_instance(walk: Walk, value: Any, text: str, name: str | None) -> None:
    kind, attributes = type(value), walk.attributes(name)
    _guard_backend_flags(walk, value, text, attributes)
    if issubclass(kind, threading.local):
        for attribute in sorted(attributes):
            if name or attribute in walk.reads.optional or hasattr(value, attribute):
                walk.call(functools.partial(getattr, value, attribute, MISSING), f"{text}.{attribute}", attribute)
        return
    guard_members(walk, kind, value, text, name)
    if not kind.__dictoffset__ or value is os.environ:
        return
    own = object.__getattribute__(value, "__dict__")
    walk.follow(own.get("__wrapped__"), text)  # as of `functools.cache`
    is_module = is_a(value, "torch.nn", "Module")
    # A library's own container, such as a ChainMap, reads its fields in code that is not followed.
    is_wrapper = issubclass(kind, Mapping | Sequence) and bool(name is None or attributes or walk.keys(name))
    opened = is_wrapper or walk.is_opened(value, name)
    if is_library(kind.__module__) and not (is_wrapper or is_module or kind.__module__ in ("types", "argparse")):
        return
    walk.check("instance", value, kind, own)
    tables = [own, *(own.get(table, {}) for table in ("_parameters", "_buffers", "_modules") if is_module)]
    for table in tables:
        walk.counters(table, f"{text}.", walk.reads.counters)
    if opened:
        walk.follow(own, f"vars({text})")
    elif is_module and (name is None or walk.keys(name) or torch_state.LIST_SUBMODULES & attributes):
        walk.follow(own.get("_modules"), text)
    if is_module and (name is None or torch_state.USE_ALL_OF_A_MODULE & attributes):
        _guard_call_of_module(walk, value, text, attributes)
    if name is None:  # most names in the code are those of other objects' attributes
        attributes &= walk.reads.optional.union(*tables, *map(vars, kind.__mro__[:-1]))
    for attribute in sorted(attributes):
        for table in [table for table in tables if attribute in table] or tables:
            walk.item(table, attribute, f"{text}.{attribute}", attribute)


def _guard_call_of_module(walk: Walk, module: Any, text: str, attributes: frozenset[str]) -> None:
    """Guards an `nn.Module`'s hooks, and all its fields if code that is not followed reads them."""
    own, forward = vars(module), getattr(type(module), "forward", None)
    for hooks in torch_state.forward_hooks(module):
        walk.check("size", hooks, None, len(hooks))
        walk.snapshot.values.append((f"the hooks of {text}", len(hooks)))
        for key in list(hooks):
            walk.item(hooks, key, f"a hook of {text}")
    is_followed = type(forward) is types.FunctionType and walk.is_followed(inspect.unwrap(forward))
    if not is_followed or torch_state.LIST_TENSORS & attributes:
        for table in (own.get(name, {}) for name in ("_parameters", "_buffers", "_modules")):
            walk.check("size", table, None, len(table))
            for key in list(table):
                walk.item(table, key, f"{text}.{key}")
        for key in [key for key in own if not key.startswith("_")]:
            walk.item(own, key, f"{text}.{key}")


def guard_members(walk: Walk, kind: type, owner: object, text: str, name: str | None) -> None:
    """Guards what the user's classes define for `owner`, which is an instance of `kind`, or `kind` itself."""
    tables = [_class_dict(base) for base in kind.__mro__ if not is_library(base.__module__)]
    defined = {key for table in tables for key in table if isinstance(key, str)}
    wanted = {*walk.attributes(name), "__getattr__", "__getattribute__"}
    if name is None or walk.keys(name):
        skipped = _UNCALLED if owner is kind else _UNCALLED | _CONSTRUCTORS
        methods = {key for table in tables for key in table if type(table[key]) is types.FunctionType}
        wanted |= {key for key in methods if key.startswith("__")} - skipped | {"forward", "get"}
    if "apply" in wanted:  # of an `autograd.Function`
        wanted |= {"forward", "setup_context"}
    if walk.is_opened(owner, name):
        wanted |= {key for key in defined if not key.startswith("__")}
    for attribute in sorted(wanted & (defined | walk.reads.optional)):
        for table in tables:
            member: Any = walk.item(table, attribute, f"{text}.{attribute}", attribute)
            if type(member) is types.MemberDescriptorType and owner is not kind:  # one of `__slots__`
                walk.call(functools.partial(getattr, owner, attribute, MISSING), f"{text}.{attribute}", attribute)
            elif isinstance(member, staticmethod):
                walk.follow(member.__func__, text)
            elif isinstance(member, classmethod):
                guard_method(walk, member.__func__, kind, text)
            elif isinstance(member, property | functools.cached_property):
                guard_method(walk, member.fget if isinstance(member, property) else member.func, owner, text)
            elif type(member) is types.FunctionType:
                guard_method(walk, member, owner, text)
            elif hasattr(type(member), "__get__"):  # another descriptor, which may read anything of its owner
                walk.follow(member, text)
                walk.follow(owner, text)


def _class_dict(kind: type) -> dict[str, object]:
    """Returns the dict behind the read-only `vars(kind)`."""
    (found,) = gc.get_referents(vars(kind))
    assert isinstance(found, dict)
    return found


def _array_contents(array: Any) -> tuple[object, ...]:
    return getattr(array, "shape", None), array.tobytes() if hasattr(array, "tobytes") else bytes(array)
