"""The plain Triton program that tuning.py gives to both tools."""

import itertools

import triton
import triton.language as tl

# Rows, columns and warps.
TILES = (
    (64, 64, 4),
    (64, 128, 4),
    (128, 64, 4),
    (64, 256, 4),
    (128, 128, 4),
    (128, 128, 8),
    (128, 256, 8),
    (256, 128, 8),
)
CONFIGS = [
    triton.Config({"BM": rows, "BN": columns, "BK": depth}, num_warps=warps, num_stages=stages)
    for (rows, columns, warps), depth, stages in itertools.product(TILES, (32, 64), (3, 4))
]


@triton.jit
def matmul_kernel(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    # Programs go down bands of 8 tiles, so that those which run together share their inputs in L2.
    band, place = tl.program_id(0) // (8 * tl.cdiv(N, BN)), tl.program_id(0) % (8 * tl.cdiv(N, BN))
    height = min(tl.cdiv(M, BM) - 8 * band, 8)
    m = (8 * band + place % height) * BM + tl.arange(0, BM)[:, None]
    n = place // height * BN + tl.arange(0, BN)[None, :]
    k = tl.arange(0, BK)
    a += m * K + k[None, :]
    b += k[:, None] * N + n
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        left = tl.load(a, (m < M) & (k[None, :] < K - start), other=0.0)
        right = tl.load(b, (k[:, None] < K - start) & (n < N), other=0.0)
        total = tl.dot(left, right, total)
        a += BK
        b += BK * N
    tl.store(c + m * N + n, total, (m < M) & (n < N))


# Without cache_results, Triton would time every candidate again in each process.
autotuned = triton.autotune(CONFIGS, key=["M", "N", "K"], cache_results=True)(matmul_kernel)


def matmul(a, b, c, config=None):
    """c = a @ b, all row-major."""
    (M, K), N = a.shape, b.shape[1]
    kernel, settings = (matmul_kernel, config.all_kwargs()) if config else (autotuned, {})
    kernel[lambda meta: (triton.cdiv(M, meta["BM"]) * triton.cdiv(N, meta["BN"]),)](a, b, c, M, N, K, **settings)
