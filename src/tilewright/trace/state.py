"""Guards on Python state: the globals, closure variables, attributes, items and modes that host code can read.

`snapshot_of` starts at a function, follows the names in its bytecode (`bytecode.py`) to the objects that they name,
and goes on through every helper, method and kernel that it meets. Each value on the way becomes a `Check`, which the
extension repeats before a call (`runtime/python/state.cpp`). `jit/versions.py` keeps one set of plans for each state.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import gc
import importlib.util
import os
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from .._native import MISSING
from . import torch_state
from .bytecode import Reads, reads_of
from .packages import is_library, is_unrelated, package_of
from .snapshot import Check, Snapshot

_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, types.EllipsisType)
_CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque)
_WRITING_METHODS = frozenset(("append", "extend", "add"))
# Python calls a value's special methods without their names appearing in the code. These it does not call in host code.
_UNCALLED = frozenset(
    f"__{name}__" for name in "repr del reduce reduce_ex getstate setstate copy deepcopy setattr init_subclass".split()
)
_CONSTRUCTORS = frozenset(("__init__", "__new__", "__post_init__"))
# Where Triton's wrappers of a kernel keep the user's code and values.
_TRITON_FIELDS = ("fn", "value", "values", "configs", "early_config_prune", "perf_model", "pre_hook", "post_hook")


def _is_a(value: object, module: str, name: str) -> bool:
    """Returns whether the value is an instance of a library's class, and does not import the library to find out."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _is_tensor(value: object) -> bool:
    """Host code can learn nothing of a tensor from outside but its class, unless the user set attributes on it."""
    return _is_a(value, "torch", "Tensor") and not vars(value)


def _token(value: Any) -> object:
    kind = type(value)
    if kind in _PLAIN:
        return kind, value if kind in (int, str, bytes) else repr(value)
    return (kind, None) if kind in _CONTAINERS or _is_tensor(value) else id(value)


def _class_dict(kind: type) -> dict[str, object]:
    """Returns the dict behind the read-only `vars(kind)`."""
    (found,) = gc.get_referents(vars(kind))
    assert isinstance(found, dict)
    return found


class _Walk:
    """One pass over everything that can be reached by the names in `reads`. It adds those of the functions it meets."""

    def __init__(self, reads: Reads, known_code: set[types.CodeType], homes: set[str]) -> None:
        self.snapshot = Snapshot()
        self._reads, self._known_code = reads, known_code
        self._homes = homes  # the packages whose code is followed even if they are installed
        self._all_attributes = frozenset(reads.attributes)
        self._opened: set[int] = set()  # the objects of which any attribute may be read
        self._pending: collections.deque[tuple[Any, str, str | None]] = collections.deque()
        self._seen: set[tuple[int, str | None]] = set()
        self._checked: set[tuple[int, object]] = set()

    def run(self) -> Snapshot:
        while self._pending:
            self._visit(*self._pending.popleft())
        return self.snapshot

    def follow(self, value: object, text: str, name: str | None = None) -> None:
        """Queues a value that the code knows as `name`. Without a name, the code may do anything with it."""
        if type(value) in _PLAIN or value is MISSING:
            return
        opens = id(value) not in self._opened and name in self._reads.opened
        name = None if name in self._reads.escaping else name
        self._opened.update([id(value)] * opens)
        if opens or (id(value), name) not in self._seen:
            self._seen.add((id(value), name))
            self.snapshot.reached.append(value)
            self._pending.append((value, text, name))

    def _record(self, value: object, text: str, name: str | None = None) -> None:
        self.snapshot.values.append((text, _token(value)))
        self.follow(value, text, name)

    def _check(self, kind: str, subject: object, key: object, expected: object) -> None:
        place = id(subject), key if type(key) is str and kind == "item" else (kind, id(key))
        if place not in self._checked:
            self._checked.add(place)
            if kind in ("item", "cell") and _is_tensor(expected):  # so that no old weights are kept alive
                kind, expected = f"{kind} type", type(expected)
            self.snapshot.checks.append(Check(kind, subject, key, expected))

    def _item(self, table: dict[Any, Any], key: object, text: str, name: str | None = None) -> object:
        value = dict.get(table, key, MISSING)
        self._check("item", table, key, value)
        self._record(value, text, name)
        return value

    def _call(self, getter: Callable[[], object], text: str, name: str | None = None) -> None:
        """Guards a value that can only be had by calling something."""
        value = getter()
        self._check("call", getter, None, value)
        self._record(value, text, name)

    def _attributes(self, name: str | None) -> frozenset[str]:
        if name is None:
            return self._all_attributes
        return frozenset(attribute for owner, attribute in self._reads.attributes_of if owner == name)

    def _is_opened(self, value: object, name: str | None) -> bool:
        return id(value) in self._opened or (name is None and self._reads.opens_any)

    def _is_followed(self, function: types.FunctionType) -> bool:
        """Returns whether the function's code is read. If not, it counts as a constant."""
        scope = function.__globals__
        package = package_of(scope.get("__name__"))
        if package not in self._homes and not is_library(package) and not is_unrelated(scope):
            self._homes.add(package)
        return package in self._homes

    def _keys(self, name: str | None) -> list[object]:
        return sorted((key for owner, key in self._reads.keys_of if owner == name), key=repr)

    def _visit(self, value: Any, text: str, name: str | None) -> None:
        kind = type(value)  # not `isinstance`, which a proxy can answer as it likes
        if kind is types.FunctionType:
            self._function(value, text, name)
        elif kind is types.MethodType:
            self._method(value.__func__, value.__self__, text)
        elif kind is types.BuiltinFunctionType:
            self._modes([value.__name__] if value.__module__ in ("torch", "torch._C") else [])
            self.follow(value.__self__, text)
        elif issubclass(kind, functools.partial):
            for part in (value.func, value.args, value.keywords):
                self.follow(part, text)
        elif issubclass(kind, types.ModuleType):
            self._module(value, text, name)
        elif issubclass(kind, type):
            self._members(value, value, text, name)
        elif hasattr(kind, "_traced"):  # a symbolic number or tensor
            pass
        elif hasattr(kind, "_host_code"):  # a `tw.function`
            self.follow(value._host_code(), text)
            self._function_attributes(value, text, name)
        elif kind.__module__.startswith("triton."):
            self._triton_object(value, text)
        else:
            self._contents(value, text, name)
            if kind not in _CONTAINERS and not _is_tensor(value):
                self._instance(value, text, name)

    # ---- Code

    def code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Follows the globals and the imports of some code."""
        reads = reads_of(code)
        if code not in self._known_code:
            self._known_code.add(code)
            self._reads.update(reads)
        for name in sorted(reads.globals):
            if name in scope or name in reads.optional:
                self._item(scope, name, name, name)
        for level, module in sorted(reads.imports):
            with contextlib.suppress(ImportError):  # a relative import outside a package
                parts = importlib.util.resolve_name("." * level + module, scope.get("__package__")).split(".")
                for path in (parts[0], ".".join(parts)):
                    if path not in sys.modules:  # so that the state is taken again once it is imported
                        self._check("item", sys.modules, path, MISSING)
                    self.follow(sys.modules.get(path), path)
        if {"environ", "getenv"} & (reads.globals | reads.attributes):
            variables = vars(os.environ)["_data"]
            for name in sorted(filter(str.isidentifier, reads.strings)):
                self._item(variables, os.fsencode(name), f"os.environ[{name!r}]")

    def _function(self, function: types.FunctionType, text: str, name: str | None) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        contents = [_cell_contents(cell) for cell in cells]
        if not self._is_followed(function):
            # It may be a decorator's wrapper around the user's function.
            self._modes(code.co_names if cells and package_of(function.__globals__.get("__name__")) == "torch" else [])
            for inner in (*contents, vars(function).get("__wrapped__")):
                if callable(inner) and not isinstance(inner, type):
                    self.follow(inner, text)
            return
        self._check("function", function, function.__defaults__, code)
        self._record(function.__defaults__, f"the defaults of {function.__name__}")
        self.snapshot.values.append((f"the code of {function.__name__}", code))
        self.follow(function.__kwdefaults__, f"the defaults of {function.__name__}")
        self.code(code, function.__globals__)
        reads = reads_of(code)
        loaded = reads.escaping | {owner for owner, _ in reads.attributes_of | reads.keys_of}
        for variable, cell, value in zip(code.co_freevars, cells, contents, strict=True):
            if variable in loaded:
                self._check("cell", cell, None, value)
                self._record(value, variable, variable)
        self._function_attributes(function, text, name)

    def _function_attributes(self, function: object, text: str, name: str | None) -> None:
        for attribute in sorted(self._attributes(name) & vars(function).keys()):
            if not attribute.startswith("_"):
                self._item(vars(function), attribute, f"{text}.{attribute}", attribute)

    def _method(self, function: object, owner: object, text: str) -> None:
        """Follows a method, and its object under the name of the method's first parameter."""
        self.follow(function, text)
        if type(function) is not types.FunctionType:
            self.follow(owner, text)
        elif self._is_followed(function):
            first = function.__code__.co_varnames[0] if function.__code__.co_argcount else None
            self.follow(owner, first or text, first)
        elif "__wrapped__" in vars(function):  # a decorator's wrapper, which may be around the user's method
            self.follow(owner, text)
        if type(function) is types.FunctionType and not self._is_followed(function):
            self._plain_attributes(owner, text)

    def _plain_attributes(self, owner: object, text: str) -> None:
        """Guards the numbers and strings of an object whose methods are not followed, such as a model's config."""
        if type(owner).__dictoffset__ and not isinstance(owner, type) and not is_library(type(owner).__module__):
            own = object.__getattribute__(owner, "__dict__")
            for attribute in [key for key, value in own.items() if type(value) in _PLAIN]:
                self._item(own, attribute, f"{text}.{attribute}")

    def _triton_object(self, value: object, text: str) -> None:
        """Follows a kernel, an autotuner or a constexpr to the user's code and values. Configs count as constants."""
        fields = getattr(value, "__dict__", {})
        for name in _TRITON_FIELDS:
            if name == "configs" and name in fields:
                self._item(fields, name, f"{text}.configs")
            else:
                self.follow(fields.get(name), f"{text}.{name}")

    def _modes(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            for text, getter in torch_state.mode_getters(name):
                self._call(getter, text)

    # ---- Objects

    def _module(self, module: types.ModuleType, text: str, name: str | None) -> None:
        attributes, members = self._attributes(name), vars(module)
        if not is_library(module.__name__):
            if self._is_opened(module, name):
                attributes |= {key for key in members if not key.startswith("__")}
            for attribute in sorted((attributes | {"__getattr__"}) & (members.keys() | self._reads.optional)):
                self._item(members, attribute, f"{text}.{attribute}", attribute)
        elif module.__name__.partition(".")[0] == "torch":
            self._modes(attributes)
            self._backend_flags(module, text, attributes)
            for attribute in sorted(attributes & members.keys()):
                member = members[attribute]
                if (
                    type(member) is types.ModuleType
                    or torch_state.holds_flags(member)
                    or _is_a(member, "torch", "dtype")
                ):
                    self.follow(member, f"{text}.{attribute}", attribute)

    def _backend_flags(self, holder: object, text: str, attributes: Collection[str]) -> None:
        for flag, getter in torch_state.flag_getters(holder, attributes):
            self._call(getter, f"{text}.{flag}")

    def _contents(self, value: Any, text: str, name: str | None) -> None:
        """Guards the items of a container: those with constant keys, or all of them if the code may read others."""
        kind = type(value)
        if kind is types.MappingProxyType:
            return self.follow(gc.get_referents(value)[0], text, name)
        keys = self._keys(name)
        whole = name is None or bool(self._attributes(name) - _WRITING_METHODS)
        if not (whole or keys):
            return
        if issubclass(kind, dict):
            if whole:
                self._check("size", value, None, dict.__len__(value))
            for key in list(dict.keys(value)) if whole else keys:
                self._record(key, f"a key of {text}")
                self._item(value, key, f"{text}[{key!r}]" if type(key) in _PLAIN else f"an item of {text}")
        elif issubclass(kind, tuple | list | frozenset):
            items = tuple(next(base for base in kind.__mro__ if base in _CONTAINERS).__iter__(value))
            if issubclass(kind, list):
                self._check("list", value, None, items)
            self.snapshot.values.append((f"len({text})", len(items)))
            for index, item in enumerate(items):
                self._record(item, f"{text}[{index}]")
        elif issubclass(kind, set | collections.deque):
            self._call(functools.partial(frozenset if issubclass(kind, set) else tuple, value), text)
        elif issubclass(kind, bytearray) or _is_a(value, "array", "array") or _is_a(value, "numpy", "ndarray"):
            self._call(functools.partial(_array_contents, value), text)
        elif kind is contextvars.ContextVar:
            self._call(functools.partial(value.get, MISSING), f"{text}.get()")

    def _instance(self, value: Any, text: str, name: str | None) -> None:
        kind, attributes = type(value), self._attributes(name)
        self._backend_flags(value, text, attributes)
        if issubclass(kind, threading.local):
            for attribute in sorted(attributes):
                if name or attribute in self._reads.optional or hasattr(value, attribute):
                    self._call(functools.partial(getattr, value, attribute, MISSING), f"{text}.{attribute}", attribute)
            return
        self._members(kind, value, text, name)
        if not kind.__dictoffset__ or value is os.environ:
            return
        own = object.__getattribute__(value, "__dict__")
        self.follow(own.get("__wrapped__"), text)  # as of `functools.cache`
        is_module = _is_a(value, "torch.nn", "Module")
        # A library's own container, such as a ChainMap, reads its fields in code that is not followed.
        is_wrapper = issubclass(kind, Mapping | Sequence) and bool(name is None or attributes or self._keys(name))
        opened = is_wrapper or self._is_opened(value, name)
        if is_library(kind.__module__) and not (is_wrapper or is_module or kind.__module__ in ("types", "argparse")):
            return
        self._check("instance", value, kind, own)
        tables = [own, *(own.get(table, {}) for table in ("_parameters", "_buffers", "_modules") if is_module)]
        if opened:
            self.follow(own, f"vars({text})")
        elif is_module and (name is None or self._keys(name) or torch_state.LIST_SUBMODULES & attributes):
            self.follow(own.get("_modules"), text)
        if name is None:  # most names in the code are those of other objects' attributes
            attributes &= self._reads.optional.union(*tables, *map(vars, kind.__mro__[:-1]))
        for attribute in sorted(attributes):
            for table in [table for table in tables if attribute in table] or tables:
                self._item(table, attribute, f"{text}.{attribute}", attribute)

    def _members(self, kind: type, owner: object, text: str, name: str | None) -> None:
        """Guards what the user's classes define for `owner`, which is an instance of `kind`, or `kind` itself."""
        tables = [_class_dict(base) for base in kind.__mro__ if not is_library(base.__module__)]
        defined = {key for table in tables for key in table if isinstance(key, str)}
        wanted = {*self._attributes(name), "__getattr__", "__getattribute__"}
        if name is None or self._keys(name):
            skipped = _UNCALLED if owner is kind else _UNCALLED | _CONSTRUCTORS
            methods = {key for table in tables for key in table if type(table[key]) is types.FunctionType}
            wanted |= {key for key in methods if key.startswith("__")} - skipped | {"forward", "get"}
        if self._is_opened(owner, name):
            wanted |= {key for key in defined if not key.startswith("__")}
        for attribute in sorted(wanted & (defined | self._reads.optional)):
            for table in tables:
                member: Any = self._item(table, attribute, f"{text}.{attribute}", attribute)
                if type(member) is types.MemberDescriptorType and owner is not kind:  # one of `__slots__`
                    self._call(functools.partial(getattr, owner, attribute, MISSING), f"{text}.{attribute}", attribute)
                elif isinstance(member, staticmethod):
                    self.follow(member.__func__, text)
                elif isinstance(member, classmethod):
                    self._method(member.__func__, kind, text)
                elif isinstance(member, property | functools.cached_property):
                    self._method(member.fget if isinstance(member, property) else member.func, owner, text)
                elif type(member) is types.FunctionType:
                    self._method(member, owner, text)
                elif hasattr(type(member), "__get__"):  # another descriptor, which may read anything of its owner
                    self.follow(member, text)
                    self.follow(owner, text)


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return MISSING


def _array_contents(array: Any) -> tuple[object, ...]:
    return getattr(array, "shape", None), array.tobytes() if hasattr(array, "tobytes") else bytes(array)


def _walk(start: Callable[[_Walk], None], modules: Iterable[object]) -> Snapshot:
    """Walks until no new code turns up: a function met late may name attributes of an object that was met early."""
    reads, known_code = Reads(), set[types.CodeType]()
    homes = {package_of(module) for module in modules if not is_library(module)}
    while True:
        count, walk = len(known_code), _Walk(reads, known_code, homes)
        start(walk)
        snapshot = walk.run()
        if len(known_code) == count:
            return snapshot


def snapshot_of(function: Callable[..., object]) -> Snapshot:
    """Returns the state that a call of the function could read now."""
    inner: object = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    return _walk(lambda walk: walk.follow(function, "the function"), [getattr(inner, "__module__", "tilewright")])


def reached_from(frame: types.FrameType) -> list[object]:
    """Returns the objects that a running function can reach through its variables and its globals."""

    def start(walk: _Walk) -> None:
        walk.code(frame.f_code, frame.f_globals)
        for name, value in frame.f_locals.items():
            walk.follow(value, name, name)

    return _walk(start, [frame.f_globals.get("__name__")]).reached
