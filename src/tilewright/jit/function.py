"""`tw.function` and `tw.save`: wires tracing, compiling and tuning to the runtime."""

from __future__ import annotations

import functools
import os
import time
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .. import _native, call
from ..backends.registry import parse_target
from ..errors import ArgumentError, LimitError
from ..log import log, progress
from ..plan.binary import Target
from ..plan.tree import Interface, Path, Plan
from ..plan.tuning import TuningResult
from ..store import tuning as tuning_store
from ..store.bundle import Contents
from ..store.files import write_whole
from ..trace.lower import compiled
from ..trace.prepare import compile_all, explore
from ..trace.recorder import current
from ..trace.run import Trace, bind_specs, interface_of, trace
from ..trace.specs import described_arguments
from ..trace.tracer import HostCode
from ..tune.imported import trace_with_results
from ..tune.tuner import Tuner
from .explain import describe
from .paths import Paths


class Function(call.Callable):
    """Host code that is traced into plans, which the runtime then executes."""

    __qualname__: str

    def __init__(self, body: Callable[..., Any], name: str | None = None) -> None:
        if not isinstance(body, types.FunctionType | functools.partial | types.MethodType):
            remedy = "Put it on the host code that launches the kernel." if hasattr(body, "run") else "Put it on a def."
            raise ArgumentError(f"@tw.function cannot take a {type(body).__name__}. {remedy}")
        self._code = HostCode(name or (body.func if isinstance(body, functools.partial) else body).__name__, body)
        self._interface: Interface = interface_of(self._code)
        self._paths: dict[str, Paths] = {}
        native = _native.Function.declare(Contents.of([(self._interface, [])]).pack(), self)
        functools.update_wrapper(self, body, updated=())
        super().__init__(native, self._code.name, [(p.name, p.kind) for p in self._interface.parameters])
        self._root = native

    def _identified_by(self) -> object:
        return self._code.body, self._function.configuration

    def __reduce__(self) -> str:
        if self._function.configuration:
            raise TypeError(f"{self!r} cannot be pickled; pickle the function, and configure it afterwards")
        return self.__qualname__

    def _inline(self, /, *args: Any, **kwargs: Any) -> Any:
        return current().call(self._code, self._function.configuration, args, kwargs)

    def _paths_of(self, configuration: str) -> Paths:
        return self._paths.get(configuration) or self._paths.setdefault(configuration, Paths(self._interface))

    def _graft(self, paths: Paths, fresh: Sequence[Path]) -> None:
        merged = [paths.merged(path) for path in fresh]
        self._root.extend(Contents.of([(self._interface, merged)]).pack())
        paths.keep(merged)

    def _tuner(self, configuration: str, values: list[Any], session: _native.Session) -> Tuner:
        target = parse_target(session.target)
        return Tuner(session, target, functools.partial(trace, self._code, configuration, values, target))

    def _miss(
        self, configuration: str, values: list[Any], device: int, index: int, stream: int, generation: int
    ) -> None:
        """Called by the runtime, which walks the tree again afterwards."""
        paths, start = self._paths_of(configuration), time.perf_counter()
        with paths.lock:
            if self._root.configured(configuration).generation != generation:
                return
            tuner = self._tuner(configuration, values, _native.Session(device, index, stream))
            traced, path = tuner.settle()
            if traced.refusal:
                # Python gets the exception itself each time, so only a bundle needs the refusal.
                paths.keep_refusal(path)
                vars(traced.refusal)["_tilewright_refusal"] = True
                raise traced.refusal
            if paths.has(path):
                return  # what the runtime has is all that can be made, so the call must not ask again
            reason = "a new alignment or class of integers" if paths.find(path) else "no plan for these arguments"
            self._graft(paths, [path])
            if any(step.guard.kind == "preference" for step in path.steps):
                paths.defaults.append(lambda: compiled(tuner.trace(defaults=True)))
            signature = ", ".join(map(str, path.root.signature))
            log(f"trace {self.__name__}({signature}): {reason}, took {time.perf_counter() - start:.3f} s")
            paths.count(path)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The path that a call would take, its launches and its tuning. It may compile and tune, but writes nothing."""
        values, *place = self._function.describe_call(self._bind(*args, **kwargs))
        tuner = self._tuner(self._function.configuration, values, _native.Session(*place))
        return describe(self.__name__, *tuner.settle(), tuner.results)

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
        has_own_tuning = bool(tuning)
        targets, tuning = build_settings.get(targets, tuning)
        results = [result for path in tuning for result in tuning_store.read_file(path)]
        given = bind_specs(self._code, self._interface, self._bind(*args, **kwargs))
        configuration = self._function.configuration

        def explore_all(results: Sequence[TuningResult]) -> list[Trace]:
            return [
                traced
                for target in dict.fromkeys(map(parse_target, targets))
                for values in described_arguments(given)
                for traced in explore(self._code, configuration, values, target, results)
            ]

        with progress(f"preparing {self.__name__}") as report:
            traces = trace_with_results(results, explore_all, expected=has_own_tuning)
            if len(traces) > _native.MAX_PLANS:
                raise LimitError(f"{self.__name__}: {len(traces)} plans are more than the limit of {_native.MAX_PLANS}")
            fresh = compile_all(traces, report)
        paths = self._paths_of(configuration)
        with paths.lock:
            self._graft(paths, fresh)
        log(f"prepare {self.__name__}: {len(fresh)} paths")
        if build_settings.on_prepared:
            build_settings.on_prepared(self)
        return self

    def _saved(self) -> tuple[Interface, list[Path]]:
        found: list[Path] = []
        for _, paths in sorted(self._paths.items()):
            with paths.lock:
                found += paths.for_bundle()
        if not any(isinstance(path.leaf, Plan) for path in found):
            raise ArgumentError(f"{self.__name__} has no plans to save. Call it or prepare it first.")
        return self._interface, found


class _BuildSettings:
    """What `tilewright build` was told, for the calls of `prepare` in the file that it runs."""

    targets: Sequence[str] = ()
    tuning: Sequence[str] = ()
    on_prepared: Callable[[Function], None] | None = None

    def get(self, targets: Any, tuning: Any) -> tuple[list[Any], list[Any]]:
        if targets is None and not self.targets:
            raise ArgumentError("prepare needs targets, as in targets=['cuda:90', 'cpu']; tw.targets() lists them")
        given: Any = [targets] if isinstance(targets, str | Target) else targets
        chosen = list(self.targets or given)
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
