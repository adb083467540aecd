"""`tw.Function`: wires tracing, compiling and tuning to the runtime."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import os
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .. import _native, call, forking
from ..backends.registry import parse_target
from ..dynamo import allow_in_graph, breaking_the_graph_on_errors, is_compiling, is_exporting, outside_dynamo
from ..errors import ArgumentError
from ..log import log, progress
from ..plan.binary import Target
from ..plan.tree import Interface, Path, Plan
from ..plan.values import CAPTURED
from ..store.bundle import Contents
from ..trace.caller import Caller, Member
from ..trace.host_code import HostCode
from ..trace.lower import compiled
from ..trace.nesting import call_nested
from ..trace.outside import keeping_tensors
from ..trace.prepare import compile_all
from ..trace.record import Trace
from ..trace.run import bind_specs, interface_of, trace
from ..trace.snapshot import Place
from ..trace.state import snapshot_of
from ..tune.examples import Inputs
from ..tune.tuner import Tuner
from .declaration import Declaration
from .explain import describe
from .gradient import Gradient, Rule
from .preparing import Job, Options, build_settings, seldom_collecting
from .versions import State, Version, Versions
from .weights import specs_of


class NoGradient(ArgumentError, AttributeError):
    """Is an `AttributeError` too, so that `hasattr(function, "backward")` says whether there is a gradient."""


@functools.cache
def _autograd() -> types.ModuleType:
    return importlib.import_module("tilewright.torch.autograd")


class Function(call.Callable):
    """Host code that is traced into plans, which the runtime then executes."""

    __qualname__: str
    _is_flat = False  # whether its calls inline every nested function
    _can_capture = True
    _warns_of_plans = True  # when something keeps causing new ones
    _has_gradient = False  # whether it works under autograd and in the graphs of `torch.compile`
    _autocast: tuple[str, Sequence[str]] | None = None  # "lower" or "float32", and the parameters that are cast so

    def __init__(self, body: Callable[..., Any], name: str | None = None) -> None:
        if not isinstance(body, types.FunctionType | functools.partial | types.MethodType):
            remedy = "Put it on the host code that launches the kernel." if hasattr(body, "run") else "Put it on a def."
            raise ArgumentError(f"@tw.function cannot take a {type(body).__name__}. {remedy}")
        self._code = HostCode(name or (body.func if isinstance(body, functools.partial) else body).__name__, body)
        self._interface: Interface = interface_of(self._code)
        self._declaration = Declaration(self._interface, self)
        self._versions: dict[str, Versions] = {}  # by configuration
        functools.update_wrapper(self, body, updated=())
        parameters = [(parameter.name, parameter.kind) for parameter in self._interface.parameters]
        super().__init__(self._declaration.root, self._code.name, parameters)

    def _attach(self, function: _native.Function) -> None:
        super()._attach(function)
        if self._has_gradient:
            _native.divert(self, True, self._autocast is not None)
            allow_in_graph(self)

    @functools.cached_property
    def _rule(self) -> Rule | None:
        return None

    def gradient(self, backward: Callable[..., Any] | None = None, *, forward: Callable[..., Any] | None = None) -> Any:
        """Decorates the host code of this function's backward pass, after which it works under PyTorch's autograd.

        That takes the result's gradient, and then by name any of the function's parameters, `<parameter>_shape`,
        `result` and `needs`. It returns the gradients in the parameters' order, or in a dict. `forward` runs in the
        function's place under autograd, and returns the result with a value that the backward pass gets as `saved`.
        """
        if backward is None:
            return functools.partial(self.gradient, forward=forward)
        if self._code.library or hasattr(self, "__get__"):
            raise ArgumentError(
                f"{self.__name__} is an operator or a method. Give a gradient to a function that calls it."
            )
        if not callable(backward) or not (forward is None or callable(forward)):
            raise ArgumentError(f"the gradient of {self.__name__} must be a function, and so must its forward=")
        self._set_gradient(Gradient(backward, forward, zeros=True))
        return backward

    def _set_gradient(self, gradient: Gradient) -> None:
        rule = Rule(self.__name__, self._code.signature, gradient)
        for function in (vars(self).get("_original", self), *self._configurations.values()):
            vars(function).pop("backward", None)
            function._rule, function._has_gradient = rule, True
            function._attach(function._function)

    @functools.cached_property
    def backward(self) -> Function:
        """The backward pass as a function of its own, which can be called from host code, prepared and saved.

        It takes the result's gradient and then the arguments, and returns a dict of their gradients. `needs=` names
        those to compute.
        """
        if self._rule is None or self._rule.gradient.backward is None:
            raise NoGradient(f"{self.__name__} has no gradient")
        return Function(self._rule.standalone(self), f"{self.__name__}_backward")

    def _versions_of(self, configuration: str) -> Versions:
        if configuration not in self._versions:
            versions = Versions(self._code.body, self._declaration, configuration)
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
        if self._declaration.captures:
            raise ArgumentError(f"{self.__name__} captures tensors, which C cannot pass. Save it, and load the bundle.")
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

    def _recorded(self, /, *args: Any, **kwargs: Any) -> Any:
        with breaking_the_graph_on_errors():
            if self._has_gradient and "torch" in sys.modules and _autograd().applies(self, args, kwargs):
                return _autograd().call(self, args, kwargs)
            if not (is_exporting() or is_compiling()):
                return NotImplemented
            return importlib.import_module("tilewright.torch.recording").record_call(self, args, kwargs)

    @outside_dynamo
    def _diverted(self, /, *args: Any, **kwargs: Any) -> Any:
        """Is called by the extension for a call that needs gradients, or is under `torch.autocast`."""
        return _autograd().call(self, args, kwargs)

    def _inputs(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Inputs:
        versions, bound = self._versions_of(self._function.configuration), self._bind(*args, **kwargs)
        state = versions.select(Caller()) if self._declaration.captures else None
        values, place, members, arrays = versions.front.describe_call(bound, state)
        return Inputs(
            values, _native.Session(*place), Caller(members, arrays, state.version.places if state else tuple)
        )

    @contextlib.contextmanager
    def _capturing_on_demand(self, caller: Caller, has_captured: bool) -> Iterator[None]:
        """Surrounds a trace. If that needs tensors from outside, later ones capture them, and it raises `CallAgain`.

        A function that has been prepared, or given to C, keeps its parameters.
        """

        def check() -> None:
            is_fixed = not self._can_capture or any(v.has_c_callers or v.ranges for v in list(self._versions.values()))
            is_wanted = caller.has_met_a_tensor and not has_captured
            if is_wanted and (self._declaration.captures or (not is_fixed and snapshot_of(self._code.body).tensors)):
                self._declaration.start_capturing()
                self._versions_of(self._function.configuration).select(caller)
                raise _native.CallAgain

        try:
            yield
        except Exception:
            check()
            raise
        check()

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
        place: tuple[int, int, int],
        walked: tuple[int, int],
        read: Sequence[int],
    ) -> None:
        """Is called by the runtime when a call finds no plan.

        `place` is a DLPack device type, the device's index and a stream. `walked` is the tree's address and its
        generation, and `read` has the values that the call has read so far.
        """
        versions = self._versions_of(configuration)
        with forking.working(), versions.lock:
            state, arrays = from_python or (None, [])
            version = state.version if state else versions.select_for_c()
            if (version.plans.address, version.plans.generation) != walked:
                return  # the runtime walks again
            caller, start = version.caller(arrays), time.perf_counter()
            try:
                tuner = self._tuner(configuration, Inputs(values, _native.Session(*place), caller), read)
                with self._configured(configuration)._capturing_on_demand(caller, version.captures or bool(read)):
                    with keeping_tensors(version.places()):
                        traced, made = tuner.settle()
                    # After a read the call could not start over, so it must have all that it may need.
                    caller.has_met_a_tensor |= bool(traced.tracer.pending)
                versions.traced(version, caller, reusable=not state)
                self._graft(versions, version, tuner, traced, made, start)
            finally:
                caller.arrays = ()

    def _graft(
        self, versions: Versions, version: Version, tuner: Tuner, traced: Trace, made: dict[Trace, Path], start: float
    ) -> None:
        """Gives the runtime the path of one call, and those of its callees."""
        paths, path = version.paths, made[traced]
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
        for new in fresh if self._warns_of_plans else ():
            paths.count(new)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """The path that a call would take, its launches and its tuning. It may compile and tune, but writes nothing."""
        has_captured, inputs = self._declaration.captures, self._inputs(args, kwargs)
        tuner = self._tuner(self._function.configuration, inputs)
        capturing = self._capturing_on_demand(inputs.caller, has_captured)
        with contextlib.suppress(_native.CallAgain), capturing, keeping_tensors(inputs.caller.places()):
            return describe(self.__name__, *tuner.settle(), tuner.results)
        return self.explain(*args, **kwargs)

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
        try:
            self._prepare(given, options)
        except _native.CallAgain:
            self._prepare(given, options)
        if build_settings.on_prepared:
            build_settings.on_prepared(self)
        return self

    def _prepare(self, given: dict[str, Any], options: Options) -> None:
        versions = self._versions_of(self._function.configuration)
        version = versions.select(Caller()).version
        caller, given = version.caller(), given | ({CAPTURED: specs_of(version.places())} if version.captures else {})
        with forking.working(), seldom_collecting(), progress(f"preparing {self.__name__}") as report:
            job = Job(self._code, self._function.configuration, options, caller, report)
            with self._capturing_on_demand(caller, version.captures), keeping_tensors(version.places()):
                traces = job.traces(given, self._inputs)
            paths = compile_all(traces, report)
            fresh, ranges = list(paths.values()), job.ranges(paths)
            with keeping_tensors(version.places()):
                job.load(versions.interface, fresh)
        with versions.lock:
            versions.traced(version, caller, reusable=True)
            version.graft(fresh, prepared=True)
            versions.front.forward_to(version.plans)
            added = tuple(made for made in ranges if made not in versions.ranges)
            self._declaration.root.extend(Contents.of([(replace(versions.interface, ranges=added), [])]).pack())
            versions.ranges += added
            version.plans.is_tuned_ahead |= bool(options.budget)
        log(f"prepare {self.__name__}: {len(fresh)} paths")

    def _saved(self) -> tuple[Interface, list[Path], list[Place] | None]:
        """Returns what a bundle needs, with the places of its captured tensors if it has any."""
        now = snapshot_of(self._code.body)
        found = [path for _, versions in sorted(self._versions.items()) for path in versions.for_bundle(now)]
        if not any(isinstance(path.leaf, Plan) and not path.root.callee for path in found):
            raise ArgumentError(f"{self.__name__} has no plans to save. Call it or prepare it first.")
        ranges = tuple(made for _, versions in sorted(self._versions.items()) for made in versions.ranges)
        return (
            replace(self._declaration.interface, ranges=ranges),
            found,
            now.tensors if self._declaration.captures else None,
        )
