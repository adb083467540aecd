"""Compile, tune and ship Triton kernels, and launch them from Python, C or C++."""

import importlib
from typing import TYPE_CHECKING

from . import forking as _forking  # noqa: F401  (it must watch the lazy imports below)
from .errors import (
    ArgumentError,
    BundleError,
    CompileError,
    DeviceError,
    Error,
    LimitError,
    NoPlanError,
    OutOfMemoryError,
    RefusedError,
    TilewrightWarning,
    TraceError,
    TuningError,
)

if TYPE_CHECKING:
    from .arrange.frontend.algebra import Symbol, block_size
    from .arrange.frontend.arrangement import eval, subs
    from .arrange.frontend.tensor import Tensor
    from .arrange.ninetoothed.api import jit, make
    from .arrange.ninetoothed.build import build
    from .backends.registry import targets
    from .call import load
    from .jit.decorator import function
    from .jit.saving import save
    from .ops.pointwise.decorator import elementwise
    from .plan.dtypes import (
        bfloat16,
        float16,
        float32,
        float64,
        int8,
        int16,
        int32,
        int64,
        uint8,
        uint16,
        uint32,
        uint64,
    )
    from .trace.host import choose, empty, empty_like, max, min, multiprocessors, require, target, zeros, zeros_like
    from .trace.specs import Dim, Spec

# Each module is imported when one of its names is first used, so that loading a bundle needs no Triton.
_HOMES = {
    "arrange.frontend.algebra": "Symbol block_size",
    "arrange.ninetoothed.build": "build",
    "arrange.frontend.arrangement": "eval subs",
    "arrange.ninetoothed.api": "jit make",
    "arrange.frontend.tensor": "Tensor",
    "backends.registry": "targets",
    "call": "load",
    "jit.decorator": "function",
    "jit.saving": "save",
    "ops.pointwise.decorator": "elementwise",
    "plan.dtypes": "bfloat16 float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64",
    "trace.host": "choose empty empty_like max min multiprocessors require target zeros zeros_like",
    "trace.specs": "Dim Spec",
}
_MODULES = ("debugging", "language", "ops", "torch", "visualization")

__all__ = [
    "ArgumentError",
    "BundleError",
    "CompileError",
    "DeviceError",
    "Dim",
    "Error",
    "LimitError",
    "NoPlanError",
    "OutOfMemoryError",
    "RefusedError",
    "Spec",
    "Symbol",
    "Tensor",
    "TilewrightWarning",
    "TraceError",
    "TuningError",
    "bfloat16",
    "block_size",
    "build",
    "choose",
    "elementwise",
    "empty",
    "empty_like",
    "eval",
    "float16",
    "float32",
    "float64",
    "function",
    "int8",
    "int16",
    "int32",
    "int64",
    "jit",
    "load",
    "make",
    "max",
    "min",
    "multiprocessors",
    "require",
    "save",
    "subs",
    "target",
    "targets",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "zeros",
    "zeros_like",
]  # fmt: skip

if not TYPE_CHECKING:
    # The first import of a subpackage binds its name here. Get that over with, so that `tw.jit` is the decorator.
    importlib.import_module(".jit", __name__)
    del globals()["jit"]

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(importlib.import_module(f".{home}", __name__), name))
        if name in _MODULES:
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
