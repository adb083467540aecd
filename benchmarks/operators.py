"""The operator library beside PyTorch, cuBLAS, cuDNN, torch.compile and Liger, on a GPU and with no tuning.

Usage: operators.py [module of operator_cases ...]. RESULTS_JSON names a file for the figures, which plot.py draws.
The module `rows` needs `pip install liger-kernel`.
"""

import importlib
import json
import os
import pkgutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from operator_cases import Case
from timing import copy_bandwidth, device_sampler, interleaved, print_machine, print_table, verdict
from turns import Failure, measure_all


def cases_of(modules: list[str]) -> Iterator[Case]:
    for module in modules:
        torch.manual_seed(0)
        yield from importlib.import_module(f"operator_cases.{module}").cases()


def check(case: Case, work: Callable[[], Any]) -> None:
    found = work()
    if case.check:
        return case.check(found)
    found = [part.clone() for part in (found if isinstance(found, tuple | list) else [found])]
    expected = next(iter(case.peers.values()))()
    for ours, theirs in zip(found, expected if isinstance(expected, tuple | list) else [expected], strict=True):
        scale = theirs.float().nan_to_num(0, 0, 0).abs().max().item() * theirs.is_floating_point()
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=case.tolerance * scale, equal_nan=True)


def prepare(case: Case) -> Callable[[], dict[str, Any]]:
    """Compiles and checks. What it returns does the timing."""
    check(case, case.ours)
    samplers = {name: device_sampler(work, 3, cold=True) for name, work in {"ours": case.ours, **case.peers}.items()}
    facts = {name: getattr(case, name) for name in ("group", "name", "bytes", "flops", "target", "mean_target")}
    return lambda: facts | {"seconds": interleaved(samplers, 5, warm_up=1)}


def speeds_of(result: dict[str, Any], bandwidth: float) -> dict[str, float]:
    ours = result["seconds"]["ours"]
    speeds = {name: seconds / ours for name, seconds in result["seconds"].items() if name != "ours"}
    return speeds | {"best": min(speeds.values()), "copy": result["bytes"] / ours / bandwidth}


def row(result: dict[str, Any]) -> list[str]:
    (_, seconds), *peers = result["seconds"].items()
    speeds, wanted = result["speeds"], result["target"].items()
    flops, moved = result["flops"] / seconds / 1e12, result["bytes"] / seconds / 1e12
    return [
        result["name"],
        f"{seconds * 1e6:.1f}",
        f"{flops:.0f} TFLOP/s" if flops else f"{moved:.2f} TB/s",
        ", ".join(f"{name} {time * 1e6:.1f}" for name, time in peers),
        ", ".join(f"{speeds[key]:.2f}× {key} (≥ {least:.2g})" for key, least in wanted),
        ("yes" if all(speeds[key] >= least for key, least in wanted) else "**no**") if wanted else "",
    ]


def print_group(name: str, results: list[dict[str, Any]]) -> None:
    lines = list(map(row, results))
    if least := results[0]["mean_target"]:
        mean = statistics.geometric_mean(next(iter(result["speeds"].values())) for result in results)
        ratio, target, met = verdict(mean, least, at_least=True)
        lines.append(["geometric mean", "", "", "", f"{ratio}× ({target})", met])
    print_table((name, "ours, µs", "rate", "peers, µs", "our speed", "met"), lines)


def main() -> None:
    os.environ.setdefault("TILEWRIGHT_TUNE", "off")
    present = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "operator_cases")])]
    results = measure_all(cases_of, sys.argv[1:] or present, prepare)
    print_machine()
    bandwidth = copy_bandwidth()
    print(f"Copy bandwidth: {bandwidth / 1e12:.2f} TB/s. Each time is that of one call after the L2 cache is emptied.")
    groups = defaultdict(list)
    for result in results:
        if not isinstance(result, Failure):
            groups[result["group"]].append(result | {"speeds": speeds_of(result, bandwidth)})
    for name, members in groups.items():
        print_group(name, members)
    if path := os.environ.get("RESULTS_JSON"):
        Path(path).write_text(json.dumps(groups, indent=1))
    sys.exit("\n".join(f"\nFailed: {result}" for result in results if isinstance(result, Failure)) or 0)


if __name__ == "__main__":
    main()
