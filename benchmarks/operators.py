"""The operator library beside PyTorch, cuBLAS, cuDNN, torch.compile and Liger, on a GPU and with no tuning.

Each part is a module of operator_cases. Liger is a peer if `liger-kernel` is installed.
"""

import importlib
import importlib.util
import math
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from operator_cases import Case
from report import OURS, Report, command_line, destination
from timing import copy_bandwidth, device_sampler, interleaved
from turns import Failure, measure_all

ROUNDS, CALLS = 5, 3
METHOD = (
    "Tuning is off. Each call is replayed from a CUDA graph after the L2 cache is emptied. "
    f"Each time is the median of {ROUNDS} rounds of {CALLS} calls."
)


class Timed(NamedTuple):
    """The arguments of `Report.add_times` for one case."""

    table: str
    case: str
    seconds: dict[str, float]
    unit: str
    note: str


def cases_of(modules: list[str]) -> Iterator[Case]:
    import torch  # here, so that the workers start without waiting for the parent to import it

    for module in modules:
        torch.manual_seed(0)
        yield from importlib.import_module(f"operator_cases.{module}").cases()


def parts_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def check(case: Case) -> int:
    """Compares our result with the first peer's, and returns its size in bytes."""
    import torch

    found = case.ours()
    size = sum(part.nbytes for part in parts_of(found))
    if case.check:
        case.check(found)
        return size
    found = [part.clone() for part in parts_of(found)]  # the peer may write to the same tensor
    for ours, theirs in zip(found, parts_of(next(iter(case.peers.values()))()), strict=True):
        assert ours.shape == theirs.shape, (ours.shape, theirs.shape)
        # Whole float32 copies of the large results, in every worker at once, would not fit the GPU.
        pieces = [torch.atleast_1d(tensor).chunk(1 + tensor.numel() // 2**23) for tensor in (ours, theirs)]
        largest = max(piece.float().nan_to_num(0, 0, 0).abs().max().item() for piece in pieces[1])
        limit = case.tolerance * largest * theirs.is_floating_point()
        for piece, expected in zip(*pieces, strict=True):
            torch.testing.assert_close(piece.float(), expected.float(), rtol=0, atol=limit, equal_nan=True)
    return size


def prepare(case: Case, most_peers: int | None) -> Callable[[], Timed]:
    """Compiles and checks a case, and returns the function that times it."""
    moved = case.bytes + check(case) * case.writes_result
    peers = dict(list(case.peers.items())[:most_peers])
    for peer in peers.values():
        peer()

    def measure() -> Timed:
        # A graph keeps every tensor that its work makes, so none is captured before its turn.
        samplers = {name: device_sampler(work, CALLS, cold=True) for name, work in {OURS: case.ours, **peers}.items()}
        seconds = interleaved(samplers, ROUNDS, warm_up=1)
        tera = seconds[OURS] * 1e12
        rate = f"{case.flops / tera:.0f} TFLOP/s" if case.flops else f"{moved / tera:.2f} TB/s"
        return Timed(case.group, case.name, seconds, "µs", rate)

    return measure


def main() -> None:
    modules = [module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("operator_cases"))])]
    parser = command_line(__doc__, modules)
    parser.add_argument("--one-peer", action="store_true", help="time only the first peer, which is much quicker")
    parser.add_argument("--seconds", type=float, default=math.inf, help="then stop compiling, and time what is ready")
    options = parser.parse_args()
    os.environ["TILEWRIGHT_TUNE"] = "off"
    report = Report(
        " ".join(["python benchmarks/operators.py", *options.parts, *["--one-peer"] * options.one_peer]), METHOD
    )
    if not options.one_peer and not importlib.util.find_spec("liger_kernel"):
        report.remarks.append("Liger was not installed.")

    prepare_case = partial(prepare, most_peers=1 if options.one_peer else None)
    results = measure_all(cases_of, options.parts or modules, prepare_case, options.seconds)
    failures = [result for result in results if isinstance(result, Failure)]
    if failures:
        report.remarks.append("Some cases have no result.")
    report.add("The device", "Copy bandwidth", {"PyTorch": copy_bandwidth() / 1e12}, "TB/s")
    for result in results:
        if isinstance(result, Timed):
            report.add_times(*result)
    importlib.import_module("tilewright")  # for the report to say which build the workers found
    whole = not (options.one_peer or report.remarks)
    report.finish(destination("operators", options, whole), peers=["liger-kernel"])
    sys.exit("\n".join(f"\nFailed: {failure}" for failure in failures) or 0)


if __name__ == "__main__":
    main()
