"""How soon a tuned matmul gives its first result, beside `triton.autotune`. Needs an NVIDIA GPU.

Both tools get the same kernel under the same `triton.autotune`, in fresh processes with empty caches of their own.
"""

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
from timing import device_sampler, interleaved, output_of, print_machine, print_table, verdict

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
    return json.loads(output_of([sys.executable, __file__, tool], TILEWRIGHT_LOG=1, TILEWRIGHT_TUNE="on", **caches))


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


def main():
    print_machine()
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
    best, (ours, theirs) = min(times, key=times.get), (times[run["winner"]] for run in cold)

    def seconds(runs):
        return (f"{run['seconds']:.2f} s" for run in runs)

    def work(runs):
        return (f"{run['compiled']}, {run['timed']}" for run in runs)

    sooner = verdict(cold[1]["seconds"] / cold[0]["seconds"], 4, at_least=True)
    winners = (f"{time * 1e6:.1f} µs" for time in (ours, theirs))
    idle = "", "0, 0", "**no**" if warm[0]["compiled"] or warm[0]["timed"] else "yes"
    print(f"\nA {SIZE}³ float16 matmul with {len(configs)} candidates, of which {len(times)} fit the device.")
    print_table(
        ("", "Tilewright", "`triton.autotune`", "Ratio", "Target", "Met"),
        [
            ("Cold cache: first result, and how many times sooner", *seconds(cold), *sooner),
            ("Cold cache: candidates compiled, timed", *work(cold)),
            ("Winner, against the best of all", *winners, *verdict(ours / times[best], 1.03)),
            ("Later process: first result", *seconds(warm), *verdict(warm[0]["seconds"] / warm[1]["seconds"], 1)),
            ("Later process: candidates compiled, timed", *work(warm), *idle),
        ],
    )
    chosen = {
        "Best of all": best,
        "Tilewright": cold[0]["winner"],
        "`triton.autotune`": cold[1]["winner"],
        "Default": 0,
    }
    print_table(
        ("Candidate", "Settings", "µs"),
        ((name, configs[index].all_kwargs(), f"{times[index] * 1e6:.1f}") for name, index in chosen.items()),
    )


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and a build of PyTorch for it.")
    if len(sys.argv) > 1:
        print(json.dumps(first_result(sys.argv[1])))
    else:
        main()
