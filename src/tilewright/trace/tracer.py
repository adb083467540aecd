"""Records what host code does: its buffers, launches and choices."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .._native import MISSING
from ..backends.triton_compat.kernels import Autotuned
from ..call import label_of
from ..errors import ArgumentError, RefusedError
from ..plan.binary import Target
from ..plan.dtypes import DTYPES, DataType
from ..plan.expr import ZERO, Expr, Input, build, constant, leaf
from ..plan.tree import Guard, Step
from ..plan.tuning import Labels, Subject, TuningKey, bucket_id, model_id
from ..plan.values import DEVICE_MODEL, container_items, dense_strides
from ..store.identity import tuning_identity
from . import calls, choices, layouts
from .caller import Caller
from .choices import Choice, Scope
from .host_code import HostCode
from .launches import Launched, Request, read_launch
from .numbers import SymInt, expr_of, is_number, specialize
from .oracle import Oracle
from .outside import Outside
from .reads import Cut
from .recorder import Recorder, origin, untraceable
from .state.walk import is_array
from .submodules import running_submodule, submodule_names
from .tensor import SymTensor
from .views import Memory

if TYPE_CHECKING:
    from .nesting import Nesting
    from .record import NestedCall

_MODEL = leaf(Input(DEVICE_MODEL, "the device model"))
# Taken once, since a hook that counts or logs would give its kernel another identity in each trace.
_autotuners: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Trial:
    """Has the first scope with this key take these labels, and ends the trace with that scope."""

    key: TuningKey
    labels: Labels


class TrialEnded(BaseException):
    """Host code must not catch it."""


def tensors_in(value: Any) -> Iterator[SymTensor]:
    if isinstance(value, SymTensor):
        yield value
    elif not is_number(value) and (container := container_items(value)):
        for item in container[1]:
            yield from tensors_in(item)


class Tracer(Recorder):
    def __init__(
        self,
        target: Target,
        oracle: Oracle,
        tensor_type: type[SymTensor],
        trial: Trial | None,
        caller: Caller,
        nesting: Nesting | None,
    ) -> None:
        super().__init__(target, oracle)
        self.caller = caller
        self.outside = Outside()
        self.modes_at_start: list[tuple[Callable[[], object], object]] = []
        self.nesting = nesting  # without it, every call is inlined
        self.outermost = self
        self.callers: tuple[HostCode, ...] = ()  # the functions that are running as call steps
        self.nested: list[NestedCall] = []
        self.cuts = [Cut()]  # its start, and each read whose values it has
        self.pending: Cut | None = None  # the read at which it has ended
        self.registers = 0  # how many the arguments, and the calls and reads so far, fill
        self.needs_gradients: list[bool] = []  # for each tensor argument
        self.tensor_type = tensor_type
        self.watches_torch = tensor_type is not SymTensor
        self.tensors: list[SymTensor] = []  # each memory as it was passed or allocated
        self.addresses: list[Expr] = []  # of the arguments
        # Arguments that no running kernel can be writing, so that a dependent launch may read them before it waits.
        self.frozen: set[Memory] = set()
        self.requests: list[Request] = []
        self.scopes: list[Scope] = []  # in the order in which they ended
        self.first_with: dict[TuningKey, Scope] = {}  # the scope that a trial for each key would try
        self.best_configs: dict[object, object] = {}  # the config of each autotuned kernel's latest launch
        self.tried: Scope | None = None
        self._trial = trial
        self._label = ""
        self._submodules: dict[int, str] = {}
        self._scope: Scope | None = None
        self._added: set[Step] = set()
        self._mentioned: set[object] = set()  # names that a configuration may set

    # ---- Call steps (`nesting.py`)

    @property
    def in_operator(self) -> bool:
        return bool(self._scope and self._scope.library)

    def inherited_settings(self) -> dict[str, str] | None:
        """Returns what `configured` has fixed for a function that is called now."""
        return self._scope.fixed if self._scope else None

    def start_within(self, caller: Tracer, code: HostCode) -> None:
        """Makes this the trace of a function that another trace calls."""
        self.outermost, self.definition, self._scope = caller.outermost, caller.definition, caller._scope
        self.callers = (*caller.callers, code)

    def allocate_workspace(self, name: str) -> SymTensor:
        """Returns a temporary for those of the latest callee, whose size is in the last register."""
        size = SymInt(leaf(Input(self.registers - 1, f"the workspace of {name}", natural=True)), self)
        return self.allocate((size,), DTYPES["uint8"])

    def learn_from(self, callee: Tracer) -> None:
        self._mentioned |= callee._mentioned
        for autotuner in callee.best_configs:  # no guard of this trace says which it was
            self.best_configs.pop(autotuner, None)

    # ---- Tensors

    def own(self, tensor: Any) -> SymTensor:
        """Returns the traced tensor that stands for one that host code holds."""
        found = tensor if isinstance(tensor, SymTensor) else self.outside.traced(tensor)
        if found is None and (problem := self.outside.problems.get(id(tensor))):
            raise ArgumentError(f"{origin()}: {problem}")
        if found is None or found.memory.tracer is not self:
            self.caller.has_met_a_tensor |= found is None
            raise untraceable(
                "this tensor is neither an argument nor allocated by the host code, and cannot be captured here",
                "Pass it as an argument.",
            )
        return found

    def adopt(self, value: Any, wanted: Callable[[object], bool] = is_array) -> Any:
        """Returns the value with `own` applied to each real array in it, in tuples, lists and dicts too."""
        if type(value) in (tuple, list):
            items = [self.adopt(item, wanted) for item in value]
            return value if all(map(operator.is_, items, value)) else type(value)(items)
        if type(value) is dict:
            items = self.adopt(given := list(value.values()), wanted)
            return value if items is given else dict(zip(value, items, strict=True))
        return self.own(value) if wanted(value) else value

    def allocate(self, shape: layouts.Shape, dtype: DataType, strides: layouts.Shape | None = None) -> SymTensor:
        if not layouts.all_of(size >= 0 for size in shape):
            raise RefusedError(f"a tensor cannot have the shape {shape}")
        memory = Memory(len(self.tensors), f"the tensor made at {origin()}", self)
        self.tensors.append(self.tensor_type(memory, dtype, shape, strides or dense_strides(shape), 0, True))
        return self.tensors[-1]

    def base_of(self, tensor: SymTensor) -> SymTensor:
        """Returns the argument or the buffer that a tensor views."""
        return self.tensors[self.own(tensor).memory.index]

    def requires_grad(self, tensor: SymTensor) -> bool:
        """Returns whether an argument requires gradients, and guards on the answer."""
        memory = self.own(tensor).memory
        answer = self.needs_gradients[memory.index]
        self._add_step("requires_grad", f"{memory.name}.requires_grad", constant(memory.index), int(answer))
        return answer

    def attribute(self, tensor: SymTensor, name: str) -> object:
        """Returns an attribute that the caller set on an argument, or MISSING."""
        if (real := self.outside.real(tensor)) is not tensor:  # its attributes are Python state
            return getattr(real, "__dict__", {}).get(name, MISSING)
        index = tensor.memory.index
        is_argument = index < len(self.addresses) and tensor is self.tensors[index]
        return self.caller.attribute(index, name, tensor.memory.name) if is_argument else MISSING

    def before_read(self) -> None:
        scope = self._scope
        while scope:
            scope.has_read, scope = True, scope.parent

    def check_device(self, device: object) -> None:
        """New tensors are always on the call's device. That would surprise only code that wants one on the host."""
        if str(device).startswith("cpu") and self.target.backend != "cpu" and self.oracle.device_index is not None:
            raise untraceable("a plan has no tensors on the host", "Pass device=x.device, for an argument x.")

    def copy(self, to: SymTensor, source: SymTensor) -> None:
        calls.writer("copy_")(to, source)

    def fill(self, to: SymTensor, value: Any) -> None:
        calls.writer("fill_")(to, value)

    @contextlib.contextmanager
    def own_launches(self, guards: bool) -> Iterator[None]:
        """Is for launches that the user did not write, such as a copy. The caller's `configured` is ignored.

        Without `guards`, every condition that is not known to hold is taken as false, like PyTorch's `guard_or_false`.
        That is right where a condition only selects a fast path.
        """
        saved = self.adds_guards, self._scope, self._mentioned
        try:
            self.adds_guards, self._scope, self._mentioned = guards, None, set()
            yield
        finally:
            self.adds_guards, self._scope, self._mentioned = saved

    # ---- Launches and calls

    @contextlib.contextmanager
    def labelled(self, name: str) -> Iterator[None]:
        """Gives the launches and call steps inside it a name for profilers, such as a module's. The innermost wins."""
        outer, self._label = self._label, name
        try:
            yield
        finally:
            self._label = outer

    @property
    def label(self) -> str:
        """The label of a launch or a call step that is recorded now."""
        return self._label or running_submodule(self._submodules)

    def label_submodules(self, code: HostCode) -> None:
        """If the function is an `nn.Module` or a method of one, has the names of its submodules serve as labels."""
        self._submodules = submodule_names(code.body)

    def launch(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launched:
        self.requests.append(read_launch(kernel, args, kwargs))
        return Launched()

    def call(self, code: HostCode, configuration: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = code.values(args, kwargs)
        sizes = [size for tensor in tensors_in(given) for size in self.own(tensor).sizes]
        fixed, steps = choices.parse_configuration(configuration), len(self.requests) + len(self.nested)
        self._mentioned.update(code.function.__code__.co_consts)

        def subject() -> Subject:
            return Subject(code.name, code.identity, code.tuning_signature(given), str(self.target))

        with self._entering(subject, sizes, fixed, code.library) as scope:
            result = code.body(*args, **kwargs)
            scope.results = list(tensors_in(result))
        # A path that returns early, or takes another algorithm, may have had no reason to ask.
        if (unknown := sorted(fixed.keys() - self._mentioned)) and len(self.requests) + len(self.nested) > steps:
            raise ArgumentError(f"{code.name} makes no choice named {unknown[0]!r}")
        return result

    def autotune(self, autotuner: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tuner = Autotuned.of(autotuner)
        name, named = tuner.name, dict(zip(tuner.parameter_names, args, strict=False))
        signature, sizes = choices.autotune_key(tuner, named | kwargs)
        if autotuner not in _autotuners:
            _autotuners[autotuner] = tuning_identity(autotuner)
        subject = Subject(name, _autotuners[autotuner], signature, str(self.target))
        with self._entering(lambda: subject, sizes, {}) as scope:
            configs = choices.pruned_configs(tuner, named, kwargs, estimate=False)
            if scope.fixed is not None:
                configs, used = choices.matching_configs(name, configs, scope.fixed)
                self._mentioned |= used
            elif len(configs) > 1:
                self._prefer(scope)
            trying = scope is self.tried
            if trying and tuner.perf_model:
                configs = choices.pruned_configs(tuner, named, kwargs, estimate=True)
            config = self.best_configs[autotuner] = self.choose(name, configs, choices.config_label)
            everything = named | kwargs | config.all_kwargs()
            if config.pre_hook:
                config.pre_hook(everything)
            if trying and tuner.pre_hook:
                tuner.pre_hook(everything)
            result = tuner.run(*args, **kwargs, **config.all_kwargs())
            if trying and tuner.post_hook:
                tuner.post_hook(everything, exception=None)
        return result

    def best_config(self, autotuner: object) -> object:
        """Returns what host code reads as `kernel.best_config`."""
        if autotuner not in self.best_configs:
            name = Autotuned.of(autotuner).name
            raise untraceable(f"{name}.best_config would be left from another call", "Read it after the launch.")
        return self.best_configs[autotuner]

    @contextlib.contextmanager
    def _entering(
        self, subject: Callable[[], Subject], sizes: list[Any], fixed: dict[str, str], library: bool = False
    ) -> Iterator[Scope]:
        parent = self._scope
        library = library or bool(parent and parent.library)
        inherited = parent.fixed if parent else None
        settings = (inherited or {}) | fixed if fixed or inherited is not None else None
        start = len(self.requests), len(self.tensors)
        scope = Scope(
            lambda: replace(subject(), library=library), tuple(map(expr_of, sizes)), *start, parent, settings, library
        )
        self._scope = scope
        try:
            yield scope
            scope.completed = True
        finally:
            self._scope, scope.end_launch = parent, len(self.requests)
            self.scopes.append(scope)
        if scope is self.tried:
            raise TrialEnded

    # ---- Choices

    def mention(self, *names: str) -> None:
        """A configuration may set these choices, whether or not this path makes them."""
        self._mentioned.update(names)

    def is_configured(self, name: str) -> bool:
        """Whether the running function itself was configured with this choice, and not one that calls it."""
        scope = self._scope
        assert scope
        inherited = (scope.parent and scope.parent.fixed) or {}
        return name in (scope.fixed or {}) and (scope.fixed or {})[name] != inherited.get(name)

    def choose(self, name: str, options: Sequence[Any], label: Callable[[Any], str] = label_of) -> Any:
        scope = self._scope
        assert scope
        options = [specialize(option) for option in options]
        labels = choices.labels_of(options, label)
        self._mentioned.add(name)
        if name in scope.choices:
            wanted = scope.choices[name].taken
        elif scope.fixed is not None:
            wanted = labels[choices.position_of(name, scope.fixed.get(name, "#0"), labels)]
        elif len(options) == 1 and scope is not self.tried:
            scope.single_options[name] = labels[0]
            return options[0]
        else:
            wanted = dict(self._prefer(scope)).get(name, "")
        position = labels.index(wanted) if wanted in labels else 0
        scope.choices.setdefault(name, Choice(labels, labels[position]))
        return options[position]

    def _prefer(self, scope: Scope) -> Labels:
        if scope.preference is None:
            scope.preference = self.oracle.prefer(scope.subject(), scope.sizes)
            key = scope.preference.key
            bucket = functools.reduce(lambda state, size: build("bucket", state, size), scope.sizes, ZERO)
            self._add_step("preference", "the size bucket", bucket, bucket_id(key.bucket) if key else None)
            if key:
                self._add_step("preference", "the device model", _MODEL, model_id(key.model))
                self.first_with.setdefault(key, scope)
            if self._trial and self._trial.key == key and not self.tried:
                self.tried = scope
        return self._trial.labels if self._trial and scope is self.tried else scope.preference.labels or ()

    def _add_step(self, kind: str, text: str, expr: Expr, value: int | None) -> None:
        """Adds a guard whose answer says nothing about the values of expressions."""
        step = Step(Guard(kind, expr, text, origin()), value)
        if step not in self._added:
            self._added.add(step)
            self.steps.append(step)
