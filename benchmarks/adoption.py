"""Decorates the host functions of Liger-Kernel and flash-linear-attention, checks them, and times them. Needs a GPU."""

import contextlib
import importlib
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from adoption_cases import Sizes
from adoption_harness import Arguments, check, compare, decorated, name_of, record, with_decorated_steps
from report import OURS, Report, command_line, destination
from timing import host_sampler, interleaved
from turns import Failure, measure_all

LIBRARIES = {"fla": "flash-linear-attention", "liger": "Liger-Kernel"}
SIZES = [Sizes(2, 40, 64, "cuda"), Sizes(3, 70, 64, "cuda"), Sizes(1, 200, 128, "cuda")]
MODEL = Sizes(4, 128, 256, "cuda", head=64, vocabulary=4096)
PLAIN, STEP = "Undecorated", "training step"
METHOD = (
    "Public functions of each library are run forward and backward, dense and with `cu_seqlens`. Every host function "
    "and `autograd.Function` that launches a kernel in that run is decorated as it stands. At three sizes, its results "
    "and its arguments afterwards are compared with the undecorated one's. Both sides take the first configuration of "
    "each `triton.autotune`. Host times are for 80 tokens. A training step is the forward and backward pass of four "
    f"layers of width {MODEL.hidden} on {MODEL.tokens} tokens, with the library's `autograd.Function`s decorated."
)


@dataclass(frozen=True)
class Case:
    library: str
    use: str

    @property
    def name(self) -> str:
        return f"{self.library}: {self.use}"


@dataclass
class Found:
    """What went wrong with each function, or "", and the seconds of those that ran."""

    case: Case
    outcomes: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)


def module_of(library: str) -> Any:
    return importlib.import_module(f"adoption_cases.{library}")


def cases_of(libraries: list[str]) -> Iterator[Case]:
    yield from (Case(library, STEP) for library in libraries)
    yield from (Case(library, use) for library in libraries for use in module_of(library).USES)


def host_times(function: Callable[..., Any], arguments: Arguments) -> dict[str, float]:
    def sampler(contender: Callable[..., Any]) -> Callable[[], float]:
        names = {"function": contender, "args": arguments[0], "kwargs": arguments[1]}
        return host_sampler("function(*args, **kwargs)", names, 5, torch.cuda.synchronize)

    with torch.no_grad():
        return interleaved({OURS: sampler(decorated(function)), PLAIN: sampler(function)}, rounds=11)


def training_samplers(library: str, sizes: Sizes) -> dict[str, Callable[[], float]]:
    """Checks the loss and the gradients of a step, and returns what times one with and without the decorator."""
    torch.manual_seed(0)
    net, loss_of = module_of(library).model(sizes)

    def step() -> list[torch.Tensor]:
        net.zero_grad()
        with torch.autograd.set_multithreading_enabled(False):
            (loss := loss_of()).backward()
        return [loss.detach(), *(parameter.grad for parameter in net.parameters())]

    def sample(is_ours: bool) -> float:
        with with_decorated_steps(recording.classes) if is_ours else contextlib.nullcontext():
            start = time.perf_counter()
            step()[-1].sum().item()
            return time.perf_counter() - start

    recording, expected = record(step)
    with with_decorated_steps(recording.classes):
        compare(step(), expected)
    return {OURS: lambda: sample(True), PLAIN: lambda: sample(False)}


def prepare(case: Case) -> Callable[[], Found]:
    if case.use == STEP:
        samplers = training_samplers(case.library, MODEL)
        return lambda: Found(case, seconds={STEP: interleaved(samplers, rounds=31)})
    outcomes, recording = check(module_of(case.library).USES[case.use], SIZES)
    calls = [call for call in recording.calls.items() if not outcomes[name_of(call[0])]]
    return lambda: Found(case, outcomes, {name_of(call[0]): host_times(*call) for call in calls})


def add_library(report: Report, title: str, results: list[Found]) -> dict[str, str]:
    """Returns the problems. A function counts once, and runs only if it does in every use."""
    problems = {name: problem for found in results for name, problem in found.outcomes.items() if problem}
    names = {name for found in results for name in found.outcomes}
    for kind, are_classes in ("host functions", False), ("`autograd.Function`s", True):
        mine = {name for name in names if name.startswith("class ") == are_classes}
        wrong = sum(problems.get(name, "").startswith("wrong") for name in mine)
        counts = {"Tried": len(mine), "Run": len(mine - set(problems)), "Wrong": wrong}
        report.add("Decorated as they stand", f"{title}, {kind}", counts)
    if timed := [seconds for found in results if found.case.use != STEP for seconds in found.seconds.values()]:
        ratios = [seconds[OURS] / seconds[PLAIN] for seconds in timed]
        medians = {name: statistics.median(seconds[name] for seconds in timed) for name in (OURS, PLAIN)}
        note = f"each call's own ratio: median {statistics.median(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}"
        report.add_times("Median host time of a call", f"{title}, {len(timed)} calls", medians, note=note)
    for found in results:
        if found.case.use == STEP:
            report.add_times("A training step", title, found.seconds[STEP], "ms")
    return problems


def main() -> None:
    parser = command_line(__doc__, list(LIBRARIES))
    parser.add_argument("--seconds", type=float, default=math.inf, help="then stop compiling, and time what is ready")
    options, report = parser.parse_args(), Report("python benchmarks/adoption.py", METHOD)
    os.environ["TILEWRIGHT_TUNE"] = "off"
    libraries, problems = options.parts or list(LIBRARIES), {}
    results = measure_all(cases_of, libraries, prepare, options.seconds)
    for library in libraries:
        mine = [found for found in results if isinstance(found, Found) and found.case.library == library]
        problems |= add_library(report, LIBRARIES[library], mine)
    if problems:
        report.remarks.append(f"These do not run: {', '.join(f'`{name}`' for name in sorted(problems))}.")
    if failures := [result for result in results if isinstance(result, Failure)]:
        report.remarks.append(f"{len(failures)} of {len(results)} uses have no result.")
    for text in *(f"{name}\n{problem}" for name, problem in problems.items()), *failures:
        print(f"\nFailed: {text}", file=sys.stderr)
    report.finish(destination("adoption", options, whole=not failures), peers=["liger-kernel", "fla-core"])
    sys.exit(bool(failures) or any(problem.startswith("wrong") for problem in problems.values()))


if __name__ == "__main__":
    main()
