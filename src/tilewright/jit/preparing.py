"""The work behind `Function.prepare`: it explores each range, tunes it if asked, and compiles what it finds."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from .. import _native
from ..backends.registry import parse_target
from ..errors import ArgumentError, LimitError
from ..log import Report, warn
from ..plan.binary import Target
from ..plan.ranges import PreparedRange
from ..plan.tree import Interface, Path
from ..plan.tuning import TuningResult
from ..plan.values import Form
from ..store import tuning as tuning_store
from ..store.bundle import Contents
from ..trace.caller import Caller
from ..trace.host_code import HostCode
from ..trace.prepare import explore
from ..trace.record import Trace
from ..trace.run import trace
from ..trace.specs import Described, described_arguments
from ..trace.workspace import workspace_bounds
from ..tune.ahead import DEFAULT_SECONDS, Budget, RangeTuner
from ..tune.buckets import Buckets
from ..tune.examples import Describe, Example
from ..tune.imported import trace_with_results
from ..tune.tuner import Tuner

if TYPE_CHECKING:
    from .function import Function

_OBJECTS_PER_COLLECTION = 200_000


@dataclass
class BuildSettings:
    """What `tilewright build` was told, for the calls of `prepare` in the file that it runs."""

    targets: Sequence[str] = ()
    tuning: Sequence[str] = ()
    budget: Budget | None = None
    on_prepared: Callable[[Function], None] | None = None


build_settings = BuildSettings()


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """Makes Python's garbage collections rare. Traces are many objects that all stay, and walking them is slow."""
    before = gc.get_threshold()
    if raises := 0 < before[0] < _OBJECTS_PER_COLLECTION:  # another `prepare` may have done so
        gc.set_threshold(_OBJECTS_PER_COLLECTION, *before[1:])
    try:
        yield
    finally:
        if raises:
            gc.set_threshold(*before)


def budget_of(tune: object) -> Budget | None:
    """Returns the budget that `tune=` asks for."""
    if isinstance(tune, bool):
        return Budget(DEFAULT_SECONDS) if tune else None
    if not isinstance(tune, int | float) or not 0 <= tune < math.inf:
        raise ArgumentError(f"tune is {tune!r}. Give True, False, or a budget in seconds.")
    return Budget(tune)


@dataclass
class Options:
    """The settings of one `prepare`, with those of the command line applied."""

    targets: list[Target]  # empty if the example's device decides
    imported: list[TuningResult]
    has_own_tuning: bool
    budget: Budget | None
    examples: list[object]
    strict: bool

    @staticmethod
    def of(interface: Interface, targets: Any, tuning: Any, kwargs: dict[str, Any]) -> Options:
        """Removes the options from `kwargs`, which then has the function's own keyword arguments alone."""
        named = {p.name for p in interface.parameters if p.kind in ("positional_or_keyword", "keyword_only")}
        takes_any = any(parameter.kind == "var_keyword" for parameter in interface.parameters)

        def take(name: str, default: object) -> Any:
            value = default if takes_any or name in named else kwargs.pop(name, default)
            return value if f"{name}_" in named else kwargs.pop(f"{name}_", value)

        asked, example, strict = budget_of(take("tune", False)), take("example", None), take("strict", False)
        if not isinstance(strict, bool):
            raise ArgumentError(f"strict is {strict!r}. Give True or False.")
        budget = build_settings.budget or asked
        examples = example if isinstance(example, list) else [example] * (example is not None)
        if targets is None and not build_settings.targets and not (budget and examples):
            raise ArgumentError("prepare needs targets, as in targets=['cuda:90', 'cpu']; tw.targets() lists them")
        named_targets: Any = [targets] if isinstance(targets, str | Target) else targets or ()
        chosen = list(build_settings.targets or named_targets)
        if targets is not None and not chosen:
            raise ArgumentError("prepare needs at least one target; tw.targets() lists them")
        files = [*([tuning] if isinstance(tuning, str | os.PathLike) else tuning), *build_settings.tuning]
        imported = [result for path in files for result in tuning_store.read_file(path)]
        return Options(list(dict.fromkeys(map(parse_target, chosen))), imported, bool(tuning), budget, examples, strict)


@dataclass
class Job:
    """One call of `prepare`."""

    code: HostCode
    configuration: str
    options: Options
    caller: Caller
    report: Report
    _ranges: dict[tuple[Form, ...], PreparedRange] = field(default_factory=dict)  # by signature
    _examples: list[Example] = field(default_factory=list)
    _tuners: dict[tuple[Target, int], RangeTuner] = field(default_factory=dict)

    def traces(self, given: dict[str, object], describe: Describe) -> list[Trace]:
        """Returns every path that the specs in `given` allow, with the winners of all that has been tuned."""
        options, described = self.options, list(described_arguments(given))
        if options.budget:
            self._examples = [Example(example, describe, described[0].sizes) for example in options.examples]
        targets = options.targets or list(dict.fromkeys(parse_target(e.first.session.target) for e in self._examples))
        for example in self._examples:
            self._add_tuner(example, described, targets)

        def explore_all(imported: Sequence[TuningResult]) -> list[Trace]:
            pairs = ((target, number) for target in targets for number in range(len(described)))
            return [made for target, n in pairs for made in self._explore(target, n, described[n], imported)]

        found = trace_with_results(options.imported, explore_all, expected=options.has_own_tuning)
        if len(found) > _native.MAX_PLANS:
            raise LimitError(f"{self.code.name}: {len(found)} plans are more than the limit of {_native.MAX_PLANS}")
        if options.budget:
            self._tell_of_untuned(found, options.budget)
        return found

    def _add_tuner(self, example: Example, described: Sequence[Described], targets: Sequence[Target]) -> None:
        session, problems = example.first.session, []
        runnable = [target for target in targets if session.runs(str(target))]
        if not runnable:
            raise ArgumentError(
                f"{self.code.name} cannot be tuned: its example is on a device for {session.target}, which runs none "
                f"of the targets {', '.join(map(str, targets))}"
            )
        target = next((target for target in runnable if str(target) == session.target), runnable[0])

        def tuner_for(values: list[Any]) -> Tuner:
            run = functools.partial(
                trace, self.code, self.configuration, values, target, caller=Caller(places=self.caller.places)
            )
            return Tuner(session, target, run, self.code)

        for number, arguments in enumerate(described):
            try:
                example.check(arguments.values)
            except ArgumentError as error:
                problems.append(error)
                continue
            assert self.options.budget
            buckets = Buckets(arguments.sizes, session.model)
            self._tuners[target, number] = RangeTuner(
                example, arguments.values, buckets, tuner_for, self.options.budget
            )
            return
        raise ArgumentError(f"{self.code.name}: {problems[0]}")

    def _explore(
        self, target: Target, number: int, described: Described, imported: Sequence[TuningResult]
    ) -> list[Trace]:
        values, tuner = list(described.values.values()), self._tuners.get((target, number))
        taken: list[TuningResult] | None = None
        # A winner may lead to choices that the default never meets, hence the repeat.
        while taken != (winners := tuner.winners(with_defaults=bool(imported)) if tuner else []):
            taken = winners
            found = explore(
                self.code, self.configuration, values, target, [*taken, *imported], self.caller, self.report
            )
            if tuner:
                tuner.tune(found, self.report)
        made = PreparedRange(self.configuration, found[-1].root.signature, described.dims, described.specs)
        self._ranges[made.signature] = replace(made, strict=self.options.strict, tuned=bool(self.options.budget))
        return found

    def _tell_of_untuned(self, traces: Sequence[Trace], budget: Budget) -> None:
        name, tuners = self.code.name, self._tuners.values()
        if not self._examples and any(scope.preference for made in traces for scope in made.tracer.scopes):
            raise ArgumentError(
                f"{name} has choices to tune, which needs real inputs. Give prepare example=, with the arguments of "
                "a call, or with a function that makes them from a value for each Dim."
            )
        if left := sum(len(tuner.unreached) for tuner in tuners):
            cause = f"its budget of {budget.seconds:g} s ran out" if budget.left <= 0 else "memory ran out"
            warn(
                f"{name}: {left:,} of {left + sum(len(tuner.results) for tuner in tuners):,} buckets take the "
                f"defaults, since {cause}. The cache keeps what is tuned, so preparing again goes on from here."
            )

    def ranges(self, paths: Mapping[Trace, Path]) -> list[PreparedRange]:
        """Returns the range of each signature, with the most workspace that these paths need in it."""
        most = dict.fromkeys(self._ranges, 0.0)
        for traced, bound in workspace_bounds(paths).items():
            if not traced.root.callee:
                most[traced.root.signature] = max(most[traced.root.signature], bound)
        return [replace(self._ranges[key], workspace=int(n) if n < 2**63 else None) for key, n in most.items()]

    def load(self, interface: Interface, paths: Sequence[Path]) -> None:
        """Loads the binaries on the examples' devices and makes room there, which calls would otherwise wait for."""
        if self._examples:
            content = replace(Contents.of([(interface, paths)]), functions=[], callees={}).pack()
            for example in self._examples:
                example.first.session.load(content)
        for tuner in self._tuners.values():
            tuner.make_room()
