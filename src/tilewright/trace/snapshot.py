"""The record of the Python state that some host code can read. `state/` makes it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Check(NamedTuple):
    """One comparison that the extension makes before a call. `runtime/python/state.h` describes the kinds."""

    kind: str
    subject: Any
    key: object
    expected: object


@dataclass
class Place:
    """Where host code finds one tensor that is no argument."""

    text: str
    slots: list[Check]  # the items of dicts and the cells that hold it

    def value(self) -> Any:
        """Returns what is there now."""
        kind, subject, key, _ = self.slots[0]
        return dict.get(subject, key) if kind == "item" else subject.cell_contents


@dataclass
class Snapshot:
    """The Python state that some host code can read, at one moment."""

    checks: list[Check] = field(default_factory=list)
    # For each value, how the user would write it and a token. States with equal lists can share their plans.
    values: list[tuple[str, object]] = field(default_factory=list)
    reached: list[object] = field(default_factory=list)  # keeps alive the objects whose tokens are their ids
    tensors: list[Place] = field(default_factory=list)  # in the same order for equal `values`
    names: set[str] = field(default_factory=set)  # the globals and builtins that the code names

    def difference(self, other: Snapshot) -> tuple[str, object] | None:
        """Returns the first of its values that the other has not."""
        return next((mine for mine, theirs in zip(self.values, other.values, strict=False) if mine != theirs), None)
