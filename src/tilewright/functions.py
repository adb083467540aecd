"""The class that `tw.function` returns, where the first release had it."""

from .jit.function import Function

__all__ = ["Function"]
