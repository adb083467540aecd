"""`tw.function` and `tw.save`: wires tracing, compiling and tuning to the runtime."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from . import _native, call
from .backends.registry import parse_target
from .errors import ArgumentError, CompileError, LimitError
from .explain import describe
from .log import log, progress, warn
from .plan.binary import Target
from .plan.tree import Interface, Launch, Path, Plan, Root, Step
from .store import tuning as tuning_store
from .store.bundle import Contents
from .store.files import write_whole
from .trace.lower import finish_compiling, lower, start_compiling
from .trace.prepare import explore
from .trace.recorder import current
from .trace.run import Trace, bind_specs, interface_of, trace
from .trace.specs import described_arguments
from .trace.tracer import HostCode
from .tune.tuner import Tuner

_MANY_PLANS = 16  # values of one pinned expression, powers of two aside
_KEPT_REFUSALS = 256  # of calls, for `save`


class _Paths:
    """What is known of a function under one configuration."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.known: dict[tuple[Root, tuple[Step, ...]], Path] = {}
        self.defaults: list[Callable[[], Path]] = []  # each makes a tuned path's untuned twin, which only bundles need
        self.counts: Counter[object] = Counter()
        _everything.add(self)

    def merged(self, path: Path) -> Path:
        """With the binaries that the same plan already has."""
        old = self.known.get((path.root, path.steps))
        if not (old and isinstance(old.leaf, Plan) and isinstance(path.leaf, Plan) and old.leaf == path.leaf):
            return path
        launches = map(Launch.with_variants, old.leaf.launches, (launch.variants for launch in path.leaf.launches))
        return replace(path, leaf=replace(path.leaf, launches=tuple(launches)))

    def keep(self, paths: Iterable[Path]) -> None:
        self.known.update({(path.root, path.steps): path for path in paths})


_everything: weakref.WeakSet[_Paths] = weakref.WeakSet()


def _unlock_all() -> None:
    for paths in _everything:
        paths.lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_all)


def _compiled(traced: Trace, provisional: bool = False) -> Path:
    requests = [] if traced.refusal else traced.tracer.requests
    pending = [start_compiling(traced.tracer, request) for request in requests]
    return lower(traced, list(map(finish_compiling, requests, pending)), provisional)


class Function(call.Callable):
    """Host code that is traced into plans, which the runtime then executes."""

    def __init__(self, body: Callable[..., Any], name: str | None = None) -> None:
        if not isinstance(body, types.FunctionType | functools.partial | types.MethodType):
            remedy = "Put it on the host code that launches the kernel." if hasattr(body, "run") else "Put it on a def."
            raise ArgumentError(f"@tw.function cannot take a {type(body).__name__}. {remedy}")
        self._code = HostCode(name or getattr(body, "__name__", None) or body.func.__name__, body)  # type: ignore[union-attr]
        self._interface: Interface = interface_of(self._code)
        self._paths: dict[str, _Paths] = {}
        native = _native.Function.declare(Contents.of([(self._interface, [])]).pack(), self)
        functools.update_wrapper(self, body, updated=())
        super().__init__(native, self._code.name, [(p.name, p.kind) for p in self._interface.parameters])
        self._root = native

    def _identified_by(self) -> object:
        return self._code.body, self._function.configuration

    def __reduce__(self) -> str:
        if self._function.configuration:
            raise TypeError(f"{self!r} cannot be pickled; pickle the function, and configure it afterwards")
        return str(self.__qualname__)  # type: ignore[attr-defined]

    def _inline(self, /, *args: Any, **kwargs: Any) -> Any:
        return current().call(self._code, self._function.configuration, args, kwargs)

    def _paths_of(self, configuration: str) -> _Paths:
        return self._paths.get(configuration) or self._paths.setdefault(configuration, _Paths())

    def _graft(self, paths: _Paths, fresh: Sequence[Path]) -> None:
        merged = [paths.merged(path) for path in fresh]
        self._root.extend(Contents.of([(self._interface, merged)]).pack())
        paths.keep(merged)

    def _settle(self, configuration: str, values: list[Any], session: _native.Session) -> tuple[Tuner, Trace, Path]:
        target = parse_target(session.target)
        tuner = Tuner(session, target, functools.partial(trace, self._code, configuration, values, target))
        traced = tuner.settle()
        path = _compiled(traced, tuner.provisional)
        if traced.refusal and any(tuner.results.values()) and not (untuned := tuner.trace(defaults=True)).refusal:
            # A winner may refuse some sizes of its bucket. Those go on to the defaults.
            traced, steps, path = untuned, path.steps, _compiled(untuned)
            path = replace(path, steps=steps + tuple(step for step in path.steps if step.guard.kind != "preference"))
        return tuner, traced, path

    def _miss(
        self, configuration: str, values: list[Any], device: int, index: int, stream: int, generation: int
    ) -> None:
        """Called by the runtime, which walks the tree again afterwards."""
        paths, start = self._paths_of(configuration), time.perf_counter()
        with paths.lock:
            if self._root.configured(configuration).generation != generation:
                return
            tuner, traced, path = self._settle(configuration, values, _native.Session(device, index, stream))
            if traced.refusal:
                # Python gets the exception itself each time, so only a bundle needs the refusal.
                paths.counts["refusals"] += 1
                paths.keep([path] if paths.counts["refusals"] <= _KEPT_REFUSALS else [])
                traced.refusal._tilewright_refusal = True  # type: ignore[attr-defined]
                raise traced.refusal
            old = paths.known.get((path.root, path.steps))
            if old and old.leaf == path.leaf and _variants(paths.merged(path)) == _variants(old):
                return  # what the runtime has is all that can be made, so the call must not ask again
            self._graft(paths, [path])
            if any(step.guard.kind == "preference" for step in path.steps):
                paths.defaults.append(lambda: _compiled(tuner.trace(defaults=True)))
        reason = "a new alignment or class of integers" if old else "no plan for these arguments"
        log(
            f"trace {self.__name__}({', '.join(map(str, path.root.signature))}): {reason}, took {time.perf_counter() - start:.3f} s"
        )
        if not old:
            self._count(paths.counts, path)

    def _count(self, counts: Counter[object], path: Path) -> None:
        for step in path.steps:
            if step.guard.kind in ("int", "float") and step.value and (step.value & (step.value - 1)):
                counts[step.guard] += not counts[step]
                counts[step] = 1
                if counts[step.guard] == _MANY_PLANS and not counts["warnings"]:
                    counts["warnings"] = 1
                    warn(
                        f"{self.__name__} keeps making new plans: {step.guard.origin} needs the exact value of "
                        f"{step.guard.text}, and has seen {_MANY_PLANS}. Pass it to the kernel as an ordinary "
                        "argument, round it with triton.next_power_of_2, or keep it out of range(), int() and text."
                    )

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The path that a call would take, its launches and its tuning. It may compile and tune, but writes nothing."""
        values, *place = self._function.describe_call(self._bind(*args, **kwargs))
        tuner, traced, path = self._settle(self._function.configuration, values, _native.Session(*place))
        return describe(self.__name__, traced, path, tuner.results)

    def prepare(
        self,
        /,
        *args: Any,
        targets: Iterable[str | Target] | str | None = None,
        tuning: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = (),
        **kwargs: Any,
    ) -> Function:
        """Compiles for every call that the specs allow, with no need of a device.

        Pass a `Spec` for a tensor; `int`, `float` or a `Dim` for a number that varies; and anything else as it is.
        `tuning` names files from `tilewright cache export`. No other results are used.
        """
        targets, tuning = build_settings.get(targets, tuning)
        results = [result for path in tuning for result in tuning_store.read_file(path)]
        given = bind_specs(self._code, self._interface, self._bind(*args, **kwargs))
        configuration = self._function.configuration
        with progress(f"preparing {self.__name__}") as report:
            traces = [
                traced
                for target in dict.fromkeys(map(parse_target, targets))
                for values in described_arguments(given)
                for traced in explore(self._code, configuration, values, target, results)
            ]
            if len(traces) > _native.MAX_PLANS:
                raise LimitError(f"{self.__name__}: {len(traces)} plans are more than the limit of {_native.MAX_PLANS}")
            work = [[(r, start_compiling(t.tracer, r)) for r in t.tracer.requests if not t.refusal] for t in traces]
            fresh = []
            for traced, launches in zip(traces, work, strict=True):
                report(f"plan {len(fresh) + 1} of {len(traces)}")
                fresh.append(lower(traced, [finish_compiling(*launch, prepared=True) for launch in launches]))
        paths = self._paths_of(configuration)
        with paths.lock:
            self._graft(paths, fresh)
        log(f"prepare {self.__name__}: {len(fresh)} paths")
        return self

    def _saved(self) -> tuple[Interface, list[Path]]:
        found: list[Path] = []
        for _, paths in sorted(self._paths.items()):
            with paths.lock:
                while paths.defaults:
                    with contextlib.suppress(CompileError):  # tuning may have skipped the default for this
                        paths.keep([paths.merged(paths.defaults.pop(0)())])
                found += paths.known.values()
        if not any(isinstance(path.leaf, Plan) for path in found):
            raise ArgumentError(f"{self.__name__} has no plans to save. Call it or prepare it first.")
        return self._interface, found


def _variants(path: Path) -> object:
    return [launch.variants for launch in path.leaf.launches] if isinstance(path.leaf, Plan) else None


class _BuildSettings:
    """What `tilewright build` was told, for the calls of `prepare` in the file that it runs."""

    targets: Sequence[str] = ()
    tuning: Sequence[str] = ()

    def get(self, targets: Any, tuning: Any) -> tuple[list[Any], list[Any]]:
        if targets is None and not self.targets:
            raise ArgumentError("prepare needs targets, as in targets=['cuda:90', 'cpu']; tw.targets() lists them")
        chosen = list(self.targets or ([targets] if isinstance(targets, str | Target) else targets))
        if not chosen:
            raise ArgumentError("prepare needs at least one target; tw.targets() lists them")
        return chosen, [*([tuning] if isinstance(tuning, str | os.PathLike) else tuning), *self.tuning]


build_settings = _BuildSettings()


def function(body: Callable[..., Any]) -> Function:
    """Decorates host code. Each new path through it is traced once; after that, calls run no Python."""
    return Function(body)


def pack(functions: Iterable[Function]) -> bytes:
    named: dict[str, Function] = {}
    for given in [functions] if isinstance(functions, Function) else functions:
        if not isinstance(given, Function):
            raise ArgumentError(f"only functions made by @tw.function can be saved, not {given!r}")
        if named.setdefault(given.__name__, given)._code is not given._code:
            raise ArgumentError(f"two different functions are named {given.__name__}; a bundle needs distinct names")
    content = Contents.of([given._saved() for given in named.values()]).pack()
    _native.Bundle.read(content)  # a file past the reader's limits is never written
    return content


def save(path: str | os.PathLike[str], functions: Iterable[Function]) -> None:
    """Writes a bundle with every plan that the functions have been called or prepared for, in any configuration."""
    write_whole(path, pack(functions))
