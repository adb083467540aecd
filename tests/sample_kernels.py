"""Kernels and host code, as people write them for Triton, that several test files share."""

import triton
import triton.language as tl

import tilewright as tw


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < n
    tl.store(out + index, tl.load(x + index, inside) + tl.load(y + index, inside), inside)


def add_into(x, y, out):
    tw.require(x.shape == y.shape and x.shape == out.shape, "sizes differ")
    add_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel(), BLOCK=1024)
    return out


def add(x, y):
    return add_into(x.contiguous(), y.contiguous(), tw.empty(x.shape, x.dtype))


@triton.jit
def softmax_kernel(out, x, out_stride, x_stride, columns, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * x_stride + column, column < columns, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * out_stride + column, weights / tl.sum(weights, 0), column < columns)


def softmax(x):
    assert x.stride(1) == 1, "rows must be dense"
    rows, columns = x.shape
    block = triton.next_power_of_2(columns)
    out = tw.empty(x.shape, x.dtype)
    softmax_kernel[(rows,)](out, x, out.stride(0), x.stride(0), columns, block, num_warps=8 if block >= 2048 else 4)
    return out


@triton.jit
def matmul_kernel(a, b, c, M, N, K, am, ak, bk, bn, cm, cn, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    a += m[:, None] * am + k[None, :] * ak
    b += k[:, None] * bk + n[None, :] * bn
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        left = tl.load(a, (m[:, None] < M) & (k[None, :] < K - start), other=0.0)
        right = tl.load(b, (k[:, None] < K - start) & (n[None, :] < N), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        a += BK * ak
        b += BK * bk
    tl.store(c + m[:, None] * cm + n[None, :] * cn, total, (m[:, None] < M) & (n[None, :] < N))


def matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    if b.shape[0] != K:
        raise ValueError(f"a has {K} columns but b has {b.shape[0]} rows")
    c = tw.empty((M, N), a.dtype)
    grid = (triton.cdiv(M, 64), triton.cdiv(N, 64))
    matmul_kernel[grid](a, b, c, M, N, K, *a.stride(), *b.stride(), *c.stride(), BM=64, BN=64, BK=32)
    return c
