"""Tells whose code a module is, which decides how far `state/` looks into it."""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Mapping
from types import ModuleType

_LIBRARIES = ("tilewright", "triton", "torch", "numpy")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_library(module_name: object) -> bool:
    """Returns whether the module is part of Python or of a library that we build on. Their state is not guarded."""
    package = package_of(module_name)
    if package not in sys.stdlib_module_names or package == "__main__":
        return package in _LIBRARIES
    return (getattr(sys.modules.get(package), "__file__", None) or _STANDARD_LIBRARY).startswith(_STANDARD_LIBRARY)


def is_unrelated(scope: Mapping[str, object]) -> bool:
    """Returns whether these are the globals of an installed module that uses neither Triton nor Tilewright.

    Following such code, as that of a logger or of a test runner, would guard most of the process.
    """
    if not any(folder in str(scope.get("__file__")) for folder in ("/site-packages/", "/dist-packages/")):
        return False
    modules = (value for value in list(scope.values()) if type(value) is ModuleType)
    return not any(package_of(module.__name__) in ("triton", "tilewright") for module in modules)
