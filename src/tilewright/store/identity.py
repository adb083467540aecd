"""Digests that say what something was made from. They are the same in every process, folder and Python version.

There are two. `identity` keys binaries, where a missed difference would give wrong numbers, so it errs towards telling
things apart. `tuning_identity` keys tuning results, which travel between machines, so it leaves out whatever varies
with the installed libraries or with what the process has done.
"""

from __future__ import annotations

import array
import collections
import dataclasses
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .code import globals_in, names_in, source_of, updated_in

Names = frozenset[str]  # the attributes that the code which refers to a value might read from it; none means all
_ALL: Names = frozenset()
# The code of these is covered by version numbers.
_OPAQUE = frozenset(("triton", "torch", "numpy", *sys.stdlib_module_names))
_MACHINERY = ("tilewright.trace.host", "tilewright.trace.numbers")
_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, types.EllipsisType)
_IMPLICIT = ("__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__index__", "__bool__")  # run unnamed
_MAPPINGS = (dict, types.MappingProxyType, collections.UserDict, collections.ChainMap)


@dataclasses.dataclass(frozen=True, slots=True)
class Sourced:
    """A function whose text is given, and not to be read from its file."""

    function: types.FunctionType
    source: str


# For another library's class, what identifies an instance. Our own classes have the method `_identified_by`.
PARTS: dict[type, Callable[[Any], tuple[object, ...] | Sourced]] = {}


def identity(*parts: object) -> str:
    """Returns a digest of values, and of functions with all the helpers, constants and classes that they reach."""
    return _digest(_CodeDescriber().describe_all(parts))


def tuning_identity(function: object) -> str:
    """Returns a digest of host code or of an autotuned kernel. Tuning files hold it, so it must not change."""
    first = _TuningDescriber(set())
    _digest(first.describe((function,)))
    return _digest(_TuningDescriber(first.updated).describe((function,)))


def _digest(words: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(words).encode(errors="backslashreplace")).hexdigest()


def _is_opaque(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _OPAQUE and module != "__main__"


def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "tilewright"


def _is_of_the_operators(module: object) -> bool:
    return isinstance(module, str) and f"{module}.".startswith("tilewright.ops.")


def _parts(value: object) -> tuple[object, ...] | Sourced | None:
    return next((PARTS[base](value) for base in type(value).__mro__ if base in PARTS), None)


def _is_function(value: object) -> bool:
    """Returns whether the value is code, which has names of its own."""
    kind = type(value)
    return kind is types.FunctionType or hasattr(kind, "_identified_by") or isinstance(_parts(value), Sourced)


def _text(value: Any) -> str:
    """Returns what tells apart values that keep their state out of sight: fractions, native enums, small arrays."""
    kind: Any = type(value)
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        return f"{value.dtype} {value.tolist() if value.size <= 4096 else value.shape}"
    if hasattr(kind, "__dlpack__") and hasattr(kind, "stride") and not getattr(value, "is_nested", False):
        return f"{value.dtype} {value.shape} {value.stride()}"
    by_value = kind.__hash__ not in (None, object.__hash__) or isinstance(value, bytearray | array.array)
    # A device's number differs between the ranks of a job, and a tensor's text would read its memory.
    text = repr(value) if by_value and not any(base.__module__ == "torch" for base in kind.__mro__) else ""
    return "" if " at 0x" in text else text


def _members(kind: type) -> dict[str, object]:
    return {name: member for base in kind.__mro__[::-1] for name, member in vars(base).items()}


def _attributes(value: object) -> dict[str, object]:
    slots = [name for name, member in _members(type(value)).items() if type(member) is types.MemberDescriptorType]
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


class _Describer:
    """Walks a value and yields words. A subclass says how much of a module, a class, an object or a function counts."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, Names], tuple[int, object]] = {}

    def describe(self, value: Any, names: Names = _ALL) -> Iterator[str]:
        kind = type(value)
        if isinstance(value, _PLAIN) and not isinstance(value, enum.Enum):
            yield repr(value)
        elif isinstance(value, tuple):
            yield f"tuple {getattr(value, '_fields', len(value))}"
            for item in value:
                yield from self.describe(item, names)
        elif isinstance(value, slice):
            yield from self.describe(("slice", value.start, value.stop, value.step))
        elif isinstance(value, set | frozenset):
            yield from sorted(self._item_digest(item) for item in value)
        elif isinstance(value, types.ModuleType):
            yield from self._module(value, names)
        elif dataclasses.is_dataclass(kind):
            yield kind.__name__
            for field in dataclasses.fields(kind):
                yield from self.describe(getattr(value, field.name, None), names)
        # Other code may read other attributes of the same object.
        elif (visit := (id(value), _ALL if _is_function(value) else names)) in self._seen:
            yield f"again {self._seen[visit][0]}"
        else:
            self._seen[visit] = (len(self._seen), value)
            yield from self._object(value, names)

    def _object(self, value: Any, names: Names) -> Iterator[str]:
        kind = type(value)
        if isinstance(value, (list, collections.deque, *_MAPPINGS)):
            yield from self.describe(tuple(value.items() if isinstance(value, _MAPPINGS) else value), names)
        elif isinstance(value, types.FunctionType):
            yield from self._function(value, None)
        elif isinstance(value, functools.partial):
            yield from self.describe((value.func, value.args, value.keywords))
        elif isinstance(value, types.MethodType):
            yield from self.describe((value.__func__, value.__self__), frozenset((value.__name__,)))
        elif isinstance(value, staticmethod | classmethod):
            yield from self.describe(value.__func__)
        elif isinstance(value, property | functools.cached_property):
            yield from self.describe(value.fget if isinstance(value, property) else value.func)
        elif isinstance(value, type):
            yield value.__qualname__
            yield from self._class(value, names)
        elif isinstance(value, enum.Enum):
            yield from self.describe((kind.__name__, value.name, value.value))
        elif isinstance(parts := _parts(value), Sourced):
            yield from self._function(parts.function, parts.source)
        elif parts is not None:
            yield from self.describe(parts, names)
        elif hasattr(kind, "_identified_by"):
            yield from self.describe(value._identified_by())
        elif isinstance(getattr(value, "__dict__", None), dict) and "__wrapped__" in vars(value):
            yield from self.describe(value.__wrapped__)
        elif kind.__name__.lower().endswith("dtype") or isinstance(value, types.BuiltinFunctionType):
            yield str(getattr(value, "__qualname__", value))
        else:
            yield f"{kind.__qualname__} {_text(value)}"
            if not _is_opaque(kind.__module__) or kind.__module__.startswith(("triton", "types", "argparse")):
                yield from self._instance(value, names)

    def _function(self, function: types.FunctionType, source: str | None) -> Iterator[str]:
        if _is_opaque(function.__module__) or function.__module__ in _MACHINERY:
            yield f"{function.__module__}.{function.__qualname__} "
            return
        code = function.__code__
        names = self._note(function)
        yield source or source_of(code, code.co_filename)
        yield from self.describe((function.__defaults__, function.__kwdefaults__), names)
        for name in sorted(self._globals(function)):
            yield name
            yield from self._variable(name, function.__globals__[name], names)
        yield from self._closure(function, names)

    def _closure(self, function: types.FunctionType, names: Names) -> Iterator[str]:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield from self._variable(name, _cell_contents(cell), names)

    def _globals(self, function: types.FunctionType) -> set[str]:
        return function.__globals__.keys() & globals_in(function.__code__)

    def _variable(self, name: str, value: object, names: Names) -> Iterator[str]:
        return self.describe(value, names)

    def _note(self, function: types.FunctionType) -> Names:
        """Is told of each function before what that refers to, and returns the names for those."""
        raise NotImplementedError

    def _item_digest(self, item: object) -> str:
        """Returns a digest of a set's item that does not depend on the order in which the items are met."""
        raise NotImplementedError

    def _module(self, module: types.ModuleType, names: Names) -> Iterator[str]:
        raise NotImplementedError

    def _class(self, kind: type, names: Names) -> Iterator[str]:
        raise NotImplementedError

    def _instance(self, value: object, names: Names) -> Iterator[str]:
        raise NotImplementedError


class _CodeDescriber(_Describer):
    """Takes objects and classes whole, since a kernel may hand one to a helper that reads any part of it.

    A module is too large for that. It comes last, with the attributes that any of the code has named.
    """

    def __init__(self) -> None:
        super().__init__()
        self._named: set[str] = set()
        self._modules: list[types.ModuleType] = []

    def describe_all(self, value: object) -> Iterator[str]:
        yield from self.describe(value)
        done: set[tuple[int, str]] = set()
        while wanted := {(at, n) for at, m in enumerate(self._modules) for n in self._named & vars(m).keys()} - done:
            done |= wanted
            for at, name in sorted(wanted):
                yield f"{at}.{name}"
                yield from self.describe(vars(self._modules[at])[name])

    def describe(self, value: Any, names: Names = _ALL) -> Iterator[str]:
        yield from super().describe(value)
        # A named tuple, a dataclass, an enum or an int may have properties and constants in its class too.
        if self._is_open(kind := type(value)):
            yield from super().describe(kind)
            if isinstance(value, (*_PLAIN, tuple, list, dict)) or dataclasses.is_dataclass(kind):
                fields = getattr(kind, "__dataclass_fields__", ())
                extra = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in fields}
                yield from () if isinstance(value, enum.Enum) else self._once(value, extra)

    def _once(self, owner: object, extra: dict[str, object]) -> Iterator[str]:
        """Describes attributes that may lead back to their owner."""
        cached = {name for name, member in _members(type(owner)).items() if type(member) is functools.cached_property}
        kept, visit = [pair for pair in extra.items() if pair[0] not in cached], (id(owner), frozenset(["__dict__"]))
        if kept and visit not in self._seen:
            self._seen[visit] = (len(self._seen), owner)
            yield from self.describe(tuple(kept))

    @staticmethod
    def _is_open(kind: type) -> bool:
        """Returns whether a class's own code may shape a kernel. Of ours, only the operators' classes can."""
        module = str(kind.__module__)
        if _is_ours(module):
            return _is_of_the_operators(module)
        return not _is_opaque(module) or (module == "types" and dataclasses.is_dataclass(kind))  # `make_dataclass`

    def _note(self, function: types.FunctionType) -> Names:
        code = function.__code__
        self._named |= names_in(code) | {text for text in code.co_consts if isinstance(text, str)}  # for getattr
        return _ALL

    def _item_digest(self, item: object) -> str:
        return identity(item)

    def _module(self, module: types.ModuleType, names: Names) -> Iterator[str]:
        if _is_opaque(module.__name__) or module.__name__ in ("tilewright", "tilewright.ops"):
            yield module.__name__
            return
        if module not in self._modules:
            self._modules.append(module)
        yield f"module {self._modules.index(module)}"

    def _class(self, kind: type, names: Names) -> Iterator[str]:
        if self._is_open(kind):
            members = [(name, m) for name, m in vars(kind).items() if callable(m) or not name.startswith("__")]
            yield from self.describe((tuple(members), kind.__bases__))

    def _instance(self, value: object, names: Names) -> Iterator[str]:
        return self.describe(_attributes(value))

    def _object(self, value: Any, names: Names) -> Iterator[str]:
        yield from super()._object(value, names)
        if type(value).__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
            yield hashlib.sha256(value.tobytes()).hexdigest()


class _TuningDescriber(_Describer):
    """Takes only the attributes that code names, our operators by name alone, and no variable that code updates."""

    def __init__(self, skipped: set[str]) -> None:
        super().__init__()
        self._skipped = skipped
        self.updated: set[str] = set()  # what a second walk is to skip

    def _counts(self, name: str, value: object) -> bool:
        # `ops.add(x, y)` looks like an update of `ops`.
        return name not in self._skipped or isinstance(value, types.ModuleType)

    def _globals(self, function: types.FunctionType) -> set[str]:
        # Stored digests also cover a definition that only shares its name with an attribute, as `add` with `tl.add`.
        scope = function.__globals__
        namesakes = scope.keys() & names_in(function.__code__)
        definitions = {name for name in namesakes if callable(scope[name]) or type(scope[name]) is types.ModuleType}
        return super()._globals(function) | definitions

    def _variable(self, name: str, value: object, names: Names) -> Iterator[str]:
        return self.describe(value if self._counts(name, value) else None, names)

    def _note(self, function: types.FunctionType) -> Names:
        if not _is_opaque(function.__globals__.get("__name__")):  # as is the code of a dataclass's methods
            self.updated |= updated_in(function.__code__)
        return names_in(function.__code__)

    def _item_digest(self, item: object) -> str:
        return tuning_identity(item)

    def _function(self, function: types.FunctionType, source: str | None) -> Iterator[str]:
        if _is_of_the_operators(function.__module__):
            yield f"tilewright {function.__name__}"
            yield from self._closure(function, names_in(function.__code__))  # it tells apart what one factory made
        else:
            yield from super()._function(function, source)

    def _module(self, module: types.ModuleType, names: Names) -> Iterator[str]:
        if _is_opaque(module.__name__) or module.__name__ == "tilewright" or _is_of_the_operators(module.__name__):
            yield module.__name__
            return
        for name in sorted(names & vars(module).keys()):
            yield name
            yield from self._variable(name, vars(module)[name], names - {name})

    def _class(self, kind: type, names: Names) -> Iterator[str]:
        if not _is_opaque(kind.__module__) and not _is_ours(kind.__module__):
            members = {name: member for name, member in vars(kind).items() if name in names or callable(member)}
            # Triton adds methods to an aggregate, and which ones depends on its version.
            own = {n: m for n, m in members.items() if self._counts(n, m) and not _is_from_triton(m)}
            yield from self.describe((own, kind.__bases__), names)
        yield "None"  # stored digests have this word here

    def _instance(self, value: object, names: Names) -> Iterator[str]:
        members, wanted, pending = _members(type(value)), set(names), [*names, *_IMPLICIT]
        while pending:  # what the named methods and properties read is wanted too
            member = members.get(pending.pop())
            if isinstance(method := getattr(member, "fget", member), types.FunctionType):
                pending += names_in(method.__code__) - wanted
                wanted.update(pending)
        state = {
            name: item
            for name, item in _attributes(value).items()
            if (not names or name in wanted)
            and self._counts(name, item)
            and not isinstance(members.get(name), functools.cached_property)
        }
        yield from self.describe(state, names)
        yield from self.describe(type(value), names)


def _is_from_triton(member: object) -> bool:
    function = getattr(member, "__func__", member)
    return isinstance(function, types.FunctionType) and function.__globals__.get("__name__", "").startswith("triton.")
