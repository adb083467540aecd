"""The kernels of language_kernels.py as one would write them in Triton for Hopper, under `triton.autotune`."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

WARPS = [triton.Config({}, num_warps=warps) for warps in (4, 8, 16)]


@triton.autotune([triton.Config({"BLOCK": b}, num_warps=w) for b, w in ((1024, 4), (2048, 8), (4096, 8))], ["n"])
@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, index < n) + tl.load(y + index, index < n), index < n)


def add(x, y, out):
    add_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel())


@triton.autotune(WARPS, [])
@triton.jit
def softmax_kernel(x, out, COLUMNS: tl.constexpr):
    index = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(x + index).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + index, weights / tl.sum(weights))


def softmax(x, out, COLUMNS):
    softmax_kernel[(len(x),)](x, out, COLUMNS)


@triton.autotune(WARPS, [])
@triton.jit
def rms_norm_kernel(x, weight, out, COLUMNS: tl.constexpr):
    index = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(x + index).to(tl.float32)
    tl.store(out + index, row * tl.rsqrt(tl.sum(row * row) / COLUMNS + 1e-6) * tl.load(weight + tl.arange(0, COLUMNS)))


def rms_norm(x, weight, out, COLUMNS):
    rms_norm_kernel[(len(x),)](x, weight, out, COLUMNS)


@triton.autotune([triton.Config({}, num_warps=8, num_stages=3)], [])
@triton.jit
def matmul_kernel(a, b, c, M, N, K):
    rows, columns = tl.cdiv(M, 128), tl.cdiv(N, 256)
    for tile in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=True):
        first = tile // (8 * columns) * 8
        height = tl.minimum(rows - first, 8)
        m, n = (first + tile % height) * 128, tile % (8 * columns) // height * 256
        total = tl.zeros((128, 256), tl.float32)
        for k in range(tl.cdiv(K, 64)):
            total = tl.dot(a.load([m, k * 64]), b.load([k * 64, n]), total)
        c.store([m, n], total.to(c.dtype))


def matmul(a, b, c):
    descriptors = map(TensorDescriptor.from_tensor, (a, b, c), ([128, 64], [64, 256], [128, 256]))
    matmul_kernel[(torch.cuda.get_device_properties().multi_processor_count,)](*descriptors, *c.shape, len(b))


@triton.autotune([triton.Config({}, num_warps=8, num_stages=stages) for stages in (2, 3)], [])
@triton.jit
def attention_kernel(q, k, v, out, length):
    start = tl.program_id(0) * 128
    queries = q.load([start, 0])
    largest, weight = tl.full((128,), float("-inf"), tl.float32), tl.zeros((128,), tl.float32)
    total = tl.zeros((128, 128), tl.float32)
    first = start // length * length
    for at in range(first, first + length, 128):
        scores = tl.dot(queries, k.load([at, 0]).T) * 0.12751743
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_largest[:, None])
        shrink = tl.exp2(largest - new_largest)
        total = tl.dot(weights.to(tl.bfloat16), v.load([at, 0]), total * shrink[:, None])
        weight, largest = weight * shrink + tl.sum(weights, 1), new_largest
    out.store([start, 0], (total / weight[:, None]).to(tl.bfloat16))


def attention(*tensors):
    descriptors = [TensorDescriptor.from_tensor(tensor.view(-1, 128), [128, 128]) for tensor in tensors]
    attention_kernel[(tensors[0].numel() // 128 // 128,)](*descriptors, tensors[0].shape[2])
