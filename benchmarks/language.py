"""One source under Tilewright and NineToothed, both tuned, beside hand-written Triton and PyTorch. Needs Hopper.

Usage: language.py [kernel or "host" ...]
"""

import importlib
import sys
import tempfile
import time
from pathlib import Path

import language_by_hand
import language_kernels
import torch
import torch.nn.functional as F
from timing import device_sampler, host_sampler, interleaved, print_machine, print_table, verdict


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def cases():
    """A kernel's name, its work, its inputs and keywords, and what PyTorch does for it."""
    x, weight, row = random(16384, 4096), random(4096), {"COLUMNS": 4096}
    yield "add", "2**26", (x.view(-1), random(x.numel())), {}, torch.add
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


def report_device_time(peer, names):
    rows, targets = [], []
    for name, work, inputs, keywords, reference in (case for case in cases() if not names or case[0] in names):
        expected = reference(*inputs)
        kernels = {"ours": getattr(language_kernels, name)(), "NineToothed": getattr(peer, name)()}
        kernels |= {"Triton": getattr(language_by_hand, name)} if hasattr(language_by_hand, name) else {}
        samplers, first = {"PyTorch": device_sampler(lambda f=reference, x=inputs: f(*x))}, {}
        for tool, kernel in kernels.items():
            arguments, start = (*inputs, torch.full_like(expected, torch.nan)), time.perf_counter()
            kernel(*arguments, **keywords)
            first[tool] = time.perf_counter() - start
            error = (arguments[-1] - expected).abs().max() / expected.abs().max()
            assert error <= 0.02, f"{name} under {tool} is off by {error:.3g} of its largest value"
            samplers[tool] = device_sampler(lambda f=kernel, x=arguments, k=keywords: f(*x, **k))
        times = interleaved(samplers, 25)
        cells = (
            f"{times[tool] * 1e6:.1f}" if tool in times else "" for tool in ("ours", "NineToothed", "Triton", "PyTorch")
        )
        choices = (
            kernels["ours"].explain(*arguments, **keywords).partition("choices of ")[2].split(": ")[1].split(" (")[0]
        )
        rows.append((f"{name} {work}", *cells, f"{first['ours']:.1f} / {first['NineToothed']:.1f}", choices))
        limits = {"NineToothed": 1.03, "Triton": 1.05, "PyTorch": (name == "matmul") / 0.95}
        targets += [
            (name, tool, *verdict(times["ours"] / times[tool], most))
            for tool, most in limits.items()
            if most and tool in times
        ]
    print_table(("bf16", "ours, µs", "NineToothed", "Triton", "PyTorch", "first call, s", "our choices"), rows)
    print_table(("kernel", "against", "ratio of times", "target", "met"), targets)


def report_host_time(peer):
    x, y = random(4096), random(4096)
    calls, makes = {}, {}
    for tool, module in {"ours": language_kernels, "NineToothed": peer}.items():
        names = {"add": module.add(), "x": x, "y": y, "out": torch.empty_like(x), "make": module.matmul}
        names["add"](x, y, names["out"])
        assert torch.equal(names["out"], x + y)
        calls[tool] = host_sampler("add(x, y, out)", names, 300, torch.cuda.synchronize)
        makes[tool] = host_sampler("make()", names, 1, lambda: None)
    rows = []
    for what, samplers, rounds in (("a call of add", calls, 31), ("making matmul again", makes, 3)):
        times = interleaved(samplers, rounds, warm_up=1)
        ratio = verdict(times["ours"] / times["NineToothed"], 0.25)
        rows.append((what, *(f"{seconds * 1e6:.1f}" for seconds in times.values()), *ratio))
    print_table(("host time of", "ours, µs", "NineToothed", "ratio", "target", "met"), rows)


if __name__ == "__main__":
    print_machine()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        peer, names = under_the_peer(folder), sys.argv[1:]
        if not names or "host" in names:
            report_host_time(peer)
        report_device_time(peer, names)
