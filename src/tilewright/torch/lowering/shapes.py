"""Rules that rearrange elements: the views that `trace/views.py` lacks, and joins, flips and repeats."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ... import ops
from ...errors import RefusedError
from ...ops.core.broadcasting import broadcast_shapes
from ...ops.core.dimensions import normalize_dim
from ...ops.indexing.copies import flipped
from ...trace import host
from ...trace.calls import rule
from ...trace.layouts import axis, sizes_from
from ...trace.numbers import Scalar, Size, is_integer
from ...trace.tensor import SymTensor
from .declare import library_rules

library_rules("cat/concat/concatenate stack diag rot90 pad")
library_rules("tril triu", writes_out=True)


def _distinct(name: str, dims: Any, rank: int) -> list[int]:
    named = [normalize_dim(dim, rank) for dim in sizes_from((dims,))]
    if len(set(named)) < len(named):
        raise RefusedError(f"{name}: the dimensions {named} name one twice")
    return named


# ---- Views


@rule("movedim", "moveaxis")
def movedim(input: SymTensor, source: Any, destination: Any) -> SymTensor:
    old, new = (_distinct("movedim", dims, input.ndim) for dims in (source, destination))
    host.require(len(old) == len(new), "movedim: source and destination must name as many dimensions")
    moved, rest = dict(zip(new, old, strict=True)), (dim for dim in range(input.ndim) if dim not in old)
    return input.permute([moved[at] if at in moved else next(rest) for at in range(input.ndim)])


@rule("swapaxes", "swapdims")
def swapdims(input: SymTensor, dim0: int, dim1: int) -> SymTensor:
    return input.transpose(dim0, dim1)


@rule("ravel")
def ravel(input: SymTensor) -> SymTensor:
    return input.contiguous().flatten()


@rule("diagonal")
def diagonal(input: SymTensor, offset: Size = 0, dim1: int = 0, dim2: int = 1) -> SymTensor:
    corner = movedim(input, (dim1, dim2), (-2, -1))[..., host.max(-offset, 0) :, host.max(offset, 0) :]
    sizes, strides = corner.shape, corner.stride()
    return corner._with((*sizes[:-2], host.min(*sizes[-2:])), (*strides[:-2], sum(strides[-2:])))


@rule("unfold")
def unfold(input: SymTensor, dimension: int, size: Size, step: Size) -> SymTensor:
    if not input.ndim:
        return unfold(input[None], 0, size, step)[0]
    dim, sizes, strides = axis(dimension, input.ndim), list(input.shape), list(input.stride())
    if not (size >= 0) & (size <= sizes[dim]) & (step > 0):
        raise RefusedError(f"unfold: a size of {sizes[dim]} has no windows of {size} in steps of {step}")
    sizes[dim], strides[dim] = (sizes[dim] - size) // step + 1, strides[dim] * step
    return input._with((*sizes, size), (*strides, input.stride(dim)))


@rule("split_with_sizes")
def split_with_sizes(input: SymTensor, split_sizes: Sequence[Size], dim: int = 0) -> tuple[SymTensor, ...]:
    return input.split(split_sizes, dim)


@rule("tensor_split")
def tensor_split(input: SymTensor, indices_or_sections: Any, dim: int = 0) -> tuple[SymTensor, ...]:
    cuts = indices_or_sections.tolist() if isinstance(indices_or_sections, SymTensor) else indices_or_sections
    if is_integer(cuts):
        host.require(cuts > 0, "tensor_split: the number of sections must be positive")
        size, longer = divmod(input.size(dim), cuts)
        cuts = [at * size + host.min(at, longer) for at in range(1, cuts)]
    before = (slice(None),) * axis(dim, input.ndim)
    return tuple(input[(*before, slice(*ends))] for ends in itertools.pairwise([0, *cuts, None]))


@rule("broadcast_tensors")
def broadcast_tensors(tensors: Sequence[SymTensor]) -> tuple[SymTensor, ...]:
    shape = broadcast_shapes([tensor.shape for tensor in tensors])
    return tuple(tensor.expand(shape) for tensor in tensors)


@rule("meshgrid")
def meshgrid(tensors: Sequence[SymTensor], *, indexing: str = "ij") -> tuple[SymTensor, ...]:
    host.require(
        indexing in ("ij", "xy") and all(t.ndim < 2 for t in tensors), "meshgrid takes vectors, and 'ij' or 'xy'"
    )
    dims = [1 - at if at < 2 <= len(tensors) and indexing == "xy" else at for at in range(len(tensors))]
    pairs = zip(tensors, dims, strict=True)
    return broadcast_tensors([t.flatten()[(..., *[None] * (len(dims) - 1 - dim))] for t, dim in pairs])


# ---- Copies


@rule("hstack")
def hstack(tensors: Sequence[SymTensor]) -> SymTensor:
    return ops.cat([tensor if tensor.ndim else tensor[None] for tensor in tensors], int(tensors[0].ndim > 1))


@rule("vstack", "row_stack")
def vstack(tensors: Sequence[SymTensor]) -> SymTensor:
    return ops.cat([tensor[(None,) * (2 - tensor.ndim)] for tensor in tensors])


@rule("flip")
def flip(input: SymTensor, *listed: Any, dims: Any = None) -> SymTensor:
    view = input
    for dim in _distinct("flip", sizes_from(listed) if dims is None else dims, input.ndim):
        view = flipped(view, dim) if input.ndim else view
    return ops.copy(view, out=input.like())


@rule("roll")
def roll(input: SymTensor, shifts: Any, dims: Any = ()) -> SymTensor:
    shifts, dims = sizes_from((shifts,)), () if dims is None else sizes_from((dims,))
    if not dims:
        return roll(input.flatten(), shifts, 0).view(input.shape)
    host.require(len(shifts) == len(dims), "roll: there must be a shift for each dimension")
    for shift, dim in zip(shifts, dims, strict=True):
        size = input.size(dim)
        cut = -shift % host.max(size, 1)
        input = ops.cat([input.narrow(dim, cut, size - cut), input.narrow(dim, 0, cut)], dim)
    return input


@rule("repeat")
def repeat(input: SymTensor, *counts: Any, repeats: Any = None) -> SymTensor:
    return ops.repeat(input, sizes_from(counts if repeats is None else (repeats,)))


@rule("tile")
def tile(input: SymTensor, *counts: Any, dims: Any = None) -> SymTensor:
    given = sizes_from(counts if dims is None else (dims,))
    return ops.repeat(input, (1,) * (input.ndim - len(given)) + given)


@rule("constant_pad_nd")
def constant_pad_nd(input: SymTensor, pad: Sequence[Size], value: Scalar = 0) -> SymTensor:
    return ops.pad(input, pad, "constant", value)


@rule("diag_embed")
def diag_embed(input: SymTensor, offset: Size = 0, dim1: int = -2, dim2: int = -1) -> SymTensor:
    sizes = list(input.shape[:-1])
    for dim in sorted(_distinct("diag_embed", (dim1, dim2), input.ndim + 1)):
        sizes.insert(dim, input.size(-1) + abs(offset))
    out = input.new_zeros(sizes)
    diagonal(out, offset, dim1, dim2).copy_(input)
    return out
