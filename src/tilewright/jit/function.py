"""`tw.function` and `tw.save`: wires tracing, compiling and tuning to the runtime."""

from __future__ import annotations

import copy
import functools
import os
import sys
import time
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .. import _native, call, forking
from ..backends.registry import parse_target
from ..dynamo import outside_dynamo
from ..errors import ArgumentError, LimitError
from ..log import log, progress
from ..plan.binary import Target
from ..plan.tree import Interface, Path, Plan
from ..plan.tuning import TuningResult
from ..store import tuning as tuning_store
from ..store.bundle import Contents
from ..store.files import write_whole
from ..trace.caller import Caller, Member
from ..trace.lower import compiled
from ..trace.nesting import call_nested
from ..trace.prepare import compile_all, explore
from ..trace.record import Trace
from ..trace.run import bind_specs, interface_of, trace
from ..trace.specs import described_arguments
from ..trace.tracer import HostCode
from ..tune.imported import trace_with_results
from ..tune.tuner import Tuner
from .explain import describe
from .versions import State, Version, Versions

Place = tuple[int, int, int]  # a DLPack device type, the device's index, and a stream


class Function(call.Callable):
    """Host code that is traced into plans, which the runtime then executes."""

    __qualname__: str
    _is_flat = False  # whether its calls inline every nested function

    def __init__(self, body: Callable[..., Any], name: str | None = None) -> None:
        if not isinstance(body, types.FunctionType | functools.partial | types.MethodType):
            remedy = "Put it on the host code that launches the kernel." if hasattr(body, "run") else "Put it on a def."
            raise ArgumentError(f"@tw.function cannot take a {type(body).__name__}. {remedy}")
        self._code = HostCode(name or (body.func if isinstance(body, functools.partial) else body).__name__, body)
        self._interface: Interface = interface_of(self._code)
        self._declaration = Contents.of([(self._interface, [])]).pack()
        self._versions: dict[str, Versions] = {}  # by configuration
        self._root = self._declare()
        functools.update_wrapper(self, body, updated=())
        super().__init__(self._root, self._code.name, [(p.name, p.kind) for p in self._interface.parameters])

    def _declare(self) -> _native.Function:
        """Returns a native function with no plans, whose misses come to `_miss`."""
        return _native.Function.declare(self._declaration, vars(self).get("_original", self))

    def _versions_of(self, configuration: str) -> Versions:
        if configuration not in self._versions:
            versions = Versions(self._code.body, self._interface, self._root.configured(configuration), self._declare)
            versions.has_c_callers = any(other.has_c_callers for other in self._versions.values())
            self._versions.setdefault(configuration, versions)
        return self._versions[configuration]

    def _states(self) -> object:
        return self._versions_of(self._function.configuration).states

    def _identified_by(self) -> object:
        return self._code.body, self._function.configuration

    def _host_code(self) -> Callable[..., Any]:
        return self._code.body

    @property
    def handle(self) -> int:
        """The address of its `tw_function`, for C code in this process. It stays valid until the process ends."""
        for versions in list(self._versions.values()):
            versions.has_c_callers = True
        self._versions_of(self._function.configuration).select_for_c()
        return super().handle

    def __reduce__(self) -> str | tuple[Callable[..., Function], tuple[object, ...]]:
        if configuration := self._function.configuration:
            return call.Callable._configured, (vars(self)["_original"], configuration)
        found: object = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", self.__name__).split("."):
            found = getattr(found, name, None)
        return self.__qualname__ if found is self else (Function, (self._code.body, self._code.name))

    def __deepcopy__(self, memo: dict[int, object]) -> Function:
        """Returns the function for a copy of the object that it is bound to. A plain function is not copied."""
        body = copy.deepcopy(self._code.body, memo)
        if body is self._code.body:
            return self
        twin: Function = Function(body, self._code.name)._configured(self._function.configuration)
        return twin

    def _inline(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_nested(self._code, self._function.configuration, args, kwargs)

    def _tuner(self, configuration: str, values: Sequence[object], place: Place, caller: Caller) -> Tuner:
        session = _native.Session(*place)
        target, completed = parse_target(session.target), caller.completed(values)
        run = functools.partial(trace, self._code, configuration, completed, target, caller=caller)
        return Tuner(session, target, run, None if self._is_flat else self._code)

    def _tuner_for(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Tuner:
        """Returns the tuner that a call with these arguments would have."""
        values, place, members, arrays = self._function.describe_call(self._bind(*args, **kwargs))
        return self._tuner(self._function.configuration, values, place, Caller(members, arrays))

    def _accept(self, path: Path) -> None:
        """May refuse a new plan, by raising."""

    @outside_dynamo
    def _select(self, members: Sequence[Member], arrays: Sequence[object]) -> State:
        """Is called by the extension when the checks of no known state hold."""
        with forking.working():
            return self._versions_of(self._function.configuration).select(Caller(members, arrays))

    @outside_dynamo
    def _miss(
        self,
        configuration: str,
        from_python: tuple[State, list[object]] | None,
        values: list[object],
        place: Place,
        walked: tuple[int, int],
    ) -> None:
        """Is called by the runtime when a call finds no plan. `walked` is the tree's address and its generation."""
        versions = self._versions_of(configuration)
        with forking.working(), versions.lock:
            state, arrays = from_python or (None, [])
            version = state.version if state else versions.select_for_c()
            if (version.plans.address, version.plans.generation) != walked:
                return  # the runtime walks again
            caller = Caller(version.members, arrays)
            try:
                self._trace(versions, version, self._tuner(configuration, values, place, caller), caller, not state)
            finally:
                caller.arrays = ()

    def _trace(self, versions: Versions, version: Version, tuner: Tuner, caller: Caller, from_c: bool) -> None:
        """Traces, tunes and compiles one call, and grafts its path."""
        paths, start = version.paths, time.perf_counter()
        traced, made = tuner.settle()
        path = made[traced]
        versions.traced(version, caller, reusable=from_c)
        if traced.refusal:
            # Python gets the exception itself each time, so only a bundle needs the refusal.
            paths.keep_refusal(path)
            vars(traced.refusal)["_tilewright_refusal"] = True
            raise traced.refusal
        if not (fresh := [new for new in made.values() if not paths.has(new)]):
            return  # what the runtime has is all that can be made, so the call must not ask again
        is_known = all(map(paths.find, fresh))
        reason = "a new alignment or class of integers" if is_known else "no plan for these arguments"
        self._accept(path)
        version.graft(fresh)
        if any(step.guard.kind == "preference" for new in fresh for step in new.steps):
            paths.defaults.append(lambda: compiled(tuner.trace(defaults=True)).values())
        versions.make_room(version)
        signature = ", ".join(map(str, path.root.signature))
        log(f"trace {self.__name__}({signature}): {reason}, took {time.perf_counter() - start:.3f} s")
        for new in fresh:
            paths.count(new)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The path that a call would take, its launches and its tuning. It may compile and tune, but writes nothing."""
        tuner = self._tuner_for(args, kwargs)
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
        configuration, caller = self._function.configuration, Caller()
        versions = self._versions_of(configuration)
        version = versions.select(caller).version

        def explore_all(results: Sequence[TuningResult]) -> list[Trace]:
            return [
                traced
                for target in dict.fromkeys(map(parse_target, targets))
                for values in described_arguments(given)
                for traced in explore(self._code, configuration, values, target, results, caller)
            ]

        with progress(f"preparing {self.__name__}") as report:
            traces = trace_with_results(results, explore_all, expected=has_own_tuning)
            if len(traces) > _native.MAX_PLANS:
                raise LimitError(f"{self.__name__}: {len(traces)} plans are more than the limit of {_native.MAX_PLANS}")
            fresh = compile_all(traces, report)
        with versions.lock:
            versions.traced(version, caller, reusable=True)
            version.graft(fresh, prepared=True)
            versions.front.forward_to(version.plans)
        log(f"prepare {self.__name__}: {len(fresh)} paths")
        if build_settings.on_prepared:
            build_settings.on_prepared(self)
        return self

    def _saved(self) -> tuple[Interface, list[Path]]:
        found = [path for _, versions in sorted(self._versions.items()) for path in versions.for_bundle()]
        if not any(isinstance(path.leaf, Plan) and not path.root.callee for path in found):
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
