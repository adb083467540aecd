"""The real tensors that host code holds while it is traced, and the traced ones that stand for them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from .. import _native
from ..errors import TraceError
from . import calls
from .snapshot import Place
from .tensor import SymTensor

_MOST_ELEMENTS = 256  # of a constant that is written into a plan


class Shielded(Exception):
    """Carries an error out of a real tensor's operator. PyTorch would turn a `TypeError` there into NotImplemented."""


@contextlib.contextmanager
def keeping_tensors(places: Sequence[Place]) -> Iterator[None]:
    """Surrounds a trace. If host code puts a traced tensor in the place of a real one, that is undone and refused."""
    before = [(place, slot, place.value()) for place in places for slot in place.slots]
    replaced = []
    try:
        yield
    finally:
        for place, slot, tensor in before:
            if isinstance(Place(place.text, [slot]).value(), SymTensor):
                replaced.append(place.text)
                if slot.kind == "item":
                    slot.subject[slot.key] = tensor
                else:
                    slot.subject.cell_contents = tensor
    if replaced:
        raise TraceError(f"the host code assigns a new tensor to {replaced[0]}, which a plan cannot. Use its copy_().")


class Outside:
    """Knows real tensors by their ids, and keeps them alive."""

    def __init__(self) -> None:
        self.constants: dict[int, Any] = {}  # those that host code has made from numbers
        self.has_drawn = False  # whether they may hold random numbers
        self.problems: dict[int, str] = {}  # of the captured tensors that this call cannot use
        self.names: list[str] = []  # of all the captured tensors
        self._traced: dict[int, SymTensor] = {}
        self._captured: dict[int, Any] = {}  # by the id of the traced tensor

    def capture(self, tensor: object, text: str, traced: SymTensor | None) -> None:
        self.names.append(text)
        if traced is None:
            found = _native.describe_array(tensor)
            cause = found if isinstance(found, str) else "is not on the device of the arguments. Put them on one."
            self.problems[id(tensor)] = f"{text} {cause}"
        else:
            self._traced[id(tensor)], self._captured[id(traced)] = traced, tensor

    def is_captured(self, tensor: object) -> bool:
        return id(self._traced.get(id(tensor))) in self._captured

    def real(self, traced: object) -> Any:
        """Returns the captured tensor that a value stands for, or else the value."""
        return self._captured.get(id(traced), traced)

    def is_constant(self, tensor: object) -> bool:
        """Whether host code can still compute with the tensor itself."""
        return id(tensor) in self.constants and id(tensor) not in self._traced

    def traced(self, tensor: Any) -> SymTensor | None:
        """Returns what stands for a real tensor. A small constant is written to a new tensor when it is first used."""
        if self.is_constant(tensor) and not self.has_drawn and tensor.numel() <= _MOST_ELEMENTS:
            made = calls.call("tensor", tensor.tolist(), dtype=tensor.dtype)
            self._traced[id(tensor)] = made.view(tuple(tensor.shape))
        return self._traced.get(id(tensor))
