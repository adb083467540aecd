"""Transposed convolutions, as ordinary ones. Models hold them, and a convolution's gradient for its input is one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ... import ops
from ...errors import RefusedError
from ...trace.tensor import SymTensor
from ..core import checks
from ..core.windows import Sizes, batched, per_dimension
from ..indexing.copies import flipped


def convolve(input: SymTensor, weight: SymTensor, *others: Any) -> Any:
    """Calls the ordinary convolution of the weight's rank."""
    checks.tensor("weight", weight, (3, 4, 5))
    return getattr(ops, f"conv{weight.ndim - 2}d")(input, weight, *others)


def _phases(weight: SymTensor, groups: int, strides: Sequence[int], taps: Sequence[int]) -> Any:
    """Returns ordinary filters for a transposed convolution: one for each of its own, and each place within a stride.

    `weight` has `taps * strides` elements along each dimension.
    """
    rank, cut = len(taps), [size for pair in zip(taps, strides, strict=True) for size in pair]
    split = weight.reshape(groups, -1, weight.shape[1], *cut)
    moved = split.permute(0, 2, *range(4, split.ndim, 2), 1, *range(3, split.ndim, 2))
    for dim in range(moved.ndim - rank, moved.ndim):
        moved = flipped(moved, dim)
    return ops.copy(moved).view(-1, weight.shape[0] // groups, *taps)


def convolve_transposed(
    input: SymTensor,
    weight: SymTensor,
    bias: SymTensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Any:
    """Computes each place within a stride as a channel of an ordinary convolution, and then interleaves those."""
    checks.tensor("weight", weight, (3, 4, 5))
    rank, sizes = weight.ndim - 2, [int(size) for size in weight.shape[2:]]
    x = batched(input, rank)
    if groups < 1 or weight.shape[0] != x.shape[1] or weight.shape[0] % groups:
        raise RefusedError(f"a weight of {weight.shape} in {groups} groups does not suit an input of {input.shape}")
    strides, gaps = per_dimension("stride", stride, rank), per_dimension("dilation", dilation, rank)
    cuts, extras = per_dimension("padding", padding, rank, 0), per_dimension("output_padding", output_padding, rank, 0)
    spans = [gap * (size - 1) + 1 for gap, size in zip(gaps, sizes, strict=True)]
    lengths = [(x.shape[2 + d] - 1) * strides[d] + spans[d] - 2 * cuts[d] + extras[d] for d in range(rank)]
    if any(extras[d] >= max(strides[d], gaps[d]) or lengths[d] < 1 for d in range(rank)):
        raise RefusedError(f"a padding of {cuts} and an output_padding of {extras} do not suit {input.shape}")
    taps = [-(-(spans[d] + max(extras[d] - cuts[d], 0)) // strides[d]) for d in range(rank)]
    if (whole := [count * step for count, step in zip(taps, strides, strict=True)]) != sizes:
        spread = weight.new_zeros(*weight.shape[:2], *whole)
        spread[(..., *(slice(0, span, gap) for span, gap in zip(spans, gaps, strict=True)))] = weight
        weight = spread
    biases = None if bias is None else bias[:, None].expand(-1, math.prod(strides)).flatten()
    y = convolve(x, _phases(weight, groups, strides, taps), biases, 1, [count - 1 for count in taps], 1, groups)
    order = [dim for at in range(2, 2 + rank) for dim in (at + rank, at)]
    y = y.unflatten(1, (weight.shape[1] * groups, *strides)).permute(0, 1, *order)
    y = y.reshape(*y.shape[:2], *(y.shape[2 + 2 * d] * strides[d] for d in range(rank)))
    for dim in range(rank):
        y = y.narrow(2 + dim, cuts[dim], lengths[dim])
    return (y if x is input else y[0]).contiguous()
