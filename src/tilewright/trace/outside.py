"""The real tensors that host code holds while it is traced, and the traced ones that stand for them."""

from __future__ import annotations

from typing import Any

from . import calls
from .tensor import SymTensor

_MOST_ELEMENTS = 256  # of a constant that is written into a plan


def is_real_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") and not isinstance(value, SymTensor)


class Outside:
    """Knows real tensors by their ids, and keeps them alive."""

    def __init__(self) -> None:
        self.constants: dict[int, Any] = {}  # those that host code has made from numbers
        self.has_drawn = False  # whether they may hold random numbers
        self._traced: dict[int, SymTensor] = {}

    def is_constant(self, tensor: object) -> bool:
        """Whether host code can still compute with the tensor itself."""
        return id(tensor) in self.constants and id(tensor) not in self._traced

    def traced(self, tensor: Any) -> SymTensor | None:
        """Returns what stands for a real tensor. A small constant is written to a new tensor when it is first used."""
        if self.is_constant(tensor) and not self.has_drawn and tensor.numel() <= _MOST_ELEMENTS:
            made = calls.call("tensor", tensor.tolist(), dtype=tensor.dtype)
            self._traced[id(tensor)] = made.view(tuple(tensor.shape))
        return self._traced.get(id(tensor))
