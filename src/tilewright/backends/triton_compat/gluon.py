"""Gluon, Triton's lower-level language, under names that hold in every version that we support.

Gluon is experimental and renames things between releases, so our Gluon kernels import all of it from here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    mma_v2,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

__all__ = [
    "TensorDescriptor",
    "async_copy",
    "async_load",
    "barrier",
    "constexpr_function",
    "descriptor",
    "fence_async_shared",
    "gdc_launch_dependents",
    "gdc_wait",
    "gl",
    "jit",
    "mbarrier",
    "mma_v2",
    "tma_load",
    "tma_store",
    "tma_store_wait",
    "waits_first",
    "warpgroup_mma",
    "warpgroup_mma_init",
    "warpgroup_mma_wait",
]

# The first of each pair is the name in Triton 3.9, and the second that in 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # among the warps of one partition
tma_store_wait = tma.store_wait  # until shared memory has been read, and not until the store is visible


def waits_first(kernel: Any) -> Any:
    """Marks a kernel that calls `gdc_wait` before it touches any temporary, so that those can be reused around it."""
    kernel.fn.waits_first = True
    return kernel


def descriptor(tensor: Any, block_shape: Sequence[int]) -> TensorDescriptor:
    """Returns a TMA descriptor of `tensor`, whose blocks have the widest swizzle that their rows allow."""
    swizzle = min(block_shape[-1] * tensor.itemsize, 128)
    layout = gl.NVMMASharedLayout(swizzle if swizzle >= 32 else 0, 8 * tensor.itemsize, rank=len(block_shape))
    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), list(block_shape), layout)
