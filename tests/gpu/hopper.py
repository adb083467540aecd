"""A function for each way to launch on Hopper. Each also runs as plain Triton on PyTorch tensors."""

import torch
import triton
import triton.language as tl
from descriptor_kernels import multiprocessors, own_descriptors, persistent_matmul
from sample_kernels import matmul_kernel
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Renamed between Triton's versions.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def cluster_matmul(a, b, out):
    grid = triton.cdiv(out.shape[0], 256), triton.cdiv(out.shape[1], 128)
    strides = *a.stride(), b.stride(1), b.stride(0), *out.stride()
    matmul_kernel[grid](a, b, out, *out.shape, a.shape[1], *strides, BM=256, BN=128, BK=64, num_ctas=2)


@gluon.jit
def fetch_tiles(a, b, left, right, arrived):
    corner = [gl.program_id(0) * 64, gl.program_id(1) * 64]
    mbarrier.expect(arrived, a.block_type.nbytes + b.block_type.nbytes)
    tma_load(a, corner, arrived, left)
    tma_load(b, corner, arrived, right)


@gluon.jit
def add_tiles(out, left, right, arrived):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    mbarrier.wait(arrived, 0)
    left.store(left.load(layout) + right.load(layout))
    fence_async_shared()
    tma_store(out, [gl.program_id(0) * 64, gl.program_id(1) * 64], left)
    tma.store_wait(0)


@gluon.jit
def gluon_add_kernel(a, b, out, SPECIALIZE: gl.constexpr):
    left = gl.allocate_shared_memory(a.dtype, [64, 64], a.layout)
    right = gl.allocate_shared_memory(b.dtype, [64, 64], b.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(arrived, count=1)
    if SPECIALIZE:
        gl.warp_specialize(
            [(add_tiles, (out, left, right, arrived)), (fetch_tiles, (a, b, left, right, arrived))], [1], [24]
        )
    else:
        fetch_tiles(a, b, left, right, arrived)
        add_tiles(out, left, right, arrived)
    mbarrier.invalidate(arrived)


def launch_gluon_add(a, b, out, specialize):
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    descriptors = [TensorDescriptor.from_tensor(tensor, [64, 64], layout) for tensor in (a, b, out)]
    gluon_add_kernel[triton.cdiv(out.shape[0], 64), triton.cdiv(out.shape[1], 64)](*descriptors, specialize)


def gluon_add(a, b, out):
    launch_gluon_add(a, b, out, False)


def warp_specialized_add(a, b, out):
    """A warp of its own fetches the tiles, so a block has more threads than `num_warps` asks for."""
    launch_gluon_add(a, b, out, True)


@triton.jit
def cooperative_kernel(a, b, out, sums, arrived, n):
    for start in range(tl.program_id(0) * 1024, n, tl.num_programs(0) * 1024):
        index = start + tl.arange(0, 1024)
        tl.store(sums + index, tl.load(a + index, index < n) + tl.load(b + index, index < n), index < n)
    tl.debug_barrier()
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < tl.num_programs(0):
        pass
    tl.debug_barrier()
    for start in range(tl.program_id(0) * 1024, n, tl.num_programs(0) * 1024):
        index = start + tl.arange(0, 1024)
        tl.store(out + index, tl.load(sums + n - 1 - index, index < n, volatile=True), index < n)


def cooperative_add(a, b, out):
    """Adds, waits for the whole grid, and reverses."""
    sums, arrived = a.new_empty(a.shape), a.new_zeros((1,), dtype=torch.int32)
    cooperative_kernel[(multiprocessors(a),)](a, b, out, sums, arrived, a.numel(), launch_cooperative_grid=True)


@triton.jit
def dependent_kernel(a, b, out, n):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    gdc_launch_dependents()
    gdc_wait()
    tl.store(out + index, tl.load(a + n - 1 - index, index < n) + tl.load(b + index, index < n), index < n)


def dependent_add(a, b, out):
    """Reverses and adds twice. The second launch may start before the first has ended."""
    first, grid = a.new_empty(a.shape), (triton.cdiv(a.numel(), 1024),)
    dependent_kernel[grid](a, b, first, a.numel(), launch_pdl=True)
    dependent_kernel[grid](first, b, out, a.numel(), launch_pdl=True)


def _reversed(matrix):
    return matrix[::-1, ::-1]


# What each function makes of two square NumPy matrices.
REFERENCES = {
    persistent_matmul: lambda a, b: a @ b.T,
    cluster_matmul: lambda a, b: a @ b.T,
    own_descriptors: lambda a, b: a + b,
    gluon_add: lambda a, b: a + b,
    warp_specialized_add: lambda a, b: a + b,
    cooperative_add: lambda a, b: _reversed(a + b),
    dependent_add: lambda a, b: _reversed(_reversed(a) + b) + b,
}
