"""Orders and merges dimensions, so that a kernel sees as few as the strides allow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import triton

from ...errors import RefusedError
from ...trace import host
from ...trace.layouts import all_of
from ...trace.numbers import Size, is_integer
from ...trace.tensor import SymTensor

CoalescedDim = tuple[Any, tuple[Any, ...]]  # a size, and each tensor's stride


def on_cpu() -> bool:
    return host.traits().is_cpu


def coarse_block_size(size: Size, largest: int) -> int:
    """Returns a power of four up to `largest` to tile a dimension by. Few sizes mean few kernels to compile."""
    found = 4
    while found < largest and size > 2 * found:
        found *= 4
    return min(found, largest)


def normalize_dim(dim: Size, rank: int) -> int:
    """Returns `dim` counted from 0. As in PyTorch, a 0-D tensor has the dimensions 0 and -1."""
    if not is_integer(dim) or isinstance(dim, bool):
        raise RefusedError(f"a dimension must be an int, not a {dim.__class__.__name__}")
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise RefusedError(f"the dimension {dim} is out of range for a tensor of {rank} dimensions")
    return int(dim) % max(rank, 1)


def coalesce(tensors: Sequence[SymTensor], dims: Iterable[int], reorder: bool = True) -> list[CoalescedDim]:
    """Returns `dims` without those of size 1, and with neighbours merged wherever every tensor's strides allow it.

    `reorder` first sorts them by the first tensor's strides, the densest last.
    """
    first = tensors[0]
    kept = [dim for dim in dims if first.shape[dim] != 1]
    if reorder and len(kept) > 1 and not first.is_contiguous():
        kept.sort(key=lambda dim: -abs(first.stride(dim)))
    merged: list[CoalescedDim] = []
    for dim in kept:
        size, strides = first.shape[dim], tuple(tensor.stride(dim) for tensor in tensors)
        if merged and all_of(outer == size * inner for outer, inner in zip(merged[-1][1], strides, strict=True)):
            size = size * merged.pop()[0]
        merged.append((size, strides))
    return merged or [(1, (0,) * len(tensors))]  # any other stride would hide from Triton that addresses are aligned


def coalesced_views(tensors: Sequence[SymTensor], merged: Sequence[CoalescedDim]) -> list[SymTensor]:
    """Views each tensor with the dimensions that `coalesce` gave."""
    sizes = tuple(size for size, _ in merged)
    return [tensor._with(sizes, tuple(strides[at] for _, strides in merged)) for at, tensor in enumerate(tensors)]


def block_size_for(size: Size, most: int, least: int = 1) -> int:
    """Returns the least power of two that covers `size`, kept between `least` and `most`."""
    return int(triton.next_power_of_2(host.max(host.min(size, most), least)))


def move_dim_last(tensor: SymTensor, dim: Size) -> SymTensor:
    """Views a tensor with `dim` last. As in PyTorch, a 0-D tensor counts as one row of one element."""
    rank, last = tensor.ndim, normalize_dim(dim, tensor.ndim)
    return tensor.permute([*range(last), *range(last + 1, rank), last]) if tensor.ndim else tensor[None]
