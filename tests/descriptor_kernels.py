"""Host code with tensor descriptors. Each function also runs as plain Triton on PyTorch tensors."""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw


def multiprocessors(tensor):
    if hasattr(type(tensor), "_traced"):
        return tw.multiprocessors()
    import torch

    return torch.cuda.get_device_properties(tensor.device).multi_processor_count


@triton.jit
def tile_add_kernel(a, b, out):
    corner = [tl.program_id(0) * out.block_shape[0], tl.program_id(1) * out.block_shape[1]]
    out.store(corner, a.load(corner) + b.load(corner))


def tile_add(a, b, out):
    descriptors = [TensorDescriptor.from_tensor(tensor, [32, 128]) for tensor in (a, b, out)]
    tile_add_kernel[triton.cdiv(out.shape[0], 32), triton.cdiv(out.shape[1], 128)](*descriptors)


@triton.jit
def own_descriptors_kernel(a, b, out, rows, columns, a_stride, b_stride, out_stride):
    tile_add_kernel(
        tl.make_tensor_descriptor(a, [rows, columns], [a_stride, 1], [32, 128]),
        tl.make_tensor_descriptor(b, [rows, columns], [b_stride, 1], [32, 128]),
        tl.make_tensor_descriptor(out, [rows, columns], [out_stride, 1], [32, 128]),
    )


def own_descriptors(a, b, out):
    grid = triton.cdiv(out.shape[0], 32), triton.cdiv(out.shape[1], 128)
    own_descriptors_kernel[grid](a, b, out, *out.shape, a.stride(0), b.stride(0), out.stride(0))


@triton.jit
def persistent_matmul_kernel(a, b, out, rows, columns, depth, BM: tl.constexpr, BN: tl.constexpr):
    across = tl.cdiv(columns, BN)
    for tile in range(tl.program_id(0), tl.cdiv(rows, BM) * across, tl.num_programs(0)):
        row, column = tile // across * BM, tile % across * BN
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, depth, 64):
            total = tl.dot(a.load([row, k]), b.load([column, k]).T, total)
        out.store([row, column], total.to(out.dtype))


def persistent_matmul(a, b, out):
    """out = a @ b.T"""
    descriptors = map(TensorDescriptor.from_tensor, (a, b, out), ([128, 64], [128, 64], [128, 128]))
    sizes = *out.shape, a.shape[1]
    persistent_matmul_kernel[(multiprocessors(a),)](*descriptors, *sizes, BM=128, BN=128, num_warps=8, num_stages=4)


@triton.jit
def padded_kernel(x, out):
    block = x.load([0, 0, 0])
    tl.store(out + tl.arange(0, block.numel), block.reshape(block.numel))


def padded(x, padding):
    """x, extended to 2×8×16."""
    out = tw.empty((2, 8, 16), x.dtype)
    padded_kernel[(1,)](TensorDescriptor.from_tensor(x, [2, 8, 16], padding), out)
    return out
