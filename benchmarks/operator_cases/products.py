"""Matrix products in bfloat16, beside cuBLAS."""

import torch
import torch.nn.functional as F

from operator_cases import Case
from tilewright import ops

# Outputs and inputs of each projection.
LAYERS = {
    "1B qkv": (3072, 2048),
    "1B output": (2048, 2048),
    "1B gate and up": (16384, 2048),
    "1B down": (2048, 8192),
    "8B qkv": (6144, 4096),
    "8B output": (4096, 4096),
    "8B gate and up": (28672, 4096),
    "8B down": (4096, 14336),
}
TOKENS = 1, 16, 512, 4096
SQUARES = [(size,) * 3 for size in (512, 1024, 2048, 4096, 8192)]
ODD = [(1000, 1000, 1000), (3000, 5000, 2008), (4097, 4095, 4099), (333, 777, 1111), (100, 200, 30000)]


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def product(name, m, n, k, ours, cublas):
    size, flops = 2 * (m * k + n * k + m * n), 2 * m * n * k * (m > 16)
    return Case("matmul", f"{name}, {m}×{n}×{k}", ours, {"cuBLAS": cublas}, size, flops)


def layer(name, m, n, k):
    x, weight = normal(m, k), normal(n, k)
    return product(name, m, n, k, lambda: ops.linear(x, weight), lambda: F.linear(x, weight))


def plain(name, m, n, k):
    a, b = normal(m, k), normal(k, n)
    return product(name, m, n, k, lambda: ops.mm(a, b), lambda: a @ b)


def fused(m):
    x, gain, weight, down = normal(m, 2048), normal(2048), normal(16384, 2048) / 45, normal(2048, 8192) / 90
    hidden = normal(m, 8192)

    def gated():
        gate, up = F.linear(F.rms_norm(x, (2048,), gain, 1e-6), weight).chunk(2, -1)
        return F.silu(gate) * up

    for name, matrix, ours, theirs in (
        ("gated_linear", weight, lambda: ops.gated_linear(x, weight, norm_weight=gain), gated),
        ("linear with residual", down, lambda: ops.linear(hidden, down, residual=x), lambda: x.addmm(hidden, down.T)),
    ):
        flops = 2 * m * matrix.numel() * (m > 16)
        yield Case("other products", f"{name}, 1B, {m} tokens", ours, {"PyTorch": theirs}, matrix.nbytes, flops)


def scaled(size):
    a, b = (normal(size, size).to(torch.float8_e4m3fn) for _ in "ab")
    arguments = a, b.T, *(torch.full((), scale, device="cuda") for scale in (0.5, 0.25))
    peers = {"cuBLAS": lambda: torch._scaled_mm(*arguments, out_dtype=torch.bfloat16)}
    return Case(
        "other products", f"scaled_mm, float8, {size}³", lambda: ops.scaled_mm(*arguments), peers, 0, 2 * size**3
    )


def cases():
    for m in TOKENS:
        yield from (layer(name, m, *sizes) for name, sizes in LAYERS.items())
    yield from (plain("square", *sizes) for sizes in SQUARES)
    yield from (plain("odd", *sizes) for sizes in ODD)
    yield from fused(1)
    yield from fused(4096)
    yield scaled(4096)
