"""One pass over Python state: the queue of values to visit, and the checks found so far."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from ..._native import MISSING
from ..bytecode import Reads
from ..packages import is_library, is_unrelated, package_of
from ..snapshot import Check, Place, Snapshot

PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, types.EllipsisType)
CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque)


def is_a(value: object, module: str, name: str) -> bool:
    """Returns whether the value is an instance of a library's class, and does not import the library to find out."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def is_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") and not hasattr(type(value), "_traced")


def is_tensor(value: object) -> bool:
    """Whether only the value's class is state. All else about a captured tensor is symbolic, but its own attributes."""
    return is_a(value, "torch", "Tensor") and not vars(value)


def _token(value: Any) -> object:
    kind = type(value)
    if kind in PLAIN:
        return kind, value if kind in (int, str, bytes) else repr(value)
    return (kind, None) if kind in CONTAINERS or is_tensor(value) else id(value)


class Walk:
    """One pass over everything that can be reached by the names in `reads`. It adds those of the functions it meets."""

    def __init__(self, reads: Reads, known_code: set[types.CodeType], homes: set[str]) -> None:
        self.snapshot = Snapshot()
        self.reads, self.known_code = reads, known_code
        self._homes = homes  # the packages whose code is followed even if they are installed
        self._all_attributes = frozenset(reads.attributes)
        self._opened: set[int] = set()  # the objects of which any attribute may be read
        self._pending: collections.deque[tuple[Any, str, str | None]] = collections.deque()
        self._seen: set[tuple[int, str | None]] = set()
        self._tensors: dict[int, int] = {}  # from an id to its position among the snapshot's
        self._checked: set[tuple[int, object]] = set()

    def pending(self) -> Iterator[tuple[Any, str, str | None]]:
        """Yields the arguments of each `follow` that is still to be visited, also of those made meanwhile."""
        while self._pending:
            yield self._pending.popleft()

    def follow(self, value: object, text: str, name: str | None = None) -> None:
        """Queues a value that the code knows as `name`. Without a name, the code may do anything with it."""
        if type(value) in PLAIN or value is MISSING or is_tensor(value):
            return
        opens = id(value) not in self._opened and name in self.reads.opened
        name = None if name in self.reads.escaping else name
        self._opened.update([id(value)] * opens)
        if opens or (id(value), name) not in self._seen:
            self._seen.add((id(value), name))
            self.snapshot.reached.append(value)
            self._pending.append((value, text, name))

    def record(self, value: object, text: str, name: str | None = None, slot: Check | None = None) -> None:
        """Notes a value. A tensor in a `slot` may be replaced between calls, and any other is checked by identity."""
        token = _token(value)
        if is_array(value):
            places, slot = self.snapshot.tensors, slot or Check("item", {0: value}, 0, None)
            if (at := self._tensors.setdefault(id(value), len(places))) == len(places):
                places.append(Place(text, []))
            if not any(known.subject is slot.subject and known.key == slot.key for known in places[at].slots):
                places[at].slots.append(slot)
            self.snapshot.values.append((f"which tensor {text} is", (at,)))
        self.snapshot.values.append((text, token))
        self.follow(value, text, name)

    def check(self, kind: str, subject: object, key: object, expected: object) -> None:
        place = id(subject), key if type(key) is str and kind == "item" else (kind, id(key))
        if place not in self._checked:
            self._checked.add(place)
            if kind in ("item", "cell") and is_tensor(expected):  # so that no old weights are kept alive
                kind, expected = f"{kind} type", type(expected)
            self.snapshot.checks.append(Check(kind, subject, key, expected))

    def item(self, table: dict[Any, Any], key: object, text: str, name: str | None = None) -> object:
        value = dict.get(table, key, MISSING)
        self.check("item", table, key, value)
        self.record(value, text, name, Check("item", table, key, None))
        return value

    def counters(self, table: dict[str, object], prefix: str, names: set[str]) -> None:
        for name in sorted(names):
            if is_array(table.get(name)):
                self.item(table, name, prefix + name, name)

    def call(self, getter: Callable[[], object], text: str, name: str | None = None) -> None:
        """Guards a value that can only be had by calling something."""
        value = getter()
        self.check("call", getter, None, value)
        self.record(value, text, name)

    def attributes(self, name: str | None) -> frozenset[str]:
        if name is None:
            return self._all_attributes
        return frozenset(attribute for owner, attribute in self.reads.attributes_of if owner == name)

    def is_opened(self, value: object, name: str | None) -> bool:
        return id(value) in self._opened or (name is None and self.reads.opens_any)

    def is_followed(self, function: types.FunctionType) -> bool:
        """Returns whether the function's code is read. If not, it counts as a constant."""
        scope = function.__globals__
        package = package_of(scope.get("__name__"))
        if package not in self._homes and not is_library(package) and not is_unrelated(scope):
            self._homes.add(package)
        return package in self._homes

    def keys(self, name: str | None) -> list[object]:
        return sorted((key for owner, key in self.reads.keys_of if owner == name), key=repr)
