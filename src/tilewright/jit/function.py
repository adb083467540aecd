"""`tw.function` and `tw.save`: wires tracing, compiling and tuning to the runtime."""

from __future__ import annotations

import copy
import functools
import os
import sys
import time
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .. import _native, call, forking
from ..backends.registry import parse_target
from ..dynamo import outside_dynamo
from ..errors import ArgumentError
from ..log import log, progress
from ..plan.binary import Target
from ..plan.tree import Interface, Path, Plan
from ..store.bundle import Contents
from ..store.files import write_whole
from ..trace.caller import Caller, Member
from ..trace.lower import compiled
from ..trace.nesting import call_nested
from ..trace.prepare import compile_all
from ..trace.run import bind_specs, interface_of, trace
from ..trace.tracer import HostCode
from ..tune.examples import Inputs
from ..tune.tuner import Tuner
from .explain import describe
from .preparing import Job, Options, build_settings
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

    def _inputs(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Inputs:
        values, place, members, arrays = self._function.describe_call(self._bind(*args, **kwargs))
        return Inputs(values, _native.Session(*place), Caller(members, arrays))

    def _tuner(self, configuration: str, inputs: Inputs, read: Sequence[int] = ()) -> Tuner:
        target, completed = parse_target(inputs.session.target), inputs.caller.completed(inputs.values)
        run = functools.partial(trace, self._code, configuration, completed, target, caller=inputs.caller)
        return Tuner(inputs.session, target, run, None if self._is_flat else self._code, read)

    def _tuner_for(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Tuner:
        """Returns the tuner that a call with these arguments would have."""
        return self._tuner(self._function.configuration, self._inputs(args, kwargs))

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
        read: Sequence[int],
    ) -> None:
        """Is called by the runtime when a call finds no plan.

        `walked` is the tree's address and its generation, and `read` has the values that the call has read so far.
        """
        versions = self._versions_of(configuration)
        with forking.working(), versions.lock:
            state, arrays = from_python or (None, [])
            version = state.version if state else versions.select_for_c()
            if (version.plans.address, version.plans.generation) != walked:
                return  # the runtime walks again
            caller = Caller(version.members, arrays)
            try:
                tuner = self._tuner(configuration, Inputs(values, _native.Session(*place), caller), read)
                self._trace(versions, version, tuner, caller, not state)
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
        `tuning` names files from `tilewright cache export`. Three more options go by keyword:

        - `tune=True`, or a budget in seconds, tunes the whole range now. No call in it then traces, compiles or tunes.
        - `example` gives the inputs for that: a tuple or dict of arguments, or a function from the Dims to one.
        - `strict=True` refuses every call that does not fit the specs.

        If the function itself takes such a keyword, it gets it, and the option is `tune_`, `example_` or `strict_`.
        """
        options = Options.of(self._interface, targets, tuning, kwargs)
        given = bind_specs(self._code, self._interface, self._bind(*args, **kwargs))
        configuration, caller = self._function.configuration, Caller()
        versions = self._versions_of(configuration)
        version = versions.select(caller).version
        with forking.working(), progress(f"preparing {self.__name__}") as report:
            job = Job(self._code, configuration, options, caller, report)
            paths = compile_all(job.traces(given, self._inputs), report)
            fresh, ranges = list(paths.values()), job.ranges(paths)
            job.load(self._interface, fresh)
        with versions.lock:
            versions.traced(version, caller, reusable=True)
            version.graft(fresh, prepared=True)
            versions.front.forward_to(version.plans)
            added = tuple(made for made in ranges if made not in versions.ranges)
            self._root.extend(Contents.of([(replace(self._interface, ranges=added), [])]).pack())
            versions.ranges += added
            version.plans.is_tuned_ahead |= bool(options.budget)
        log(f"prepare {self.__name__}: {len(fresh)} paths")
        if build_settings.on_prepared:
            build_settings.on_prepared(self)
        return self

    def _saved(self) -> tuple[Interface, list[Path]]:
        found = [path for _, versions in sorted(self._versions.items()) for path in versions.for_bundle()]
        if not any(isinstance(path.leaf, Plan) and not path.root.callee for path in found):
            raise ArgumentError(f"{self.__name__} has no plans to save. Call it or prepare it first.")
        ranges = tuple(made for _, versions in sorted(self._versions.items()) for made in versions.ranges)
        return replace(self._interface, ranges=ranges), found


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
