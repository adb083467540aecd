"""Plain Triton kernels on the CPU backend beside PyTorch, in float32 and with the same number of threads."""

import os
import tempfile
import time

import numpy as np
import torch
import triton
import triton.language as tl
from report import OURS, Report, command_line, destination
from timing import host_sampler, interleaved

import tilewright as tw


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, index < n) + tl.load(y + index, index < n), index < n)


@triton.jit
def softmax_kernel(x, out, columns, BLOCK: tl.constexpr):
    index, inside = tl.program_id(0) * columns + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < columns
    row = tl.load(x + index, inside, -float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + index, weights / tl.sum(weights, 0), inside)


@triton.jit
def rms_norm_kernel(x, weight, out, columns, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    index, inside = tl.program_id(0) * columns + column, column < columns
    row = tl.load(x + index, inside, 0.0)
    scale = tl.rsqrt(tl.sum(row * row, 0) / columns + 1e-6)
    tl.store(out + index, row * scale * tl.load(weight + column, inside), inside)


@triton.jit
def matmul_kernel(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    n = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + m * K + k[None, :], (m < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + k[:, None] * N + n, (k[:, None] < K) & (n < N), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + m * N + n, total, (m < M) & (n < N))


@tw.function
def add_into(x, y, out):
    tw.require(x.shape == y.shape == out.shape, "sizes differ")
    tw.require(x.is_contiguous() and y.is_contiguous() and out.is_contiguous(), "the tensors must be contiguous")
    block = tw.choose("block", (256, 64, 1024, 4096))
    add_kernel[(triton.cdiv(x.numel(), block),)](x, y, out, x.numel(), block)
    return out


@tw.function
def add(x, y):
    return add_into(x, y, tw.empty_like(x))


@tw.function
def softmax(x):
    out = tw.empty(x.shape, x.dtype)
    softmax_kernel[(x.shape[0],)](x.contiguous(), out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


@tw.function
def rms_norm(x, weight):
    out = tw.empty(x.shape, x.dtype)
    rms_norm_kernel[(x.shape[0],)](x.contiguous(), weight, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


@tw.function
def matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = tw.empty((M, N), a.dtype)
    BM, BN, BK = tw.choose("tile", ((128, 128, 128), (256, 64, 128), (256, 128, 64), (64, 64, 64)))
    matmul_kernel[triton.cdiv(M, BM), triton.cdiv(N, BN)](a.contiguous(), b.contiguous(), c, M, N, K, BM, BN, BK)
    return c


def main():
    options = command_line(__doc__).parse_args()
    report = Report(
        "python benchmarks/cpu.py", "Plain Triton kernels run in float32, with the same number of threads as PyTorch."
    )
    torch.set_num_threads(int(os.environ.get("TILEWRIGHT_NUM_THREADS") or len(os.sched_getaffinity(0))))
    torch.manual_seed(0)
    x, y, out, weight = torch.randn(4096, 4096), torch.randn(4096, 4096), torch.empty(4096, 4096), torch.randn(4096)
    a, b = torch.randn(1024, 1024), torch.randn(1024, 1024)
    names = globals() | locals()

    first_calls = {"add": "add.configured(block=256)(x, y)", "softmax": "softmax(x)", "RMS norm": "rms_norm(x, weight)"}
    first_calls["matmul"] = "matmul.configured(tile='#0')(a, b)"
    for name, statement in first_calls.items():
        start = time.perf_counter()
        eval(statement, names)
        report.add_times("First call, from a cold cache", name, {OURS: time.perf_counter() - start}, "s")

    cases = [
        ("add, 4096×4096", "add(x, y)", "torch.add(x, y)"),
        ("add, into an output", "add_into(x, y, out)", "torch.add(x, y, out=out)"),
        ("softmax, 4096×4096", "softmax(x)", "torch.softmax(x, 1)"),
        ("RMS norm, 4096×4096", "rms_norm(x, weight)", "torch.rms_norm(x, (4096,), weight, 1e-6)"),
        ("matmul, 1024³", "matmul(a, b)", "a @ b"),
    ]
    for name, ours, theirs in cases:
        found = eval(ours, names).clone()
        torch.testing.assert_close(found, eval(theirs, names), rtol=1e-4, atol=1e-3 if "matmul" in name else 1e-6)
        # The pause lets the other library's threads stop spinning.
        statements = {OURS: ours, "PyTorch": theirs}
        samplers = {who: host_sampler(text, names, 5, lambda: time.sleep(0.03)) for who, text in statements.items()}
        report.add_times("Large tensors", name, interleaved(samplers, 15), "ms")

    for name, make in (("NumPy", np.asarray), ("PyTorch", torch.from_numpy)):
        names |= {"u": make(np.ones(16, "f")), "v": make(np.zeros(16, "f")), "own": np if name == "NumPy" else torch}
        assert (add_into(names["u"], names["u"], names["v"]) == 2).all()
        statements = {OURS: "add_into(u, u, v)", "Their own add": "own.add(u, u, out=v)"}
        samplers = {who: host_sampler(text, names, 10_000, lambda: None) for who, text in statements.items()}
        report.add_times("An add of 16 elements", f"{name} arrays", interleaved(samplers, 31))
    report.finish(destination("cpu", options), gpu=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE_DIR"]:
        main()
