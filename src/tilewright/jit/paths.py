"""The paths that a function has been traced or prepared for, as Python keeps them for `save`."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from ..errors import CompileError
from ..log import warn
from ..plan.tree import Interface, Path, Plan, Root, Step

_MANY_PLANS = 16  # for one cause
_KEPT_REFUSALS = 256


class Paths:
    """The paths of one `Version`."""

    def __init__(self, interface: Interface) -> None:
        self.defaults: list[Callable[[], Iterable[Path]]] = []  # each makes untuned twins, which only bundles need
        self._interface = interface
        self._known: dict[tuple[Root, tuple[Step, ...]], Path] = {}
        self._refusals = 0
        self._values: defaultdict[str, set[object]] | None = defaultdict(set)  # by cause; None after the warning

    def find(self, path: Path) -> Path | None:
        return self._known.get((path.root, path.steps))

    def merged(self, fresh: Iterable[Path]) -> list[Path]:
        """Returns the paths, each once, with the binaries that the same plans already have."""
        merged: dict[tuple[Root, tuple[Step, ...]], Path] = {}
        for path in fresh:
            merged[path.root, path.steps] = path.after(merged.get((path.root, path.steps)) or self.find(path))
        return list(merged.values())

    def has(self, path: Path) -> bool:
        old = self.find(path)
        return bool(old and (new := path.after(old)).leaf == old.leaf and _variants(new) == _variants(old))

    def keep(self, paths: Iterable[Path]) -> None:
        self._known.update({(path.root, path.steps): path for path in paths})

    def keep_refusal(self, path: Path) -> None:
        if not self.find(path) and self._refusals < _KEPT_REFUSALS:
            self._refusals += 1
            self.keep([path])

    def has_plans(self) -> bool:
        return any(isinstance(path.leaf, Plan) for path in self._known.values())

    def for_bundle(self, trace: bool) -> list[Path]:
        """Returns every path. With `trace`, the host code may be run to add the untuned twins of tuned ones."""
        while trace and self.defaults:
            with contextlib.suppress(CompileError):  # tuning may have skipped the default for this
                self.keep(self.merged(self.defaults[0]()))
            del self.defaults[0]
        return list(self._known.values())

    def count(self, path: Path) -> None:
        """Warns, once, if something keeps causing new plans."""
        if (values := self._values) is None:
            return
        for cause, value in self._causes(path):
            values[cause].add(value)
            if len(values[cause]) == _MANY_PLANS:
                self._values = None
                warn(f"{self._interface.name} keeps making new plans, {_MANY_PLANS} so far: {cause}")
                return

    def _causes(self, path: Path) -> Iterator[tuple[str, object]]:
        for step in path.steps:
            guard = step.guard
            if guard.kind in ("int", "float") and step.value and step.value & (step.value - 1):  # not a power of two
                remedy = (
                    "Pass it to the kernel as an ordinary argument, round it with triton.next_power_of_2, "
                    "or keep it out of range(), int() and text."
                )
                yield f"{guard.origin} needs the exact value of {guard.text}. {remedy}", step.value
        for parameter, form in zip(self._interface.parameters, path.root.signature, strict=False):  # a callee has none
            if form.kind == "string" or form.items:
                yield f"each new text or structure of its argument {parameter.name} needs one.", form


def _variants(path: Path) -> object:
    return [launch.variants for launch in path.leaf.launches] if isinstance(path.leaf, Plan) else None
