"""Keeps a function's plans apart by the Python state that they were traced under.

A `Version` has the plans for one state of the globals, attributes and modes that the host code reads. Before each call
the extension looks for a version whose checks hold (`runtime/python/state.cpp`). If none does, it asks
`Versions.select`.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from .. import _native
from ..errors import ArgumentError
from ..log import warn
from ..plan.ranges import PreparedRange
from ..plan.tree import Callee, Path
from ..store.bundle import Contents
from ..trace.caller import Caller, attribute_of
from ..trace.snapshot import Check, Place, Snapshot
from ..trace.state import snapshot_of
from .declaration import Declaration
from .paths import Paths

_KEPT_VERSIONS = 64  # beyond these, the least recently used is dropped, unless it was prepared
_SPARE_PLANS = 256  # for the calls that chose a version just before it was replaced
_MANY_VALUES = 32  # of one variable, after which there is a warning


class State(_native.State):
    """A version's checks as the extension runs them. It keeps alive the objects that the extension points to."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self._checks = (*version.snapshot.checks, *version.asked.values())
        self._slots = [place.slots for place in version.snapshot.tensors] if version.captures else None
        serves_c = not (version.members or version.captures) and version.suits(())
        super().__init__(self._checks, version.members, version.plans, serves_c, self._slots)


def _hold(checks: Iterable[Check]) -> bool:
    kept = tuple(checks)
    return _native.State(kept, (), None, False).holds()


class Version:
    """The plans for one state. Hold the lock of its `Versions` around every use."""

    def __init__(self, versions: Versions, snapshot: Snapshot, caller: Caller) -> None:
        self.snapshot, self.members = snapshot, caller.members
        self.asked: dict[object, Check] = {}  # what traces have asked of their `Caller`
        self.root, self.captures = versions.declaration.declare(), versions.declaration.captures
        self.plans = self.root.configured(versions.front.configuration)
        self.plans.take_specs_from(versions.front)
        self.paths = Paths(versions.interface)
        self.prepared: list[Path] = []
        self.grafted = 0
        self._interface = versions.interface
        self._callee_ids: dict[Callee, str] = {}  # as the runtime knows them

    def places(self) -> list[Place]:
        return self.snapshot.tensors

    def caller(self, arrays: Sequence[object] = ()) -> Caller:
        return Caller(self.members, arrays, self.places)

    def suits(self, arrays: Sequence[object]) -> bool:
        """Returns whether the answers that its traces were given hold now, for a call with these arrays."""
        for check in self.asked.values():
            if isinstance(check.subject, int):  # the position of an array
                found = attribute_of(arrays[check.subject] if check.subject < len(arrays) else None, str(check.key))
                if not _native.are_alike(found, check.expected):
                    return False
        return _hold(self.asked.values())

    def graft(self, fresh: Sequence[Path], prepared: bool = False) -> None:
        """Hands new paths to the runtime."""
        merged = self.paths.merged(fresh)
        self.root.extend(Contents.of([(self._interface, merged)], self._callee_ids).pack())
        self.plans.advance()  # the paths may all be callees', whose trees have no generation
        self.paths.keep(merged)
        self.grafted += len(merged)
        self.prepared += merged if prepared else []


class Versions:
    """The versions of one function in one configuration."""

    def __init__(self, body: Callable[..., object], declaration: Declaration, configuration: str) -> None:
        self.declaration, self.interface = declaration, declaration.interface
        # What C callers hold; it forwards to the plans of a version.
        self.front = declaration.root.configured(configuration)
        self.lock = threading.RLock()
        self.states: list[State] = []  # the extension reads this list, and keeps the most recently used first
        self.has_c_callers = False
        self.ranges: list[PreparedRange] = []  # the runtime has them in `front`, for every version
        self._body = body
        self._retired: list[_native.Function] = []
        self._latest: Version | None = None
        self._values: defaultdict[str, set[object]] | None = defaultdict(set)  # by variable; None after the warning
        _everything.add(self)

    def _versions(self) -> list[Version]:
        return [state.version for state in self.states.copy()]

    def _remove(self, version: Version) -> None:
        for state in self.states.copy():
            if state.version is version:
                self.states.remove(state)

    def _publish(self, version: Version) -> State:
        state = State(version)
        self._remove(version)
        self.states.insert(0, state)
        return state

    def _release(self, version: Version) -> None:
        """Lets go of a version's plans. A call from C holds no reference, so with such callers they are kept."""
        self._remove(version)
        self.front.forward_to(None)
        self._retired += [version.root] if self.has_c_callers else []

    def _follow_declaration(self) -> None:
        """Drops every plan if the function has started to capture tensors, since they lack that argument."""
        if self.interface is not self.declaration.interface:
            self._retired.append(self.front)
            self.interface, self._latest = self.declaration.interface, None
            self.front = self.declaration.root.configured(self.front.configuration)
            self.states.clear()

    def select(self, caller: Caller) -> State:
        """Returns the state for a call now. Its version is new if no other was traced under equal values."""
        with self.lock:
            self._follow_declaration()
            snapshot, known = snapshot_of(self._body), self._versions()
            for version in known:
                is_equal = version.members == caller.members and version.snapshot.values == snapshot.values
                if is_equal and version.suits(caller.arrays):
                    version.snapshot = snapshot
                    return self._publish(version)
            if self._latest:
                self._count(snapshot, self._latest.snapshot)
            for version in [version for version in known if not version.prepared][_KEPT_VERSIONS - 1 :]:
                self._release(version)
            return self._publish(Version(self, snapshot, caller))

    def places(self) -> list[Place]:
        """Returns where a call now would find its captured tensors. It walks Python's state only if that is new."""
        state = next((state for state in self.states.copy() if state.holds()), None)
        return state.version.places() if state else snapshot_of(self._body).tensors

    def select_for_c(self) -> Version:
        """Returns the version for a caller that passes no Python objects, and gives its plans to calls from C."""
        version = self.select(Caller()).version
        self.front.forward_to(version.plans)
        return version

    def traced(self, version: Version, caller: Caller, reusable: bool) -> None:
        """Takes note of a trace, before its plan is grafted.

        If the host code changed a value that it reads, a replay would not do what a second run does. Then the plan
        serves only the call that traced it, unless it is `reusable`, or the code only filled in what was missing.
        """
        self._latest, before = version, version.snapshot
        version.asked |= caller.checks
        if version.captures and len({id(place.value()) for place in before.tensors}) < len(before.tensors):
            return self._release(version)  # two have become one, so the trace could not tell which it was given
        if not _hold(before.checks):
            filled = (None, _native.MISSING)
            kept = (c for c in before.checks if c.kind != "size" and not any(c.expected is gap for gap in filled))
            if not (reusable or _hold(kept)):
                return self._release(version)
            version.snapshot = snapshot_of(self._body)
        self._publish(version)

    def make_room(self, full: Version) -> None:
        """Replaces a version by one with only its prepared plans once it is nearly full, so that a service goes on."""
        if full.grafted >= _native.MAX_PLANS - _SPARE_PLANS > len(full.prepared) and full in self._versions():
            fresh = Version(self, full.snapshot, Caller(full.members))
            fresh.asked, fresh.plans.is_tuned_ahead = full.asked, full.plans.is_tuned_ahead
            fresh.graft(full.prepared, prepared=True)
            self._release(full)
            self._publish(fresh)

    def _count(self, snapshot: Snapshot, previous: Snapshot) -> None:
        """Warns, once, if a variable keeps taking new values."""
        if self._values is not None and (change := snapshot.difference(previous)):
            name, token = change
            self._values[name].add(token)
            if len(self._values[name]) == _MANY_VALUES:
                self._values = None
                warn(
                    f"{self.interface.name} is traced again each time {name} changes, {_MANY_VALUES} times so far. "
                    "Pass the value as an argument."
                )

    def for_bundle(self, now: Snapshot) -> list[Path]:
        """Returns the paths of the present state. A bundle cannot see Python, so it holds those of one state only."""
        with self.lock:
            self._follow_declaration()
            known = dict.fromkeys(v for v in (*self._versions(), self._latest) if v and v.paths.has_plans())
            chosen = [version for version in known if version.snapshot.values == now.values and version.suits(())]
            stale = [version for version in known if version not in chosen and (version.prepared or not chosen)]
            if stale:
                name = (now.difference(stale[0].snapshot) or ["a mode or an attribute of a tensor"])[0]
                outcome = "Those plans are left out" if chosen else "The bundle has the old value"
                warn(f"{self.interface.name}: {name} has changed since it was traced. {outcome}. Prepare it again.")
            if not chosen and stale and self.declaration.captures:
                raise ArgumentError(f"{self.interface.name} holds tensors, so it cannot be saved in an earlier state")
            for version in chosen:
                version.snapshot = now
            if not chosen:
                return stale[0].paths.for_bundle(trace=False) if stale else []
            return [path for version in chosen for path in version.paths.for_bundle(trace=True)]


_everything: weakref.WeakSet[Versions] = weakref.WeakSet()


def _unlock_all() -> None:
    for versions in _everything:
        versions.lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_all)
