"""The operator library beside PyTorch, cuBLAS, cuDNN, torch.compile and Liger, on a GPU and with no tuning.

Usage: operators.py [module of operator_cases ...]
"""

import importlib
import json
import os
import pkgutil
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from operator_cases import Case
from timing import device_sampler, interleaved, print_machine, print_table, verdict


def check(case: Case) -> None:
    found = case.ours()
    if case.check:
        return case.check(found)
    found = [part.clone() for part in (found if isinstance(found, tuple | list) else [found])]
    expected = next(iter(case.peers.values()))()
    for ours, theirs in zip(found, expected if isinstance(expected, tuple | list) else [expected], strict=True):
        scale = theirs.float().nan_to_num(0, 0, 0).abs().max().item() * theirs.is_floating_point()
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=case.tolerance * scale, equal_nan=True)


def copy_bandwidth() -> float:
    source = torch.ones(16384, 4096, dtype=torch.bfloat16, device="cuda")
    to = torch.empty_like(source)
    return 2 * source.nbytes / interleaved({"copy": device_sampler(lambda: to.copy_(source), 5, cold=True)}, 5)["copy"]


def measure(case: Case, bandwidth: float) -> dict[str, Any]:
    check(case)
    samplers = {name: device_sampler(work, 3, cold=True) for name, work in {"ours": case.ours, **case.peers}.items()}
    peers = interleaved(samplers, 5, warm_up=1)
    ours = peers.pop("ours")
    speeds = {name: seconds / ours for name, seconds in peers.items()}
    speeds |= {"best": min(speeds.values()), "copy": case.bytes / ours / bandwidth}
    return {"name": case.name, "ours": ours, "peers": peers, "speeds": speeds}


def row(case: Case, result: dict[str, Any]) -> list[str]:
    seconds, speeds = result["ours"], result["speeds"]
    rate = f"{case.flops / seconds / 1e12:.0f} TFLOP/s" if case.flops else f"{case.bytes / seconds / 1e12:.2f} TB/s"
    peers = ", ".join(f"{name} {time * 1e6:.1f}" for name, time in result["peers"].items())
    targets = [f"{speeds[key]:.2f}× {key} (≥ {least})" for key, least in case.target.items()]
    met = all(speeds[key] >= least for key, least in case.target.items())
    return [case.name, f"{seconds * 1e6:.1f}", rate, peers, ", ".join(targets), "yes" if met else "**no**"]


def main() -> None:
    os.environ.setdefault("TILEWRIGHT_TUNE", "off")
    torch.manual_seed(0)
    print_machine()
    bandwidth = copy_bandwidth()
    print(f"Copy bandwidth: {bandwidth / 1e12:.2f} TB/s. Each time is that of one call after the L2 cache is emptied.")
    results: dict[str, list[dict[str, Any]]] = defaultdict(list)
    present = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "operator_cases")])]
    failed = False
    for module in sys.argv[1:] or present:
        rows, means = defaultdict(list), {}
        for case in importlib.import_module(f"operator_cases.{module}").cases():
            try:
                result = measure(case, bandwidth)
            except Exception as error:  # the other cases are still worth their report
                rows[case.group].append([case.name, "**failed**", " ".join(str(error).split())[:300]])
                failed = True
                continue
            results[case.group].append(result)
            rows[case.group].append(row(case, result))
            means[case.group] = case.mean_target
        for group, lines in rows.items():
            if means.get(group):
                mean = statistics.geometric_mean(next(iter(result["speeds"].values())) for result in results[group])
                ratio, target, met = verdict(mean, means[group], at_least=True)
                lines.append(["geometric mean", "", "", "", f"{ratio}× ({target})", met])
            print_table((group, "ours, µs", "rate", "peers, µs", "our speed", "met"), lines)
    if path := os.environ.get("RESULTS_JSON"):
        Path(path).write_text(json.dumps(results, indent=1))
    sys.exit(failed)


if __name__ == "__main__":
    main()
