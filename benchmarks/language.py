"""One source under Tilewright and NineToothed, both tuned, beside hand-written Triton and PyTorch. Needs Hopper."""

import importlib
import sys
import tempfile
import time
from pathlib import Path

import language_by_hand
import language_kernels
import torch
import torch.nn.functional as F
from report import OURS, Report, command_line, destination
from timing import device_sampler, host_sampler, interleaved

PARTS = "host", "add", "softmax", "rms_norm", "matmul", "conv2d", "attention"
METHOD = (
    "One source runs under Tilewright and NineToothed, both tuned, beside hand-written Triton and PyTorch, in bfloat16."
)


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def cases():
    """A kernel's name, its work, its inputs and keywords, and what PyTorch does for it."""
    x, weight, row = random(16384, 4096), random(4096), {"COLUMNS": 4096}
    yield "add", "2²⁶", (x.view(-1), random(x.numel())), {}, torch.add
    yield "softmax", "16384×4096", (x,), row, lambda x: x.softmax(1)
    yield "rms_norm", "16384×4096", (x, weight.expand_as(x)), row, lambda x, w: F.rms_norm(x, (4096,), w[0], 1e-6)
    yield "matmul", "4096³", (random(4096, 4096), random(4096, 4096)), {}, torch.mm
    yield "conv2d", "32×256×30×30 by 256×3×3", (random(32, 256, 30, 30), random(256, 256, 3, 3)), {}, F.conv2d
    yield "attention", "4×32×2048×128", [random(4, 32, 2048, 128) for _ in "qkv"], {}, F.scaled_dot_product_attention


def under_the_peer(folder):
    source = Path(language_kernels.__file__).read_text().replace("tilewright", "ninetoothed")
    Path(folder, "peer_kernels.py").write_text(source)
    sys.path.append(folder)
    return importlib.import_module("peer_kernels")


def add_device_times(report, peer, names):
    for name, work, inputs, keywords, reference in (case for case in cases() if case[0] in names):
        expected = reference(*inputs)
        kernels = {OURS: getattr(language_kernels, name)(), "NineToothed": getattr(peer, name)()}
        kernels |= {"Triton": getattr(language_by_hand, name)} if hasattr(language_by_hand, name) else {}
        samplers, first = {"PyTorch": device_sampler(lambda f=reference, x=inputs: f(*x))}, {}
        for tool, kernel in kernels.items():
            arguments, start = (*inputs, torch.full_like(expected, torch.nan)), time.perf_counter()
            kernel(*arguments, **keywords)
            first[tool] = time.perf_counter() - start
            error = (arguments[-1] - expected).abs().max() / expected.abs().max()
            assert error <= 0.02, f"{name} under {tool} is off by {error:.3g} of its largest value"
            samplers[tool] = device_sampler(lambda f=kernel, x=arguments, k=keywords: f(*x, **k))
        explained = kernels[OURS].explain(*arguments, **keywords)
        choices = explained.partition("choices of ")[2].split(": ")[1].split(" (")[0]
        report.add_times("Device time", f"{name}, {work}", interleaved(samplers, 25), note=choices)
        report.add_times("First call, with tuning", name, {tool: first[tool] for tool in (OURS, "NineToothed")}, "s")


def add_host_times(report, peer):
    x, y = random(4096), random(4096)
    calls, makes = {}, {}
    for tool, module in {OURS: language_kernels, "NineToothed": peer}.items():
        names = {"add": module.add(), "x": x, "y": y, "out": torch.empty_like(x), "make": module.matmul}
        names["add"](x, y, names["out"])
        assert torch.equal(names["out"], x + y)
        calls[tool] = host_sampler("add(x, y, out)", names, 300, torch.cuda.synchronize)
        makes[tool] = host_sampler("make()", names, 1, lambda: None)
    report.add_times("Host time", "A call of add", interleaved(calls, 31, warm_up=1))
    report.add_times("Host time", "Making the matmul again", interleaved(makes, 3, warm_up=1), "ms")


if __name__ == "__main__":
    options = command_line(__doc__, PARTS).parse_args()
    report = Report(" ".join(["python benchmarks/language.py", *options.parts]), METHOD)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        peer, names = under_the_peer(folder), options.parts or PARTS
        if "host" in names:
            add_host_times(report, peer)
        add_device_times(report, peer, names)
    report.finish(destination("language", options), peers=["ninetoothed"])
