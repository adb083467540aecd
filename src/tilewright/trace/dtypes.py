"""The object that `x.dtype` is in host code.

PyTorch's dtypes equal nothing else and hash by their address. So no one object can be `is torch.float32`, a key of
`{torch.float32: ...}` and a key of `{"float32": ...}`. Host code gets the kind of dtype that it holds itself. The
values that it can reach decide, wherever they were defined.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from ..plan.dtypes import DTYPES, DataType
from .bytecode import reads_of
from .packages import is_library
from .recorder import untraceable
from .state import reached_from

_OWN_ATTRIBUTES = {("dtype", "name"), ("dtype", "bits"), ("dtype", "triton")}


class _HashedAsTorch(DataType):
    """For code that compares dtypes with names or with NumPy's, and also looks them up among PyTorch's."""

    __slots__ = ()

    def __hash__(self) -> int:
        return hash(getattr(sys.modules["torch"], self.name))


def _are_keys(containers: Iterable[Any], kind: type) -> bool:
    """Returns whether some dict or set has a dtype of this kind, or the name of one, as a key or in a key."""
    keys = (key for found in containers if issubclass(type(found), dict | set | frozenset) for key in list(found))
    parts = (part for key in keys for part in (key if type(key) is tuple else (key,)))
    return any(type(part) is kind and (kind is not str or part in DTYPES) for part in parts)


def _names_torch(code: CodeType) -> bool:
    return "torch" in code.co_names + code.co_freevars


def _spells_otherwise(code: CodeType, scope: dict[str, Any]) -> bool:
    """Returns whether the code has a dtype's name as a string, uses NumPy, or reads what only our dtypes have."""
    reads = reads_of(code)
    uses_numpy = any(scope.get(name, 0) is sys.modules.get("numpy") for name in reads.globals)
    return uses_numpy or bool(reads.strings & DTYPES.keys() or reads.attributes_of & _OWN_ATTRIBUTES)


def expects_torch(code: CodeType, scope: dict[str, Any], reached: list[object]) -> bool | None:
    """Returns whether the code expects PyTorch's dtypes and devices, or None if it has no dtypes of its own."""
    torch = sys.modules.get("torch")
    if not torch or str(scope.get("__name__")).startswith("tilewright."):
        return False
    if _names_torch(code):
        return True
    signs = any(type(value) is torch.dtype for value in reached), any(value is torch for value in scope.values())
    has_other_keys = _are_keys(reached, str) or _are_keys(reached, DataType)
    if _spells_otherwise(code, scope) or (has_other_keys and not all(signs)):
        return False
    if any(signs):
        return True
    ours = sys.modules["tilewright"]
    names_ours = any(scope.get(name) is ours and member in DTYPES for name, member in reads_of(code).attributes_of)
    return False if names_ours or any(type(value) is DataType for value in reached) else None


def _ask(frame: FrameType) -> tuple[bool, list[object]]:
    """Returns whether the function expects PyTorch's objects, and what it reaches. Its callers decide if it cannot."""
    asked: FrameType | None = frame
    while asked:
        code, scope = asked.f_code, asked.f_globals
        is_plain = "torch" not in sys.modules or is_library(scope.get("__name__")) or _names_torch(code)
        reached = [] if is_plain else reached_from(asked)
        if (answer := expects_torch(code, scope, reached)) is not None:
            return answer, reached
        asked = asked.f_back
    return False, []


def frame_expects_torch(frame: FrameType) -> bool:
    return _ask(frame)[0]


def dtype_for(dtype: DataType, frame: FrameType) -> Any:
    """Returns the dtype as the function that runs in this frame expects it."""
    is_torch, reached = _ask(frame)
    if is_torch:
        return getattr(sys.modules["torch"], dtype.name)
    if not reached or not _are_keys(reached, sys.modules["torch"].dtype):
        return dtype
    if _are_keys([*reached, *frame.f_code.co_consts], str) or _are_keys(reached, DataType):
        raise untraceable(
            "this function can look a dtype up both among PyTorch's dtypes and among others, which hash differently",
            "Use PyTorch's dtypes as the keys of every set and dict.",
        )
    return _HashedAsTorch(*(getattr(dtype, field.name) for field in dataclasses.fields(dtype)))
