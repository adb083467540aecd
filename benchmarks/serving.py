"""What a request to a whole model costs the host, once it is prepared. Needs an NVIDIA GPU and a C compiler."""

import ctypes
import gc
import itertools
import random
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from encoder import Encoder
from report import OURS, Report, command_line, destination
from timing import c_library, host_sampler, interleaved
from torch.utils._pytree import tree_map

import tilewright as tw
from tilewright.jit.function import Function

MODEL, MOST_BATCH, REQUESTS = Encoder(), 64, 10_000
UNSEEN = "unlike any recent one"
METHOD = (
    "The model is BERT-base with mean pooling, in bfloat16, written over `ops` and called from Python with its 148 "
    f"weights as arguments. It is prepared and tuned ahead for batches to {MOST_BATCH} and lengths to {MODEL.longest}. "
    "The bare launches are the same kernels with their arguments and tensor maps made beforehand, from a loop in C. "
    "A repeated request has the sizes and addresses of a recent one. The GPU is idle when each request starts, so no "
    "time is spent waiting for room in its queue."
)


def request(batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.randint(MODEL.vocabulary, (batch, length), device="cuda")
    return tokens, torch.arange(length, device="cuda") < torch.randint(1, length + 1, (batch, 1), device="cuda")


def check(found: torch.Tensor, weights: Any, *inputs: torch.Tensor) -> None:
    """Allows twice the error that PyTorch has in bfloat16."""
    exact = MODEL.in_pytorch(tree_map(torch.Tensor.float, weights), *inputs)
    error, allowed = ((result - exact).abs().mean() for result in (found, MODEL.in_pytorch(weights, *inputs)))
    assert error <= 2 * allowed, (error, allowed)


def time_beside_bare(report: Report, encode: Function, weights: Any) -> None:
    bare = c_library(Path(__file__).with_suffix(".c"))
    for batch, length in (1, 16), (8, 128), (32, 384):
        tokens, mask = request(batch, length)
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        with torch.cuda.graph(graph):
            captured = encode(weights, tokens, mask)
        launches = bare.read_graph(ctypes.c_void_p(graph.raw_cuda_graph()))
        assert launches > 0 and bare.replay(None) == 0
        assert torch.equal(captured, encode(weights, tokens, mask))
        check(captured, weights, tokens, mask)

        names = {"encode": encode, "model": MODEL, "weights": weights, "tokens": tokens, "mask": mask, "bare": bare}
        names["others"] = itertools.cycle([tokens.clone() for _ in range(50)])
        statements = {
            OURS: "encode(weights, tokens, mask)",
            UNSEEN: "encode(weights, next(others), mask)",
            "Bare launches": "bare.replay(None)",
            "PyTorch": "model.in_pytorch(weights, tokens, mask)",
        }
        samplers = {name: host_sampler(text, names, 1, torch.cuda.synchronize) for name, text in statements.items()}
        times = interleaved(samplers, rounds=101)
        for kind, ours in ("repeated", times.pop(OURS)), (UNSEEN, times.pop(UNSEEN)):
            note = f"{launches} launches; {ours / times['Bare launches']:.2f}× their time"
            case = f"{batch} × {length} tokens, {kind}"
            report.add_times("Host time of a request", case, {OURS: ours} | times, note=note)


def time_random_requests(report: Report, encode: Function, weights: Any, count: int) -> None:
    draw, times = random.Random(0), []
    gc.freeze()  # as a service would, so that no collection walks all of PyTorch's objects
    for number in range(count):
        tokens, mask = request(draw.randint(1, MOST_BATCH), draw.randint(1, MODEL.longest))
        torch.cuda.synchronize()
        start = time.perf_counter()
        found = encode(weights, tokens, mask)
        times.append(time.perf_counter() - start)
        if number % 250 == 0:
            check(found, weights, tokens, mask)
    figures = {"median": statistics.median(times), "99.9th percentile": statistics.quantiles(times, n=1000)[-1]}
    for case, seconds in (figures | {"slowest": max(times)}).items():
        slow = sum(one > 2e-3 for one in times)
        note = f"request {times.index(seconds) + 1:,}; {slow} took over 2 ms" if case == "slowest" else ""
        report.add_times(
            f"Host time of the first {count:,} requests, of random sizes", case, {OURS: seconds}, note=note
        )


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--budget", type=float, default=60, help="seconds for tuning; the cache keeps its results")
    parser.add_argument("--requests", type=int, default=REQUESTS)
    options, report = parser.parse_args(), Report("python benchmarks/serving.py", METHOD)
    torch.manual_seed(0)
    weights = MODEL.weights(lambda shape: torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.03)
    for layer in weights["layers"]:
        for gain, _ in layer["attention_norm"], layer["mlp_norm"]:
            gain += 1

    start, encode = time.perf_counter(), tw.function(MODEL.encode)
    specs = MODEL.specs("bfloat16", MOST_BATCH)
    encode.prepare(*specs, tune=options.budget, example=lambda batch, length: (weights, *request(batch, length)))
    report.remarks.append(f"Preparing took {time.perf_counter() - start:.0f} s, with a budget of {options.budget:g} s.")
    time_random_requests(report, encode, weights, options.requests)
    time_beside_bare(report, encode, weights)
    report.finish(destination("serving", options))


if __name__ == "__main__":
    main()
