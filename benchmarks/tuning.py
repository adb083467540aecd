"""How soon a tuned matmul gives its first result, beside `triton.autotune`. Needs an NVIDIA GPU.

Both tools get the same kernel under the same `triton.autotune`, in fresh processes with empty caches of their own.
"""

import argparse
import contextlib
import functools
import io
import json
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from report import OURS, Report, command_line, destination
from timing import device_sampler, interleaved, output_of

SIZE, WARM_RUNS = 4096, 3


def operands():
    torch.manual_seed(0)
    a, b, c = torch.randn(3, SIZE, SIZE, device="cuda", dtype=torch.float16)
    return a, b, c.fill_(torch.nan)


def check(a, b, c):
    expected = a.double() @ b.double()
    assert (c - expected).norm() < 1e-3 * expected.norm()


def first_result(tool):
    """Runs in a process of its own. The clock starts once PyTorch has the data, so it covers the tool's imports."""
    a, b, c = operands()
    cubins = functools.partial(Path(os.environ["TRITON_CACHE_DIR"]).glob, "*/*.cubin")
    cached = len(list(cubins()))
    torch.cuda.synchronize()
    with contextlib.redirect_stderr(io.StringIO()) as log:
        start = time.perf_counter()
        from tuned_matmul import CONFIGS, autotuned, matmul

        if tool == "tilewright":
            import tilewright as tw

            matmul = tw.function(matmul)
        matmul(a, b, c)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start

    check(a, b, c)
    if tool == "triton":
        winner = CONFIGS.index(autotuned.best_config)
        compiled, timed = len(list(cubins())) - cached, len(CONFIGS) * hasattr(autotuned, "bench_time")
    else:
        launch = re.search(r"matmul_kernel\[.*", matmul.explain(a, b, c))[0]
        taken = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", launch)}
        (winner,) = (index for index, config in enumerate(CONFIGS) if config.all_kwargs().items() <= taken.items())
        compiled = log.getvalue().count("compile matmul_kernel")
        timed = sum(map(int, re.findall(r"wins of (\d+)", log.getvalue())))
    return {"seconds": seconds, "winner": winner, "compiled": compiled, "timed": timed}


def fresh_process(tool, folder):
    caches = {"TRITON_CACHE_DIR": f"{folder}/{tool}/triton", "TILEWRIGHT_CACHE_DIR": f"{folder}/{tool}/tilewright"}
    return json.loads(
        output_of([sys.executable, __file__, "--child", tool], TILEWRIGHT_LOG=1, TILEWRIGHT_TUNE="on", **caches)
    )


def candidate_times(folder):
    """Each candidate that fits, timed afresh through Triton's own launch."""
    os.environ["TRITON_CACHE_DIR"] = f"{folder}/triton/triton"
    from triton.runtime import OutOfResources
    from tuned_matmul import CONFIGS, matmul

    a, b, c = operands()
    samplers = {}
    for index, config in enumerate(CONFIGS):
        with contextlib.suppress(OutOfResources):
            samplers[index] = device_sampler(functools.partial(matmul, a, b, c.fill_(torch.nan), config), 3, cold=True)
            check(a, b, c)
    return CONFIGS, interleaved(samplers, 21)


def main(options):
    tools = "tilewright", "triton"
    with tempfile.TemporaryDirectory() as folder:
        cold = [fresh_process(tool, folder) for tool in tools]
        later = zip(*([fresh_process(tool, folder) for tool in tools] for _ in range(WARM_RUNS)), strict=True)
        configs, times = candidate_times(folder)
    warm = [
        {"seconds": statistics.median(run["seconds"] for run in runs)}
        | {count: sum(run[count] for run in runs) for count in ("compiled", "timed")}
        for runs in later
    ]
    names, best = (OURS, "`triton.autotune`"), min(times, key=times.get)
    method = (
        f"Both tools tune one {SIZE}³ float16 matmul under the same `triton.autotune`, in fresh processes. "
        f"It has {len(configs)} candidates, of which {len(times)} fit the device."
    )
    report = Report("python benchmarks/tuning.py", method)

    def by_tool(runs, figure):
        return dict(zip(names, map(figure, runs), strict=True))

    report.add(
        "The search",
        "The winner's time ÷ the best candidate's",
        by_tool(cold, lambda run: times[run["winner"]] / times[best]),
    )
    for when, runs in (("from a cold cache", cold), ("in a later process", warm)):
        report.add_times("First result", when.capitalize(), by_tool(runs, lambda run: run["seconds"]), "s")
        report.add(
            "The search", f"Candidates compiled and timed {when}", by_tool(runs, "{compiled} and {timed}".format_map)
        )
    chosen = {"The best of all": best} | by_tool(cold, lambda run: run["winner"]) | {"The default": 0}
    for name, index in chosen.items():
        settings = ", ".join(f"{key}={value}" for key, value in configs[index].all_kwargs().items())
        report.add_times("Candidates", name, {"Device time": times[index]}, note=settings)
    report.finish(destination("tuning", options))


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and a build of PyTorch for it.")
    if options.child:
        print(json.dumps(first_result(options.child)))
    else:
        main(options)
