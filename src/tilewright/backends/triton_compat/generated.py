"""What the kernel language needs of Triton's internals: functions made from text, and the kinds of its objects."""

from __future__ import annotations

import hashlib
import linecache
import weakref
from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from ...plan.dtypes import DataType


class _SourceFile:
    """An entry in `linecache`, where Triton reads a function's source. It lasts as long as this object."""

    def __init__(self, filename: str, text: str) -> None:
        linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
        weakref.finalize(self, linecache.cache.pop, filename, None)


_files: weakref.WeakValueDictionary[str, _SourceFile] = weakref.WeakValueDictionary()


def jit_from_text(text: str, scope: Mapping[str, object], **attributes: object) -> Any:
    """Returns the `triton.jit` function that `text` defines with the globals in `scope`.

    `attributes` are set on its Python function, where the compiler and the tracer look for them.
    """
    filename = f"generated_{hashlib.sha256(text.encode()).hexdigest()[:12]}.py"
    file = _files.get(filename) or _files.setdefault(filename, _SourceFile(filename, text))
    defined: dict[str, Any] = {}
    exec(compile(text, filename, "exec"), {"__name__": "generated", "triton": triton, **scope}, defined)
    function = defined.popitem()[1]
    jitted = function if hasattr(function, "fn") else triton.jit(function)
    vars(jitted.fn).update(attributes, source_file=file)
    return jitted


def triton_dtype(dtype: DataType) -> tl.dtype:
    return tl.str_to_ty(dtype.triton, None)


def is_from_triton(value: object) -> bool:
    """Whether Triton defines the value or its class, as it does for a user's `triton.jit` function."""
    return any(str(getattr(owner, "__module__", "")).startswith("triton") for owner in (value, type(value)))


def runs_at_compile_time(function: object) -> bool:
    """Whether it is a `triton.constexpr_function` or a method of a dtype, which plain Python can call."""
    return type(function).__name__ == "ConstexprFunction" or isinstance(getattr(function, "__self__", None), tl.dtype)
