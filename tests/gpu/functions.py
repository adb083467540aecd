"""Host code and data that the GPU tests share."""

import numpy as np
import sample_kernels as kernels
import triton

import tilewright as tw


def whole_numbers(shape, seed, dtype="float32"):
    """Small enough that sums and products are exact, so that results can be compared for equality."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def add_twice(x, y):
    """x + 2y, through a temporary."""
    return kernels.add(kernels.add(x, y), y)


def large_matmul(a, b, out):
    """Its four stages take 128 KiB of shared memory in float16."""
    grid = triton.cdiv(out.shape[0], 128), triton.cdiv(out.shape[1], 128)
    strides = *a.stride(), *b.stride(), *out.stride()
    kernels.matmul_kernel[grid](a, b, out, *out.shape, a.shape[1], *strides, 128, 128, 64, num_stages=4)


def accumulate(total, x):
    block = tw.choose("block", (128, 1024, 4096))
    kernels.add_kernel[(triton.cdiv(x.numel(), block),)](total, x, total, x.numel(), BLOCK=block)
