"""The one way to say what something was made from."""

from __future__ import annotations

import array
import collections
import dataclasses
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Iterator
from typing import Any

# The code of these is covered by version numbers.
_OPAQUE = frozenset(("triton", "torch", "numpy", *sys.stdlib_module_names))
_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, types.EllipsisType)
_IMPLICIT = ("__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__index__", "__bool__")  # run unnamed
_MAPPINGS = (dict, types.MappingProxyType, collections.UserDict, collections.ChainMap)


def identity(*parts: object) -> str:
    """A digest of values, and of functions with all the helpers and constants that they refer to.

    It is the same in every process, folder and Python version.
    """
    return hashlib.sha256("\0".join(_Describer().describe(parts)).encode(errors="backslashreplace")).hexdigest()


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _is_opaque(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _OPAQUE and module != "__main__"


def _is_jitted(kind: type) -> bool:
    return kind.__module__.startswith("triton.") and hasattr(kind, "src")


def _is_function(value: object) -> bool:
    return isinstance(value, types.FunctionType) or _is_jitted(type(value)) or hasattr(type(value), "_identified_by")


def _text(value: Any) -> str:
    """What tells apart values that keep their state out of sight: fractions, native enums, small arrays."""
    kind: Any = type(value)
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        return f"{value.dtype} {value.tolist() if value.size <= 4096 else value.shape}"
    if hasattr(kind, "__dlpack__") and hasattr(kind, "stride") and not getattr(value, "is_nested", False):
        return f"{value.dtype} {value.shape} {value.stride()}"
    by_value = kind.__hash__ not in (None, object.__hash__) or isinstance(value, bytearray | array.array)
    # A device's number differs between the ranks of a job, and a tensor's text would read its memory.
    text = repr(value) if by_value and not any(base.__module__ == "torch" for base in kind.__mro__) else ""
    return "" if " at 0x" in text else text


def _state(value: object, names: frozenset[str]) -> dict[str, object]:
    """The attributes that code with these names may read, itself or through methods. With no names, all."""
    members = {name: member for base in type(value).__mro__[::-1] for name, member in vars(base).items()}
    wanted, pending = set(names), [*names, *_IMPLICIT]
    while pending:
        member = members.get(pending.pop())
        if isinstance(method := getattr(member, "fget", member), types.FunctionType):
            pending += _names(method.__code__) - wanted
            wanted.update(pending)
    slots = {name: getattr(value, name, None) for name, m in members.items() if type(m) is types.MemberDescriptorType}
    state = slots | getattr(value, "__dict__", {})
    return {name: state[name] for name in state if not names or name in wanted}


@functools.lru_cache(maxsize=4096)
def _source(code: types.CodeType, filename: str) -> str:
    import inspect

    try:
        return inspect.getsource(code)
    except (OSError, SyntaxError):  # typed at a prompt
        constants = [_source(c, filename) if isinstance(c, types.CodeType) else repr(c) for c in code.co_consts]
        return f"{code.co_code.hex()} {code.co_names} {constants}"


class _Describer:
    def __init__(self) -> None:
        self._seen: dict[tuple[int, frozenset[str]], tuple[int, object]] = {}

    def describe(self, value: Any, names: frozenset[str] = frozenset()) -> Iterator[str]:
        """`names` are the attributes that the code which refers to the value might read from it."""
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
            yield from sorted(identity(item) for item in value)
        elif isinstance(value, types.ModuleType):
            yield from self._module(value, names)
        elif dataclasses.is_dataclass(kind):
            yield kind.__name__
            for field in dataclasses.fields(kind):
                yield from self.describe(getattr(value, field.name, None), names)
        # Other code may read other attributes of the same object. A function has names of its own.
        elif (visit := (id(value), frozenset() if _is_function(value) else names)) in self._seen:
            yield f"again {self._seen[visit][0]}"
        else:
            self._seen[visit] = (len(self._seen), value)
            yield from self._object(value, names)

    def _module(self, module: types.ModuleType, names: frozenset[str]) -> Iterator[str]:
        if _is_opaque(module.__name__) or module.__name__ == "tilewright":
            yield module.__name__
            return
        for name in sorted(names & vars(module).keys()):
            yield name
            yield from self.describe(vars(module)[name], names - {name})

    def _object(self, value: Any, names: frozenset[str]) -> Iterator[str]:
        kind = type(value)
        if isinstance(value, (list, collections.deque, *_MAPPINGS)):
            yield from self.describe(tuple(value.items() if isinstance(value, _MAPPINGS) else value), names)
        elif isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, functools.partial):
            yield from self.describe((value.func, value.args, value.keywords))
        elif isinstance(value, types.MethodType):
            yield from self.describe((value.__func__, value.__self__), frozenset((value.__name__,)))
        elif isinstance(value, staticmethod | classmethod):
            yield from self.describe(value.__func__)
        elif isinstance(value, property):
            yield from self.describe(value.fget)
        elif isinstance(value, type):
            yield value.__qualname__
            if not _is_opaque(value.__module__) and not value.__module__.startswith("tilewright."):
                members = {name: member for name, member in vars(value).items() if name in names or callable(member)}
                yield from self.describe((members, value.__bases__), names)
            yield from self.describe(getattr(value, "hash_attrs", None))  # a Triton aggregate's methods
        elif isinstance(value, enum.Enum):
            yield from self.describe((kind.__name__, value.name, value.value))
        elif _is_jitted(kind) and hasattr(value, "fn"):
            # A jitted function. Its `src` is what gets compiled, even if its file has changed since.
            yield from self._function(value.fn, f"{value.src} {getattr(value, 'noinline', None)}")
        elif hasattr(kind, "_identified_by"):
            yield from self.describe(value._identified_by())
        elif kind.__module__.startswith("triton.") and kind.__name__ in _TRITON_FIELDS:
            yield from self.describe(tuple(getattr(value, name) for name in _TRITON_FIELDS[kind.__name__]), names)
        elif isinstance(getattr(value, "__dict__", None), dict) and "__wrapped__" in vars(value):
            yield from self.describe(value.__wrapped__)
        elif kind.__name__.lower().endswith("dtype") or isinstance(value, types.BuiltinFunctionType):
            yield str(getattr(value, "__qualname__", value))
        else:
            yield f"{kind.__qualname__} {_text(value)}"
            if not _is_opaque(kind.__module__) or kind.__module__.startswith(("triton", "types", "argparse")):
                yield from self.describe(_state(value, names), names)
                yield from self.describe(kind, names)

    def _function(self, function: Any, source: str | None = None) -> Iterator[str]:
        if _is_opaque(function.__module__) or function.__module__ in _MACHINERY:
            yield f"{function.__module__}.{function.__qualname__} {source or ''}"
            return
        code = function.__code__
        names = frozenset(_names(code))
        yield source or _source(code, code.co_filename)
        yield from self.describe((function.__defaults__, function.__kwdefaults__), names)
        for name in sorted(names & function.__globals__.keys()):
            yield name
            yield from self.describe(function.__globals__[name], names)
        for cell in function.__closure__ or ():
            try:
                content = cell.cell_contents
            except ValueError:  # not assigned yet
                content = None
            yield from self.describe(content, names)


_MACHINERY = ("tilewright.trace.host", "tilewright.trace.numbers")
_TRITON_FIELDS = {
    "constexpr": ("value",),
    "Autotuner": ("fn", "configs", "keys", "early_config_prune", "perf_model", "configs_top_k"),
    "Heuristics": ("fn", "values"),
    "Config": ("kwargs", "num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook"),
}
